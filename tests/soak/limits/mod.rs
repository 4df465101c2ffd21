//! Each stated limit at its edge, one past it, and at ten times. See docs/reference/limits.md.
//!
//! What is expected comes from the docs, and not from the product's constants.

mod commands;
mod http;
mod images;
mod judge;
mod network;
mod record;
mod settings;
mod shares;

use std::time::{Duration, Instant};

use casemate_tests::{Finished, Running, Server, User, setting};

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;
/// The outcome of a command that exited 0.
const WORKS: &str = "exit 0";

/// A size to try, and what its outcome must hold.
type Case = (u64, &'static str);

/// The limit itself, one more, and ten times as much.
fn around(limit: u64, within: &'static str, beyond: &'static str) -> Vec<Case> {
    vec![(limit, within), (limit + 1, beyond), (10 * limit, beyond)]
}

/// What happened, in words, and how long that took.
type Outcome = (String, Duration);

fn timed(attempt: impl FnOnce() -> String) -> Outcome {
    let began = Instant::now();
    (attempt(), began.elapsed())
}

/// A command's exit code and all that it said.
fn ending(finished: Finished) -> String {
    let Finished { code, stdout, stderr } = finished;
    format!("exit {}: {stderr}{}", code.unwrap_or(-1), String::from_utf8_lossy(&stdout))
}

fn casemate(user: &User, args: &[&str]) -> Outcome {
    timed(|| ending(user.casemate(args)))
}

fn filler(length: u64) -> String {
    "a".repeat(usize::try_from(length).unwrap())
}

/// JSON or TOML, with spaces after it.
fn padded(text: &str, length: u64) -> String {
    text.to_owned() + &" ".repeat(usize::try_from(length).unwrap() - text.len())
}

/// A rule that sends `NAME.test:80` to this server.
fn rule(name: &str, server: &Server) -> String {
    let route = format!("ports = [80]\nconnect_to = '127.0.0.1:{}'", server.port);
    format!("[[egress]]\nhost = '{name}.test'\n{route}\n")
}

/// Starts the sandbox `box` with Python and this policy.
fn start_python(user: &User, policy: &str) {
    user.file("p.toml", format!("version = 1\n{policy}"));
    user.start_sandbox(&["--policy", "p.toml", "--image", &setting("CASEMATE_TEST_IMAGE")]);
}

/// `box` still runs a command, stops, and leaves a record that verifies.
fn assert_unharmed(user: &User) {
    assert_eq!(user.exec(&[], "echo well").text(0), "well\n");
    user.casemate(&["stop", "--time", "1s", "box"]).text(0);
    user.casemate(&["verify", "box"]).text(0);
}

/// Prints each outcome. It fails the test when it is dropped, so that one wrong limit hides no other.
#[derive(Default)]
struct Trials {
    wrong: Vec<String>,
}

impl Trials {
    fn on_host(&mut self, limit: &str, cases: Vec<Case>, mut attempt: impl FnMut(u64) -> Outcome) {
        for case in cases {
            self.note(limit, case, attempt(case.0));
        }
    }

    /// Each limit is a function of `script`, which `box` calls with each size.
    fn in_guest(&mut self, user: &User, script: &str, table: &[(&str, Vec<Case>)]) {
        let cases = table.iter().flat_map(|(name, cases)| cases.iter().map(move |own| (name, own)));
        let calls = Vec::from_iter(cases.clone().map(|(name, (size, _))| format!("{name}:{size}")));
        let program = format!("{}\n{script}\nmain()", include_str!("guest/trials.py"));
        let mut command = user.command(&["exec", "box", "--", "python3", "-c", &program]);
        let lines = Running::start(command.args(&calls)).finish().text(0);
        assert_eq!(lines.lines().count(), calls.len(), "{lines}");
        for ((name, case), line) in cases.zip(lines.lines()) {
            let (seconds, text) = line.split_once(' ').unwrap();
            self.note(
                name,
                *case,
                (text.into(), Duration::from_secs_f64(seconds.parse().unwrap())),
            );
        }
    }

    fn note(&mut self, limit: &str, (size, expected): Case, (text, took): Outcome) {
        let words = Vec::from_iter(text.split_whitespace().map(|word| format!("{word:.60}")));
        let line =
            format!("{limit}, {size}: {:.2} s, {:.300}", took.as_secs_f64(), words.join(" "));
        println!("{line}");
        if !text.contains(expected) {
            self.wrong.push(format!("{line}\n    expected: {expected}"));
        }
    }
}

impl Drop for Trials {
    fn drop(&mut self) {
        assert!(self.wrong.is_empty() || std::thread::panicking(), "{}", self.wrong.join("\n"));
    }
}
