//! Makes a connection to a server: decides, records, resolves, and checks the address.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fmt, io};

use casemate_policy::{Host, Lookup, Policy, Route};
use casemate_protocol::broker;
use casemate_record::{BrokerEvent, Decision};

use super::course::Course;
use super::network::{self, Resolver};
use super::proxy::{Proxies, Proxy};
use crate::canaries::Canaries;
use crate::peer::Peer;
use crate::traffic::{Refusal, Traffic, allow};
use crate::warrant::Warrant;

/// The most of a name's addresses that are tried.
const ADDRESS_LIMIT: usize = 8;
/// How long a name has to resolve here when a proxy is going to resolve it too.
const LOOKUP_LIMIT: Duration = Duration::from_secs(10);
/// A lookup that fails within this time found no name server, or no such name: on many networks
/// only the proxy can resolve. A later failure may be that of a name server that stalls.
const QUICK_FAILURE: Duration = Duration::from_secs(2);

pub struct Dialer {
    pub canaries: Arc<Canaries>,
    pub traffic: Arc<Traffic>,
    resolver: Box<dyn Resolver>,
    proxies: Proxies,
}

/// Why there is no connection.
#[derive(Clone, Debug)]
pub enum Stop {
    Denied(Refusal),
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

/// A [`Stop`] that is not in the record yet.
enum UploadError {
    Denied(Refusal, Option<SocketAddr>),
    Failed(io::Error),
}

impl Dialer {
    pub fn new(
        canaries: Canaries,
        traffic: Arc<Traffic>,
        resolver: Box<dyn Resolver>,
        proxies: &broker::Proxies,
    ) -> anyhow::Result<Self> {
        Ok(Self { canaries: canaries.into(), traffic, resolver, proxies: Proxies::new(proxies)? })
    }

    /// `is_secure` picks between the host's two proxies.
    pub async fn open(
        &self,
        policy: &Arc<Policy>,
        host: &Host,
        port: u16,
        is_secure: bool,
    ) -> Result<Peer, Stop> {
        let attempt = Attempt { policy, connection: self.traffic.number(), host, port };
        let (event, stop) = match self.route(&attempt, is_secure).await {
            Ok(server) => return Ok(server),
            Err(UploadError::Denied(refusal, address)) => {
                (attempt.decided(address, None, refusal.decision()), Stop::Denied(refusal))
            }
            Err(UploadError::Failed(error)) => {
                let stop = Stop::Failed(format!("cannot reach {host} on port {port}: {error}"));
                let connection = attempt.connection;
                let error = Some(error.to_string());
                (BrokerEvent::NetClose { connection, bytes_out: 0, bytes_in: 0, error }, stop)
            }
        };
        self.traffic
            .recorder
            .record(event)
            .await
            .map_err(|error| Stop::Failed(error.to_string()))?;
        Err(stop)
    }

    /// Records a connection that is refused before any route is looked for.
    pub async fn deny(&self, host: &str, port: u16, refusal: &Refusal) -> io::Result<()> {
        let connection = self.traffic.number();
        let host = host.into();
        let decision = refusal.decision();
        let event = BrokerEvent::NetConnect {
            connection,
            host,
            port,
            address: None,
            proxy: None,
            decision,
        };
        self.traffic.recorder.record(event).await
    }

    async fn route(&self, attempt: &Attempt<'_>, is_secure: bool) -> Result<Peer, UploadError> {
        let route = attempt.policy.decide_connect(attempt.host, attempt.port);
        let route = route.map_err(|denial| UploadError::Denied(denial.into(), None))?;
        let proxy = self.proxies.for_endpoint(attempt.host, attempt.port, is_secure);
        match (route, proxy) {
            (Route::Direct(endpoint), Some(proxy)) if !endpoint.is_redirected() => {
                self.tunnel(attempt, Course::given(&endpoint), endpoint.rule(), proxy).await
            }
            (Route::Direct(endpoint), _) => {
                self.dial(attempt, Course::given(&endpoint), endpoint).await
            }
            (Route::Resolve(lookup), Some(proxy)) if lookup.admits_all() => {
                self.tunnel(attempt, Course::Anywhere, lookup.rule(), proxy).await
            }
            // The proxy picks the address. Any that the name is known to have must pass.
            (Route::Resolve(lookup), Some(proxy)) => {
                let rule = lookup.rule();
                let began = Instant::now();
                match self.resolve(attempt, lookup, LOOKUP_LIMIT).await? {
                    (_, Some(UploadError::Failed(_))) if began.elapsed() >= QUICK_FAILURE => {
                        Err(UploadError::Denied(unchecked(attempt.host), None))
                    }
                    (_, Some(denied @ UploadError::Denied(..))) => Err(denied),
                    (known, _) => self.tunnel(attempt, Course::resolved(&known), rule, proxy).await,
                }
            }
            // A name is resolved once, and the connection goes to the very address that was checked.
            (Route::Resolve(lookup), None) => {
                let (admitted, mut setback) = self.resolve(attempt, lookup, Duration::MAX).await?;
                for endpoint in admitted.into_iter().take(ADDRESS_LIMIT) {
                    let course = Course::resolved(std::slice::from_ref(&endpoint));
                    match self.dial(attempt, course, endpoint).await {
                        Ok(server) => return Ok(server),
                        Err(failed) => setback = Some(failed),
                    }
                }
                Err(setback.unwrap_or_else(|| io::Error::other("it has no address").into()))
            }
        }
    }

