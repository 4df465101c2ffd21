//! Takes connections to published ports from the broker, and makes them on loopback.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread;
use std::time::Duration;

use casemate_protocol::egress::{Reply, Request};
use socket2::Socket;

use super::{Network, Sending, chunks};
use crate::background;

/// The broker can open no connection to the guest, so one from the guest always waits there.
pub(super) fn serve(network: &Arc<Network>, broker: u32) {
    while network.brokers.load(Ordering::SeqCst) == broker {
        match super::ask_broker(&Request::Accept) {
            Ok((Reply::Incoming(port), broker)) => {
                let sending = Sending::new(network);
                background(move || drop(forward(port, &broker, sending)));
            }
            // Too many connections, which time may fix.
            _ => thread::sleep(Duration::from_secs(1)),
        }
    }
}

/// If nothing listens, the broker sees a reset and passes it on.
fn forward(port: u16, broker: &Socket, sending: Sending) -> io::Result<()> {
    let loopback: [SocketAddr; 2] =
        [(Ipv4Addr::LOCALHOST, port).into(), (Ipv6Addr::LOCALHOST, port).into()];
    let server = Socket::from(TcpStream::connect(&loopback[..])?);
    server.set_tcp_nodelay(true)?;
    chunks::join(&server, broker, sending).or_else(|_| server.set_linger(Some(Duration::ZERO)))
}
