//! Takes secrets out of what is kept.
//!
//! The jailed parser finds what looks like a secret, and answers with offsets alone. The run's own
//! secrets are searched for here, as fixed strings, so that the parser never holds them.

use std::io::Write;
use std::ops::Range;
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bstr::ByteSlice;
use casemate_protocol::redaction::{SecretSpans, TextLength};

use crate::jails::Jails;
use crate::lock;
use crate::parser::Parser;
use crate::secrets::Secrets;

const MASK: &[u8] = b"[secret]";
/// What stands for the part of a transcript that was dropped.
const GAP: &[u8] = b"\n[...]\n";
/// How long the parser may stall over one text. Its patterns take linear time.
const TIMEOUT: Duration = Duration::from_secs(120);

pub(super) struct Redactor {
    secrets: Secrets,
    /// `None` once it has failed or been stopped. Nothing is redacted, and so kept, after that.
    parser: Mutex<Option<Parser>>,
}

/// The ends at which a text has been cut out of a longer one.
#[derive(Clone, Copy)]
struct Cuts {
    start: bool,
    end: bool,
}

impl Redactor {
    /// It redacts nothing until it has been started.
    pub(super) fn new(secrets: Secrets) -> Self {
        Self { secrets, parser: Mutex::default() }
    }

    pub(super) fn start(&self, jails: &Jails) -> Result<()> {
        let parser =
            Parser::secrets(jails).context("cannot start the parser that redacts evidence")?;
        parser.socket.set_read_timeout(Some(TIMEOUT))?;
        parser.socket.set_write_timeout(Some(TIMEOUT))?;
        *lock(&self.parser) = Some(parser);
        Ok(())
    }

    /// Joins `pieces`, with a mask for each secret, and counts those. There are gaps between the
    /// pieces, and one after them if `is_cut`. `None` if the parser has failed.
    pub(super) fn redact(&self, pieces: &[Vec<u8>], is_cut: bool) -> Option<(Vec<u8>, usize)> {
        let known = self.secrets.forms();
        let mut redacted = Vec::new();
        let mut secrets = 0;
        for (index, piece) in pieces.iter().enumerate() {
            let cuts = Cuts { start: index > 0, end: is_cut || index + 1 < pieces.len() };
            let (text, count) = mask(piece, self.find(piece)?, &known, cuts);
            redacted.push(text);
            secrets += count;
        }
        Some((redacted.join(GAP), secrets))
    }

    /// Fails if the parser has.
    pub(super) fn check(&self) -> Result<()> {
        ensure!(
            lock(&self.parser).is_some(),
            "the parser that redacts evidence has failed, so some evidence was not kept"
        );
        Ok(())
    }

    pub(super) fn stop(&self) {
        *lock(&self.parser) = None;
    }

    fn find(&self, text: &[u8]) -> Option<Vec<Range<usize>>> {
        let mut running = lock(&self.parser);
        let parser = running.take()?;
        // The monitor does not watch this jail, so it is checked before each use.
        parser.process.check_controls().ok()?;
        parser.send(&TextLength(text.len())).ok()?;
        (&parser.socket).write_all(text).ok()?;
        let SecretSpans(spans) = parser.receive().ok()?;
        if spans.iter().any(|span| text.get(span.clone()).is_none_or(<[u8]>::is_empty)) {
            return None;
        }
        *running = Some(parser);
        Some(spans)
    }
}

/// `text` with a mask for each of `spans` and each of `known`, and how many. At a cut, as much goes
/// as could be a part of one of `known`.
fn mask(
    text: &[u8],
    mut spans: Vec<Range<usize>>,
    known: &[String],
    cuts: Cuts,
) -> (Vec<u8>, usize) {
    for form in known {
        spans.extend(text.find_iter(form).map(|at| at..at + form.len()));
    }
    spans.sort_unstable_by_key(|span| (span.start, span.end));
    let margin = known.iter().map(String::len).max().unwrap_or_default().min(text.len());
    let end = if cuts.end { text.len() - margin } else { text.len() };
    let mut clean = Vec::new();
    let mut done = if cuts.start { margin } else { 0 };
    let mut count = 0;
    for span in spans.into_iter().filter(|span| span.start < end) {
        if span.start >= done {
            clean.extend([&text[done..span.start], MASK].concat());
            count += 1;
        }
        done = done.max(span.end);
    }
    clean.extend(text.get(done..end).unwrap_or_default());
    (clean, count)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn masked(text: &str, spans: &[Range<usize>], cuts: Cuts) -> String {
        let (text, _) = mask(text.as_bytes(), spans.into(), &["open sesame".into()], cuts);
        String::from_utf8(text).unwrap()
    }

    #[test]
    fn secrets_go_and_the_rest_stays() {
        let whole = Cuts { start: false, end: false };
        assert_eq!(masked("say open sesame, open sesame", &[], whole), "say [secret], [secret]");
        assert_eq!(masked("say open sesame now", &[9..19, 0..1], whole), "[secret]ay [secret]");
    }

    #[test]
    fn no_part_of_a_secret_is_left_at_a_cut() {
        let cut = |text, start, end| masked(text, &[], Cuts { start, end });
        assert_eq!(cut("and then say open sesam", false, true), "and then say");
        assert_eq!(cut("pen sesame is the word", true, false), "is the word");
        assert_eq!(cut("pen", true, true), "");
    }
}
