//! Ports of the guest, reached from the host.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::thread;

use casemate_tests::{User, eventually, noise};

fn get(address: SocketAddr) -> io::Result<Vec<u8>> {
    let mut server = TcpStream::connect(address)?;
    let mut response = Vec::new();
    server.write_all(b"GET /data HTTP/1.0\r\n\r\n")?;
    server.read_to_end(&mut response).map(|_| response)
}

#[test]
fn a_published_port_is_on_loopback_relays_clients_and_records_each() {
    let user = User::with_sandbox(&["-p", "0:80", "-p", "127.0.0.2:0:81"]);
    let data = noise(1);
    let published = user.summary()["published"].clone();
    let [open, closed]: [SocketAddr; 2] =
        [0, 1].map(|index| published[index]["address"].as_str().unwrap().parse().unwrap());
    assert_eq!([open.ip().to_string(), closed.ip().to_string()], ["127.0.0.1", "127.0.0.2"]);
    assert!(TcpStream::connect(("127.0.0.3", open.port())).is_err());

    user.casemate(&["cp", &user.file("data", &data), "box:/tmp"]).text(0);
    user.exec(&["-u", "nobody"], "httpd -h /tmp").text(0);
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| assert!(get(open).unwrap().ends_with(&data)));
        }
    });
    assert_eq!(get(closed).unwrap_err().kind(), io::ErrorKind::ConnectionReset);

    assert_eq!(user.fields("net.accept", "port"), [80, 80, 80, 80, 81]);
    eventually(|| user.events("net.close").len() == 5);
    user.casemate(&["stop", "box"]).text(0);
    assert!(TcpStream::connect(open).is_err());
}

#[test]
fn a_port_that_is_taken_is_refused_before_anything_starts() {
    let user = User::new();
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let flag = format!("{}:80", taken.local_addr().unwrap());
    user.sh(&["--publish", &flag], "true").assert_failed("already in use");
    assert!(!user.path("home/runs").exists());
}
