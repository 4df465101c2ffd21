//! Breaks each run-time assumption under a real guest, and reads the claim. Deaths are in `faults`,
//! the freeze is in `contain`, the witness in tests/review, and devices are in tests/devices.

use std::fs::{self, File};
use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::process::Command;

use casemate_jailer::{Identity, Jail, Role};
use casemate_protocol::{STREAM_PORT, handoff};
use casemate_tests::{
    Running, Server, User, cache, cgroups, eventually, is_emulated, isolated, send,
};
use rustix::net::{SocketType, sockopt::socket_type};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, Signal, pidfd_getfd, pidfd_open};

fn start(user: &User, policy: &str) -> Running {
    user.file("p.toml", policy);
    let script = "echo up; read go; wget -qO- http://other.test/; true";
    let mut running = user.start(&["-i", "--policy", "p.toml"], script);
    running.expect_line("up");
    running
}

/// The supervisor notices by itself, while the command is waiting.
fn assert_ended_for(user: &User, mut running: Running, reason: &str, fault: &str) {
    eventually(|| running.child.try_wait().unwrap().is_some());
    running.finish().assert_failed(reason);
    user.assert_claim(&[fault]);
}

#[test]
fn a_denial_is_no_breach_and_the_claim_is_the_same_elsewhere_until_the_record_is_changed() {
    let user = User::new();
    let reviewer = User::new();
    start(&user, "version = 1").finish().text(0);
    user.assert_claim(&[]);
    let report = user.report();
    assert!(report["denied"].as_u64() > Some(0));
    assert_eq!(report["statement"].as_str().unwrap().contains("emulated"), is_emulated());

    let copy = reviewer.path("record");
    let id = report["run"].as_str().unwrap();
    user.casemate(&["export", id, copy.to_str().unwrap()]).text(0);
    let with_key = ["report", "./record", "--key", "record/key.pub"];
    assert_eq!(reviewer.answer(&with_key, "claim"), report);
    assert_eq!(reviewer.answer(&with_key[..2], "claim")["claim"], "unknown");
    let events = fs::read_to_string(copy.join("events.jsonl")).unwrap();
    fs::write(copy.join("events.jsonl"), events.replace("\"deny\"", "\"allow\"")).unwrap();
    let forged = reviewer.answer(&with_key, "claim");
    assert_eq!([&forged["claim"], &forged["faults"][0]["assumption"]], ["unknown", "record"]);
}

#[test]
fn a_mount_in_a_jail_is_a_breach() {
    isolated(|| {
        let user = User::new();
        let running = start(&user, "version = 1");
        let broker = user.pid("broker");
        let mut nsenter = Command::new("nsenter");
        nsenter.args([format!("--target={broker}"), format!("--wd=/proc/{broker}/root/etc")]);
        nsenter.args(["--mount", "--root=/"]).arg(cache().busybox().unwrap());
        assert!(nsenter.args(["mount", "-t", "tmpfs", "tmpfs", "."]).status().unwrap().success());
        assert_ended_for(&user, running, "its root control is not in force", "breached jails");
    });
}

#[test]
fn a_network_socket_in_the_vmm_is_a_breach() {
    let user = User::new();
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let running = start(&user, "version = 1");
    let socket: OwnedFd = TcpStream::connect(server.local_addr().unwrap()).unwrap().into();
    // The supervisor has a channel on which the VMM takes streams for the guest, and a copy of the broker's.
    let brokers = fs::read_dir(format!("/proc/{}/fd", user.pid("broker"))).unwrap().flatten();
    let brokers: Vec<_> =
        brokers.flat_map(|fd| fs::metadata(fd.path())).map(|own| own.ino()).collect();
    let supervisor = pidfd_open(Pid::from_child(&running.child), PidfdFlags::empty()).unwrap();
    for channel in (0..64).flat_map(|fd| pidfd_getfd(&supervisor, fd, PidfdGetfdFlags::empty())) {
        if socket_type(&channel) == Ok(SocketType::SEQPACKET)
            && !brokers.contains(&rustix::fs::fstat(&channel).unwrap().st_ino)
        {
            handoff::send(&channel, STREAM_PORT, &socket).unwrap();
        }
    }
    assert_ended_for(&user, running, "it holds a TCP socket", "breached descriptors");
}

