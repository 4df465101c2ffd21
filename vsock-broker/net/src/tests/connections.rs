//! Queries, opaque connections and published ports.

use std::net::{Shutdown, TcpStream};
use std::ops::Deref;

use super::*;

struct Harness {
    broker: Broker,
    server: TcpListener,
    port: u16,
}

impl Harness {
    /// `listed.test` may resolve to loopback; `public.test` may not.
    fn new() -> Self {
        let server = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = server.local_addr().unwrap().port();
        let rule =
            |host| format!("[[egress]]\nhost = '{host}'\nports = [{port}]\nprotocol = 'tcp'\n");
        let policy = rule("public.test") + &rule("listed.test") + "addresses = ['127.0.0.1']";
        let broker = Setup { connection_limit: Some(3), ..Setup::new(policy) }.start();
        Self { broker, server, port }
    }

    fn connect(&self, host: &str) -> Stream {
        self.ask(&Request::Connect { host: host.into(), port: self.port })
    }

    fn server_was_reached(&self) -> bool {
        self.server.set_nonblocking(true).unwrap();
        self.server.accept().is_ok()
    }
}

impl Deref for Harness {
    type Target = Broker;

    fn deref(&self) -> &Broker {
        &self.broker
    }
}

#[test]
fn an_allowed_name_is_resolved_once_and_relayed_with_half_close() {
    let harness = Harness::new();
    let mut guest = harness.connect("Listed.Test.");
    assert_eq!(harness.event()["kind"], "net.resolve");
    let event = harness.event();
    assert_eq!((&event["decision"], &event["rule"]), (&"allow".into(), &"p:6".into()));
    assert_eq!(answer(&guest), Some(Reply::Allowed));

    let (mut server, _) = harness.server.accept().unwrap();
    guest.write_all(b"\x05\0\0\0quest\x03\0\0\0ion\0\0\0\0").unwrap();
    assert_eq!(io::read_to_string(&server).unwrap(), "question");
    server.write_all(b"answer").unwrap();
    drop(server);
    assert_eq!(io::read_to_string(&guest).unwrap(), "\x06\0\0\0answer\0\0\0\0");
    let close = harness.event();
    assert_eq!((&close["bytes_out"], &close["bytes_in"]), (&8.into(), &6.into()));
    assert_eq!(harness.resolved(), ["listed.test"]);
}

#[test]
fn no_query_and_no_denied_connection_resolves_anything() {
    let harness = Harness::new();
    for (name, decision) in [("secret.other.test", "deny"), ("listed.test", "allow")] {
        let guest = harness.ask(&Request::Query { name: name.into(), record_type: 1 });
        assert_eq!(harness.event()["decision"], decision);
        assert!(answer(&guest).is_some());
    }
    for host in ["secret.other.test", "127.0.0.1", "2130706433", "listed.test\0"] {
        let guest = harness.connect(host);
        assert_eq!(harness.event()["decision"], "deny", "{host}");
        assert!(answer(&guest).is_some());
    }
    assert!(harness.resolved().is_empty() && !harness.server_was_reached());
}

#[test]
fn a_name_that_resolves_to_loopback_is_denied_unless_listed() {
    let harness = Harness::new();
    let guest = harness.connect("public.test");
    harness.event();
    assert_eq!(harness.event()["rule"], "address");
    assert!(matches!(answer(&guest), Some(Reply::Denied(why)) if why.contains("loopback")));
    assert!(!harness.server_was_reached());
}

#[test]
fn what_cannot_be_recorded_does_not_happen() {
    for recorded in [0, 1] {
        let harness = Harness::new();
        let guest = harness.connect("listed.test");
        (0..recorded).for_each(|_| drop(harness.event()));
        harness.unanswered_event();
        harness.supervisor.shutdown(Shutdown::Both).unwrap();
        assert!(matches!(answer(&guest), Some(Reply::Failed(_))));
        assert_eq!(harness.resolved().len(), recorded);
        assert!(!harness.server_was_reached());
    }
}

#[test]
fn garbage_is_refused_and_recorded() {
    let harness = Harness::new();
    for garbage in [&b"GET / HTTP/1.1\r\n"[..], b"\x02\0\0\0{}"] {
        let mut guest = harness.guest();
        guest.write_all(garbage).unwrap();
        assert_eq!(harness.event()["rule"], "malformed");
        assert!(guest.read(&mut [0; 256]).unwrap() > 0);
    }
}

#[test]
fn a_connection_past_the_limit_is_refused_at_once() {
    let harness = Harness::new();
    let guests = [(); 4].map(|()| harness.guest());
    assert_eq!(harness.event()["rule"], "limit");
    assert!(matches!(answer(&guests[3]), Some(Reply::Denied(_))));
}

#[test]
fn a_guest_that_stops_without_a_half_close_resets_the_server() {
    let harness = Harness::new();
    let guest = harness.connect("listed.test");
    (0..2).for_each(|_| drop(harness.event()));
    assert_eq!(answer(&guest), Some(Reply::Allowed));
    let (server, _) = harness.server.accept().unwrap();
    drop(guest);
    assert_eq!(harness.event()["error"], "the guest reset the connection");
    assert_eq!(io::read_to_string(server).unwrap_err().kind(), io::ErrorKind::ConnectionReset);
}

#[test]
fn a_client_of_a_published_port_reaches_the_guest_only_once_it_is_recorded() {
    let harness = Harness::new();
    let guest = harness.ask(&Request::Accept);
    let mut client = TcpStream::connect(harness.published).unwrap();
    client.write_all(b"hi").unwrap();
    client.shutdown(Shutdown::Write).unwrap();
    let event = harness.event();
    assert_eq!((&event["kind"], &event["port"]), (&"net.accept".into(), &80.into()));
    assert_eq!(event["peer"], client.local_addr().unwrap().to_string());
    assert_eq!(answer(&guest), Some(Reply::Incoming(80)));
    let mut chunks = [0; 10];
    (&guest).read_exact(&mut chunks).unwrap();
    assert_eq!(&chunks, b"\x02\0\0\0hi\0\0\0\0");

    let guest = harness.ask(&Request::Accept);
    let _client = TcpStream::connect(harness.published).unwrap();
    harness.unanswered_event();
    harness.supervisor.shutdown(Shutdown::Both).unwrap();
    assert_eq!(answer(&guest), None);
}
