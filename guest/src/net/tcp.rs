//! Relays captured TCP connections to the broker.

use std::io::{self, Write};
use std::mem::MaybeUninit;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr};
use std::sync::Mutex;
use std::time::Duration;

use casemate_protocol::egress::{Reply, Request};
use socket2::{Domain, Socket, Type};

use super::names::Names;
use super::{Sending, chunks};
use crate::lock;

/// How long a refused client has to show that it speaks HTTP.
const PATIENCE: Duration = Duration::from_secs(2);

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

pub(super) fn serve(client: &Socket, names: &Mutex<Names>, sending: Sending) {
    if forward(client, names, sending).is_err() {
        // Closing now sends a reset, which the client cannot take for an empty answer.
        let _ = client.set_linger(Some(Duration::ZERO));
    }
}

fn forward(client: &Socket, names: &Mutex<Names>, sending: Sending) -> io::Result<()> {
    let dialled = client.local_addr()?.as_socket().ok_or(io::ErrorKind::AddrNotAvailable)?;
    let address = dialled.ip().to_canonical();
    let name = match address {
        IpAddr::V4(address) => lock(names).name(address).map(String::from),
        IpAddr::V6(_) => None,
    };
    let host = name.unwrap_or_else(|| address.to_string());
    match super::ask_broker(&Request::Connect { host, port: dialled.port() })? {
        (Reply::Allowed, broker) => chunks::join(client, &broker, sending),
        (Reply::Denied(reason), _) => refuse(client, "403 Forbidden", &reason),
        (Reply::Failed(reason), _) => refuse(client, "502 Bad Gateway", &reason),
        (Reply::Incoming(_), _) => Err(io::ErrorKind::InvalidData.into()),
    }
}

/// Tells a client that speaks plain HTTP why. For any other it fails.
fn refuse(mut client: &Socket, status: &str, reason: &str) -> io::Result<()> {
    client.set_read_timeout(Some(PATIENCE))?;
    let mut start = [0; 16];
    let length = io::Read::read(&mut client, &mut start)?;
    if !starts_like_http(&start[..length]) {
        return Err(io::ErrorKind::ConnectionRefused.into());
    }
    client.write_all(response(status, reason).as_bytes())?;
    client.shutdown(Shutdown::Write)?;
    // Closing with the request unread would reset the connection, and lose the response.
    while client.recv(&mut [MaybeUninit::uninit(); 4096])? > 0 {}
    Ok(())
}

fn starts_like_http(start: &[u8]) -> bool {
    let method = start.iter().take_while(|byte| byte.is_ascii_uppercase()).count();
    method >= 3 && start[method..].starts_with(b" /")
}

/// The reason is in the status line too, because many clients show only that.
fn response(status: &str, reason: &str) -> String {
    let reason = reason.replace(|c: char| !(' '..='~').contains(&c), "?");
    let body = format!("casemate: {reason}\n");
    format!(
        "HTTP/1.1 {status} (casemate: {reason})\r\nContent-Type: text/plain\r\n\
         Content-Length: {}\r\nConnection: close\r\n\r\n{body}",
        body.len()
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reason_cannot_add_a_header() {
        assert!(!response("403 Forbidden", "x\r\nSet-Cookie: y").contains("\nSet-Cookie"));
    }

    #[test]
    fn only_http_is_answered_in_http() {
        assert!(starts_like_http(b"GET / HTTP/1.1\r\n"));
        for other in [&b"\x16\x03\x01"[..], b"SSH-2.0-x", b"GET key\r\n", b""] {
            assert!(!starts_like_http(other));
        }
    }
}
