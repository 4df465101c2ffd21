//! Cuts a text into sentences. A line that is not wrapped prose ends one too.

use super::{Span, part, pattern, tail};

/// A longer sentence is cut, at a space if it has one.
const SENTENCE_LIMIT: usize = 1000;
/// A shorter line was not broken for its length.
const WRAPPED: usize = 50;
const ABBREVIATIONS: &str = "mr mrs ms dr prof st jr sr vs al inc ltd co corp fig vol pp approx mt gen jan feb aug \
    sept oct nov dec";

/// A sentence without the marks of a list or a heading.
pub fn unmarked(sentence: &str) -> &str {
    pattern!(MARKUP = r"^(?:(?:[-*+•>]|#{1,6}|\d{1,3}[.)]|\[[ x]\])\s+)+");
    part(sentence, MARKUP.find(sentence).map_or(0, |markup| markup.end())..sentence.len())
}

/// The sentences, without the space around them. None is empty.
pub fn sentences(text: &str) -> impl Iterator<Item = Span> {
    let mut at = 0;
    std::iter::from_fn(move || {
        let rest = text.get(at..)?.trim_start();
        let start = text.len() - rest.len();
        let column = tail(part(text, 0..start), WRAPPED).rsplit('\n').next().map_or(0, str::len);
        let sentence = part(rest, 0..length(rest, column));
        at = start + sentence.len();
        (!sentence.is_empty()).then(|| start..start + sentence.trim_end().len())
    })
}

/// `column` is how much of its line lies before the text.
fn length(text: &str, mut column: usize) -> usize {
    let mut space = None;
    let mut line = 0;
    for (at, c) in text.char_indices() {
        let end = at + c.len_utf8();
        if end > SENTENCE_LIMIT {
            return space.unwrap_or(at);
        }
        match c {
            '\n' if column + at - line < WRAPPED || !is_wrapped(text, at) => return at,
            '\n' => {
                line = at;
                column = 0;
            }
            '}' if part(text, end..end + 3).trim_start_matches([',', ' ']).starts_with('{') => {
                return end;
            }
            '。' | '！' | '？' | '।' | '؟' => return end,
            '.' | '!' | '?' => {
                let after = part(text, end..end + 8);
                let rest = after.trim_start_matches(['"', '”', '’', '\'', ')', '*']);
                if rest.starts_with(char::is_whitespace)
                    && !(c == '.' && is_abbreviation(part(text, 0..at)))
                {
                    return end + after.len() - rest.len();
                }
            }
            ' ' | ',' => space = Some(end),
            _ => {}
        }
    }
    text.len()
}

fn is_wrapped(text: &str, at: usize) -> bool {
    pattern!(GOES_ON = r"^[ \t]*(?-i:\p{Ll}[\p{Ll}'’-]*)[.,;]?(?:\s|$)");
    pattern!(UNFINISHED = r" (?-i:an?|the|of|to|in|on|by|for|with|and|or|not?|is|are|any|that)$");
    let line = tail(part(text, 0..at), 8).trim_end();
    let next = part(text, at + 1..at + 40);
    GOES_ON.is_match(next) && line.ends_with(|c: char| c.is_alphanumeric() || ",)`".contains(c))
        || UNFINISHED.is_match(line)
            && next.trim_start_matches(' ').starts_with(char::is_alphanumeric)
}

/// Also an initial, and the number of a list item.
fn is_abbreviation(before: &str) -> bool {
    let word = tail(before, 8).rsplit([' ', '(', '\n']).next().unwrap_or_default();
    let initials =
        word.split('.').all(|letter| letter.len() == 1 && letter.chars().all(char::is_alphabetic));
    let item = before.len() <= 2 && before.bytes().all(|byte| byte.is_ascii_digit());
    initials || item || ABBREVIATIONS.split(' ').any(|known| known.eq_ignore_ascii_case(word))
}