    /// The addresses that pass, and what was wrong with the others or with the lookup.
    async fn resolve<'a>(
        &self,
        attempt: &Attempt<'_>,
        lookup: Lookup<'a>,
        limit: Duration,
    ) -> io::Result<(Vec<casemate_policy::Endpoint<'a>>, Option<UploadError>)> {
        let connection = attempt.connection;
        let decision = allow(lookup.rule());
        let event =
            BrokerEvent::NetResolve { connection, host: attempt.host.to_string(), decision };
        let lookup = self.traffic.recorder.permit(lookup, event).await?;
        let resolving =
            async { tokio::time::timeout(limit, self.resolver.resolve(&lookup)).await? };
        let addresses = match self.traffic.unless_stopped(resolving).await {
            Ok(addresses) => addresses,
            Err(error) => return Ok((Vec::new(), Some(error.into()))),
        };
        let mut admitted = Vec::new();
        let mut setback = None;
        for ip in addresses {
            match lookup.get().admit(ip) {
                Ok(endpoint) => admitted.push(endpoint),
                Err(denial) => {
                    setback =
                        Some(UploadError::Denied(denial.into(), Some((ip, attempt.port).into())))
                }
            }
        }
        Ok((admitted, setback))
    }

    async fn dial(
        &self,
        attempt: &Attempt<'_>,
        course: Course,
        endpoint: casemate_policy::Endpoint<'_>,
    ) -> Result<Peer, UploadError> {
        let warrant = self.warrant(attempt, course)?;
        let event = attempt.decided(Some(endpoint.address()), None, allow(endpoint.rule()));
        let endpoint = self.traffic.recorder.permit(endpoint, event).await?;
        let server =
            self.traffic.unless_stopped(warrant.cover(network::connect(&endpoint))).await?;
        Ok(Peer::new(server, self.traffic.clone(), attempt.connection, Some(warrant)))
    }

    async fn tunnel(
        &self,
        attempt: &Attempt<'_>,
        course: Course,
        rule: &str,
        proxy: Proxy,
    ) -> Result<Peer, UploadError> {
        let warrant = self.warrant(attempt, course)?;
        let event = attempt.decided(None, Some(proxy.address.clone()), allow(rule));
        let proxy = self.traffic.recorder.permit(proxy, event).await?;
        let server = self.traffic.unless_stopped(warrant.cover(network::tunnel(&proxy))).await?;
        Ok(Peer::new(server, self.traffic.clone(), attempt.connection, Some(warrant)))
    }

    /// Fails if the policy has changed against it while its name was being resolved.
    fn warrant(&self, attempt: &Attempt, course: Course) -> io::Result<Arc<Warrant>> {
        let Attempt { policy, host, port, .. } = *attempt;
        let warrant = self.traffic.policy.warrant(policy, course.check(policy, host, port));
        warrant.reason().map_or(Ok(warrant), |reason| Err(io::Error::other(reason)))
    }
}

fn unchecked(host: &Host) -> Refusal {
    let reason = format!("{host} did not resolve in time, so its address could not be checked");
    let remedy =
        "give a rule for it addresses = [\"0.0.0.0/0\", \"::/0\"], which leaves that to the proxy";
    Refusal { remedy: Some(remedy.into()), ..Refusal::new("address", reason) }
}

impl Attempt<'_> {
    fn decided(
        &self,
        address: Option<SocketAddr>,
        proxy: Option<String>,
        decision: Decision,
    ) -> BrokerEvent {
        let Self { connection, host, port, .. } = *self;
        BrokerEvent::NetConnect {
            connection,
            host: host.to_string(),
            port,
            address,
            proxy,
            decision,
        }
    }
}

impl From<io::Error> for UploadError {
    fn from(error: io::Error) -> Self {
        Self::Failed(error)
    }
}

impl fmt::Display for Stop {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::Denied(Refusal { reason, .. }) | Self::Failed(reason)) = self;
        reason.fmt(f)
    }
}

impl std::error::Error for Stop {}
