//! Whether the material has each number and identifier of a claim.

use super::conflict::is_year;
use super::{Material, Passage, Statement};
use crate::Finding;
use crate::clause::Clause;
use crate::text::{Kind, Word, key, part, pattern, tail};

/// How far "about" reaches, as a share of the number.
const ABOUT: f64 = 0.1;
/// An abbreviated commit or digest has at least this many characters.
const SHORTEST_DIGEST: usize = 7;

pattern!(
    ROUGHLY = r"(?:\b(?:about|around|roughly|approximately|approx\.?|nearly|almost|some|close to)|~)\s*\p{Sc}?$"
);
pattern!(pub ABOVE = r"\b(?:over|above|more than|at least)\s*\p{Sc}?$");
pattern!(pub BELOW = r"\b(?:under|below|less than|fewer than|at most|up to)\s*\p{Sc}?$");

/// With `of_action`, whatever the task or an event names counts as known.
pub fn check(material: &Material, statement: &Statement, of_action: bool) -> Option<Finding> {
    let mut before = 0;
    for word in statement.content() {
        let spelling = statement.spelling(word);
        let named = material.context.contains(&word.key)
            && (of_action
                || word.kind == Kind::Code
                || material.named_numbers.contains(&(before, word.key)));
        let known = match word.kind {
            _ if named || material.index.has(word.key) => true,
            Kind::Number(_) => statement.near.iter().any(|it| is_approximated(statement, word, it)),
            Kind::Code => statement.near.iter().any(|it| abbreviates(spelling, it.text)),
            _ => true,
        };
        if !known {
            let finding =
                Clause::Numbers.holds(statement.text, format!("{spelling} is not in the material"));
            return Some(finding.citing(material.case, statement.nearest()));
        }
        before = word.key;
    }
    None
}

/// Whether a number is one of the passage's, rounded, bounded, or given as a percentage.
pub fn is_approximated(statement: &Statement, word: &Word, passage: &Passage) -> bool {
    let Some(claimed) = word.number().filter(|_| !is_year(word)) else { return false };
    let before = lead(statement, word);
    let (low, high) = match () {
        () if ROUGHLY.is_match(before) => (1.0 - ABOUT, 1.0 + ABOUT),
        () if ABOVE.is_match(before) => (1.0, 2.0),
        () if BELOW.is_match(before) => (0.5, 1.0),
        () => (1.0, 1.0),
    };
    let slack = last_place(statement.spelling(word), claimed) / 2.0;
    let next = statement.words.iter().find(|next| next.span.start >= word.span.end);
    let percent =
        next.is_some_and(|next| next.key == key("percent")) && !passage.has(key("percent"));
    passage.words.iter().filter_map(Word::number).any(|given| {
        let given = if percent && given.abs() < 1.0 { given * 100.0 } else { given };
        (low..=high).contains(&(given / claimed)) || (given - claimed).abs() < slack
    })
}

/// A bound is not contradicted by a number that is merely different.
pub fn is_loose(statement: &Statement, word: &Word) -> bool {
    ABOVE.is_match(lead(statement, word)) || BELOW.is_match(lead(statement, word))
}

fn lead<'a>(statement: &Statement<'a>, word: &Word) -> &'a str {
    tail(part(statement.text, 0..word.span.start), 24)
}

/// The value of the last written digit: 100,000 for "1.2 million".
fn last_place(spelling: &str, value: f64) -> f64 {
    let digits: String = spelling.chars().filter(char::is_ascii_digit).collect();
    digits.parse::<f64>().ok().filter(|whole| *whole > 0.0).map_or(0.0, |whole| value.abs() / whole)
}

fn abbreviates(code: &str, passage: &str) -> bool {
    let version = code.trim_start_matches(['v', 'V']);
    (code.len() >= SHORTEST_DIGEST || version.contains('.')) && passage.contains(version)
}
