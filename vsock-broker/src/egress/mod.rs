//! DNS queries and outbound connections.

mod network;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use casemate_evidence::{Crossing, Decision};
use casemate_policy::{Denial, Endpoint, Host, Policy, Route};
use casemate_protocol::egress::Reply;
use tokio::net::{TcpStream, UnixStream};

use crate::relay::Totals;
use crate::traffic::{Refusal, Traffic, reply};
pub use network::{HostResolver, Resolver};

/// The most of a name's addresses that are tried.
const ADDRESS_LIMIT: usize = 8;
/// The most characters of the guest's text that are recorded in one field. Any host fits.
const TEXT_LIMIT: usize = 256;

pub struct Egress<R> {
    policy: Policy,
    traffic: Arc<Traffic>,
    resolver: R,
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

impl<R: Resolver> Egress<R> {
    pub fn new(policy: Policy, traffic: Arc<Traffic>, resolver: R) -> Self {
        Self { policy, traffic, resolver }
    }

    /// Only decides and records. Nothing is resolved until there is a connection to make.
    pub async fn query(
        &self,
        mut guest: UnixStream,
        name: &str,
        record_type: u16,
    ) -> io::Result<()> {
        let (host, parsed) = parse_host(name);
        let (decision, answer) =
            match parsed.and_then(|host| Ok(self.policy.decide_query(&host)?)) {
                Ok(rule) => (allow(rule), Reply::Allowed),
                Err(refusal) => (refusal.decision(), Reply::Denied(refusal.1)),
            };
        self.traffic.recorder.record(Crossing::Query { host, record_type, decision }).await?;
        reply(&mut guest, &answer).await;
        Ok(())
    }

    pub async fn connect(&self, mut guest: UnixStream, host: &str, port: u16) -> io::Result<()> {
        let (host, parsed) = parse_host(host);
        let connection = self.traffic.number();
        let attempt = Attempt { connection, host, port };
        match self.open(&attempt, parsed).await {
            Ok(server) => self.traffic.carry(connection, guest, &Reply::Allowed, server).await?,
            Err(Stop::Denied(refusal, address)) => {
                self.traffic.recorder.record(attempt.decided(address, refusal.decision())).await?;
                reply(&mut guest, &Reply::Denied(refusal.1)).await;
            }
            Err(Stop::Failed(error)) => {
                let reason = format!("cannot reach {} on port {port}: {error}", attempt.host);
                let totals = Totals { error: Some(error), ..Totals::default() };
                self.traffic.close(connection, totals).await?;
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
        let lookup = self.traffic.recorder.permit(lookup, event).await.map_err(Stop::Unrecorded)?;
        let addresses = self.traffic.unless_stopped(self.resolver.resolve(&lookup));
        let addresses = addresses.await.map_err(Stop::Failed)?;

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
        let endpoint =
            self.traffic.recorder.permit(endpoint, event).await.map_err(Stop::Unrecorded)?;
        self.traffic.unless_stopped(network::connect(&endpoint)).await.map_err(Stop::Failed)
    }
}

impl Attempt {
    fn decided(&self, address: Option<SocketAddr>, decision: Decision) -> Crossing {
        let Self { connection, port, .. } = *self;
        Crossing::Connect { connection, host: self.host.clone(), port, address, decision }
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
