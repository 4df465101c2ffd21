//! Many sandboxes, and many connections.

use std::collections::BTreeSet;
use std::fs;
use std::io::{Read, Write};
use std::process::Command;
use std::sync::{Arc, Barrier};
use std::time::Instant;

use casemate_tests::{Running, Server, User, cgroups, is_alive, kernel_entry, setting};
use serde_json::Value;

/// What a leak would add to. No descriptor outlives its process.
fn census(user: &User) -> BTreeSet<String> {
    let mut find = Command::new("find");
    // The records stay.
    find.arg(user.path("")).args(["-path", "*/home/runs/*", "-prune", "-o", "-print"]);
    let files = String::from_utf8(find.output().unwrap().stdout).unwrap();
    let mounts = fs::read_to_string("/proc/self/mountinfo").unwrap();
    files.lines().chain(mounts.lines()).map(String::from).collect()
}

fn start(user: &User, script: &str) -> Running {
    let mut command = user.command(&["run", "--rm", "-i", "-m", "128M", "sh", "-c", script]);
    Running::start(
        command.env("TMPDIR", user.path("tmp")).env("CASEMATE_CACHE", user.path("cache")),
    )
}

/// Runs `load` after one sandbox has warmed the cache, and finds nothing left but `count` whole records.
fn leaves_nothing(count: usize, load: impl FnOnce(&User)) {
    let user = User::new();
    fs::create_dir(user.path("tmp")).unwrap();
    user.own_cache(&[kernel_entry(), "programs/busybox"]);
    start(&user, "true").finish().text(0);
    let before = census(&user);
    let began = Instant::now();
    load(&user);
    println!("{count} sandboxes took {:.0?}", began.elapsed());
    assert_eq!(Vec::from_iter(census(&user).difference(&before)), [""; 0]);
    let runs = Vec::from_iter(fs::read_dir(user.path("home/runs")).unwrap().flatten());
    assert_eq!(runs.len(), count + 1);
    for run in runs {
        let id = run.file_name().into_string().unwrap();
        user.casemate(&["verify", &id]).text(0);
        assert_eq!(cgroups(&id).len(), 0, "{id}");
        let names = BTreeSet::from_iter(
            fs::read_dir(run.path()).unwrap().map(|own| own.unwrap().file_name()),
        );
        assert!(
            names.iter().eq(["blobs", "checkpoint", "events.jsonl", "key.pub", "leaves"]),
            "{names:?}"
        );
        for line in fs::read_to_string(run.path().join("events.jsonl")).unwrap().lines() {
            let event: Value = serde_json::from_str(line).unwrap();
            let pid = event["pid"].as_i64().map(|pid| i32::try_from(pid).unwrap());
            // Another process may have the number by now.
            let is_same = |pid| {
                let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
                stat.rsplit(") ").next().unwrap().split(' ').nth(19)
                    == Some(&event["started"].to_string())
            };
            assert!(!pid.is_some_and(|pid| is_alive(pid) && is_same(pid)), "{event}");
        }
    }
}

#[test]
fn five_hundred_sandboxes_one_after_another_leave_nothing() {
    leaves_nothing(500, |user| {
        for number in 0..500 {
            assert_eq!(
                start(user, &format!("echo {number}")).finish().text(0),
                format!("{number}\n")
            );
        }
    });
}

#[test]
fn thirty_sandboxes_at_once_leave_nothing() {
    leaves_nothing(30, |user| {
        let mut all = Vec::from_iter((0..30).map(|_| start(user, "echo up; read x")));
        all.iter_mut().for_each(|own| own.expect_line("up"));
        all.iter_mut().for_each(Running::send_line);
        all.into_iter().for_each(|own| drop(own.finish().text(0)));
    });
}

#[test]
fn a_thousand_connections_are_open_at_once_and_ten_thousand_are_refused_at_the_limit() {
    const CLIENT: &str = "
import socket
held = [socket.create_connection(('allowed.test', 80)) for _ in range(1000)]
for n, own in enumerate(held): own.sendall(b'%4d' % n)
print(sum(own.recv(4, socket.MSG_WAITALL) == b'%4d' % n for n, own in enumerate(held)))
address, answered = held[0].getpeername(), 0
for n in range(9000):
    try:
        own = socket.create_connection(address)
        own.sendall(b'more')
        if own.recv(4): held.append(own)
    except ConnectionError: pass
print(len(held))";
    let all_open = Arc::new(Barrier::new(1000));
    let server = Server::tcp(move |mut client| {
        let mut word = [0; 4];
        client.read_exact(&mut word).unwrap();
        if &word != b"more" {
            all_open.wait();
        }
        client.write_all(&word).unwrap();
        let _ = client.read(&mut word);
    });
    let user = User::new();
    let image = setting("CASEMATE_TEST_IMAGE");
    user.file("p.toml", server.policy() + "protocol = 'tcp'");
    let run = ["run", "--policy", "p.toml", "--image", &image, "python3", "-c", CLIENT];
    let began = Instant::now();
    assert_eq!(user.casemate(&run).text(0), "1000\n1024\n");
    println!("10,000 connections took {:.0?}", began.elapsed());
    user.assert_claim(&[]);
}
