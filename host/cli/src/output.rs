//! Exit codes, and text that is safe for a terminal.

use std::io::{self, Write};

use casemate_control::terminal::line_end;
use casemate_state::printable;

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

/// Tells the user something, on standard error.
pub fn note(text: &str) {
    let lines: String = text.lines().map(|line| printable(line) + line_end()).collect();
    let _ = io::stderr().write_all(format!("casemate: {lines}").as_bytes());
}

/// Prints one line of a report.
pub fn say(line: &str) -> io::Result<()> {
    writeln!(io::stdout(), "{}", printable(line))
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
