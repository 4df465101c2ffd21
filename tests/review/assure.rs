//! What `assure` finds of a sandbox that has ended, as the host changes around it.

use std::fs::{self, File};
use std::net::TcpListener;
use std::os::unix::process::CommandExt;
use std::process::Command;

use casemate_tests::{Running, User, eventually, has_dedicated_users, is_root, send, setting};
use rustix::process::Signal;
use serde_json::Value;

/// Each surface that is not confirmed.
fn doubts(answer: &Value) -> Vec<String> {
    let surfaces =
        answer["surfaces"].as_array().unwrap().iter().filter(|own| own["result"] != "confirmed");
    surfaces.map(|own| format!("{} {}", own["result"], own["surface"]).replace('"', "")).collect()
}

/// It is one test, since a stray process of one sandbox's user would count against the next to have it.
#[test]
fn the_answer_follows_the_host_and_not_the_record() {
    let user = User::new();
    fs::create_dir(user.path("w")).unwrap();
    user.start_sandbox(&["--share", "w:/w", "--publish", "0:80"]);
    let ask = || doubts(&user.answer(&["assure", "box"], "assurance"));
    user.exec(&[], "echo run me >/w/hook").text(0);
    let jails = user.jails();
    let supervisor = user.supervisor();
    let uid = user.events("jail.start")[0]["uid"].take();
    let address = user.summary()["published"][0]["address"].take();
    let held =
        fs::read_dir(format!("/proc/{}/fd", jails[1].1)).unwrap().flatten().map(|fd| fd.path());
    let mut held =
        held.filter(|fd| fs::read_link(fd).is_ok_and(|to| to.starts_with(user.path("home"))));
    let disk = File::open(held.next().unwrap()).unwrap();

    send(supervisor, Signal::KILL);
    eventually(|| !casemate_state::is_running(&user.path("home/names/box")));
    fs::rename(user.path("w/hook"), user.path("hook")).unwrap();
    assert_eq!(ask(), ["partial persistent_state"]);
    drop(disk);
    // A child of another test has a copy of it until its `exec`.
    eventually(|| ask().is_empty());

    let listener = TcpListener::bind(address.as_str().unwrap()).unwrap();
    assert_eq!(ask(), ["unverified network"]);
    drop(listener);
    eventually(|| ask().is_empty());

    let unshare = |args: &[&str]| {
        let mut command = user.command_of("unshare".as_ref(), &[]);
        command.args((!is_root()).then_some("--map-root-user")).args(args);
        Running::start(command.args([&setting("CASEMATE_TEST_PROGRAM"), "assure", "box"])).finish()
    };
    assert!(unshare(&["--pid", "--fork"]).text(2).starts_with("unverified"));

    // A disk that is not mounted does not count as empty.
    let covered = unshare(&["--mount", "sh", "-c", r#"mount -t tmpfs tmpfs w && exec "$0" "$@""#]);
    assert!(covered.text(2).contains("is not on the file system"));

    if has_dedicated_users() {
        let mut sleep = Command::new("sleep");
        let stray = Running::start(sleep.arg("9999").uid(uid.to_string().parse().unwrap()));
        assert_eq!(ask(), ["failed identity"]);
        stray.signal(Signal::KILL);
        eventually(|| ask().is_empty());
    }

    fs::rename(user.path("hook"), user.path("w/hook")).unwrap();
    user.casemate(&["run", "-d", "--share", "w:/next:ro", "sleep", "9999"]).text(0);
    assert_eq!(ask(), ["partial derived_sandboxes", "partial persistent_state"]);
    fs::remove_file(user.path("w/hook")).unwrap();

    fs::write(user.path("home/names/box/events.jsonl"), "").unwrap();
    assert_eq!(user.answer(&["assure", "box"], "assurance")["assurance"], "unverified");
}

#[test]
fn a_file_that_undo_has_put_back_no_longer_counts() {
    let user = User::new();
    fs::create_dir_all(user.path("w/dir")).unwrap();
    user.file("w/kept", "old");
    user.start_sandbox(&["--share", "w:/w"]);
    user.exec(&[], "echo new | tee /w/kept /w/dir/made /out; chmod 700 /w/dir").text(0);
    user.casemate(&["cp", "box:/out", "w"]).text(0);
    user.casemate(&["stop", "box"]).text(0);
    // Another test's stray process may have this sandbox's user.
    let is_left = || {
        let answer = user.answer(&["assure", "box"], "assurance");
        doubts(&answer).iter().any(|doubt| doubt.ends_with("persistent_state"))
    };
    user.casemate(&["undo", "box", "/w/dir"]).text(0);
    assert!(is_left());
    user.casemate(&["undo", "box"]).text(0);
    assert!(!is_left());
}
