//! Captures DNS and TCP with no network card, no packet filter and no proxy variables.
//!
//! Each name that is looked up gets an address of its own. A route sends TCP for every address to
//! loopback, and a socket lookup program hands it all to one listener. The address that a client
//! dialled gives the name back, and the broker is asked for that name.

mod chunks;
mod dns;
mod ingress;
mod names;
mod ports;
mod routes;
mod steer;
mod tcp;

use std::io;
use std::net::{Ipv4Addr, UdpSocket};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Condvar, Mutex};

use anyhow::{Context, Result};
use casemate_protocol::egress::{Reply, Request};
use casemate_protocol::{EGRESS_PORT, frame};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use socket2::Socket;

use crate::{background, lock, relay, vsock};

/// Where init answers DNS.
pub const RESOLVER: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 53);

pub struct Network {
    listener: Socket,
    names: Mutex<names::Names>,
    /// How many accepted connections may have more to send.
    senders: Mutex<usize>,
    sender_left: Condvar,
    /// How many there have been. Each clone has a new one.
    brokers: AtomicU32,
}

/// One connection's place among the senders.
struct Sending(Arc<Network>);

impl Network {
    pub fn capture() -> Result<Arc<Self>> {
        routes::install().context(
            "cannot route TCP to loopback, which needs IP_MULTIPLE_TABLES in the kernel",
        )?;
        let listener = tcp::listen().context("cannot listen for TCP")?;
        steer::all_to(&listener)
            .context("cannot capture TCP, which needs BPF_SYSCALL and NET_NS in the kernel")?;
        let resolver = UdpSocket::bind((RESOLVER, 53)).context("cannot listen for DNS")?;

        let (names, senders, sender_left, brokers) = Default::default();
        let network = Arc::new(Self { listener, names, senders, sender_left, brokers });
        let for_dns = network.clone();
        let for_tcp = network.clone();
        background(move || dns::serve(&resolver, &for_dns.names));
        background(move || for_tcp.serve());
        Ok(network)
    }

    /// For each new broker, with whether it has any.
    pub fn serve_published_ports(self: &Arc<Self>, has_any: bool) {
        let network = self.clone();
        let own = self.brokers.fetch_add(1, Ordering::SeqCst) + 1;
        if has_any {
            background(move || ingress::serve(&network, own));
        }
    }

    /// Waits until what clients have sent is with their servers. A client may write and exit, and
    /// rely on its kernel for the rest; but this kernel is about to go.
    pub fn flush(&self) {
        let busy =
            |senders: &mut usize| *senders > 0 || self.has_client(Some(&Timespec::default()));
        drop(self.sender_left.wait_while(lock(&self.senders), busy));
        let _ = ask_broker(&Request::Flush);
    }

    fn serve(self: Arc<Self>) {
        loop {
            // Counted before it is accepted, so that `flush` sees it in one place or the other.
            if self.has_client(None) {
                let sending = Sending::new(&self);
                let network = self.clone();
                let client = relay::accept(&self.listener);
                background(move || tcp::serve(&client, &network.names, sending));
            }
        }
    }

    fn has_client(&self, wait: Option<&Timespec>) -> bool {
        poll(&mut [PollFd::new(&self.listener, PollFlags::IN)], wait) == Ok(1)
    }
}

impl Sending {
    fn new(network: &Arc<Network>) -> Self {
        *lock(&network.senders) += 1;
        Self(network.clone())
    }
}

impl Drop for Sending {
    fn drop(&mut self) {
        *lock(&self.0.senders) -= 1;
        self.0.sender_left.notify_all();
    }
}

/// The certificate under which the broker ends TLS.
pub fn authority() -> io::Result<String> {
    match ask_broker(&Request::Trust)? {
        (Reply::Authority(pem), _) => Ok(pem),
        _ => Err(io::ErrorKind::InvalidData.into()),
    }
}

fn ask_broker(request: &Request) -> io::Result<(Reply, Socket)> {
    let broker = vsock::connect(EGRESS_PORT)?;
    frame::write(&broker, request)?;
    Ok((frame::read(&broker)?.ok_or(io::ErrorKind::UnexpectedEof)?, broker))
}
