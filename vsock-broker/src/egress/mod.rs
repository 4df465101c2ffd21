//! DNS queries and outbound connections.

mod network;
mod relay;
#[cfg(test)]
mod tests;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use casemate_evidence::{Crossing, Decision};
use casemate_policy::{Denial, Endpoint, Host, Policy, Route};
use casemate_protocol::egress::{Reply, Request};
use casemate_protocol::frame;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UnixStream};
use tokio::sync::{Semaphore, SetOnce, watch};

use crate::recorder::Recorder;
pub use network::{HostResolver, Resolver};
use relay::Totals;

/// The most requests and connections at once.
const CONNECTION_LIMIT: u16 = 1024;
/// How long the guest has to send its request.
const REQUEST_LIMIT: Duration = Duration::from_secs(60);
/// The most of a name's addresses that are tried.
const ADDRESS_LIMIT: usize = 8;
/// The most characters of the guest's text that are recorded in one field. Any host fits.
const TEXT_LIMIT: usize = 256;

pub struct Egress<R> {
    policy: Policy,
    recorder: Recorder,
    resolver: R,
    room: Arc<Semaphore>,
    connections: AtomicU64,
    stopping: SetOnce<()>,
    /// Each connection that may have more to send to its server holds a receiver of this.
    senders: watch::Sender<()>,
}

/// One request for a connection, as the record names it.
struct Attempt {
    connection: u64,
    host: String,
    port: u16,
}

/// Why there is no connection.
enum Stop {
    Denied(Refusal, Option<SocketAddr>),
    Failed(io::Error),
    /// The record cannot be written, so nothing more may happen.
    Unrecorded(io::Error),
}

/// The built-in rule that denies a request, and the reason.
struct Refusal(&'static str, String);

impl<R: Resolver> Egress<R> {
    pub fn new(policy: Policy, recorder: Recorder, resolver: R) -> Self {
        let room = Arc::new(Semaphore::new(CONNECTION_LIMIT.into()));
        Self {
            policy,
            recorder,
            resolver,
            room,
            connections: AtomicU64::new(0),
            stopping: SetOnce::new(),
            senders: watch::Sender::new(()),
        }
    }

    /// Cuts the open connections, and returns when their totals are in the record.
    pub async fn stop(&self) {
        let _ = self.stopping.set(());
        let _ = self.room.acquire_many(CONNECTION_LIMIT.into()).await;
    }

    /// Serves a connection from the guest in a task of its own, or refuses it if there are too
    /// many. Refusing in line slows a flood down to the speed of the record.
    pub async fn admit(self: &Arc<Self>, mut guest: UnixStream) -> io::Result<()> {
        let Ok(place) = self.room.clone().try_acquire_owned() else {
            let reason = format!("a sandbox may have {CONNECTION_LIMIT} connections at once");
            return self.refuse(&mut guest, Refusal("limit", reason)).await;
        };
        let egress = self.clone();
        tokio::spawn(async move {
            // The only failure is the record's, and the supervisor ends the sandbox for that.
            let _ = egress.serve(guest).await;
            drop(place);
        });
        Ok(())
    }

    async fn serve(&self, mut guest: UnixStream) -> io::Result<()> {
        let request = tokio::time::timeout(REQUEST_LIMIT, read_request(&mut guest)).await;
        match request.unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into())) {
            Ok(Request::Query { name, record_type }) => self.query(guest, &name, record_type).await,
            Ok(Request::Connect { host, port }) => self.connect(guest, &host, port).await,
            Ok(Request::Flush) => {
                self.senders.closed().await;
                reply(&mut guest, &Reply::Allowed).await;
                Ok(())
            }
            Err(error) => {
                let reason = format!("the guest sent no valid request: {}", error.kind());
                self.refuse(&mut guest, Refusal("malformed", reason)).await
            }
        }
    }

    async fn refuse(&self, guest: &mut UnixStream, refusal: Refusal) -> io::Result<()> {
        self.recorder.record(Crossing::Refuse { decision: refusal.decision() }).await?;
        reply(guest, &Reply::Denied(refusal.1)).await;
        Ok(())
    }

    /// Only decides and records. Nothing is resolved until there is a connection to make.
    async fn query(&self, mut guest: UnixStream, name: &str, record_type: u16) -> io::Result<()> {
        let (host, parsed) = parse_host(name);
        let (decision, answer) =
            match parsed.and_then(|host| Ok(self.policy.decide_query(&host)?)) {
                Ok(rule) => (allow(rule), Reply::Allowed),
                Err(refusal) => (refusal.decision(), Reply::Denied(refusal.1)),
            };
        self.recorder.record(Crossing::Query { host, record_type, decision }).await?;
        reply(&mut guest, &answer).await;
        Ok(())
    }

    async fn connect(&self, mut guest: UnixStream, host: &str, port: u16) -> io::Result<()> {
        let (host, parsed) = parse_host(host);
        let connection = self.connections.fetch_add(1, Ordering::Relaxed);
        let attempt = Attempt { connection, host, port };
        match self.open(&attempt, parsed).await {
            Ok(server) => {
                let sending = self.senders.subscribe();
                reply(&mut guest, &Reply::Allowed).await;
                let totals = relay::join(guest, server, sending, self.stopping.wait()).await;
                self.recorder.record(attempt.closed(totals)).await?;
            }
            Err(Stop::Denied(refusal, address)) => {
                self.recorder.record(attempt.decided(address, refusal.decision())).await?;
                reply(&mut guest, &Reply::Denied(refusal.1)).await;
            }
            Err(Stop::Failed(error)) => {
                let reason = format!("cannot reach {} on port {port}: {error}", attempt.host);
                let totals = Totals { error: Some(error), ..Totals::default() };
                self.recorder.record(attempt.closed(totals)).await?;
                reply(&mut guest, &Reply::Failed(reason)).await;
            }
            Err(Stop::Unrecorded(error)) => return Err(error),
        }
        Ok(())
    }

    /// A name is resolved once, and the connection goes to the very address that was checked.
    async fn open(
        &self,
        attempt: &Attempt,
        host: Result<Host, Refusal>,
    ) -> Result<TcpStream, Stop> {
        let host = host.map_err(|refusal| Stop::Denied(refusal, None))?;
        let route = self.policy.decide_connect(&host, attempt.port);
        let lookup = match route.map_err(|denial| Stop::Denied(denial.into(), None))? {
            Route::Direct(endpoint) => return self.dial(attempt, endpoint).await,
            Route::Resolve(lookup) => lookup,
        };
        let (connection, decision) = (attempt.connection, allow(lookup.rule()));
        let event = Crossing::Resolve { connection, host: attempt.host.clone(), decision };
        let lookup = self.recorder.permit(lookup, event).await.map_err(Stop::Unrecorded)?;
        let addresses = self.unless_stopped(self.resolver.resolve(&lookup)).await?;

        let (mut admitted, mut stop) =
            (Vec::new(), Stop::Failed(io::Error::other("it has no address")));
        for ip in addresses {
            match lookup.get().admit(ip) {
                Ok(endpoint) => admitted.push(endpoint),
                Err(denial) => stop = Stop::Denied(denial.into(), Some((ip, attempt.port).into())),
            }
        }
        for endpoint in admitted.into_iter().take(ADDRESS_LIMIT) {
            match self.dial(attempt, endpoint).await {
                Err(failed @ Stop::Failed(_)) => stop = failed,
                result => return result,
            }
        }
        Err(stop)
    }

    async fn dial(&self, attempt: &Attempt, endpoint: Endpoint<'_>) -> Result<TcpStream, Stop> {
        let event = attempt.decided(Some(endpoint.address()), allow(endpoint.rule()));
        let endpoint = self.recorder.permit(endpoint, event).await.map_err(Stop::Unrecorded)?;
        self.unless_stopped(network::connect(&endpoint)).await
    }

    async fn unless_stopped<T>(
        &self,
        work: impl Future<Output = io::Result<T>>,
    ) -> Result<T, Stop> {
        tokio::select! {
            biased;
            _ = self.stopping.wait() => Err(Stop::Failed(relay::ended())),
            result = work => result.map_err(Stop::Failed),
        }
    }
}

