//! Listens in a pod's network namespace on the ports on which its guest does.
//!
//! The operator decides which may be reached. The guest's word only sets the moment, so that a probe
//! finds a port closed until a program serves it.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use casemate_jailer::in_network_namespace;
use casemate_policy::Policy;
use casemate_protocol::bundle::{PORT_LIMIT, Port};
use casemate_protocol::control::Request;
use casemate_record::Event;

use super::OUT_OF_TURN;
use crate::Sandbox;
use crate::broker::local_proxy_ports;

/// The least time between two changes, each of which is an event.
const INTERVAL: Duration = Duration::from_millis(100);
const DNS: u16 = 53;

/// Which of a guest's ports can be reached.
#[derive(Clone)]
pub enum Ingress {
    /// Any.
    All,
    /// Just these.
    Only(Vec<u16>),
}

pub(super) struct Ports {
    allowed: Ingress,
    /// The broker may connect to these itself, and must not find the guest there.
    reserved: Vec<u16>,
    reported: Vec<Port>,
    open: BTreeMap<Port, TcpListener>,
    /// When to ask the guest again.
    next: Option<Instant>,
    is_asked: bool,
}

impl Ports {
    pub(super) fn new(allowed: &Ingress, policy: &Policy) -> Self {
        let reserved = policy.local_ports().chain(local_proxy_ports()).chain([DNS]).collect();
        let (reported, open, next, is_asked) = Default::default();
        Self { allowed: allowed.clone(), reserved, reported, open, next, is_asked }
    }

    pub(super) fn begin(&mut self) {
        let is_closed = matches!(&self.allowed, Ingress::Only(ports) if ports.is_empty());
        self.next = (!is_closed).then(Instant::now);
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.next
    }

    pub(super) fn advance(&mut self, sandbox: &Sandbox, now: Instant) -> Result<()> {
        if self.next.take_if(|next| now >= *next).is_none() {
            return Ok(());
        }
        self.is_asked = true;
        sandbox.send(Request::WatchPorts(self.reported.clone()))
    }

    pub(super) fn on_listening(&mut self, sandbox: &Sandbox, reported: Vec<Port>) -> Result<()> {
        ensure!(std::mem::take(&mut self.is_asked) && reported.len() <= PORT_LIMIT, OUT_OF_TURN);
        let wanted =
            Vec::from_iter(reported.iter().copied().filter(|(port, _)| self.allows(*port)));
        (self.reported, self.next) = (reported, Some(Instant::now() + INTERVAL));
        if wanted.iter().eq(self.open.keys()) {
            return Ok(());
        }
        let shown = wanted.iter().map(|port| addresses(*port)[0]);
        sandbox.record(&Event::NetListen { addresses: shown.collect() })?;
        self.open.extract_if(.., |port, _| !wanted.contains(port)).for_each(|(_, own)| shut(&own));
        in_network_namespace(sandbox.spec.network_namespace(), || {
            for port in wanted {
                // Something else in the namespace may have it, as could happen to any container.
                if !self.open.contains_key(&port)
                    && let Ok(listener) = TcpListener::bind(&addresses(port)[..])
                {
                    sandbox.hand_over(&listener, port.0)?;
                    self.open.insert(port, listener);
                }
            }
            Ok(())
        })
    }

    pub(super) fn close(&mut self) {
        self.next = None;
        std::mem::take(&mut self.open).values().for_each(shut);
    }

    fn allows(&self, port: u16) -> bool {
        let is_allowed = match &self.allowed {
            Ingress::All => port != 0,
            Ingress::Only(ports) => ports.contains(&port),
        };
        is_allowed && !self.reserved.contains(&port)
    }
}

/// The second is for a kernel without IPv6.
fn addresses((port, is_local): Port) -> [SocketAddr; 2] {
    match is_local {
        true => [(Ipv4Addr::LOCALHOST, port).into(); 2],
        false => [(Ipv6Addr::UNSPECIFIED, port).into(), (Ipv4Addr::UNSPECIFIED, port).into()],
    }
}

/// That ends the broker's copy too.
fn shut(listener: &TcpListener) {
    let _ = rustix::net::shutdown(listener, rustix::net::Shutdown::Both);
}
