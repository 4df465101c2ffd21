//! The `casemate` command: arguments in, text out.
#![forbid(unsafe_code)]

mod doctor;
mod events;
mod policy;
mod record;
mod run;
mod units;

use std::io::{self, Write};
use std::process::ExitCode;

use casemate_runtime::{Home, printable};
use clap::{Parser, Subcommand};

/// Casemate's own failure, as `docker run` has it.
const FAILED: u8 = 125;
/// The answers of a command that checks something.
const YES: u8 = 0;
const NO: u8 = 1;
const CANNOT_TELL: u8 = 2;

/// Runs untrusted agents in microVMs, and keeps a record that they cannot touch
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a command in a new sandbox
    Run(run::Args),
    /// Show what happened in a run
    Events(events::Args),
    /// Check that a record is whole: exit 0 if so, 1 if not, 2 if that cannot be told
    Verify(record::VerifyArgs),
    /// Copy a run's record into a folder that verifies anywhere
    Export(record::ExportArgs),
    /// Work with policy files
    #[command(subcommand)]
    Policy(policy::Command),
    /// Show what works on this host, and how to mend what does not
    Doctor(doctor::Args),
}

fn main() -> ExitCode {
    // A mistake in `run`'s flags must not look like the command's own exit code.
    let is_run = std::env::args_os().nth(1).is_some_and(|name| name == "run");
    let failure = if is_run { FAILED } else { CANNOT_TELL };
    let command = match Cli::try_parse() {
        Ok(cli) => cli.command,
        Err(error) => {
            let _ = error.print();
            return if error.use_stderr() { failure } else { YES }.into();
        }
    };
    let result = Home::from_env(note).and_then(|home| match command {
        Command::Run(args) => run::run(&home, args),
        Command::Events(args) => events::show(&home, &args),
        Command::Verify(args) => record::verify(&home, &args),
        Command::Export(args) => record::export(&home, &args),
        Command::Policy(command) => policy::run(&command),
        Command::Doctor(args) => doctor::run(&home, &args),
    });
    ExitCode::from(result.unwrap_or_else(|error| {
        let reader_left = error
            .downcast_ref::<io::Error>()
            .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe);
        if is_run || !reader_left {
            note(&format!("{error:#}"));
        }
        failure
    }))
}

/// Tells the user something, on standard error.
fn note(text: &str) {
    let lines: Vec<_> = text.lines().map(printable).collect();
    let _ = io::stderr().write_all(format!("casemate: {}\n", lines.join("\n")).as_bytes());
}

/// Prints one line of a report.
fn say(line: &str) -> io::Result<()> {
    writeln!(io::stdout(), "{}", printable(line))
}

/// Prints a report as one line of JSON, with nothing in it that a terminal would act on.
fn say_json(json: &str) -> io::Result<()> {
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
