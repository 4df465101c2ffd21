//! The only code that touches the network. Each function takes a recorded decision.

use std::io;
use std::net::IpAddr;
use std::time::Duration;

use casemate_policy::{Endpoint, Lookup};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::recorder::Recorded;

/// How long one address has to accept a connection.
const CONNECT_LIMIT: Duration = Duration::from_secs(10);

/// Turns names into addresses.
pub trait Resolver: Send + Sync + 'static {
    fn resolve(
        &self,
        lookup: &Recorded<Lookup>,
    ) -> impl Future<Output = io::Result<Vec<IpAddr>>> + Send;
}

/// The C library's, with the hosts file and name servers that the jail shows.
pub struct HostResolver;

impl Resolver for HostResolver {
    async fn resolve(&self, lookup: &Recorded<Lookup<'_>>) -> io::Result<Vec<IpAddr>> {
        let addresses = tokio::net::lookup_host((lookup.get().name(), 0)).await?;
        Ok(addresses.map(|address| address.ip()).collect())
    }
}

pub async fn connect(endpoint: &Recorded<Endpoint<'_>>) -> io::Result<TcpStream> {
    let server = timeout(CONNECT_LIMIT, TcpStream::connect(endpoint.get().address())).await;
    let server = server.map_err(|_| io::ErrorKind::TimedOut)??;
    server.set_nodelay(true)?;
    Ok(server)
}
