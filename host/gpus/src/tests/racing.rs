use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::Barrier;
use std::time::{Duration, Instant};
use std::{env, io, thread};

use rustix::fs::{CWD, FileType, Mode, OFlags};

use super::server::STATE;
use super::*;
use crate::{DeviceRequest, Host};

const ROOT: &str = "CASEMATE_TEST_FAKE_ROOT";

/// Leases `GPU` when told to, says how that went, and stays until its input ends.
#[test]
#[ignore = "the other process of the test below"]
fn contender() {
    let root = env::var_os(ROOT).expect("only the test below runs this");
    let mut input = io::stdin().lines();
    input.next();
    let options = options(&std::process::id().to_string());
    let mut leases = Host::at(Path::new(&root)).lease(&[DeviceRequest::Device(at(GPU))], &options);
    match &mut leases {
        Ok(leases) => leases[0].begin().map(|()| eprintln!("won")).unwrap(),
        Err(error) => eprintln!("{}", error.chain()),
    }
    input.next();
}

fn spawn(server: &Server) -> Child {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--ignored", "--nocapture", "contender"]).env(ROOT, server.root.path());
    command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap()
}

#[test]
fn one_of_two_processes_wins_and_killing_it_leaves_the_device_abandoned() {
    let server = Server::bound();
    let mut children = [spawn(&server), spawn(&server)];
    children.iter_mut().for_each(|child| writeln!(child.stdin.as_mut().unwrap()).unwrap());
    let said = children
        .each_mut()
        .map(|child| BufReader::new(child.stderr.take().unwrap()).lines().next().unwrap().unwrap());
    let winner = said.iter().position(|line| line == "won").unwrap();
    let expected = format!("run {} holds it", children[winner].id());
    assert!(said[1 - winner].contains(&expected), "{said:?}");
    for mut child in children {
        child.kill().unwrap();
        child.wait().unwrap();
    }
    assert_eq!(server.listed(GPU).holder, None);
    assert!(server.take().history().abandoned);
}

#[test]
fn one_of_two_that_want_every_gpu_wins() {
    let server = Server::bound();
    let start = Barrier::new(2);
    let mut backwards = GPUS;
    backwards.reverse();
    for _ in 0..20 {
        let results = thread::scope(|scope| {
            let race = |requests| {
                start.wait();
                server.lease(requests)
            };
            let other = scope.spawn(move || race(&GPUS[..]));
            [race(&backwards[..]), other.join().unwrap()]
        });
        assert_eq!(results.iter().flatten().count(), 1);
    }
}

#[test]
fn a_listing_stopped_halfway_does_not_fail_a_lease() {
    let server = Server::bound();
    drop(server.take());
    let listing = File::open(server.state_path(GPU, "/holder")).unwrap();
    listing.lock_shared().unwrap();
    assert_eq!(server.listed(GPU).holder, None);
    let _lease = server.take();
    assert_eq!(server.listed(GPU).holder.unwrap(), "first");
}

#[test]
fn a_lease_keeps_its_turn_until_it_has_every_device() {
    let server = Server::bound();
    // The lease stops at this pipe when it looks at the last GPU.
    let pipe = server.path("sys/kernel/iommu_groups/21/name");
    rustix::fs::mknodat(CWD, &pipe, FileType::Fifo, Mode::RWXU, 0).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| server.lease(&GPUS).unwrap());
        let deadline = Instant::now() + Duration::from_secs(30);
        let flags = OFlags::WRONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let _writer = loop {
            match rustix::fs::open(&pipe, flags, Mode::empty()) {
                Ok(writer) => break writer,
                Err(error) => assert!(Instant::now() < deadline, "{error}"),
            }
            thread::yield_now();
        };
        fs::remove_file(&pipe).unwrap();
        assert!(File::open(server.path(STATE)).unwrap().try_lock().is_err());
    });
}
