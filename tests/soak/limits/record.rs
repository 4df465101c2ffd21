//! How much a guest can put in the record, and a runner in one request to a collector.

use std::fs;
use std::io::{BufRead, Write};

use casemate_tests::{Running, User, eventually};
use serde_json::Value;

use super::{GIB, MIB, Trials, around, ending, filler, start_python, timed};

#[test]
fn of_its_size() {
    // The event of each change has the whole path, in which each byte is spelled out.
    const FLOOD: &str = r"
import os, threading
os.chdir('/w')
for _ in range(16):
    os.mkdir('\1' * 250)
    os.chdir('\1' * 250)
def flood(file):
    while True: os.utime(file)
for name in range(16):
    threading.Thread(target=flood, args=[os.open(str(name), os.O_CREAT)]).start()";
    let user = User::new();
    let mut trials = Trials::default();
    fs::create_dir(user.path("w")).unwrap();
    start_python(&user, "[[shares]]\nhost = 'w'\nguest = '/w'\naccess = 'read-write'");
    let size = || fs::metadata(user.path("home/names/box/events.jsonl")).unwrap().len();
    trials.on_host("record bytes", vec![(GIB, "limit of 1 GiB")], |_| {
        timed(|| {
            user.casemate(&["exec", "-d", "box", "--", "python3", "-c", FLOOD]).text(0);
            // Each step has its own deadline, as all of it can take long on a busy host.
            (1..8).for_each(|eighths| eventually(|| size() > eighths * GIB / 8));
            eventually(|| size() > GIB - MIB);
            eventually(|| user.summary()["state"] == "exited");
            format!("the sandbox ended: {}", user.summary()["reason"])
        })
    });
    assert!(size() < GIB + MIB, "{}", size());
    trials.on_host("record bytes, verified", vec![(size(), "exit 0")], |_| {
        timed(|| ending(user.casemate(&["verify", "box"])))
    });
}

#[test]
fn of_a_collectors_request() {
    let user = User::new();
    let mut collector = user.begin(&["collect", "store", "--listen", "127.0.0.1:0", "--json"]);
    let line = collector.stdout.as_mut().unwrap().lines().next().unwrap().unwrap();
    let address = serde_json::from_str::<Value>(&line).unwrap()["address"].take();
    let tokens = fs::read_to_string(user.path("store/tokens")).unwrap();
    let token = tokens.lines().find(|line| !line.starts_with('#')).unwrap();
    let mut cases = around(16 * MIB, "HTTP/1.1 200", "HTTP/1.1 413");
    cases.reverse();
    Trials::default().on_host("body bytes", cases, |size| {
        let head = format!(
            "PUT /v1/runs/{size}/events/0 HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\
             Authorization: Bearer {token}\r\nContent-Length: {size}\r\n\r\n"
        );
        // What is too long must be refused from its head alone.
        let request = head + &filler(if size > 16 * MIB { 0 } else { size });
        let args = ["s_client", "-quiet", "-connect", address.as_str().unwrap()];
        timed(|| {
            let client = Running::start(&mut user.command_of("openssl".as_ref(), &args));
            client.child.stdin.as_ref().unwrap().write_all(request.as_bytes()).unwrap();
            String::from_utf8(client.finish().stdout).unwrap()
        })
    });
}
