//! The whole broker on a thread, with the ends that a guest and a supervisor would hold. It is for
//! the tests and for `tests/fuzz/`.
#![allow(clippy::unwrap_used)]

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::os::fd::{OwnedFd, RawFd};
use std::os::unix::net::UnixStream as Stream;
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use casemate_policy::{Lookup, Policy};
use casemate_protocol::broker::{
    BrokerConfig, BrokeredSecret, FromBroker, Proxies, Secret, Signer, ToBroker,
};
use casemate_protocol::egress::{Reply, Request};
use casemate_protocol::permit::Revoker;
use casemate_protocol::{frame, handoff};
use casemate_record::BrokerEvent;
use serde_json::Value;

use crate::dial::{Resolver, Resolving};
use crate::listener::CONNECTION_LIMIT;
use crate::mutex::lock;
use crate::recorder::Recorded;
use crate::serve;

/// The name of each broker's thread.
pub const THREAD: &str = "broker";
/// How long a read may take before it counts as hung.
pub const READ_TIMEOUT: Option<Duration> = Some(Duration::from_secs(60));

/// Resolves a name to loopback, unless it starts with `unknown`, and remembers it.
#[derive(Clone, Default)]
pub struct FakeResolver {
    /// The names that it was asked for.
    pub names: Arc<Mutex<Vec<String>>>,
    has_public_dns: bool,
}

impl Resolver for FakeResolver {
    fn resolve<'a>(&self, lookup: &'a Recorded<Lookup>) -> Resolving<'a> {
        let name = lookup.get().name();
        lock(&self.names).push(name.into());
        loopback_if(!name.starts_with("unknown"))
    }

    fn probe(&self, _: &Recorded<Lookup>) -> Resolving<'static> {
        loopback_if(self.has_public_dns)
    }
}

fn loopback_if(is_found: bool) -> Resolving<'static> {
    let addresses = is_found.then(|| vec![Ipv4Addr::LOCALHOST.into()]);
    Box::pin(std::future::ready(addresses.ok_or(io::ErrorKind::NotFound.into())))
}

/// What a broker is told.
#[derive(Default)]
pub struct Setup {
    /// Without its version.
    pub policy: String,
    /// The text of the file `ca.pem`.
    pub authority: Option<String>,
    /// The credentials.
    pub secrets: Vec<BrokeredSecret>,
    /// The canaries' tokens.
    pub canaries: Vec<String>,
    /// The host's proxies.
    pub proxies: Proxies,
    /// Whether the resolver has a way to the public DNS.
    pub has_public_dns: bool,
    /// In place of the real one.
    pub connection_limit: Option<u16>,
}

/// A broker that runs until this is dropped.
pub struct Broker {
    /// The VMM's end, which hands connections over.
    pub channel: OwnedFd,
    /// The supervisor's end of its channel.
    pub supervisor: Stream,
    /// The events that have come on that, and the other messages.
    pub(crate) events: Arc<Mutex<mpsc::Receiver<Value>>>,
    #[cfg_attr(not(test), expect(dead_code))]
    pub(crate) messages: Mutex<mpsc::Receiver<FromBroker<BrokerEvent>>>,
    /// Its permission to use secrets.
    pub revoker: Revoker,
    /// The address that is published as the guest's port 80.
    pub published: SocketAddr,
    /// Its resolver.
    pub resolver: FakeResolver,
}

/// Stands in for the CA that the supervisor makes.
fn signer() -> Signer {
    let mut params = rcgen::CertificateParams::default();
    let key = rcgen::KeyPair::generate().unwrap();
    params.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
    params.distinguished_name.push(rcgen::DnType::CommonName, "CA");
    let root = params.self_signed(&key).unwrap().pem();
    Signer { name: "CA".into(), key: Secret::new(key.serialize_pem()), root, chain: Vec::new() }
}

