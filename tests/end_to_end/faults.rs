//! When a part of the sandbox fails, all of it ends.

use std::fs::File;
use std::io::{self, Read};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use casemate_tests::{
    Running, Server, User, busybox, eventually, is_alive, is_emulated, isolated, send,
};
use rustix::process::Signal;

fn idle(user: &User) -> Running {
    let mut running = user.start(&[], "echo up; sleep 9999");
    running.expect_line("up");
    running
}

#[test]
fn killing_any_jail_ends_the_others() {
    let roles: &[_] = if is_emulated() { &["vmm", "qemu", "broker"] } else { &["vmm", "broker"] };
    for (index, role) in roles.iter().enumerate() {
        let user = User::new();
        let running = idle(&user);
        let jails = user.jails();
        assert!(jails.iter().map(|(role, _)| role).eq(roles));
        assert!(jails.iter().all(|(_, pid)| is_alive(*pid)));
        send(jails[index].1, Signal::KILL);
        running.finish().assert_failed(&format!("the {role} was ended by signal"));
        user.assert_ended("failed");
        user.assert_claim(&[if *role == "broker" { "unknown broker" } else { "unknown engine" }]);
    }
}

#[test]
fn killing_the_supervisor_ends_the_jails_and_leaves_the_log_unsealed() {
    let user = User::new();
    let running = idle(&user);
    // A checkpoint comes while the run is going.
    eventually(|| user.casemate(&["verify"]).text(2).contains("and 0 unsigned"));
    // Even a jail that can notice nothing must go.
    for (_, pid) in user.jails() {
        send(pid, Signal::STOP);
    }
    running.signal(Signal::KILL);
    assert_eq!(running.finish().code, None);
    for (_, pid) in user.jails() {
        eventually(|| !is_alive(pid));
    }
    assert!(user.casemate(&["verify"]).text(2).starts_with("unsealed"));
    user.assert_claim(&["unknown record"]);
}

#[test]
fn a_guest_that_panics_is_reported_with_its_console() {
    let user = User::new();
    let run = user.sh(&[], r"printf '\033[2J\n' >/dev/console; echo c >/proc/sysrq-trigger");
    run.never_said("\x1b").assert_failed("Kernel panic");
    user.assert_ended("failed");
    user.assert_claim(&[]);
}

#[test]
fn a_guest_that_powers_off_has_no_exit_code() {
    let user = User::new();
    user.sh(&[], "echo o >/proc/sysrq-trigger; sleep 9999")
        .assert_failed("the guest stopped while");
    user.assert_ended("failed");
}

#[test]
fn a_request_that_cannot_be_recorded_is_not_made_and_ends_the_sandbox() {
    isolated(|| {
        let user = User::new();
        let requests = Arc::new(AtomicUsize::new(0));
        let seen = requests.clone();
        let server = Server::tcp(move |mut client| {
            seen.fetch_add(client.read(&mut [0]).unwrap_or(0), Ordering::SeqCst);
        });
        user.mkdir("home");
        let home = user.path("home");
        busybox(&["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", home.to_str().unwrap()]);
        user.file("p.toml", server.policy());
        // Its event cannot fit in what is left of the log's last page.
        let script =
            "echo up; read go; wget -qO- http://allowed.test/$(printf %05000d 0); sleep 9999";
        let mut running = user.start(&["-i", "--policy", "p.toml"], script);
        running.expect_line("up");
        eventually(|| user.casemate(&["verify"]).text(2).contains("and 0 unsigned"));
        io::copy(&mut io::repeat(1), &mut File::create(home.join("filler")).unwrap()).unwrap_err();
        running.send_line();

        running.finish().said("cannot write the record").text(125);
        assert!(server.connections() <= user.events("net.connect").len());
        assert_eq!((requests.load(Ordering::SeqCst), user.events("http.request").len()), (0, 0));
        assert!(user.jails().iter().all(|(_, pid)| !is_alive(*pid)));
        // If a checkpoint is the first write to fail, the log is not torn, and can say why it ends.
        let verify = user.casemate(&["verify"]);
        let ends = user.events("run.end");
        if verify.code == Some(0) {
            assert!(ends[0]["reason"].as_str().unwrap().contains("cannot write the record"));
        } else {
            verify.text(2);
        }
        assert_eq!(user.report()["claim"], "unknown");
        busybox(&["umount", home.to_str().unwrap()]);
    });
}
