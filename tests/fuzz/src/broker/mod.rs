//! The whole broker, between a guest and a server on loopback.

pub mod hello;
pub mod requests;
pub mod responses;

use std::io::{Read, Write};
use std::net::TcpListener;
use std::sync::atomic::{AtomicBool, Ordering};

use casemate_broker::harness::{Broker, Chunked, Events, READ_TIMEOUT, Setup, THREAD};
use casemate_protocol::broker::{BrokeredSecret, Secret};
use rustix::net::sockopt;

/// In both cases, so that no folding of other text can make it.
const SECRET: &str = "sk-Real-Secret-0123";
/// What base64 always makes of it, at each of the three places where it can start.
const IN_BASE64: [&str; 3] =
    ["c2stUmVhbC1TZWNyZXQtMDEyM", "NrLVJlYWwtU2VjcmV0LTAxMj", "zay1SZWFsLVNlY3JldC0wMTIz"];
const PLACEHOLDER: &str = "casemate0123456789a";

/// tokio catches a panic in a task. The real broker would abort.
static HAS_PANICKED: AtomicBool = AtomicBool::new(false);

/// One broker serves all of a target's inputs, as it does all of a guest's connections.
struct Fixture {
    broker: Broker,
    events: Events,
    server: TcpListener,
}

impl Fixture {
    /// Each of `rules` is the rest of a rule for `a.test:80`, and may name the credential `key`.
    fn new(rules: &[&str]) -> Self {
        let usual = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            HAS_PANICKED.fetch_or(std::thread::current().name() == Some(THREAD), Ordering::SeqCst);
            usual(panic);
        }));
        let server = TcpListener::bind("127.0.0.1:0").unwrap();
        // It holds for `accept`, and for each connection that this gives.
        sockopt::set_socket_timeout(&server, sockopt::Timeout::Recv, READ_TIMEOUT).unwrap();
        let address = server.local_addr().unwrap();
        let rule = format!("[[egress]]\nhost = 'a.test'\nports = [80]\nconnect_to = '{address}'");
        let rules = String::from_iter(rules.iter().map(|rest| format!("{rule}\n{rest}\n")));
        let secrets = vec![BrokeredSecret {
            name: "key".into(),
            placeholder: PLACEHOLDER.into(),
            secret: Secret::new(SECRET.into()),
            lifetime: None,
        }];
        let policy = format!("[credentials.key]\n{rules}");
        let broker = Setup { policy, secrets, ..Setup::default() }.start();
        Self { events: broker.record_all(), broker, server }
    }

    /// A new connection, on which the guest has sent these pieces. The broker may reset it early.
    fn send<'a>(&self, pieces: impl IntoIterator<Item = &'a [u8]>) -> Chunked {
        let mut guest = self.broker.open("a.test", 80);
        let _ = pieces.into_iter().try_for_each(|piece| guest.write_all(piece));
        guest
    }
}

/// Half-closes, and gives all that the guest receives until an end or a reset.
fn read_all(mut guest: Chunked) -> Vec<u8> {
    let mut received = Vec::new();
    let _ = guest.half_close();
    let _ = guest.read_to_end(&mut received);
    assert!(!HAS_PANICKED.swap(false, Ordering::SeqCst), "a task panicked");
    received
}

fn has_secret(bytes: &[u8]) -> bool {
    let is_there = |form: &&str| bytes.windows(form.len()).any(|part| part == form.as_bytes());
    [SECRET].iter().chain(&IN_BASE64).any(is_there)
}
