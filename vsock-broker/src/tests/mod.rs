//! The whole broker, between a scripted guest, a scripted supervisor and servers on loopback.

mod amendments;
mod canaries;
mod connections;
mod credentials;
mod inside;
mod requests;
mod server;

use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::os::unix::net::UnixStream as Stream;
use std::sync::mpsc;
use std::time::Duration;

use casemate_evidence::Crossing;
use casemate_policy::Lookup;
use casemate_protocol::briefing::{Loan, Proxies, Secret, Signer};
use casemate_protocol::egress::{Reply, Request};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};
use serde_json::Value;

use super::*;
use crate::egress::Resolving;
use crate::recorder::Recorded;
use casemate_protocol::permit::Grant;

const PATIENCE: Option<Duration> = Some(Duration::from_secs(60));

/// Resolves every name to loopback, and remembers it.
#[derive(Clone, Default)]
struct Spy(Arc<Mutex<Vec<String>>>);

impl Resolver for Spy {
    fn resolve<'a>(&self, lookup: &'a Recorded<Lookup>) -> Resolving<'a> {
        let name = lookup.get().name();
        lock(&self.0).push(name.into());
        let addresses =
            if name.starts_with("unknown") { Vec::new() } else { vec![Ipv4Addr::LOCALHOST.into()] };
        Box::pin(async { Ok(addresses) })
    }
}

#[derive(Default)]
struct Setup {
    /// Without its version.
    policy: String,
    /// The text of the file `ca.pem`.
    authority: Option<String>,
    loans: Vec<Loan>,
    canaries: Vec<String>,
    proxies: Proxies,
    connection_limit: Option<u16>,
}

struct Broker {
    channel: OwnedFd,
    supervisor: Stream,
    renewals: Stream,
    amendments: Stream,
    grant: Grant,
    published: SocketAddr,
    spy: Spy,
}

/// Stands in for the CA that the supervisor makes.
fn signer() -> Signer {
    let (mut params, key) =
        (rcgen::CertificateParams::default(), rcgen::KeyPair::generate().unwrap());
    params.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
    params.distinguished_name.push(rcgen::DnType::CommonName, "CA");
    let root = params.self_signed(&key).unwrap().pem();
    Signer { name: "CA".into(), key: Secret::new(key.serialize_pem()), root, chain: Vec::new() }
}

impl Setup {
    fn start(self) -> Broker {
        let (channel, supervisor, renewals) =
            (handoff::channel().unwrap(), Stream::pair().unwrap(), Stream::pair().unwrap());
        let (listener, spy) = (TcpListener::bind("127.0.0.1:0").unwrap(), Spy::default());
        let (published, resolver) = (listener.local_addr().unwrap(), Box::new(spy.clone()));
        let briefing = Briefing {
            policy: Policy::parse("p", format!("version = 1\n{}", self.policy).as_bytes()).unwrap(),
            guest: 0,
            recorder: 1,
            renewals: 2,
            attestations: 4,
            permit: 5,
            amendments: 6,
            canaries: self.canaries,
            published: vec![(3, 80)],
            listeners: None,
            loans: self.loans,
            authorities: self.authority.map(|pem| ("ca.pem".into(), pem)).into_iter().collect(),
            proxies: self.proxies,
            signer: signer(),
        };
        let (grant, attestations) = (Grant::new().unwrap(), Stream::pair().unwrap().1.into());
        let (permit, amendments) = (grant.permit().unwrap().0, Stream::pair().unwrap());
        amendments.0.set_read_timeout(PATIENCE).unwrap();
        let mut passed = [
            channel.1,
            supervisor.1.into(),
            renewals.1.into(),
            listener.into(),
            attestations,
            permit,
            amendments.1.into(),
        ]
        .map(Some);
        let take =
            move |number: RawFd| Ok(passed[usize::try_from(number).unwrap()].take().unwrap());
        let broker =
            serve(briefing, take, resolver, self.connection_limit.unwrap_or(CONNECTION_LIMIT));
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        std::thread::spawn(move || runtime.block_on(broker).unwrap());
        supervisor.0.set_read_timeout(PATIENCE).unwrap();
        Broker {
            channel: channel.0,
            supervisor: supervisor.0,
            renewals: renewals.0,
            amendments: amendments.0,
            grant,
            published,
            spy,
        }
    }
}

impl Broker {
    fn guest(&self) -> Stream {
        let guest = handoff::open(&self.channel, casemate_protocol::EGRESS_PORT).unwrap();
        guest.set_read_timeout(PATIENCE).unwrap();
        guest
    }

    fn ask(&self, request: &Request) -> Stream {
        let guest = self.guest();
        frame::write(&guest, request).unwrap();
        guest
    }

    /// A client's connection, as init relays it.
    fn open(&self, host: &str, port: u16) -> Chunked {
        let guest = self.ask(&Request::Connect { host: host.into(), port });
        assert_eq!(answer(&guest), Some(Reply::Allowed));
        Chunked { guest, left: 0 }
    }

    /// With TLS to `name`, trusting only the run's CA.
    fn open_tls(&self, host: &str, name: &str) -> StreamOwned<ClientConnection, Chunked> {
        let Some(Reply::Authority(pem)) = answer(&self.ask(&Request::Trust)) else { panic!() };
        let mut roots = RootCertStore::empty();
        roots.add(CertificateDer::from_pem_slice(pem.as_bytes()).unwrap()).unwrap();
        let config = ClientConfig::builder_with_provider(tls::provider())
            .with_safe_default_protocol_versions();
        let config = config.unwrap().with_root_certificates(roots).with_no_client_auth();
        let client = ClientConnection::new(config.into(), name.to_owned().try_into().unwrap());
        StreamOwned::new(client.unwrap(), self.open(host, 443))
    }

    fn unanswered_event(&self) -> Value {
        serde_json::to_value(frame::read::<Crossing>(&self.supervisor).unwrap()).unwrap()
    }

    fn event(&self) -> Value {
        let event = self.unanswered_event();
        (&self.supervisor).write_all(&[0]).unwrap();
        event
    }

    /// From now on every event is answered by itself.
    fn record_all(&self) -> Events {
        let ((events, recorded), mut supervisor) =
            (mpsc::channel(), self.supervisor.try_clone().unwrap());
        std::thread::spawn(move || {
            while let Ok(Some(event)) = frame::read::<Crossing>(&supervisor) {
                let _ =
                    (events.send(serde_json::to_value(event).unwrap()), supervisor.write_all(&[0]));
            }
        });
        Events(recorded)
    }

    fn resolved(&self) -> Vec<String> {
        lock(&self.spy.0).clone()
    }
}

struct Events(mpsc::Receiver<Value>);

impl Events {
    /// Passes over those of other kinds.
    fn next(&self, kind: &str) -> Value {
        let mut events = std::iter::repeat_with(|| self.0.recv_timeout(PATIENCE.unwrap()).unwrap());
        events.find(|event| event["kind"] == kind).unwrap()
    }
}

fn answer(guest: &Stream) -> Option<Reply> {
    frame::read(guest).unwrap()
}

struct Chunked {
    guest: Stream,
    left: usize,
}

impl Read for Chunked {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.left == 0 {
            let mut prefix = [0; 4];
            self.guest.read_exact(&mut prefix).or(Err(io::ErrorKind::ConnectionReset))?;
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
