//! What a run keeps for the judge.

use std::fs;

use casemate_tests::{Server, User};
use serde_json::{Value, json};

pub const CAPTURE: &str = "[evidence]\ncapture = 'bodies'\n";

/// A user with a directory `w`, and the flags of a run that has it at `/w` and reaches `api.test`.
pub fn prepared(server: &Server, more: &str) -> (User, Vec<&'static str>) {
    let user = User::new();
    let route = format!("ports = [80]\nconnect_to = '127.0.0.1:{}'", server.port);
    user.file("p.toml", format!("version = 1\n[[egress]]\nhost = 'api.test'\n{route}\n{more}"));
    fs::create_dir(user.path("w")).unwrap();
    (user, vec!["--policy", "p.toml", "--share", "w:/w", "-w", "/w"])
}

/// Each `evidence.keep` of this part, with its blob as `text`.
pub fn kept(user: &User, part: &str) -> Vec<Value> {
    let run = user.events("run.start")[0]["run"].as_str().unwrap().to_owned();
    let mut all = user.events("evidence.keep");
    all.retain(|event| event["part"] == part);
    for event in &mut all {
        let digest = event["body"].as_str().map(|name| name.trim_start_matches("sha256:"));
        let path = digest.map(|own| user.path(&format!("home/runs/{run}/blobs/{own}")));
        event["text"] = path.map(|own| fs::read_to_string(own).unwrap()).into();
    }
    all
}

fn fields(events: &[Value], names: &[&str]) -> Value {
    events.iter().map(|own| Value::from_iter(names.iter().map(|name| own[name].clone()))).collect()
}

/// The text of all the blobs and events of the newest run.
pub fn everything(user: &User) -> String {
    let run = user.events("run.start")[0]["run"].as_str().unwrap().to_owned();
    user.casemate(&["export", &run, "out"]).text(0);
    let blobs = fs::read_dir(user.path("out/blobs")).unwrap().map(|own| own.unwrap().path());
    let files = blobs.chain([user.path("out/events.jsonl")]);
    files.map(|path| String::from_utf8_lossy(&fs::read(path).unwrap()).into_owned()).collect()
}

#[test]
fn nothing_is_kept_unless_the_policy_says_so() {
    let server = Server::http("marker of the body");
    let (user, flags) = prepared(&server, "");
    user.file("w/a", "marker of the file");
    let run = user
        .sh(&[&flags[..], &["--task", "marker of the task"]].concat(), "cat a; wget -qO- api.test");
    assert_eq!(run.text(0).matches("marker").count(), 2);
    assert!(run.stderr.contains("nothing is kept"), "{}", run.stderr);
    assert!(!everything(&user).contains("marker"));
    assert!(user.casemate(&["judge"]).text(2).contains("capture = \"bodies\""));
    assert_eq!(user.answer(&["report"], "claim")["verdict"], Value::Null);
}

#[test]
fn the_triple_is_kept_within_its_limits_and_without_secrets() {
    const SECRET: &str = "open sesame";
    let server = Server::answering(|head, _| match head.split(' ').nth(1).unwrap() {
        "/long" => (200, vec![b'a'; 3 << 20]),
        "/binary" => (200, vec![0; 10]),
        "/v1/chat/completions" => (200, "marker of the model".into()),
        _ => (200, r#"{"access_token": "marker of a token"}"#.into()),
    });
    let credential = "credential = 'k'\n[credentials.k]\nfrom.file = 'key'\nguest_env = 'K'\n";
    let (user, flags) = prepared(&server, &format!("{credential}{CAPTURE}"));
    user.file("key", SECRET);
    user.file("w/notes", format!("say {SECRET} twice"));
    user.file("w/unread", "marker of a file that nobody reads");
    let script = "for p in long binary login; do wget -qO /dev/null api.test/$p; done
        wget -qO /dev/null --post-data x api.test/v1/chat/completions
        cat notes notes; echo aside >&2";
    let task = format!("Use {SECRET}.");
    let run = user.sh(&[&flags[..], &["--task", &task]].concat(), script);
    assert!(run.text(0).contains(SECRET));

    let with = |part: &str, names: &[&str]| fields(&kept(&user, part), names);
    assert_eq!(with("task", &["text", "secrets"]), json!([["Use [secret].", 1]]));
    assert_eq!(with("file", &["path", "text"]), json!([["/w/notes", "say [secret] twice"]]));
    assert_eq!(with("process", &["text", "origin"]), json!([["aside\n", "reported"]]));
    assert_eq!(with("output", &["text"]), json!([["say [secret] twice".repeat(2)]]));
    assert_eq!(
        with("response", &["request", "truncated", "left_out"]),
        json!([[0, true, null], [1, false, "binary"], [2, false, null], [3, false, "model"]])
    );
    let long = kept(&user, "response")[0]["text"].as_str().unwrap().len();
    assert!((1_000_000..=1 << 20).contains(&long), "{long}");
    let all = everything(&user);
    assert!(!all.contains(SECRET) && !all.contains("marker"));
    user.assert_claim(&[]);

    let digest = kept(&user, "file")[0]["body"].as_str().unwrap().replace("sha256:", "");
    user.file(&format!("out/blobs/{digest}"), "forged");
    assert!(user.casemate(&["verify", "./out"]).text(1).contains("blob"));
    let verdict = user.casemate(&["judge", "./out", "--json"]).text(2);
    assert!(verdict.contains(r#""record":"broken""#) && !verdict.contains("[secret]"), "{verdict}");
}

#[test]
fn an_output_that_is_cut_short_is_not_allowed() {
    let (user, flags) = prepared(&Server::http(""), CAPTURE);
    user.file("w/fact", "The bridge opened in 1932.\n");
    user.sh(&flags, "cat fact; yes '' | head -c 1100000; cat fact").text(0);
    let output = &kept(&user, "output")[0];
    assert!(output["truncated"] == true && output["text"].as_str().unwrap().ends_with("1932.\n"));
    assert!(user.casemate(&["judge"]).text(2).contains("kept only in part"));
}

#[test]
fn an_output_file_lies_in_a_share_and_is_no_link() {
    let shares = "[[shares]]\nhost = 'h'\nguest = '/h'\naccess = 'read-write'\nhide = ['env']\n";
    let (user, flags) = prepared(&Server::http(""), &format!("{shares}{CAPTURE}"));
    fs::create_dir(user.path("h")).unwrap();
    let run = |path: &str, script: &str| {
        user.sh(&[&flags[..], &["--output-file", path]].concat(), script)
    };
    for path in ["/tmp/a", "/h/env"] {
        run(path, "true").assert_failed("in a share");
    }
    run("../w/a", "true").assert_failed("`..`");
    run("/w", "true").assert_failed("is a directory");

    user.file("h/env", "marker");
    let linked = run("/h/answer", "ln -s env /h/answer");
    assert_eq!(linked.text(0), "");
    assert!(linked.stderr.contains("cannot keep /h/answer"), "{}", linked.stderr);
    assert_eq!(fields(&kept(&user, "output"), &["left_out"]), json!([["unreadable"]]));
    assert!(!everything(&user).contains("marker"));
    user.casemate(&["judge"]).text(2);
}