#[test]
fn a_policy_that_is_changed_in_the_brokers_memory_is_a_breach() {
    let user = User::new();
    let running = start(&user, &Server::http("").policy());
    let broker = user.pid("broker");
    let memory =
        File::options().read(true).write(true).open(format!("/proc/{broker}/mem")).unwrap();
    let maps = fs::read_to_string(format!("/proc/{broker}/maps")).unwrap();
    for line in maps.lines().filter(|line| line.ends_with("[heap]")) {
        let mut bounds = line.split(['-', ' ']).map(|text| u64::from_str_radix(text, 16).unwrap());
        let from = bounds.next().unwrap();
        let to = bounds.next().unwrap();
        let mut heap = vec![0; usize::try_from(to - from).unwrap()];
        memory.read_exact_at(&mut heap, from).unwrap();
        for at in memchr::memmem::find_iter(&heap, "allowed.test") {
            // The allocator keeps its own bytes at the start of what has been freed since.
            memory.write_all_at(b"evil", from + at as u64 + 8).unwrap();
        }
    }
    assert_ended_for(&user, running, "the broker holds the policy", "breached policy");
}

#[test]
fn another_writer_in_the_log_ends_the_run_as_unknown() {
    let user = User::new();
    let running = start(&user, "version = 1");
    let mut log =
        File::options().append(true).open(user.path("home/names/.latest/events.jsonl")).unwrap();
    // The recorder's next events take the place of these bytes, so the record is whole in the end.
    log.write_all(&[b' '; 400]).unwrap();
    assert_ended_for(&user, running, "replaced or written to", "unknown recorder");
}

#[test]
fn a_gap_a_silent_broker_and_a_lost_limit_each_count_and_the_run_goes_on() {
    let user = User::new();
    let running = start(&user, "version = 1\n[monitor]\nheartbeat = '1s'\nmax_gap = '3s'");
    let broker = user.pid("broker");
    let supervisor = user.supervisor();
    send(broker, Signal::STOP);
    eventually(|| user.fields("assumption.fail", "assumption").contains(&"broker".into()));
    send(broker, Signal::CONT);

    let own = fs::read_to_string("/proc/self/cgroup").unwrap();
    let own = format!("/sys/fs/cgroup{}/cgroup.procs", own.trim().rsplit(':').next().unwrap());
    for group in cgroups(user.summary()["id"].as_str().unwrap()) {
        let leave = fs::write(group.with_file_name("cgroup.procs"), broker.to_string());
        leave.or_else(|_| fs::write(&own, broker.to_string())).unwrap();
    }

    send(supervisor, Signal::STOP);
    // The gap is a length of time, and nothing shows it until it is over.
    std::thread::sleep(std::time::Duration::from_secs(4));
    send(supervisor, Signal::CONT);
    running.finish().text(0);
    user.assert_claim(&["unknown broker", "unknown monitor", "narrowed limits"]);
}

/// A running VMM cannot be made to let go of its machine, so this jail never had one.
#[test]
fn a_jail_that_holds_no_kvm_machine_fails_the_check_of_isolation() {
    let (input, _open) = std::io::pipe().unwrap();
    let null = || File::open("/dev/null").unwrap().into();
    let mut jail =
        Jail::new(Role::Qemu, cache().busybox().unwrap(), [input.into(), null(), null()]);
    jail.args(["cat"]);
    let jail = jail.build(&Identity::acquire().unwrap()).unwrap().start().unwrap();
    jail.check_controls().and_then(|()| jail.check_descriptors()).unwrap();
    assert!(jail.check_machine(1).unwrap_err().to_string().contains("no KVM machine"));
    assert!(!jail.is_ending());
}
