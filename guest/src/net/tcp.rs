//! Relays captured TCP connections to the broker.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Mutex;
use std::time::Duration;

use casemate_protocol::egress::{Reply, Request};
use socket2::{Domain, Socket, Type};

use super::names::Names;
use super::{broker, chunks};
use crate::threads::lock;

/// One listener for both families, or for IPv4 where the kernel has no other.
pub fn listen() -> io::Result<Socket> {
    let (listener, any) = match Socket::new(Domain::IPV6, Type::STREAM, None) {
        Ok(listener) => (listener, IpAddr::from(Ipv6Addr::UNSPECIFIED)),
        Err(_) => (Socket::new(Domain::IPV4, Type::STREAM, None)?, Ipv4Addr::UNSPECIFIED.into()),
    };
    // Its connections answer from addresses that are not the guest's, and on ports that servers in
    // the guest may want.
    listener.set_ip_transparent_v4(true)?;
    listener.set_reuse_address(true)?;
    listener.set_tcp_nodelay(true)?;
    listener.bind(&SocketAddr::new(any, 0).into())?;
    listener.listen(4096)?;
    Ok(listener)
}

pub(super) fn serve(client: &Socket, names: &Mutex<Names>, send_guard: impl Send) {
    if forward(client, names, send_guard).is_err() {
        // Closing now sends a reset, which the client cannot take for an empty answer.
        let _ = client.set_linger(Some(Duration::ZERO));
    }
}

fn forward(client: &Socket, names: &Mutex<Names>, send_guard: impl Send) -> io::Result<()> {
    let dialled = client.local_addr()?.as_socket().ok_or(io::ErrorKind::AddrNotAvailable)?;
    let address = dialled.ip().to_canonical();
    let name = match address {
        IpAddr::V4(address) => lock(names).name(address).map(String::from),
        IpAddr::V6(_) => None,
    };
    let host = name.unwrap_or_else(|| address.to_string());
    match broker::request(&Request::Connect { host, port: dialled.port() })? {
        (Reply::Allowed, broker) => chunks::join(client, &broker, send_guard),
        _ => Err(io::ErrorKind::ConnectionRefused.into()),
    }
}
