//! A host process is killed while its guest is busy.

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use casemate_tests::{Server, User, cgroups, eventually, is_alive, send};
use rustix::process::Signal;
use sha2::{Digest, Sha256};

const MOMENTS: u64 = 200;
const TRAFFIC: &str = "for c in a b c; do
    (n=0; while n=$((n + 1)); do wget -qO /w/$c$n allowed.test/$c$n; done) & done; wait";

#[test]
fn whatever_is_killed_the_record_has_each_effect_and_nothing_is_left() {
    let tally = Mutex::new(BTreeMap::<String, [usize; 3]>::new());
    crate::in_parallel(MOMENTS, 3, |seed| {
        let (role, requests, files) = kill(seed);
        let mut tally = tally.lock().unwrap();
        let own = tally.entry(role).or_default();
        *own = [own[0] + 1, own[1] + requests, own[2] + files];
    });
    for (role, [kills, requests, files]) in tally.into_inner().unwrap() {
        println!(
            "{role}: killed {kills} times, with all {requests} requests and {files} files on the record"
        );
    }
}

/// Gives the role that it killed, and the numbers of requests and of files that had been made.
fn kill(seed: u64) -> (String, usize, usize) {
    let seen = Arc::new(Mutex::new(HashSet::new()));
    let log = seen.clone();
    let server = Server::answering(move |head, _| {
        log.lock().unwrap().extend(head.split(' ').nth(1).map(String::from));
        (200, "page".into())
    });
    let user = User::new();
    user.file(
        "p.toml",
        format!("{}[monitor]\ndurable = {}", server.policy(), seed.is_multiple_of(7)),
    );
    fs::create_dir(user.path("w")).unwrap();
    let running = user.start(&["--policy", "p.toml", "--share", "w:/w"], TRAFFIC);
    eventually(|| !seen.lock().unwrap().is_empty());
    let mut all = user.jails();
    all.push(("supervisor".into(), user.supervisor()));
    let (role, pid) = all[usize::try_from(seed).unwrap() % all.len()].clone();
    // The delay is what is being varied, from 0 to 1.3 s, so that it spans a checkpoint.
    let dice = Sha256::digest(seed.to_le_bytes());
    std::thread::sleep(Duration::from_micros(
        20 * u64::from(u16::from_le_bytes([dice[0], dice[1]])),
    ));
    send(pid, Signal::KILL);

    let case = format!("seed {seed}, {role}");
    assert_eq!(running.finish().code, (role != "supervisor").then_some(125), "{case}");
    eventually(|| !all.iter().any(|(_, pid)| is_alive(*pid)));
    let allowed = |kind: &str, field: &str| {
        let events = user.events(kind).into_iter().filter(|own| own["decision"] == "allow");
        HashSet::<String>::from_iter(events.map(|own| own[field].as_str().unwrap().into()))
    };
    let requests = allowed("http.request", "url");
    let created = allowed("file.create", "path");
    let seen = seen.lock().unwrap();
    let files = Vec::from_iter(fs::read_dir(user.path("w")).unwrap());
    for path in seen.iter() {
        assert!(requests.contains(&format!("http://allowed.test{path}")), "{case}: {path}");
    }
    for name in files.iter().flatten().map(|file| file.file_name()) {
        assert!(created.contains(&format!("/w/{}", name.display())), "{case}: {name:?}");
    }
    let report = user.answer(&["report"], "claim");
    let record = if role == "supervisor" { "unsealed" } else { "whole" };
    assert!(report["claim"] == "unknown" && report["record"] == record, "{case}: {report}");
    assert_eq!(cgroups(report["run"].as_str().unwrap()).len(), 0, "{case}");
    (role, seen.len(), files.len())
}
