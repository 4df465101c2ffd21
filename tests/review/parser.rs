//! The jail in which redaction and the judge read a guest's text.

use std::fs;
use std::io::Write;

use casemate_jailer::Stat;
use casemate_tests::{Server, User, eventually, send};
use rustix::process::Signal;
use serde_json::json;

use crate::capture::{CAPTURE, everything, kept, prepared};

/// By what the kernel says of it, and not what the jailer does.
fn assert_jailed(pid: i32) {
    let path = |name: &str| format!("/proc/{pid}/{name}");
    for kind in ["cgroup", "ipc", "mnt", "net", "pid", "user", "uts"] {
        let ours = fs::read_link(format!("/proc/self/ns/{kind}")).unwrap();
        assert_ne!(fs::read_link(path(&format!("ns/{kind}"))).unwrap(), ours);
    }
    let status = fs::read_to_string(path("status")).unwrap();
    for line in ["NoNewPrivs:\t1", "Seccomp:\t2", "CapEff:\t0000000000000000"] {
        assert!(status.lines().any(|own| own == line), "{status}");
    }
    assert_eq!(fs::read_dir(path("root")).unwrap().count(), 0);
    assert_eq!(fs::read_dir(path("fd")).unwrap().count(), 3);
    assert_eq!(fs::read(path("environ")).unwrap(), b"");
}

fn kill(pid: i32) {
    send(pid, Signal::KILL);
    eventually(|| Stat::of(pid.unsigned_abs()).unwrap().is_none_or(Stat::is_ending));
}

/// The child of `parent` that has become the parser.
fn parser_of(parent: u32) -> Option<i32> {
    let children = fs::read_to_string(format!("/proc/{parent}/task/{parent}/children")).unwrap();
    let pid = children.trim().parse().ok()?;
    let arguments = fs::read_to_string(format!("/proc/{pid}/cmdline")).ok()?;
    arguments.contains("casemate-parser").then_some(pid)
}

#[test]
fn the_judge_runs_in_a_jail_and_nothing_is_allowed_once_that_has_died() {
    let user = User::new();
    let mut command = user.command(&["judge", "--triples", "-"]);
    let mut judge = command.env("CASEMATE_JUDGE_KEY", "k-1").spawn().unwrap();
    eventually(|| parser_of(judge.id()).is_some());
    let parser = parser_of(judge.id()).unwrap();
    assert_jailed(parser);
    kill(parser);
    let triple = json!({"material": "The bridge is open.", "output": "The bridge is open."});
    writeln!(judge.stdin.take().unwrap(), "{triple}").unwrap();
    let output = judge.wait_with_output().unwrap();
    assert_eq!((output.status.code(), &output.stdout[..]), (Some(2), &b""[..]));
    assert!(String::from_utf8_lossy(&output.stderr).contains("the judge's process failed"));
}

#[test]
fn redaction_runs_in_a_jail_and_nothing_is_kept_once_that_has_died() {
    let (user, flags) = prepared(&Server::http(""), CAPTURE);
    let script = "touch up; until [ -e go ]; do sleep 0.1; done; echo token=$((6000000 + 54321))";
    let run = user.start(&flags, script);
    eventually(|| user.path("w/up").exists());
    let (role, parser) = user.jails().remove(0);
    assert_eq!(role, "parser");
    assert_jailed(parser);
    kill(parser);
    user.file("w/go", "");
    let run = run.finish();
    run.text(125);
    assert!(run.stderr.contains("the parser that redacts evidence has failed"), "{}", run.stderr);
    assert_eq!(kept(&user, "output")[0]["left_out"], "unreadable");
    assert!(!everything(&user).contains("6054321"));
}

#[test]
fn an_isolated_sandbox_is_no_less_contained_for_its_parser() {
    let (user, flags) = prepared(&Server::http(""), CAPTURE);
    user.start_sandbox(&flags);
    user.casemate(&["contain", "box", "isolate"]).text(0);
    eventually(|| !user.events("share.end").is_empty());
    assert!(!user.casemate(&["assure", "box"]).text(1).contains("the parser"));
    eventually(|| user.answer(&["assure", "box"], "assurance")["assurance"] == "partial");
}
