//! A collector's stored directory, and what it takes from clients.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};

use serde_json::Value;

use crate::{command, home_with, json, run};

const RUN: &str = "58f0374517078d6e";
const KEY: &str = "casemate-collector+35ffbe6d+BPbjmQ1obcXhan+44FP2KCLDI+7vZh+OKzEXUSMZcn+d";

struct Killed(Child);

impl Drop for Killed {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// A home with the fixture's run as its own, and the collector's directory as `store`.
fn home() -> tempfile::TempDir {
    let key = ("home-v1/signing.key", "signing.key");
    home_with(&[("collector-v1", "store"), ("collector-v1/runs", "runs"), key])
}

#[test]
fn a_version_1_directory_keeps_its_key_its_token_its_run_and_that_runs_claim() {
    let home = home();
    let home = home.path();
    let report = json(home, &format!("report store/runs/{RUN} --witness {KEY}"));
    assert_eq!([&report["claim"], &report["witness"]["status"]], ["narrowed", "witnessed"]);
    assert_eq!(report["faults"].as_array().unwrap().len(), 1);
    assert_eq!(report["findings"][0]["place"], "vault.test");

    let mut collect = command(home, "collect store --json --listen 127.0.0.1:0 --retention 999y");
    let mut collector = Killed(collect.stdout(Stdio::piped()).spawn().unwrap());
    let about = BufReader::new(collector.0.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    let about: Value = serde_json::from_str(&about).unwrap();
    let files = "token.file = 'store/tokens'\nca = 'store/tls.pem'";
    let policy =
        format!("version = 1\n[collector]\nurl = {}\nkey = '{KEY}'\n{files}", about["url"]);
    fs::write(home.join("p.toml"), policy).unwrap();
    let delivered = json(home, &format!("deliver {RUN} --policy p.toml"));
    let events = fs::read_to_string(home.join("runs").join(RUN).join("events.jsonl")).unwrap();
    assert_eq!(delivered["events"], events.lines().count());

    let (_, _, second) = run(home, "collect store --listen 127.0.0.1:0");
    assert!(second.contains("another collector is using it"));
}

#[test]
fn a_bad_file_of_tokens_is_named_and_is_not_quoted() {
    let home = home();
    for (tokens, expected) in
        [("# none\r\n\r\n", "holds no token"), ("\u{feff}\nhunter2\n", "tokens:2: a token is")]
    {
        fs::write(home.path().join("store/tokens"), tokens).unwrap();
        let (code, _, said) = run(home.path(), "collect store --listen 127.0.0.1:0");
        assert!(code == 2 && said.contains(expected) && !said.contains("hunter2"), "{said}");
    }
}
