//! Takes connections to published ports from the broker, and makes them on loopback.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream};
use std::thread;
use std::time::Duration;

use casemate_protocol::egress::{Reply, Request};
use socket2::Socket;

use super::{broker, chunks};
use crate::threads::spawn_thread;

/// The broker can open no connection to the guest, so one from the guest always waits there.
/// It stops once `is_current` says that there is a new broker.
pub(super) fn serve<G: Send + 'static>(is_current: impl Fn() -> bool, new_guard: impl Fn() -> G) {
    while is_current() {
        match broker::request(&Request::Accept) {
            Ok((Reply::Incoming(port), broker)) => {
                let send_guard = new_guard();
                spawn_thread(move || drop(forward(port, &broker, send_guard)));
            }
            // Too many connections, which time may fix.
            _ => thread::sleep(Duration::from_secs(1)),
        }
    }
}

/// If nothing listens, the broker sees a reset and passes it on.
fn forward(port: u16, broker: &Socket, send_guard: impl Send) -> io::Result<()> {
    let loopback: [SocketAddr; 2] =
        [(Ipv4Addr::LOCALHOST, port).into(), (Ipv6Addr::LOCALHOST, port).into()];
    let server = Socket::from(TcpStream::connect(&loopback[..])?);
    server.set_tcp_nodelay(true)?;
    chunks::join(&server, broker, send_guard).or_else(|_| server.set_linger(Some(Duration::ZERO)))
}
