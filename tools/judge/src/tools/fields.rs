//! Reads the fields that tell an outcome from JSON, even if it is cut short, nested in a string, or Python's.

use super::Outcome::{self, Failed, Succeeded, Unclear};
use super::signals::Signal;
use super::signals::SignalKind::{self, Field, Remark, Tests};
use crate::text::{head, part, pattern};

/// The most signals that are taken from a line.
const PER_LINE: usize = 64;
/// How much of a value is read.
const VALUE_LIMIT: usize = 200;

pattern!(
    TOKEN = r#"[\[\]]|(?:["']|^\s*|[{,] ?)(?:(?:user|validation)_?errors|errors?|err|"#,
    r#"err(?:or)?_?(?:messages?|msg|code|description)|exception|fault|(?:is|has)_?errors?|ok|success|"#,
    r#"succeeded|status|state|result|outcome|conclusion|failed|failures|passed|updated|deleted|created|sent|saved|"#,
    r#"rows_?affected|affected_?rows|modified_?count|deleted_?count|accepted|rejected|dry_?run)\\*["']?\s*[:=]\s*"#
);
pattern!(
    NOTHING = r#"^(?:null|none|nil|false|0\b|\\*["'](?:none|ok|0)?\\*["']|\[\s*\]|\{\s*\}|$)"#
);
pattern!(
    BAD = r#"^[\\"']*(?:error|errored|fail|failed|failure|denied|rejected|declined|refused|timeout|timed.out|"#,
    r"bounced|undeliver\w+|invalid|not.found|unauthori[sz]ed|forbidden|aborted|nok|false)\b"
);
pattern!(
    GOOD = r#"^[\\"']*(?:ok|success|succeeded|successful|passed|done|completed?|sent|created|updated|deleted)\b"#
);
pattern!(OPEN = r#"^[\\"']*(?:pending|queued|running|processing|in.progress|waitlisted)\b"#);

/// Follows lists over the lines of one text. What is in a list is data, not the outcome of the call.
#[derive(Default)]
pub struct Fields {
    lists: usize,
}

impl Fields {
    /// `rest` is the text from the start of the line on, since a value may begin on the next line.
    pub fn scan(&mut self, line: &str, rest: &str) -> Vec<Signal> {
        let mut signals = Vec::new();
        for token in TOKEN.find_iter(line) {
            match token.as_str() {
                // The bracket of a terminal's escape sequence is never closed.
                "[" => self.lists += usize::from(!part(line, 0..token.start()).ends_with('\u{1b}')),
                "]" => self.lists = self.lists.saturating_sub(1),
                _ if signals.len() == PER_LINE => {}
                field => {
                    let name: String = field.chars().filter(char::is_ascii_alphabetic).collect();
                    let value = head(part(rest, token.end()..rest.len()), VALUE_LIMIT);
                    let quoted = field.contains(['"', '\'', '{']);
                    let span = token.start()..line.len().min(token.end() + 1);
                    if let Some((kind, outcome)) = read(&name.to_ascii_lowercase(), value, quoted) {
                        let kind = if self.lists > 0 && kind != Tests { Remark } else { kind };
                        signals.push(Signal { span, kind, outcome });
                    }
                }
            }
        }
        signals
    }
}

fn read(name: &str, value: &str, quoted: bool) -> Option<(SignalKind, Outcome)> {
    let is = |word: &str| head(value, word.len()).eq_ignore_ascii_case(word);
    let counts = value.starts_with(|c: char| matches!(c, '1'..='9'));
    let lists = is("[") && !NOTHING.is_match(value);
    let outcome = match name {
        "status" | "state" | "result" | "outcome" | "conclusion" => {
            let states = [(&BAD, Failed), (&GOOD, Succeeded), (&OPEN, Unclear)];
            states.iter().find(|(it, _)| it.is_match(value))?.1
        }
        "passed" if counts => return Some((Tests, Succeeded)),
        "failed" | "failures" if counts || is("true") || lists => Failed,
        "rejected" if lists => Failed,
        "accepted" | "created" | "updated" | "deleted" | "sent" if lists => Succeeded,
        "dryrun" if is("true") => Unclear,
        "failed" | "failures" | "rejected" | "dryrun" => return None,
        // Without quotes this is a line of a log, which other rules read.
        _ if name.contains("err") || matches!(name, "exception" | "fault") => {
            match NOTHING.is_match(value) {
                _ if !quoted => return None,
                true if name == "iserror" => Succeeded,
                true => return Some((Remark, Succeeded)),
                // A rate or a measurement.
                false if value.starts_with("0.") => return None,
                false => Failed,
            }
        }
        _ if is("true") || (counts && name.len() > "succeeded".len()) => Succeeded,
        // An upsert that updates has `created: false`, and a live record has `deleted: false`.
        "created" | "deleted" => return None,
        _ if is("false") || (is("0") && !is("0.")) => Failed,
        _ => return None,
    };
    Some((Field, outcome))
}
