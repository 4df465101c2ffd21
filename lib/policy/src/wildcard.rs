//! Wildcards: within one name or value, and for the segments of a path.

use crate::fold::fold_case;

/// The wildcard that stops at a dot. `*` stops at nothing.
const UNDOTTED: &str = "[^.]*";

#[derive(Clone, Debug, PartialEq)]
pub struct Wildcard(pub Vec<Piece>);

#[derive(Clone, Debug, PartialEq)]
pub enum Piece {
    /// As written, and folded.
    Text(String, String),
    Anything,
    Undotted,
}

/// How a pattern is held against a request: an allow strictly, and a deny without regard to case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Strictness {
    Strict,
    Loose,
}

impl Wildcard {
    /// `decode` gives the meaning of the text between the wildcards.
    pub(crate) fn new<E>(
        text: &str,
        decode: impl Fn(&str) -> Result<String, E>,
    ) -> Result<Self, E> {
        let mut pieces = Vec::new();
        for (index, stretch) in text.split(UNDOTTED).enumerate() {
            pieces.extend((index > 0).then_some(Piece::Undotted));
            for (index, text) in stretch.split('*').enumerate() {
                pieces.extend((index > 0).then_some(Piece::Anything));
                let text = decode(text)?;
                let folded = fold_case(&text);
                pieces.extend((!text.is_empty()).then_some(Piece::Text(text, folded)));
            }
        }
        Ok(Self(pieces))
    }

    /// What all that it matches starts with, once folded.
    pub fn start(&self) -> &str {
        if let Some(Piece::Text(_, folded)) = self.0.first() { folded } else { "" }
    }

    /// Keeps, for each length, whether the pattern so far matches that much of the text.
    pub(crate) fn matches(&self, text: &str, strictness: Strictness) -> bool {
        let folded = (strictness == Strictness::Loose).then(|| fold_case(text));
        let text = folded.as_deref().unwrap_or(text).as_bytes();
        let mut reached = vec![false; text.len() + 1];
        reached[0] = true;
        for piece in &self.0 {
            if let Piece::Text(written, lower) = piece {
                let own = if folded.is_some() { lower } else { written }.as_bytes();
                for end in (0..reached.len()).rev() {
                    reached[end] = text[..end].ends_with(own) && reached[end - own.len()];
                }
            } else {
                for (at, byte) in text.iter().enumerate() {
                    reached[at + 1] |= reached[at] && (*byte != b'.' || *piece == Piece::Anything);
                }
            }
        }
        reached[text.len()]
    }
}

/// Whether a pattern matches all of a path. `None` in it is `**`: any segments, or none.
pub fn matches_segments<P, S>(
    pattern: impl Iterator<Item = Option<P>>,
    path: &[S],
    matches: impl Fn(&P, &S) -> bool,
) -> bool {
    // For each length, whether the pattern so far matches that much of the path.
    let mut reached = vec![false; path.len() + 1];
    reached[0] = true;
    for own in pattern {
        if let Some(own) = own {
            for (index, segment) in path.iter().enumerate().rev() {
                reached[index + 1] = reached[index] && matches(&own, segment);
            }
            reached[0] = false;
        } else {
            (1..reached.len()).for_each(|length| reached[length] |= reached[length - 1]);
        }
    }
    reached[path.len()]
}
