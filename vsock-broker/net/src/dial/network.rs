//! The only code that opens connections. Each function takes a recorded decision.

use std::io;
use std::net::IpAddr;
use std::pin::Pin;
use std::time::Duration;

use casemate_policy::{Endpoint, Lookup, Route};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::proxy::Proxy;
use crate::recorder::{Allowed, Recorded};

/// How long one address has to accept a connection.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// A name that any resolver with a way to the public DNS can resolve, and whose name servers no
/// guest controls.
const PUBLIC_NAME: &str = "a.root-servers.net.";

pub type Resolving<'a> = Pin<Box<dyn Future<Output = io::Result<Vec<IpAddr>>> + Send + 'a>>;

/// Turns names into addresses.
pub trait Resolver: Send + Sync {
    fn resolve<'a>(&self, lookup: &'a Recorded<Lookup>) -> Resolving<'a>;

    /// Resolves a fixed public name, to tell whose fault the failure of a recorded lookup is.
    fn probe(&self, failed: &Recorded<Lookup>) -> Resolving<'static>;
}

/// The C library's, with the hosts file and name servers that the jail shows.
pub struct HostResolver;

impl Resolver for HostResolver {
    fn resolve<'a>(&self, lookup: &'a Recorded<Lookup>) -> Resolving<'a> {
        Box::pin(getaddrinfo(lookup.get().name()))
    }

    fn probe(&self, _: &Recorded<Lookup>) -> Resolving<'static> {
        Box::pin(getaddrinfo(PUBLIC_NAME))
    }
}

async fn getaddrinfo(name: &str) -> io::Result<Vec<IpAddr>> {
    Ok(tokio::net::lookup_host((name, 0)).await?.map(|address| address.ip()).collect())
}

/// What a connection is made to.
pub enum Hop<'a> {
    Server(Endpoint<'a>),
    Proxy(Route<'a>, Proxy),
}

impl Allowed for Hop<'_> {
    fn rule(&self) -> &str {
        match self {
            Self::Server(endpoint) | Self::Proxy(Route::Direct(endpoint), _) => endpoint.rule(),
            Self::Proxy(Route::Resolve(lookup), _) => lookup.rule(),
        }
    }
}

pub async fn connect(hop: &Recorded<Hop<'_>>) -> io::Result<TcpStream> {
    match hop.get() {
        Hop::Server(endpoint) => {
            timeout(CONNECT_TIMEOUT, TcpStream::connect(endpoint.address())).await?
        }
        Hop::Proxy(_, proxy) => timeout(3 * CONNECT_TIMEOUT, tunnel(proxy)).await?,
    }
}

async fn tunnel(proxy: &Proxy) -> io::Result<TcpStream> {
    if !proxy.is_http {
        return Err(io::Error::other("the host's proxy for it is not an http:// URL"));
    }
    let unreachable =
        |error| io::Error::other(format!("the host's proxy cannot be reached: {error}"));
    let mut stream = TcpStream::connect(&proxy.address).await.map_err(unreachable)?;
    proxy.ask(&mut stream).await.map(|()| stream)
}
