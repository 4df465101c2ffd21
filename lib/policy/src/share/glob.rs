//! Patterns of paths, in the manner of `.gitignore`. They ignore case, as some file systems do.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::fold::fold_char as fold;
use crate::wildcard::matches_segments;

/// The longest pattern, in bytes.
const LENGTH_LIMIT: usize = 1024;

/// Matches paths, and with each all that is beneath it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Glob {
    text: String,
    parts: Vec<Part>,
}

/// What is wrong with a pattern, as the rest of a sentence that starts with it.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each has its message")]
pub enum GlobError {
    #[error("is longer than {LENGTH_LIMIT} bytes")]
    TooLong,
    #[error("is empty, or has a space at one end: write `?` for such a space")]
    Blank,
    #[error("must be a path within the share, and cannot be negated")]
    Negated,
    #[error("must be a path within the share, without `..`")]
    ParentDirectory,
    #[error("has `**` within a name: write `**/*.x`")]
    DoubleStar,
    #[error("has `{0}`, which is no wildcard here: write `\\{0}`")]
    Bracket(char),
    #[error("has a backslash that escapes nothing: separate directories with /")]
    Backslash,
}

#[doc(hidden)]
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Part {
    /// `**`: any number of names, or none.
    Names,
    Name(Vec<Token>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[doc(hidden)]
pub enum Token {
    Many,
    One,
    Exactly(char),
}

impl Glob {
    /// As it was written.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// From the share's root.
    pub fn parts(&self) -> &[Part] {
        &self.parts
    }

    /// The pattern that matches all of a share.
    pub fn everything() -> Self {
        Self { text: "**".into(), parts: vec![Part::Names] }
    }

    /// Whether it matches all of a share.
    pub fn is_everything(&self) -> bool {
        self.parts.iter().all(|part| *part == Part::Names)
    }

    /// Whether it matches a path within the share, or a directory above that.
    pub fn covers(&self, path: &[u8]) -> bool {
        let names = path.split(|byte| *byte == b'/').filter(|name| !name.is_empty());
        let pattern = self.parts.iter().chain([&Part::Names]).map(|part| match part {
            Part::Names => None,
            Part::Name(tokens) => Some(tokens),
        });
        matches_segments(pattern, &Vec::from_iter(names), |own, name| matches(own, &folded(name)))
    }

    /// What it means if it was written with the share's own path, `top`, in front.
    pub(super) fn without(&self, top: &Path) -> Option<Self> {
        let names = Path::new("/").join(top).components().collect::<PathBuf>();
        let top = Vec::from_iter(literal(&names));
        let rest = self.text.split('/').filter(|name| !matches!(*name, "" | ".")).skip(top.len());
        let is_prefixed = !top.is_empty() && self.parts.starts_with(&top);
        is_prefixed.then(|| format!("/{}", Vec::from_iter(rest).join("/")).parse().ok())?
    }
}

/// Whether one of the patterns [covers](Glob::covers) a path.
pub fn any_covers(globs: &[Glob], path: &[u8]) -> bool {
    globs.iter().any(|glob| glob.covers(path))
}

impl FromStr for Glob {
    type Err = GlobError;

    fn from_str(text: &str) -> Result<Self, GlobError> {
        if text.len() > LENGTH_LIMIT {
            return Err(GlobError::TooLong);
        }
        if text.is_empty() || text.trim() != text {
            return Err(GlobError::Blank);
        }
        if text.starts_with(['!', '~']) {
            return Err(GlobError::Negated);
        }
        let is_anchored =
            text.trim_end_matches('/').contains('/') || matches!(text, "/" | "." | "./");
        let mut parts = Vec::from_iter((!is_anchored).then_some(Part::Names));
        for name in text.split('/').filter(|name| !matches!(*name, "" | ".")) {
            parts.push(part(name)?);
        }
        parts.dedup_by(|a, b| *a == Part::Names && *b == Part::Names);
        Ok(Self { text: text.into(), parts })
    }
}

impl_text!(Glob);

fn part(name: &str) -> Result<Part, GlobError> {
    match name {
        "**" => return Ok(Part::Names),
        ".." => return Err(GlobError::ParentDirectory),
        _ if name.contains("**") => return Err(GlobError::DoubleStar),
        _ => {}
    }
    let mut tokens = Vec::new();
    let mut chars = name.chars();
    while let Some(c) = chars.next() {
        let token = match c {
            '*' => Token::Many,
            '?' => Token::One,
            '[' | '{' => return Err(GlobError::Bracket(c)),
            '\\' => Token::Exactly(
                (chars.next().filter(char::is_ascii_punctuation)).ok_or(GlobError::Backslash)?,
            ),
            c => {
                tokens.extend(fold(c).map(Token::Exactly));
                continue;
            }
        };
        tokens.push(token);
    }
    Ok(Part::Name(tokens))
}

/// The parts that match an absolute path and no other.
pub(super) fn literal(path: &Path) -> impl Iterator<Item = Part> {
    let tokens = |name| folded(name).into_iter().map(|(c, _)| Token::Exactly(c)).collect();
    path.iter().skip(1).map(move |name| Part::Name(tokens(name.as_bytes())))
}

/// Each character, and whether it continues the one before, as the second `s` of a sharp s does.
pub(super) fn folded(name: &[u8]) -> Vec<(char, bool)> {
    if name.is_ascii() {
        return name.iter().map(|byte| (byte.to_ascii_lowercase().into(), false)).collect();
    }
    let spell = |c| fold(c).enumerate().map(|(at, c)| (c, at > 0));
    String::from_utf8_lossy(name).chars().flat_map(spell).collect()
}

/// Only the last `*` is ever tried again, so the time is bounded by the product of the lengths.
pub(super) fn matches(tokens: &[Token], name: &[(char, bool)]) -> bool {
    let mut token = 0;
    let mut at = 0;
    let mut retry = None;
    while at < name.len() {
        (token, at) = match (tokens.get(token), retry) {
            (Some(Token::Many), _) => *retry.insert((token + 1, at)),
            (Some(Token::One), _) => {
                (token + 1, at + 1 + name[at + 1..].iter().take_while(|own| own.1).count())
            }
            (Some(Token::Exactly(c)), _) if *c == name[at].0 => (token + 1, at + 1),
            (_, Some((token, at))) => *retry.insert((token, at + 1)),
            (_, None) => return false,
        };
    }
    tokens[token..].iter().all(|token| *token == Token::Many)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_matches_with_wildcards_in_any_case() {
        let is_match = |pattern, name: &[u8]| {
            let Ok(Part::Name(tokens)) = part(pattern) else { panic!("{pattern}") };
            matches(&tokens, &folded(name))
        };
        assert!(is_match("*.pem", b".pem") && is_match("*.pem", b"a.pem.PEM"));
        assert!(is_match("*.pem", b"\xff.pem") && is_match("a?c*", b"abc"));
        assert!(is_match("hooks", "hoo\u{212a}\u{17f}".as_bytes()) && is_match(r"\[x]", b"[x]"));
        assert!(
            is_match("config", "con\u{fb01}g".as_bytes()) && is_match("a?", "a\u{df}".as_bytes())
        );
        assert!(!is_match("*.pem", b"a.pem~") && !is_match("a?", b"a") && !is_match(r"\*", b"x"));
    }

    #[test]
    fn a_pattern_covers_what_it_matches_and_all_beneath() {
        let covers =
            |pattern: &str, path: &str| pattern.parse::<Glob>().unwrap().covers(path.as_bytes());
        assert!(covers(".env", "/a/.ENV") && covers("/a/*", "/a/b/c") && covers("**", ""));
        assert!(covers("a/**/c", "/a/c") && covers("a/**/c", "/a/b/b/c") && covers("/", "/x"));
        assert!(!covers("/.env", "/a/.env") && !covers("a/b", "/a") && !covers("a/b", "/a/x/b"));
    }

    #[test]
    fn a_pattern_that_would_not_do_what_it_seems_to_is_refused() {
        for bad in ["", " .env", "!a", "../a", "**.pem", "*.{a,b}", "[ab]", r"a\b", "~/.ssh"] {
            assert!(bad.parse::<Glob>().is_err(), "{bad}");
        }
    }
}
