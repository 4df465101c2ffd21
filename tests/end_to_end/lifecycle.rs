//! Detached sandboxes: listing, output, stopping, removing, and what a crash leaves.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;

use casemate_tests::{Running, User, cgroups, eventually, is_alive, send, setting};
use rustix::process::Signal;

#[test]
fn a_detached_sandbox_is_listed_logged_stopped_and_removed_and_its_record_stays() {
    let user = User::new();
    let script = "\x1b[2J 2>/dev/null; trap 'echo bye; exit 7' TERM; echo out; echo err >&2
        while :; do sleep 0.1; done";
    let id = user.sh(&["-d", "--name", "box"], script).text(0);
    assert_eq!(user.casemate(&["ps", "--quiet"]).text(0), id);
    let table = user.casemate(&["ps"]).text(0);
    assert!(table.contains(" box ") && table.contains("running") && !table.contains('\x1b'));
    user.sh(&["-d", "--name", "box"], "true").assert_failed("is running");
    user.casemate(&["rm", "box"]).said("stop it first").text(2);

    let mut follower = user.begin(&["logs", "--follow", "box"]);
    follower.expect_line("out");
    assert_eq!(user.casemate(&["stop", "--time", "10m", &id[..6]]).text(0).trim(), &id[..6]);
    let followed = follower.finish();
    assert_eq!((followed.text(0).as_str(), followed.stderr.as_str()), ("bye\n", "err\n"));
    user.assert_ended("stopped");
    assert_eq!(user.casemate(&["logs", "--tail", "1", "box"]).text(0), "bye\n");
    assert_eq!(user.casemate(&["ps", "--quiet"]).text(0), "");
    assert!(user.casemate(&["ps", "--all"]).text(0).contains("exited (7, stopped)"));
    user.exec(&[], "true").assert_failed("is not running");

    user.casemate(&["rm", "box"]).text(0);
    assert_eq!(user.casemate(&["ps", "--all", "--json"]).text(0), "[]\n");
    user.casemate(&["logs", "box"]).said("removed").text(2);
    user.casemate(&["verify", "box"]).text(0);
    user.casemate(&["rm", "--record", "box"]).text(0);
    assert_eq!(fs::read_dir(user.path("home/runs")).unwrap().count(), 0);
}

#[test]
fn a_detached_command_that_cannot_start_says_so_and_rm_leaves_only_the_record() {
    let user = User::new();
    let run = user.casemate(&["run", "-d", "--rm", "no-such-command"]);
    assert_eq!(run.said("no-such-command").text(127), "");
    assert_eq!(user.casemate(&["ps", "--all", "--quiet"]).text(0), "");
    user.assert_ended("finished");
}

#[test]
fn a_detached_command_takes_a_policy_whose_path_is_not_utf_8() {
    let user = User::new();
    let directory = user.path("").join(OsStr::from_bytes(b"\xff"));
    fs::create_dir(&directory).unwrap();
    fs::write(directory.join("token"), "a secret that is long").unwrap();
    let credential = "[credentials.c]\nfrom = { file = 'token' }\nguest_env = 'C'";
    let rule = "[[egress]]\nhost = 'a.test'\ncredential = 'c'";
    fs::write(directory.join("p.toml"), format!("version = 1\n{credential}\n{rule}")).unwrap();
    let mut run = user.command(&["run", "-d", "--policy"]);
    Running::start(run.arg(directory.join("p.toml")).arg("true")).finish().text(0);
}

#[test]
fn a_guest_that_answers_nothing_holds_up_neither_a_timeout_nor_stop() {
    let user = User::with_sandbox(&[]);
    let mut exec = user.begin(&["exec", "box", "sh", "-c", "echo up; sleep 9999"]);
    exec.expect_line("up");
    for (_, pid) in user.jails() {
        send(pid, Signal::STOP);
    }
    user.exec(&["--timeout", "1s"], "true").said("has not reported").text(124);
    user.casemate(&["stop", "--time", "1s", "box"]).text(0);
    exec.finish().text(137);
    user.assert_ended("stopped");
    user.assert_claim(&["unknown broker"]);
}

#[test]
fn the_next_command_cleans_up_after_a_crash_and_keeps_the_record() {
    let user = User::with_sandbox(&[]);
    let jails = user.jails();
    let supervisor = user.supervisor();
    let directory = user.path("home/names/box");
    let id = user.summary()["id"].as_str().unwrap().to_owned();
    assert_eq!(cgroups(&id).is_empty(), user.events("limits.set").is_empty());
    send(supervisor, Signal::KILL);
    eventually(|| !is_alive(supervisor) && jails.iter().all(|(_, pid)| !is_alive(*pid)));
    assert!(directory.join("control").exists());

    assert_eq!(user.summary()["state"], "dead");
    assert!(!directory.join("control").exists() && cgroups(&id).is_empty());
    assert_eq!(fs::read_dir(user.path("home/live")).unwrap().count(), 0);
    assert!(user.casemate(&["verify", "box"]).text(2).starts_with("unsealed"));
    assert_eq!(user.events("process.start").len(), 1);
}

#[test]
fn a_forced_stop_keeps_what_was_written_through_a_shared_mapping() {
    let user = User::new();
    let image = setting("CASEMATE_TEST_IMAGE");
    for (time, code, outcome) in [
        ("0s", 137, "stopped"),
        ("1s", 137, "stopped"),
        ("", 130, "interrupted"),
        ("40s", 124, "timeout"),
    ] {
        let share = user.file("file", vec![0; 1 << 20]) + ":/file";
        let mut args = vec!["run", "--name", "box", "--image", &image, "--share", &share];
        args.extend((outcome == "timeout").then_some(["--timeout", time]).into_iter().flatten());
        args.extend(["python3", "-c", include_str!("mapped.py")]);
        let mut running = user.begin(&args);
        running.expect_line("written");
        if outcome == "interrupted" {
            running.signal(Signal::INT);
            running.expect_line("no");
            running.signal(Signal::INT);
        } else if outcome == "stopped" {
            user.casemate(&["stop", "--time", time, "box"]).text(0);
        }
        running.finish().text(code);
        assert!(fs::read(user.path("file")).unwrap() == vec![b'm'; 1 << 20], "{outcome} {time}");
        user.assert_ended(outcome);
        user.assert_claim(&[]);
    }
}

#[test]
fn a_guest_that_will_not_flush_has_no_network_meanwhile_and_is_ended_all_the_same() {
    let user = User::new();
    let share = user.file("file", "") + ":/file";
    let mut running = user.start(&["--name", "box", "--share", &share], "echo up; sleep 9999");
    running.expect_line("up");
    let [vmm, broker] = ["vmm", "broker"].map(|role| user.pid(role));
    send(vmm, Signal::STOP);
    let stop = user.begin(&["stop", "--time", "0s", "box"]);
    eventually(|| !is_alive(broker));
    assert!(is_alive(vmm));
    stop.finish().text(0);
    running.finish().said("mapped pages").text(137);
    user.assert_ended("stopped");
}
