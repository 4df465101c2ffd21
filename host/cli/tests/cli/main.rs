//! The commands that need no guest.
#![allow(clippy::unwrap_used)]

mod collector;
mod commands;
mod images;
mod sandboxes;

use std::path::Path;
use std::process::Command;

use serde_json::Value;

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures");
const PROGRAM: &str = env!("CARGO_BIN_EXE_casemate");

/// `casemate WORDS`, with `home` as its state, cache and working directory, and nothing on `PATH`.
fn command(home: &Path, words: &str) -> Command {
    let mut command = Command::new(PROGRAM);
    command.args(words.split(' ')).current_dir(home).env_clear().env("PATH", "/nonexistent");
    command.env("CASEMATE_HOME", home).env("CASEMATE_CACHE", home);
    command
}

/// The exit code, stdout and stderr.
fn finish(command: &mut Command) -> (i32, String, String) {
    let output = command.output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (output.status.code().unwrap(), text(output.stdout), text(output.stderr))
}

fn run(home: &Path, words: &str) -> (i32, String, String) {
    finish(&mut command(home, words))
}

/// The `--json` of a command that must succeed.
#[track_caller]
fn json(home: &Path, words: &str) -> Value {
    let (code, stdout, stderr) = run(home, &format!("{words} --json"));
    assert!(code == 0 && !stdout.contains('\x1b'), "{stdout}{stderr}");
    stdout.parse().unwrap()
}

/// A new home. Each pair is a fixture, and the path of its copy there.
fn home_with(fixtures: &[(&str, &str)]) -> tempfile::TempDir {
    let home = tempfile::tempdir().unwrap();
    for (from, to) in fixtures {
        let to = home.path().join(to);
        std::fs::create_dir_all(to.parent().unwrap()).unwrap();
        let status = Command::new("cp").args(["-rT", from]).arg(to).current_dir(FIXTURES).status();
        assert!(status.unwrap().success());
    }
    home
}
