//! The only code that opens connections. Each function takes a recorded decision.

use std::io;
use std::net::IpAddr;
use std::pin::Pin;
use std::time::Duration;

use casemate_policy::{Endpoint, Lookup};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::proxy::Proxy;
use crate::recorder::Recorded;

/// How long one address has to accept a connection.
const CONNECT_LIMIT: Duration = Duration::from_secs(10);

pub type Resolving<'a> = Pin<Box<dyn Future<Output = io::Result<Vec<IpAddr>>> + Send + 'a>>;

/// Turns names into addresses.
pub trait Resolver: Send + Sync {
    fn resolve<'a>(&self, lookup: &'a Recorded<Lookup>) -> Resolving<'a>;
}

/// The C library's, with the hosts file and name servers that the jail shows.
pub struct HostResolver;

impl Resolver for HostResolver {
    fn resolve<'a>(&self, lookup: &'a Recorded<Lookup>) -> Resolving<'a> {
        let addresses = tokio::net::lookup_host((lookup.get().name(), 0));
        Box::pin(async { Ok(addresses.await?.map(|address| address.ip()).collect()) })
    }
}

pub async fn connect(endpoint: &Recorded<Endpoint<'_>>) -> io::Result<TcpStream> {
    timeout(CONNECT_LIMIT, TcpStream::connect(endpoint.get().address())).await?
}

pub async fn tunnel(proxy: &Recorded<Proxy>) -> io::Result<TcpStream> {
    if !proxy.get().is_http {
        return Err(io::Error::other("the host's proxy for it is not an http:// URL"));
    }
    let open = async {
        let unreachable =
            |error| io::Error::other(format!("the host's proxy cannot be reached: {error}"));
        let mut stream = TcpStream::connect(&proxy.get().address).await.map_err(unreachable)?;
        proxy.get().ask(&mut stream).await.map(|()| stream)
    };
    timeout(3 * CONNECT_LIMIT, open).await?
}
