//! Cuts text into sentences and words that can be compared.

mod lexicon;
mod numbers;
mod sentences;
mod words;

use std::ops::Range;

pub use lexicon::{key, opposite};
use regex::{Captures, Match, Regex};
pub use sentences::{sentences, unmarked};
pub use words::{Kind, Word, fold, keys, words};

/// A part of a text, in bytes.
pub type Span = Range<usize>;

/// Declares a regular expression that is compiled when it is first used. See [`compile`].
macro_rules! pattern {
    ($(#[$doc:meta])* $visibility:vis $name:ident = $($part:expr),+) => {
        $(#[$doc])*
        $visibility static $name: std::sync::LazyLock<regex::Regex> =
            std::sync::LazyLock::new(|| $crate::text::compile(&[$($part),+].concat()));
    };
}
pub(crate) use pattern;

/// Compiles one of this crate's own patterns. It ignores case, and `\b`, `\w` and `\d` are ASCII, which keeps the
/// fast engine in use on text in any script.
pub fn compile(pattern: &str) -> Regex {
    let ascii =
        pattern.replace(r"\b", r"(?-u:\b)").replace(r"\w", "[0-9A-Z_a-z]").replace(r"\d", "[0-9]");
    Regex::new(&format!("(?i){ascii}"))
        .expect("the patterns are constants, and the tests compile each")
}

/// The text with spaces in place of each match, so that offsets hold.
pub fn blank(pattern: &Regex, text: &str) -> String {
    pattern.replace_all(text, |found: &Captures| " ".repeat(found[0].len())).into_owned()
}

/// The first group that took part in a match.
pub fn first_group(found: Captures<'_>) -> Option<Match<'_>> {
    found.iter().skip(1).flatten().next()
}

/// As much of `span` as lies in `text` on whole characters.
pub fn part(text: &str, span: Span) -> &str {
    text.get(text.ceil_char_boundary(span.start)..text.floor_char_boundary(span.end))
        .unwrap_or_default()
}

/// At most the first `limit` bytes.
pub fn head(text: &str, limit: usize) -> &str {
    part(text, 0..limit)
}

/// At most the last `limit` bytes.
pub fn tail(text: &str, limit: usize) -> &str {
    part(text, text.len().saturating_sub(limit)..text.len())
}
