//! Makes a connection to a server: decides, records, resolves, and checks the address.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use casemate_policy::{Endpoint, Host, Lookup, Policy, Route};
use casemate_protocol::broker;
use casemate_record::{BrokerEvent, Decision};
use tokio::sync::Mutex;

use super::destination::Destination;
use super::network::{self, Resolver};
use super::proxy::{Proxies, Proxy};
use crate::authorization::Authorization;
use crate::canaries::Canaries;
use crate::peer::Peer;
use crate::recorder::Recorded;
use crate::refusal::Refusal;
use crate::shared::Shared;

/// The most of a name's addresses that are tried.
const ADDRESS_LIMIT: usize = 8;
/// How long a name has to resolve here when a proxy is going to resolve it too.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(10);
/// How long the host is taken to have no public DNS before that is probed again.
const PROBE_INTERVAL: Duration = Duration::from_secs(60);

pub struct Dialer {
    pub canaries: Arc<Canaries>,
    pub shared: Arc<Shared>,
    resolver: Box<dyn Resolver>,
    proxies: Proxies,
    public_dns: Mutex<PublicDns>,
}

/// Whether the host can resolve public names. On many networks only the proxy can.
enum PublicDns {
    Unknown,
    /// For the rest of the run, so that a guest gains nothing by overloading the resolver.
    Present,
    AbsentAt(Instant),
}

/// Why there is no connection.
#[derive(Clone, Debug, thiserror::Error)]
pub enum UpstreamError {
    #[error(transparent)]
    Denied(Refusal),
    /// As text, which is searched for secrets before it goes to the guest and the record.
    #[error("{0}")]
    Failed(String),
}

/// One request for a connection, as the record names it.
struct Attempt<'a> {
    /// The one that decides it.
    policy: &'a Arc<Policy>,
    connection: u64,
    host: &'a Host,
    port: u16,
}

/// A [`UpstreamError`] that is not in the record yet.
#[derive(Debug, thiserror::Error)]
enum DialError {
    #[error("{0}")]
    Denied(Refusal, Option<SocketAddr>),
    #[error(transparent)]
    Failed(#[from] io::Error),
}

impl Dialer {
    pub fn new(
        canaries: Canaries,
        shared: Arc<Shared>,
        resolver: Box<dyn Resolver>,
        proxies: &broker::Proxies,
    ) -> anyhow::Result<Self> {
        let proxies = Proxies::new(proxies)?;
        let public_dns = Mutex::new(PublicDns::Unknown);
        Ok(Self { canaries: canaries.into(), shared, resolver, proxies, public_dns })
    }

    /// `is_secure` picks between the host's two proxies.
    pub async fn open(
        &self,
        policy: &Arc<Policy>,
        host: &Host,
        port: u16,
        is_secure: bool,
    ) -> Result<Peer, UpstreamError> {
        let attempt = Attempt { policy, connection: self.shared.number(), host, port };
        let (event, stop) = match self.route(&attempt, is_secure).await {
            Ok(server) => return Ok(server),
            Err(DialError::Denied(refusal, address)) => {
                (attempt.decided(address, refusal.decision()), UpstreamError::Denied(refusal))
            }
            Err(DialError::Failed(error)) => {
                let stop =
                    UpstreamError::Failed(format!("cannot reach {host} on port {port}: {error}"));
                let connection = attempt.connection;
                let error = Some(error.to_string());
                (BrokerEvent::NetClose { connection, bytes_out: 0, bytes_in: 0, error }, stop)
            }
        };
        self.shared
            .recorder
            .record(event)
            .await
            .map_err(|error| UpstreamError::Failed(error.to_string()))?;
        Err(stop)
    }

    /// Records a connection that is refused before any route is looked for.
    pub async fn deny(&self, host: &str, port: u16, refusal: &Refusal) -> io::Result<()> {
        let connection = self.shared.number();
        let host = host.into();
        let decision = refusal.decision();
        let event = BrokerEvent::NetConnect {
            connection,
            host,
            port,
            address: None,
            proxy: None,
            address_unchecked: false,
            decision,
        };
        self.shared.recorder.record(event).await
    }

    async fn route(&self, attempt: &Attempt<'_>, is_secure: bool) -> Result<Peer, DialError> {
        let route = attempt.policy.decide_connect(attempt.host, attempt.port);
        let route = route.map_err(|denial| DialError::Denied(denial.into(), None))?;
        let proxy = self.proxies.for_endpoint(attempt.host, attempt.port, is_secure);
        match (route, proxy) {
            (Route::Direct(endpoint), Some(proxy)) if !endpoint.is_redirected() => {
                self.tunnel(attempt, Destination::fixed(&endpoint), Route::Direct(endpoint), proxy)
                    .await
            }
            (Route::Direct(endpoint), _) => {
                self.dial(attempt, Destination::fixed(&endpoint), endpoint).await
            }
            (Route::Resolve(lookup), Some(proxy)) if lookup.admits_all() => {
                self.tunnel(attempt, Destination::ChosenByProxy, Route::Resolve(lookup), proxy)
                    .await
            }
            // The proxy picks the address. Any that the name is known to have must pass.
            (Route::Resolve(lookup), Some(proxy)) => {
                let lookup = self.record_lookup(attempt, lookup).await?;
                let (known, error) = self.resolve(attempt, &lookup, LOOKUP_TIMEOUT).await;
                if let Some(denied @ DialError::Denied(..)) = error {
                    return Err(denied);
                }
                // Its own name server may fail us and give the proxy a private address.
                if known.is_empty() && self.has_public_dns(&lookup).await? {
                    return Err(DialError::Denied(unchecked(attempt.host), None));
                }
                let route = Route::Resolve(lookup.into_inner());
                self.tunnel(attempt, Destination::resolved(&known), route, proxy).await
            }
            // A name is resolved once, and the connection goes to the very address that was checked.
            (Route::Resolve(lookup), None) => {
                let lookup = self.record_lookup(attempt, lookup).await?;
                let (admitted, mut last_error) =
                    self.resolve(attempt, &lookup, Duration::MAX).await;
                for endpoint in admitted.into_iter().take(ADDRESS_LIMIT) {
                    let destination = Destination::resolved(std::slice::from_ref(&endpoint));
                    match self.dial(attempt, destination, endpoint).await {
                        Ok(server) => return Ok(server),
                        Err(failed) => last_error = Some(failed),
                    }
                }
                Err(last_error.unwrap_or_else(|| io::Error::other("it has no address").into()))
            }
        }
    }