impl Attempt {
    fn decided(&self, address: Option<SocketAddr>, decision: Decision) -> Crossing {
        let Self { connection, port, .. } = *self;
        Crossing::Connect { connection, host: self.host.clone(), port, address, decision }
    }

    fn closed(&self, Totals { bytes_out, bytes_in, error }: Totals) -> Crossing {
        let error = error.map(|error| error.to_string());
        Crossing::Close { connection: self.connection, bytes_out, bytes_in, error }
    }
}

impl Refusal {
    fn decision(&self) -> Decision {
        Decision::Deny { rule: self.0.into(), reason: self.1.clone() }
    }
}

impl From<Denial> for Refusal {
    fn from(denial: Denial) -> Self {
        let rule = match denial {
            Denial::NoRule(_) => "default",
            Denial::Address { .. } => "address",
        };
        Self(rule, denial.to_string())
    }
}

fn allow(rule: &str) -> Decision {
    Decision::Allow { rule: rule.into() }
}

/// The guest's text as it is to be recorded, and the host that it means.
fn parse_host(text: &str) -> (String, Result<Host, Refusal>) {
    match text.parse::<Host>() {
        Ok(host) => (host.to_string(), Ok(host)),
        Err(_) => {
            let refusal = Refusal("malformed", "that is not a host name or an address".into());
            (text.chars().take(TEXT_LIMIT).collect(), Err(refusal))
        }
    }
}

async fn read_request(guest: &mut UnixStream) -> io::Result<Request> {
    let mut prefix = [0; 4];
    guest.read_exact(&mut prefix).await?;
    let mut body = vec![0; frame::length::<Request>(prefix)?];
    guest.read_exact(&mut body).await?;
    frame::decode(&body)
}

/// A reply fits in an empty socket, so this never waits. A guest that has gone needs none.
async fn reply(guest: &mut UnixStream, reply: &Reply) {
    if let Ok(frame) = frame::encode(reply) {
        let _ = guest.write_all(&frame).await;
    }
}
