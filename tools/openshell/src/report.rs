//! What is said about a file. None of its text reaches a terminal as it came.

use std::collections::HashSet;
use std::fmt;

use serde::Serialize;

/// The most characters of the file that a message repeats at once.
const QUOTE_LIMIT: usize = 80;

/// A place where the converted policy means something else than the original.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Difference {
    /// The file and line.
    pub place: String,
    /// What differs.
    pub message: String,
}

/// Why a file cannot be converted, and where.
#[derive(Debug, thiserror::Error)]
#[error("{place}: {message}")]
pub struct ImportError {
    place: String,
    message: String,
}

pub(crate) struct Report {
    name: String,
    notes: Vec<(usize, String)>,
    said: HashSet<&'static str>,
    /// The bytes of patterns that the policy still has room for.
    room: usize,
}

impl Report {
    pub(crate) fn new(name: &str) -> Self {
        let room = casemate_policy::FILE_LIMIT;
        Self { name: printable(name), notes: Vec::new(), said: HashSet::new(), room }
    }

    pub(crate) fn note(&mut self, line: usize, message: impl AsRef<str>) {
        self.notes.push((line, printable(message.as_ref())));
    }

    pub(crate) fn drop_allow(&mut self, line: usize, why: &str) {
        self.note(line, format!("the allow is left out: {why}"));
    }

    /// For what holds throughout the file, and is said where it first matters.
    pub(crate) fn note_once(&mut self, line: usize, message: &'static str) {
        if self.said.insert(message) {
            self.note(line, message);
        }
    }

    /// One line of the original can stand for many patterns, so they are counted as they are made.
    pub(crate) fn spend(&mut self, line: usize, bytes: usize) -> Result<(), ImportError> {
        self.room = self.room.checked_sub(bytes).ok_or_else(|| self.too_large(line))?;
        Ok(())
    }

    pub(crate) fn too_large(&self, line: usize) -> ImportError {
        self.error(line, "by here the converted policy exceeds 1 MiB, the most that one may hold")
    }

    pub(crate) fn error(&self, line: usize, message: &str) -> ImportError {
        ImportError { place: format!("{}:{line}", self.name), message: printable(message) }
    }

    pub(crate) fn file_error(&self, message: &str) -> ImportError {
        ImportError { place: self.name.clone(), message: printable(message) }
    }

    pub(crate) fn finish(mut self) -> Vec<Difference> {
        self.notes.sort_by_key(|(line, _)| *line);
        let mut seen = HashSet::new();
        let placed = |(line, message): &(usize, String)| Difference {
            place: format!("{}:{line}", self.name),
            message: message.clone(),
        };
        self.notes.iter().filter(|note| seen.insert(*note)).map(placed).collect()
    }
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.place, self.message)
    }
}

/// The start of some text from the file, in backquotes.
pub(crate) fn quote(text: &str) -> String {
    match text.char_indices().nth(QUOTE_LIMIT) {
        Some((end, _)) => format!("`{}...`", &text[..end]),
        None => format!("`{text}`"),
    }
}

/// On one line, with nothing that a terminal or an editor would act on.
pub(crate) fn printable(text: &str) -> String {
    let mut safe = String::new();
    for c in text.chars() {
        if c == ' ' || c.is_ascii_graphic() || c.is_alphanumeric() {
            safe.push(c);
        } else {
            safe.extend(c.escape_default());
        }
    }
    safe
}
