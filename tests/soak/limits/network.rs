//! Messages to the broker, how long it waits, and the limits that a policy sets.

use std::io::{self, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Mutex, mpsc};
use std::thread;
use std::time::Duration;

use casemate_tests::{Server, User, busybox, isolated, setting};

use super::http::{OK, SCRIPT, rules, web};
use super::{KIB, MIB, Trials, around, assert_unharmed, casemate, rule, start_python};

const TCP: &str = "protocol = 'tcp'\n";

/// A time cannot be met exactly, so each is tried a little short of it and a little past it.
#[test]
fn of_messages_and_waits() {
    let user = User::new();
    let mut trials = Trials::default();
    // With its queue full, it leaves further connections unanswered.
    let deaf = TcpListener::bind("127.0.0.1:0").unwrap();
    rustix::net::listen(&deaf, 0).unwrap();
    let address = deaf.local_addr().unwrap();
    let _queued = TcpStream::connect(address).unwrap();
    let mut policy = rules();
    policy += &format!("[[egress]]\nhost = 'deaf.test'\nports = [80]\nconnect_to = '{address}'\n");
    for seconds in [25, 35, 300] {
        let stalling = Server::tcp(move |mut client| {
            thread::sleep(Duration::from_secs(seconds));
            let _ = client.write_all(b"This is no TLS.");
        });
        policy += &rule(&format!("stall{seconds}"), &stalling);
    }
    start_python(&user, &policy);
    let late = "timed out";
    let refused = "HTTP/1.1 403";
    let table = [
        ("message_bytes", around(4 * KIB, "Allowed", "no valid request")),
        ("wait_before_request", vec![(55, "Allowed"), (65, late), (600, late)]),
        ("wait_before_body", vec![(55, OK), (65, refused), (600, refused)]),
        ("wait_for_connection", vec![(10, "HTTP/1.1 502")]),
        ("wait_for_handshake", vec![(25, "corrupt message"), (35, "deadline"), (300, "deadline")]),
        ("wait_half_closed", vec![(3, OK), (8, "HTTP/1.1 502"), (50, "HTTP/1.1 502")]),
    ];
    trials.in_guest(&user, SCRIPT, &table);
    assert_eq!(user.events("broker.refuse").len(), 4);
    assert_unharmed(&user);
}

#[test]
fn of_a_names_addresses() {
    isolated(|| {
        let user = User::new();
        let mut trials = Trials::default();
        let cases = around(8, "with 8 tried", "with 8 tried");
        let hosts = cases.iter().flat_map(|(count, _)| {
            (1..=*count).map(move |last| format!("127.0.0.{last} n{count}.test\n"))
        });
        busybox(&["mount", "--bind", &user.file("hosts", String::from_iter(hosts)), "/etc/hosts"]);
        // Nothing listens in this namespace, so each address fails at once.
        let rule = "host = '*.test'\nports = [80]\naddresses = ['127.0.0.0/8']";
        user.file("p.toml", format!("version = 1\n[[egress]]\n{rule}"));
        user.start_sandbox(&["--policy", "p.toml"]);
        trials.on_host("addresses", cases, |count| {
            let name = format!("n{count}.test");
            let (text, took) = casemate(&user, &["exec", "box", "--", "wget", "-q", &name]);
            assert!(text.contains("502"), "{text}");
            let tried = user.events("net.connect").into_iter().filter(|own| own["host"] == *name);
            (format!("502, with {} tried", tried.count()), took)
        });
        assert_unharmed(&user);
    });
}

#[test]
fn of_the_time_to_take_what_was_sent() {
    // It sends until every buffer on the way is full.
    const CLIENT: &str = "
import socket
server = socket.create_connection(('slow.test', 80), 3)
try:
    while True: server.send(bytes(1 << 16))
except TimeoutError: pass";
    let trials = Mutex::new(Trials::default());
    let image = setting("CASEMATE_TEST_IMAGE");
    let cases = [(25, "exit 0: ."), (40, "was cut off"), (300, "was cut off")];
    crate::in_parallel(3, 3, |number| {
        let user = User::new();
        let case = cases[usize::try_from(number).unwrap()];
        let slow = Server::tcp(move |mut client| {
            thread::sleep(Duration::from_secs(case.0));
            let _ = io::copy(&mut client, &mut io::sink());
        });
        user.file("p.toml", format!("version = 1\n{}{TCP}", rule("slow", &slow)));
        let run = ["run", "--policy", "p.toml", "--image", &image, "python3", "-c", CLIENT];
        let (text, took) = casemate(&user, &run);
        trials.lock().unwrap().note("seconds before a server reads", case, (text + ".", took));
        user.assert_ended("finished");
    });
}

#[test]
fn that_a_policy_sets() {
    let mut trials = Trials::default();
    let greeter = Server::tcp(|mut client| {
        let _ = client.write_all(b"!").and_then(|()| io::copy(&mut client, &mut io::sink()));
    });
    let (report, counts) = mpsc::channel();
    let counter = Server::tcp(move |mut client| {
        let mut bytes = Vec::new();
        let _ = io::copy(&mut client, &mut bytes);
        let _ = client.write_all(bytes.len().to_string().as_bytes());
        report.send(bytes.len() as u64).unwrap();
    });
    let rules = rule("web", &web()) + &rule("greeter", &greeter) + TCP;
    let rules = rules + &rule("counter", &counter) + TCP;
    let mut with = |limits: &str, table: &[_]| {
        let user = User::new();
        start_python(&user, &format!("{rules}[limits]\n{limits}"));
        trials.in_guest(&user, SCRIPT, table);
        assert_unharmed(&user);
    };
    let rates = vec![(2, "2 served, 0 told"), (3, "2 served, 1 told"), (20, "2 served, 18 told")];
    with("requests_per_second = 2", &[("policy_requests_per_second", rates)]);
    let open =
        vec![(50, "50 open, 0 reset"), (51, "50 open, 1 reset"), (500, "50 open, 450 reset")];
    with("connections = 50", &[("policy_connections", open)]);
    for case in around(MIB, "1048576 arrived, and then HTTP/1.1 403", "cut off") {
        with("bytes_out = '1M'", &[("policy_bytes_out", vec![case])]);
        assert!(counts.recv().unwrap() <= MIB);
    }
}