impl Setup {
    /// Starts the broker.
    pub fn start(self) -> Broker {
        let channel = handoff::channel().unwrap();
        let supervisor = Stream::pair().unwrap();
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let resolver =
            FakeResolver { has_public_dns: self.has_public_dns, ..FakeResolver::default() };
        let published = listener.local_addr().unwrap();

        let config = BrokerConfig {
            policy: Policy::parse("p", format!("version = 1\n{}", self.policy).as_bytes()).unwrap(),
            guest: 0,
            supervisor: 1,
            permit: 3,
            canaries: self.canaries,
            published: vec![(2, 80)],
            is_pod: false,
            secrets: self.secrets,
            authorities: self.authority.map(|pem| ("ca.pem".into(), pem)).into_iter().collect(),
            proxies: self.proxies,
            signer: signer(),
        };
        let revoker = Revoker::new().unwrap();
        let permit = revoker.permit().unwrap().0;
        let mut passed = [channel.1, supervisor.1.into(), listener.into(), permit].map(Some);
        let take =
            move |number: RawFd| Ok(passed[usize::try_from(number).unwrap()].take().unwrap());
        let limit = self.connection_limit.unwrap_or(CONNECTION_LIMIT);
        let broker = serve(config, take, Box::new(resolver.clone()), limit);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let thread = std::thread::Builder::new().name(THREAD.into());
        thread.spawn(move || runtime.block_on(broker).unwrap()).unwrap();
        let reader = supervisor.0.try_clone().unwrap();
        let events = mpsc::channel();
        let messages = mpsc::channel();
        std::thread::spawn(move || {
            while let Ok(Some(message)) = frame::read(&reader) {
                match message {
                    FromBroker::Event(event) => {
                        drop(events.0.send(serde_json::to_value::<BrokerEvent>(event).unwrap()))
                    }
                    message => drop(messages.0.send(message)),
                }
            }
        });
        Broker {
            channel: channel.0,
            supervisor: supervisor.0,
            events: Arc::new(events.1.into()),
            messages: messages.1.into(),
            revoker,
            published,
            resolver,
        }
    }
}

impl Broker {
    /// A new connection to the port for egress.
    pub fn guest(&self) -> Stream {
        let guest = handoff::open(&self.channel, casemate_protocol::EGRESS_PORT).unwrap();
        guest.set_read_timeout(READ_TIMEOUT).unwrap();
        guest
    }

    /// The same, with its request sent.
    pub fn ask(&self, request: &Request) -> Stream {
        let guest = self.guest();
        frame::write(&guest, request).unwrap();
        guest
    }

    /// A client's connection, as init relays it.
    pub fn open(&self, host: &str, port: u16) -> Chunked {
        let guest = self.ask(&Request::Connect { host: host.into(), port });
        assert_eq!(answer(&guest), Some(Reply::Allowed));
        Chunked { guest, left: 0 }
    }

    /// From now on every event is answered by itself.
    pub fn record_all(&self) -> Events {
        let (events, recorded) = mpsc::channel();
        let supervisor = self.supervisor.try_clone().unwrap();
        let unanswered = self.events.clone();
        std::thread::spawn(move || {
            for event in lock(&unanswered).iter() {
                let _ = events.send(event);
                let _ = frame::write(&supervisor, &ToBroker::<Policy>::Recorded(1));
            }
        });
        Events(recorded)
    }
}

/// The events that have been answered. Each is here before the broker acts on it.
pub struct Events(pub mpsc::Receiver<Value>);

/// The reply to a request, unless the connection was closed.
pub fn answer(guest: &Stream) -> Option<Reply> {
    frame::read(guest).unwrap()
}

/// A client's bytes, in init's chunks.
pub struct Chunked {
    pub(crate) guest: Stream,
    pub(crate) left: usize,
}

impl Chunked {
    /// Says that the client has no more to send.
    pub fn half_close(&mut self) -> io::Result<()> {
        self.write(&[]).map(drop)
    }
}

impl Read for Chunked {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.left == 0 {
            let mut prefix = [0; 4];
            self.guest.read_exact(&mut prefix).map_err(|error| {
                assert_ne!(error.kind(), io::ErrorKind::WouldBlock, "the broker hangs");
                io::ErrorKind::ConnectionReset
            })?;
            self.left = u32::from_le_bytes(prefix) as usize;
        }
        let most = buffer.len().min(self.left);
        self.guest.read(&mut buffer[..most]).inspect(|length| self.left -= length)
    }
}

impl Write for Chunked {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let prefix = u32::try_from(bytes.len()).unwrap().to_le_bytes();
        self.guest.write_all(&[&prefix, bytes].concat()).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
