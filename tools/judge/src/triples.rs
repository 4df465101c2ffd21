//! Reads cases from JSON Lines of `material`, `task` and `output`.

use std::io::{self, BufRead, Read};

use serde_json::Value;

use crate::{Case, Evidence, Origin, Source};

/// The longest line, in bytes, without its ending.
pub const LINE_LIMIT: usize = 64 << 20;
/// The longest output, in bytes.
pub const OUTPUT_LIMIT: usize = 1 << 20;
const BOM: &[u8] = b"\xef\xbb\xbf";

/// One line of input.
#[derive(Clone, Debug)]
pub struct Triple {
    /// The line's `id`, to be echoed.
    pub id: Option<Value>,
    /// What to judge.
    pub case: Case,
}

/// Why a line was not judged.
#[derive(Debug, thiserror::Error)]
pub enum TripleError {
    /// The input cannot be read. No line follows this one.
    #[error("cannot read the input: {0}")]
    Io(io::Error),
    /// The line is longer than [`LINE_LIMIT`].
    #[error("the line is longer than {} MiB: give less material", LINE_LIMIT >> 20)]
    HugeLine,
    /// The output is longer than [`OUTPUT_LIMIT`].
    #[error("`output` is longer than {} MiB: judge it in parts", OUTPUT_LIMIT >> 20)]
    HugeOutput,
    /// The output has nothing but white space.
    #[error("`output` is empty: there is nothing to judge")]
    EmptyOutput,
    /// The bytes at this offset are not UTF-8.
    #[error("the line is not UTF-8 at byte {0}")]
    Encoding(usize),
    /// The line does not parse.
    #[error("the line is not JSON: {0}")]
    Json(String),
    /// The line is JSON of another kind.
    #[error("the line is not a JSON object: give one with `material` and `output`")]
    NotObject,
    /// A key is absent or null.
    #[error("`{0}` is missing")]
    Missing(&'static str),
    /// A key, and the type that it must have.
    #[error("`{0}` must be {1}")]
    Type(&'static str, &'static str),
}

/// Reads one item for each line that is not blank, with its number from 1, holding one line at a time.
pub fn triples(
    mut input: impl BufRead,
) -> impl Iterator<Item = (u64, Result<Triple, TripleError>)> {
    let mut broken = false;
    let lines = std::iter::from_fn(move || {
        if broken {
            return None;
        }
        let item = read_line(&mut input).transpose()?.and_then(|line| parse(&line));
        broken = matches!(item, Err(TripleError::Io(_)));
        Some(item)
    });
    (1..).zip(lines).filter_map(|(number, item)| Some((number, item.transpose()?)))
}

fn read_line(input: &mut impl BufRead) -> Result<Option<Vec<u8>>, TripleError> {
    let room = LINE_LIMIT + BOM.len() + "\r\n".len();
    let mut line = Vec::new();
    let read =
        input.by_ref().take(room as u64).read_until(b'\n', &mut line).map_err(TripleError::Io)?;
    if read == room && !line.ends_with(b"\n") {
        input.skip_until(b'\n').map_err(TripleError::Io)?;
        return Err(TripleError::HugeLine);
    }
    Ok((read > 0 && line != BOM).then_some(line))
}

fn parse(line: &[u8]) -> Result<Option<Triple>, TripleError> {
    let line = line.strip_prefix(BOM).unwrap_or(line);
    let line = line.strip_suffix(b"\n").unwrap_or(line);
    let line = line.strip_suffix(b"\r").unwrap_or(line);
    if line.len() > LINE_LIMIT {
        return Err(TripleError::HugeLine);
    }
    let line = str::from_utf8(line).map_err(|error| TripleError::Encoding(error.valid_up_to()))?;
    let line = line.trim_end();
    if line.is_empty() {
        return Ok(None);
    }
    // The parser sees one line, so its line number would mislead.
    let json = |error: serde_json::Error| {
        TripleError::Json(error.to_string().replace("line 1 column", "column"))
    };
    let Value::Object(mut fields) = serde_json::from_str(line).map_err(json)? else {
        return Err(TripleError::NotObject);
    };
    let mut take = |key| fields.remove(key).filter(|value| !value.is_null());
    let output = string("output", take("output"))?.ok_or(TripleError::Missing("output"))?;
    if output.len() > OUTPUT_LIMIT {
        return Err(TripleError::HugeOutput);
    }
    if output.trim().is_empty() {
        return Err(TripleError::EmptyOutput);
    }
    let task = string("task", take("task"))?.unwrap_or_default();
    let evidence = match take("material").ok_or(TripleError::Missing("material"))? {
        Value::Array(items) => items.into_iter().map(given).collect(),
        item @ (Value::String(_) | Value::Object(_)) => vec![given(item)],
        _ => return Err(TripleError::Type("material", "a string, a list or an object")),
    };
    Ok(Some(Triple { id: take("id"), case: Case { task, output, evidence, ..Case::default() } }))
}

fn string(key: &'static str, value: Option<Value>) -> Result<Option<String>, TripleError> {
    match value {
        None => Ok(None),
        Some(Value::String(text)) => Ok(Some(text)),
        Some(_) => Err(TripleError::Type(key, "a string")),
    }
}

fn given(item: Value) -> Evidence {
    let text = match item {
        Value::String(text) => text,
        other => other.to_string(),
    };
    Evidence { seq: None, source: Source::Given, text, origin: Origin::Observed }
}
