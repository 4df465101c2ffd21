//! Listens in a pod's network namespace on the ports on which its guest does.
//!
//! The operator decides which may be reached. The guest's word only sets the moment, so that a probe
//! finds a port closed until a program serves it.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::time::{Duration, Instant};

use anyhow::Result;
use casemate_jailer::in_network_namespace;
use casemate_protocol::bundle::{PORT_LIMIT, Port};
use casemate_protocol::control::Request;
use casemate_record::Event;

use crate::broker::{Channel, local_proxy_ports};
use crate::machine::Failure;
use crate::run::Run;
use crate::spec::Spec;
use crate::vm::Vm;

/// The least time between two changes, each of which is an event.
const INTERVAL: Duration = Duration::from_millis(100);
const DNS: u16 = 53;

pub(crate) struct Ports {
    /// With `None`, any is.
    allowed: Option<Vec<u16>>,
    broker: Channel,
    /// The broker may connect to these itself, and must not find the guest there.
    reserved: Vec<u16>,
    reported: Vec<Port>,
    open: BTreeMap<Port, TcpListener>,
    /// When to ask the guest again.
    next: Option<Instant>,
    is_asked: bool,
}

impl Ports {
    pub(crate) fn new(spec: &Spec, broker: Channel) -> Self {
        Self {
            allowed: spec
                .network
                .as_ref()
                .map_or(Some(Vec::new()), |network| network.ports.clone()),
            broker,
            reserved: spec.policy.local_ports().chain(local_proxy_ports()).chain([DNS]).collect(),
            reported: Vec::new(),
            open: BTreeMap::new(),
            next: None,
            is_asked: false,
        }
    }

    /// For when the guest is up.
    pub(crate) fn open(&mut self) {
        self.next = self.allowed.as_ref().is_none_or(|ports| !ports.is_empty()).then(Instant::now);
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.next
    }

    pub(crate) fn poll(&mut self, vm: &Vm) {
        if self.next.take_if(|next| Instant::now() >= *next).is_some() {
            self.is_asked = true;
            vm.send(Request::WatchPorts(self.reported.clone()));
        }
    }

    pub(crate) fn update(&mut self, run: &Run, reported: Vec<Port>) -> Result<(), Failure> {
        if !std::mem::take(&mut self.is_asked) || reported.len() > PORT_LIMIT {
            return Err(Failure::OutOfTurn);
        }
        let wanted =
            Vec::from_iter(reported.iter().copied().filter(|(port, _)| self.allows(*port)));
        self.reported = reported;
        self.next = Some(Instant::now() + INTERVAL);
        if wanted.iter().eq(self.open.keys()) {
            return Ok(());
        }
        let shown = wanted.iter().map(|port| addresses(*port)[0]);
        run.record(&Event::NetListen { addresses: shown.collect() })?;
        self.open.extract_if(.., |port, _| !wanted.contains(port)).for_each(|(_, own)| shut(&own));
        Ok(in_network_namespace(run.network_namespace.as_ref(), || {
            for port in wanted {
                // Something else in the namespace may have it, as could happen to any container.
                if !self.open.contains_key(&port)
                    && let Ok(listener) = TcpListener::bind(&addresses(port)[..])
                {
                    self.broker.send_listener(listener.try_clone()?, port.0);
                    self.open.insert(port, listener);
                }
            }
            anyhow::Ok(())
        })?)
    }

    pub(crate) fn close(&mut self) {
        self.next = None;
        std::mem::take(&mut self.open).values().for_each(shut);
    }

    fn allows(&self, port: u16) -> bool {
        let is_allowed = self.allowed.as_ref().map_or(port != 0, |ports| ports.contains(&port));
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
