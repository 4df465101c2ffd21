//! Pulls that overlap, and pulls that are killed.

use std::io::Write;
use std::sync::{Arc, OnceLock};

use casemate_tests::eventually;

use crate::layout::Layout;
use crate::proxy::{Server, is_layer};
use crate::registry::Registry;
use crate::user::{Running, User};

/// A pull whose three layers have all stopped half way, until the gate is set.
fn stuck_pull(registry: &Registry, user: &User) -> (Running, Server, Arc<OnceLock<()>>) {
    let gate = Arc::new(OnceLock::new());
    let own = gate.clone();
    let proxy = Server::proxy(registry, move |_, answer, mut client| {
        let (start, end) = answer.split_at(answer.len() / 2);
        client.write_all(start)?;
        if is_layer(&answer) {
            own.wait();
        }
        client.write_all(end)
    });
    let mut pull = user.start_pull(&proxy.name("agent"));
    // The configuration, and the three layers side by side.
    eventually(|| {
        assert!(!pull.is_over(), "{}", pull.stderr());
        proxy.requests("/blobs/").iter().filter(|request| request.earlier == 0).count() == 4
    });
    (pull, proxy, gate)
}

#[test]
fn two_pulls_of_one_image_download_it_once() {
    let registry = Registry::new();
    let user = User::new();
    let (mut first, proxy, gate) = stuck_pull(&registry, &user);
    let mut second = user.start_pull(&proxy.name("agent"));
    eventually(|| second.is_over() || second.stderr().contains("waiting"));
    gate.set(()).unwrap();
    let report = first.report();
    assert_eq!(second.report(), report);
    assert!(!second.stderr().contains("downloading"), "{}", second.stderr());
    user.assert_store_holds(&[&report]);
}

#[test]
fn a_slow_pull_holds_up_no_other_image() {
    let registry = Registry::new();
    let user = User::new();
    let other = registry.push(&Layout::sample("other"), &[], "other");
    let (mut slow, _proxy, gate) = stuck_pull(&registry, &user);
    user.pull(&other);
    user.start(&format!("casemate image ls && casemate image rm {other}")).text();
    assert!(!slow.is_over());
    gate.set(()).unwrap();
    user.assert_store_holds(&[&slow.report()]);
}

#[test]
fn a_killed_pull_leaves_no_image_and_the_next_one_cleans_up() {
    let registry = Registry::new();
    let user = User::new();
    let other = registry.push(&Layout::sample("other"), &[], "other");
    drop(stuck_pull(&registry, &user));
    assert_eq!(user.start("casemate image ls --json").text(), "[]\n");
    assert_eq!(user.stored("work").len(), 1);
    let other = user.pull(&other);
    user.assert_store_holds(&[&other]);
    user.assert_store_holds(&[&other, &user.pull(&registry.name("agent"))]);
}

#[test]
fn a_pull_that_waited_for_a_killed_one_does_the_work() {
    let registry = Registry::new();
    let user = User::new();
    let (first, _proxy, _gate) = stuck_pull(&registry, &user);
    let mut second = user.start_pull(&registry.name("agent"));
    eventually(|| second.is_over() || second.stderr().contains("waiting"));
    drop(first);
    user.assert_store_holds(&[&second.report()]);
}

#[test]
fn an_import_that_is_killed_as_it_writes_its_disk_leaves_no_image() {
    let user = User::new();
    user.start(
        "truncate -s 100G huge && tar --sparse -cf huge.tar huge && tar -cf small.tar huge.tar",
    )
    .text();
    let mut import = user.start("exec casemate image import huge.tar --tag huge");
    let is_writing = || user.stored("work").iter().any(|directory| directory.join("disk").exists());
    eventually(|| import.is_over() || is_writing());
    drop(import);
    assert!(is_writing() && user.stored("tags").is_empty());
    user.assert_store_holds(&[&user.import("small.tar")]);
}
