//! `contain`, and what `assure` finds after each step.

use std::fs;
use std::io::Read;
use std::net::TcpStream;

use casemate_tests::{PATIENCE, Server, User, eventually, send};
use rustix::process::Signal;

const POLICY: &str = "
credential = 'key'
[credentials.key]
from.file = 'secret'
guest_env = 'KEY'
[[shares]]
host = 'w'
guest = '/w'
access = 'read-write'
[[egress]]
host = 'stream.test'
protocol = 'tcp'
";

/// The overall result, and each surface's first letter.
fn assurance(user: &User) -> String {
    let answer = user.answer(&["assure", "box"], "assurance");
    assert!(answer["expires"].as_str() > answer["time"].as_str());
    eprintln!("{answer:#}");
    let surfaces = answer["surfaces"].as_array().unwrap();
    let results = surfaces.iter().map(|own| &own["result"].as_str().unwrap()[..1]);
    format!("{} {}", answer["assurance"].as_str().unwrap(), String::from_iter(results))
}

#[test]
fn each_step_takes_more_away_and_assure_sees_it_for_itself() {
    let echo = Server::answering(|head, _| {
        (200, head.matches("the-real-secret").count().to_string().into())
    });
    let (stream, accepted) = Server::accepting();
    let user = User::new();
    user.mkdir("w");
    user.file("secret", "the-real-secret");
    let route = format!("connect_to = '127.0.0.1:{}'", stream.port);
    user.file("p.toml", echo.policy() + POLICY + &route);
    user.start_sandbox(&["--policy", "p.toml", "--publish", "0:80"]);
    let published = user.summary()["published"][0]["address"].as_str().unwrap().to_owned();

    let script = r#"exec 3>/w/file; try() { wget -qO- --header "X-Key: $KEY" http://allowed.test/
        printf x >&3 && printf ' wrote'; touch /w/$1 && printf ' made'; echo " read $(cat /w/file)"; }
        try first; read go; try second; exec nc stream.test 443"#;
    let mut exec = user.begin(&["exec", "-i", "box", "sh", "-c", script]);
    exec.expect_line("1 wrote made read x");
    assert_eq!(assurance(&user), "failed fffffcff");

    user.casemate(&["contain", "box", "restrict"]).text(0);
    exec.send_line();
    exec.expect_line("0 read x");
    let mut open = accepted.recv_timeout(PATIENCE).unwrap();
    assert_eq!(assurance(&user), "failed ffpffcfp");

    user.casemate(&["contain", "box", "isolate"]).text(0);
    open.set_read_timeout(Some(PATIENCE)).unwrap();
    let end = open.read(&mut [0]).map_err(|error| error.kind());
    assert!(matches!(end, Ok(0) | Err(std::io::ErrorKind::ConnectionReset)), "{end:?}");
    assert!(TcpStream::connect(published).is_err());
    eventually(|| exec.child.try_wait().unwrap().is_some());
    exec.finish().text(137);
    user.exec(&[], "true").assert_failed("is isolated");
    eventually(|| !user.events("share.end").is_empty() && assurance(&user) == "partial pppppccp");

    user.casemate(&["contain", "box", "terminate"]).text(0);
    user.assert_ended("terminated");
    user.assert_claim(&[]);
    assert_eq!(user.fields("run.contain", "action"), ["restrict", "isolate", "terminate"]);
    assert_eq!(assurance(&user), "partial cccccccp");
    fs::remove_dir_all(user.path("w")).unwrap();
    assert_eq!(assurance(&user), "confirmed cccccccc");
    let text = user.casemate(&["assure"]).text(0);
    assert!(text.contains("at allowed.test:80, stream.test:443"), "{text}");
    assert!(text.contains("credentials key"), "{text}");
}

#[test]
fn a_frozen_guest_that_is_let_go_on_is_ended_and_is_a_breach() {
    let user = User::with_sandbox(&[]);
    user.casemate(&["contain", "box", "isolate"]).text(0);
    assert!(assurance(&user).starts_with("partial"));
    // With its supervisor stopped, only `assure` is looking.
    send(user.supervisor(), Signal::STOP);
    send(user.jails()[0].1, Signal::CONT);
    assert!(assurance(&user).starts_with("failed f"));
    send(user.supervisor(), Signal::CONT);
    eventually(|| user.summary()["state"] == "exited");
    assert_eq!(user.report()["faults"][0]["assumption"], "freeze");
    assert_eq!(user.report()["claim"], "breached");
}
