//! Makes other people's text safe to show.

/// `text` on one line, with everything that a terminal would act on spelled out: control
/// characters, and those that reverse the order of what follows.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            shown.extend(c.escape_default());
        } else {
            shown.push(c);
        }
    }
    shown
}

#[cfg(test)]
mod tests {
    #[test]
    fn escapes_are_spelled_out_and_letters_are_kept() {
        let shown = super::printable("é\x1b[2J\n\u{9b}\u{202e}");
        assert_eq!(shown, r"é\u{1b}[2J\n\u{9b}\u{202e}");
    }
}
