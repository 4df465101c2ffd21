//! Captures DNS and TCP with no network card, no packet filter and no proxy variables.
//!
//! Each name that is looked up gets an address of its own. A route sends TCP for every address to
//! loopback, and a socket lookup program hands it all to one listener. The address that a client
//! dialled gives the name back, and the broker is asked for that name.

mod dns;
mod names;
mod routes;
mod steer;
mod tcp;

use std::io;
use std::net::{Ipv4Addr, UdpSocket};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use casemate_protocol::egress::{Reply, Request};
use casemate_protocol::{EGRESS_PORT, frame};
use socket2::Socket;

use crate::{background, relay, vsock};

/// Where init answers DNS.
pub const RESOLVER: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 53);

pub fn capture() -> Result<()> {
    routes::install()
        .context("cannot route TCP to loopback, which needs IP_MULTIPLE_TABLES in the kernel")?;
    let listener = tcp::listen().context("cannot listen for TCP")?;
    steer::all_to(&listener)
        .context("cannot capture TCP, which needs BPF_SYSCALL and NET_NS in the kernel")?;
    let resolver = UdpSocket::bind((RESOLVER, 53)).context("cannot listen for DNS")?;

    let names = Arc::new(Mutex::new(names::Names::default()));
    let for_dns = names.clone();
    background(move || dns::serve(&resolver, &for_dns));
    background(move || relay::serve(&listener, move |client| tcp::serve(&client, &names)));
    Ok(())
}

fn ask_broker(request: &Request) -> io::Result<(Reply, Socket)> {
    let broker = vsock::connect(EGRESS_PORT)?;
    frame::write(&broker, request)?;
    Ok((frame::read(&broker)?.ok_or(io::ErrorKind::UnexpectedEof)?, broker))
}
