//! The command: its surroundings, streams, signals and exit code.

use std::ffi::OsStr;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::thread;

use casemate_tests::{Run, Running, User, eventually, noise, words};
use rustix::process::{Pid, Signal};

#[test]
fn the_exit_code_and_both_streams_come_back_though_a_child_lingers() {
    let user = User::new();
    let run = user.sh(&[], "sleep 9999 & cat; echo out; echo err >&2; exit 42");
    assert_eq!((run.text(42).as_str(), run.stderr.as_str()), ("out\n", "err\n"));
    user.assert_ended("finished");
}

#[test]
fn death_by_a_signal_is_128_and_its_number() {
    User::new().sh(&[], "kill -SEGV $$").text(139);
}

#[test]
fn a_command_that_is_missing_is_127_and_one_that_cannot_run_is_126() {
    for (command, code) in [("no-such-command", 127), ("/etc/passwd", 126)] {
        let run = User::new().casemate(&["run", command]);
        assert_eq!(run.said(command).text(code), "");
    }
}

#[test]
fn arguments_environment_and_directory_arrive_exactly() {
    let user = User::new();
    let script = r#"printf '%s|' "$@" "$A" "$PASSED" "${HIDDEN-unset}" "$PWD""#;
    let mut command = user.command(&words("run -e A=b=c -e PASSED -w /new/dir"));
    command.args(["sh", "-c", script, "sh"]);
    command.args(["", "a b", "--name"]).arg(OsStr::from_bytes(b"\xff\x1b[2J"));
    let run = command.env("PASSED", "yes").env("HIDDEN", "no").run();
    run.text(0);
    assert_eq!(run.stdout, b"|a b|--name|\xff\x1b[2J|b=c|yes|unset|/new/dir|");
    assert!(!user.casemate(&["events"]).text(0).contains('\x1b'));
}

#[test]
fn fifty_mib_pass_through_stdin_and_stdout_unchanged() {
    let user = User::new();
    let data = noise(50);
    let mut running = user.start(&["-i"], "cat");
    let mut stdin = running.child.stdin.take().unwrap();
    let input = data.clone();
    thread::spawn(move || stdin.write_all(&input));
    let run = running.finish();
    run.text(0);
    assert!(run.stdout == data, "got {} bytes", run.stdout.len());
}

#[test]
fn a_reader_that_leaves_breaks_the_commands_pipe() {
    let user = User::new();
    let mut running = user.start(&[], "exec yes");
    running.expect_line("y");
    running.stdout = None;
    running.finish().text(141);
}

#[test]
fn signals_reach_the_command() {
    let user = User::new();
    let mut running =
        user.start(&[], "trap 'echo usr1' USR1; echo up; while :; do sleep 0.1; done");
    running.expect_line("up");
    running.signal(Signal::USR1);
    running.expect_line("usr1");
    running.signal(Signal::TERM);
    running.finish().text(143);
    assert_eq!(user.events("process.signal").len(), 2);
    user.assert_ended("finished");
}

#[test]
fn ctrl_c_reaches_the_command_and_a_second_ends_the_sandbox() {
    let user = User::new();
    let script = "trap 'echo caught' INT; echo up; while :; do sleep 0.1; done";
    let mut running = Running::start(user.command(&["run", "sh", "-c", script]).process_group(0));
    // A terminal signals the whole group, which must not hold the jails.
    let group = Pid::from_child(&running.child);
    let ctrl_c = || rustix::process::kill_process_group(group, Signal::INT).unwrap();
    running.expect_line("up");
    ctrl_c();
    running.expect_line("caught");
    ctrl_c();
    running.finish().text(130);
    user.assert_ended("interrupted");
}

#[test]
fn ctrl_z_stops_the_guest_with_its_supervisor() {
    let user = User::new();
    let mut running = user.start(&["-i"], "echo up; read go; echo on");
    running.expect_line("up");
    let pids: Vec<_> = user.jails().iter().map(|jail| jail.1).chain([user.supervisor()]).collect();
    running.signal(Signal::TSTP);
    let is_stopped =
        |pid| std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap().contains("(stopped)");
    eventually(|| pids.iter().all(is_stopped));
    running.signal(Signal::CONT);
    running.send_line();
    assert_eq!(running.finish().text(0), "on\n");
    assert_eq!(user.events("run.pause")[0]["reason"], "terminal");
    user.assert_claim(&[]);
}

#[test]
fn a_command_that_runs_out_of_time_is_124() {
    let user = User::new();
    user.sh(&["--timeout", "1s"], "trap '' TERM; sleep 9999").text(124);
    user.assert_ended("timeout");
}
