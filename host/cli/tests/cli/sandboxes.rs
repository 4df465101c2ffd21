//! What is stored of sandboxes, and the commands' help.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};

use crate::{FIXTURES, PROGRAM, home_with, json, run};

const ID: &str = "0effd6381838a0a3";

fn listed(home: &Path) -> Value {
    json(home, "ps --all")[0].take()
}

/// A home with the fixtures as its one run, and that run's directory.
fn stored() -> (tempfile::TempDir, PathBuf) {
    let run = &*format!("runs/{ID}");
    let key = ("home-v1/signing.key", "signing.key");
    let home = home_with(&[("record-v1", run), ("sandbox-v1", run), key]);
    let run = home.path().join(run);
    (home, run)
}

#[test]
fn the_version_1_state_and_output_still_open() {
    let (home, _) = stored();
    let sandbox = listed(home.path());
    assert_eq!((&sandbox["state"], &sandbox["exit_code"]), (&json!("exited"), &json!(3)));
    assert_eq!(sandbox["published"], json!([{ "address": "127.0.0.1:18099", "port": 80 }]));
    assert_eq!(run(home.path(), &format!("logs {ID}")), (0, "out\n".into(), "err\n".into()));
    let lines = run(home.path(), &format!("logs {ID} --json --tail 1")).1;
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

        assert_eq!(json(home.path(), &format!("verify {ID}"))["status"], "whole");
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
        let (code, help, _) = run(FIXTURES.as_ref(), format!("{command} --help").trim());
        assert_eq!(code, 0);
        let listed = help.lines().skip_while(|line| *line != "Commands:").skip(1);
        let inner: Vec<_> = listed.map_while(|line| line.split_whitespace().next()).collect();
        let examples = help.split_once("\nExample").unwrap_or_default().1;
        assert!(!inner.is_empty() || examples.contains(&format!("casemate{command}")), "{command}");
        let inner = inner.iter().filter(|name| **name != "help");
        commands.extend(inner.map(|name| format!("{command} {name}")));
    }
}
