//! What is stored of sandboxes, and the commands' help. No guest is needed.
#![allow(clippy::unwrap_used)]

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures");
const PROGRAM: &str = env!("CARGO_BIN_EXE_casemate");
const ID: &str = "0effd6381838a0a3";

/// Standard output and error of a command that must succeed.
#[track_caller]
fn casemate(home: &Path, args: &[&str]) -> [String; 2] {
    let output = Command::new(PROGRAM).args(args).env("CASEMATE_HOME", home).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap())
}

fn listed(home: &Path) -> Value {
    serde_json::from_str::<Value>(&casemate(home, &["ps", "--all", "--json"])[0]).unwrap()[0].take()
}

/// A home with the fixtures as its one run, and that run's directory.
fn stored() -> (tempfile::TempDir, PathBuf) {
    let home = tempfile::tempdir().unwrap();
    let fixtures = Path::new(FIXTURES);
    let run = home.path().join("runs").join(ID);
    casemate_record::export(&fixtures.join("record-v1"), &run).unwrap();
    fs::create_dir(run.join("output")).unwrap();
    for file in ["sandbox.json", "output/0"] {
        fs::copy(fixtures.join("sandbox-v1").join(file), run.join(file)).unwrap();
    }
    fs::copy(fixtures.join("home-v1/signing.key"), home.path().join("signing.key")).unwrap();
    (home, run)
}

#[test]
fn the_version_1_state_and_output_still_open() {
    let (home, _) = stored();
    let sandbox = listed(home.path());
    assert_eq!((&sandbox["state"], &sandbox["exit_code"]), (&json!("exited"), &json!(3)));
    assert_eq!(sandbox["published"], json!([{ "address": "127.0.0.1:18099", "port": 80 }]));
    assert_eq!(casemate(home.path(), &["logs", ID]), ["out\n", "err\n"]);
    let lines = &casemate(home.path(), &["logs", ID, "--json", "--tail", "1"])[0];
    assert_eq!(lines, "{\"stream\":\"stderr\",\"text\":\"err\\n\"}\n");
}

#[test]
fn after_a_power_cut_a_sandbox_is_dead_and_its_record_is_kept() {
    let whole = fs::read_to_string(Path::new(FIXTURES).join("sandbox-v1/sandbox.json")).unwrap();
    for state in [&whole.replace("\"exited\"", "\"running\""), &whole[..20], ""] {
        let (home, run) = stored();
        fs::write(run.join("sandbox.json"), state).unwrap();
        fs::write(run.join("control"), "").unwrap();
        fs::create_dir(home.path().join("live")).unwrap();
        fs::write(home.path().join("live").join(ID), "").unwrap();

        assert!(casemate(home.path(), &["verify", ID])[0].starts_with("whole"));
        assert!(!run.join("control").exists() && !home.path().join("live").join(ID).exists());
        assert_eq!(listed(home.path())["state"], "dead");
    }
}

#[test]
fn the_state_of_a_later_version_is_not_written_over() {
    const LATER: &str = r#"{"version": 2}"#;
    let (home, run) = stored();
    fs::write(run.join("sandbox.json"), LATER).unwrap();
    fs::create_dir(home.path().join("live")).unwrap();
    fs::write(home.path().join("live").join(ID), "").unwrap();

    assert_eq!(listed(home.path())["id"], ID);
    assert_eq!(fs::read_to_string(run.join("sandbox.json")).unwrap(), LATER);
    assert!(home.path().join("live").join(ID).exists());
}

#[test]
fn bash_completes_commands_and_flags() {
    let script = r#"eval "$("$0" completions bash)"
        ask() { COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1)); _casemate casemate "${@: -1}" "${@: -2:1}"; echo $COMPREPLY; }
        ask casemate exe; ask casemate run --pub; ask casemate image imp"#;
    let output = Command::new("bash").args(["-c", script, PROGRAM]).output().unwrap();
    assert_eq!(String::from_utf8(output.stdout).unwrap(), "exec\n--publish\nimport\n");
}

#[test]
fn every_commands_help_has_an_example_of_it() {
    let mut commands = vec![String::new()];
    while let Some(command) = commands.pop() {
        let args: Vec<_> = command.split_whitespace().chain(["--help"]).collect();
        let [help, _] = casemate("/nonexistent".as_ref(), &args);
        let listed = help.lines().skip_while(|line| *line != "Commands:").skip(1);
        let inner: Vec<_> = listed.map_while(|line| line.split_whitespace().next()).collect();
        let examples = help.split_once("\nExample").unwrap_or_default().1;
        assert!(!inner.is_empty() || examples.contains(&format!("casemate{command}")), "{command}");
        commands.extend(
            inner.iter().filter(|name| **name != "help").map(|name| format!("{command} {name}")),
        );
    }
}
