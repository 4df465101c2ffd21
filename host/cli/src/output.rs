//! Exit codes, and text that is safe for a terminal.

use std::io::{self, Write};

use casemate_control::terminal::line_end;
use casemate_state::printable;
use serde_json::{Value, json};

/// The answer of a command that checks something.
pub const YES: u8 = 0;
/// The check failed.
pub const NO: u8 = 1;
/// The check could not be made.
pub const CANNOT_TELL: u8 = 2;

/// Prints an error, unless it only says that the reader of stdout has left.
pub fn report_error(error: &anyhow::Error) {
    // With no context around it, it comes from printing.
    let reader_left = error
        .chain()
        .next()
        .and_then(|error| error.downcast_ref::<io::Error>())
        .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe);
    if !reader_left {
        note(&format!("{error:#}"));
    }
}

/// Tells the user something, on stderr.
pub fn note(text: &str) {
    let lines: String = text.lines().map(|line| printable(line) + line_end()).collect();
    let _ = io::stderr().write_all(format!("casemate: {lines}").as_bytes());
}

/// Prints one line of a report.
pub fn say(line: &str) -> io::Result<()> {
    writeln!(io::stdout(), "{}", printable(line))
}

/// Prints a command's result: `json` for `--json`, and otherwise each line of `text`.
pub fn say_result(is_json: bool, json: &Value, text: &str) -> io::Result<()> {
    if is_json { say_json(&json.to_string()) } else { text.lines().try_for_each(say) }
}

/// Removes each name, and prints what `remove` gives for it. As in Docker, a failure stops no other.
pub fn remove_each(
    names: &[String],
    is_json: bool,
    remove: impl Fn(&str) -> anyhow::Result<String>,
) -> anyhow::Result<u8> {
    let attempt = |name: &String| remove(name).inspect_err(report_error).ok();
    let removed = Vec::from_iter(names.iter().filter_map(attempt));
    say_result(is_json, &json!({ "removed": removed }), &removed.join("\n"))?;
    Ok(if removed.len() == names.len() { YES } else { CANNOT_TELL })
}

/// Prints a report as one line of JSON, with nothing in it that a terminal would act on.
pub fn say_json(json: &str) -> io::Result<()> {
    let mut line = String::with_capacity(json.len());
    for c in json.chars() {
        if c.is_ascii() && !c.is_control() {
            line.push(c);
        } else {
            line.extend(c.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")));
        }
    }
    writeln!(io::stdout(), "{line}")
}
