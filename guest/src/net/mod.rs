//! Captures DNS and TCP with no network card, no packet filter and no proxy variables.
//!
//! Each name that is looked up gets an address of its own. A route sends TCP for every address to
//! loopback, and a socket lookup program hands it all to one listener. The address that a client
//! dialled gives the name back, and the broker is asked for that name.

mod broker;
mod chunks;
mod dns;
mod ingress;
mod names;
mod ports;
mod routes;
mod sk_lookup;
mod tcp;

use std::net::UdpSocket;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Condvar, Mutex};

use anyhow::{Context, Result};
use casemate_protocol::bundle::Port;
use casemate_protocol::egress::Request;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use socket2::Socket;

use crate::stream;
use crate::threads::{lock, spawn_thread};
pub use broker::ca_pem;
pub use dns::RESOLVER;

pub struct Network {
    listener: Socket,
    names: Mutex<names::Names>,
    /// How many accepted connections may have more to send.
    senders: Mutex<usize>,
    sender_left: Condvar,
    /// How many there have been. Each clone has a new one.
    brokers: AtomicU32,
}

/// Counts one connection among the senders until it is dropped.
struct SendGuard(Arc<Network>);

impl Network {
    pub fn capture() -> Result<Arc<Self>> {
        routes::install().context(
            "cannot route TCP to loopback, which needs IP_MULTIPLE_TABLES in the kernel",
        )?;
        let listener = tcp::listen().context("cannot listen for TCP")?;
        sk_lookup::redirect_all_to(&listener)
            .context("cannot capture TCP, which needs BPF_SYSCALL and NET_NS in the kernel")?;
        let resolver = UdpSocket::bind((RESOLVER, 53)).context("cannot listen for DNS")?;

        let network = Arc::new(Self {
            listener,
            names: Mutex::default(),
            senders: Mutex::default(),
            sender_left: Condvar::new(),
            brokers: AtomicU32::default(),
        });
        let for_dns = network.clone();
        let for_tcp = network.clone();
        spawn_thread(move || dns::serve(&resolver, &for_dns.names));
        spawn_thread(move || for_tcp.serve());
        Ok(network)
    }

    /// For each new broker, with whether it has any.
    pub fn serve_published_ports(self: &Arc<Self>, has_any: bool) {
        let network = self.clone();
        let generation = self.brokers.fetch_add(1, Ordering::SeqCst) + 1;
        if has_any {
            spawn_thread(move || {
                let is_current = || network.brokers.load(Ordering::SeqCst) == generation;
                ingress::serve(is_current, || SendGuard::new(&network));
            });
        }
    }

    /// Waits until what clients have sent is with their servers. A client may write and exit, and
    /// rely on its kernel for the rest; but this kernel is about to go.
    pub fn flush(&self) {
        let busy =
            |senders: &mut usize| *senders > 0 || self.has_client(Some(&Timespec::default()));
        drop(self.sender_left.wait_while(lock(&self.senders), busy));
        let _ = broker::request(&Request::Flush);
    }

    /// Returns the ports on which programs listen, when they are no longer those that are `known`.
    pub fn await_ports(&self, known: &[Port]) -> Vec<Port> {
        let address = self.listener.local_addr().ok().and_then(|address| address.as_socket());
        ports::await_change(known, address.map(|address| address.port()))
    }

    fn serve(self: Arc<Self>) {
        loop {
            // Counted before it is accepted, so that `flush` sees it in one place or the other.
            if self.has_client(None) {
                let send_guard = SendGuard::new(&self);
                let network = self.clone();
                let client = stream::accept(&self.listener);
                spawn_thread(move || tcp::serve(&client, &network.names, send_guard));
            }
        }
    }

    fn has_client(&self, wait: Option<&Timespec>) -> bool {
        poll(&mut [PollFd::new(&self.listener, PollFlags::IN)], wait) == Ok(1)
    }
}

impl SendGuard {
    fn new(network: &Arc<Network>) -> Self {
        *lock(&network.senders) += 1;
        Self(network.clone())
    }
}

impl Drop for SendGuard {
    fn drop(&mut self) {
        *lock(&self.0.senders) -= 1;
        self.0.sender_left.notify_all();
    }
}