    async fn record_lookup<'a>(
        &self,
        attempt: &Attempt<'_>,
        lookup: Lookup<'a>,
    ) -> io::Result<Recorded<Lookup<'a>>> {
        let connection = attempt.connection;
        let host = attempt.host.to_string();
        let event = |decision| BrokerEvent::NetResolve { connection, host, decision };
        self.shared.recorder.allow(lookup, event).await
    }

    /// The probe has no time limit but the resolver's own: a guest could make it wait for a thread.
    async fn has_public_dns(&self, failed: &Recorded<Lookup<'_>>) -> io::Result<bool> {
        let mut state = self.public_dns.lock().await;
        match *state {
            PublicDns::Present => return Ok(true),
            PublicDns::AbsentAt(time) if time.elapsed() < PROBE_INTERVAL => return Ok(false),
            _ => {}
        }
        let probe = async { Ok(self.resolver.probe(failed).await.is_ok()) };
        let is_present = self.shared.unless_stopped(probe).await?;
        *state = if is_present { PublicDns::Present } else { PublicDns::AbsentAt(Instant::now()) };
        Ok(is_present)
    }

    /// The addresses that pass, and what was wrong with the others or with the lookup.
    async fn resolve<'a>(
        &self,
        attempt: &Attempt<'_>,
        lookup: &Recorded<Lookup<'a>>,
        limit: Duration,
    ) -> (Vec<Endpoint<'a>>, Option<DialError>) {
        let resolving = async { tokio::time::timeout(limit, self.resolver.resolve(lookup)).await? };
        let addresses = match self.shared.unless_stopped(resolving).await {
            Ok(addresses) => addresses,
            Err(error) => return (Vec::new(), Some(error.into())),
        };
        let mut admitted = Vec::new();
        let mut last_error = None;
        for ip in addresses {
            match lookup.get().admit(ip) {
                Ok(endpoint) => admitted.push(endpoint),
                Err(denial) => {
                    last_error =
                        Some(DialError::Denied(denial.into(), Some((ip, attempt.port).into())))
                }
            }
        }
        (admitted, last_error)
    }

    async fn dial(
        &self,
        attempt: &Attempt<'_>,
        destination: Destination,
        endpoint: Endpoint<'_>,
    ) -> Result<Peer, DialError> {
        let authorization = self.authorization(attempt, destination)?;
        let address = Some(endpoint.address());
        let event = |decision| attempt.decided(address, decision);
        let endpoint = self.shared.recorder.allow(endpoint, event).await?;
        let server = self
            .shared
            .unless_stopped(authorization.unless_revoked(network::connect(&endpoint)))
            .await?;
        Ok(Peer::new(server, self.shared.clone(), attempt.connection, Some(authorization)))
    }

    async fn tunnel(
        &self,
        attempt: &Attempt<'_>,
        destination: Destination,
        route: Route<'_>,
        proxy: Proxy,
    ) -> Result<Peer, DialError> {
        let address_unchecked = destination.is_unchecked();
        let event = |decision| BrokerEvent::NetConnect {
            connection: attempt.connection,
            host: attempt.host.to_string(),
            port: attempt.port,
            address: None,
            proxy: Some(proxy.address.clone()),
            address_unchecked,
            decision,
        };
        let authorization = self.authorization(attempt, destination)?;
        let route = self.shared.recorder.allow(route, event).await?;
        let server = self
            .shared
            .unless_stopped(authorization.unless_revoked(network::tunnel(&route, &proxy)))
            .await?;
        Ok(Peer::new(server, self.shared.clone(), attempt.connection, Some(authorization)))
    }

    /// Fails if the policy has changed against it while its name was being resolved.
    fn authorization(
        &self,
        attempt: &Attempt,
        destination: Destination,
    ) -> io::Result<Arc<Authorization>> {
        let Attempt { policy, host, port, .. } = *attempt;
        let authorization =
            self.shared.policy.authorization(policy, destination.check(policy, host, port));
        authorization.reason().map_or(Ok(authorization), |reason| Err(io::Error::other(reason)))
    }
}

fn unchecked(host: &Host) -> Refusal {
    let reason = format!("{host} does not resolve on the host, so its address cannot be checked");
    let remedy =
        "give a rule for it addresses = [\"0.0.0.0/0\", \"::/0\"], which leaves that to the proxy";
    Refusal { remedy: Some(remedy.into()), ..Refusal::new("address", reason) }
}

impl Attempt<'_> {
    fn decided(&self, address: Option<SocketAddr>, decision: Decision) -> BrokerEvent {
        let Self { connection, host, port, .. } = *self;
        BrokerEvent::NetConnect {
            connection,
            host: host.to_string(),
            port,
            address,
            proxy: None,
            address_unchecked: false,
            decision,
        }
    }
}
