//! Cuts a text into sentences. A line that is not wrapped prose ends one too.

use super::{Span, part, tail};

/// A longer sentence is cut, at a space if it has one.
const SENTENCE_LIMIT: usize = 1000;
/// A shorter line was not broken for its length.
const WRAPPED: usize = 60;
const ABBREVIATIONS: &str = "mr mrs ms dr prof st jr sr vs al inc ltd co corp fig vol pp approx mt gen jan feb aug \
    sept oct nov dec";

/// The sentences, without the space around them. None is empty.
pub fn sentences(text: &str) -> impl Iterator<Item = Span> {
    let mut at = 0;
    std::iter::from_fn(move || {
        let rest = text.get(at..)?.trim_start();
        let start = text.len() - rest.len();
        let sentence = part(rest, 0..length(rest));
        at = start + sentence.len();
        (!sentence.is_empty()).then(|| start..start + sentence.trim_end().len())
    })
}

fn length(text: &str) -> usize {
    let (mut space, mut line) = (None, 0);
    for (at, c) in text.char_indices() {
        let end = at + c.len_utf8();
        if end > SENTENCE_LIMIT {
            return space.unwrap_or(at);
        }
        match c {
            '\n' if at - line < WRAPPED || !is_wrapped(text, at) => return at,
            '\n' => line = at,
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
    let next = part(text, at + 1..at + 20).split(' ').next().unwrap_or_default();
    let plain =
        !next.is_empty() && next.trim_end_matches(['.', ',']).chars().all(char::is_lowercase);
    plain
        && part(text, 0..at)
            .trim_end_matches('\r')
            .ends_with(|c: char| c.is_alphabetic() || c == ',')
}

/// Also an initial, and the number of a list item.
fn is_abbreviation(before: &str) -> bool {
    let word = tail(before, 8).rsplit([' ', '(', '\n']).next().unwrap_or_default();
    let initials =
        word.split('.').all(|letter| letter.len() == 1 && letter.chars().all(char::is_alphabetic));
    let item = before.len() <= 2 && before.bytes().all(|byte| byte.is_ascii_digit());
    initials || item || ABBREVIATIONS.split(' ').any(|known| known.eq_ignore_ascii_case(word))
}
