//! What a record says that a run had, and so what there is to look for.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::SocketAddr;
use std::path::Path;

use casemate_record::{
    BrokerEvent, CopyDirection, Decision, Event, HostIdentity, JailRole, Lineage, Reset,
    ResetResult,
};

/// The most servers that are named among what an answer does not cover.
const SERVER_LIMIT: usize = 50;

#[derive(Default)]
pub(crate) struct History {
    pub(crate) host: Option<HostIdentity>,
    /// For a clone.
    pub(crate) template: Option<Lineage>,
    pub(crate) jails: Vec<Jail>,
    pub(crate) published: Vec<SocketAddr>,
    /// Each address that the broker connected to.
    pub(crate) peers: BTreeSet<SocketAddr>,
    pub(crate) has_credentials: bool,
    /// The processes, copies and allowed requests that have a start and no end.
    pub(crate) sessions: BTreeSet<String>,
    pub(crate) requests: BTreeSet<u64>,
    pub(crate) shares: Vec<String>,
    /// Each share that it could change, with the number of its file system.
    pub(crate) writable: Vec<(String, Option<u64>)>,
    /// The copies out that have no `file` events, as in early records.
    pub(crate) copied_out: BTreeSet<String>,
    /// Each device, and whether it was reset after the guest.
    pub(crate) devices: BTreeMap<String, bool>,
    /// Whether a template of it may have been made.
    pub(crate) has_templates: bool,
    pub(crate) has_ended: bool,
    pub(crate) is_contained: bool,
    /// Whether it was an orchestrator's.
    has_containers: bool,
    servers: BTreeSet<String>,
    credentials_used: BTreeSet<String>,
}

pub(crate) struct Jail {
    pub(crate) role: JailRole,
    pub(crate) pid: u32,
    pub(crate) started: u64,
    pub(crate) uid: u32,
}

impl History {
    /// Lines that cannot be read are passed over: `verify` speaks for those.
    pub(crate) fn read(directory: &Path) -> io::Result<Self> {
        let mut history = Self::default();
        for entry in casemate_record::entries(directory)?.flatten() {
            history.note(directory, entry.event);
        }
        Ok(history)
    }

    fn note(&mut self, directory: &Path, event: Event) {
        match event {
            Event::RunStart { template, published, policy, .. } => {
                self.template = template.map(|lineage| *lineage);
                self.published = published.iter().map(|port| port.address).collect();
                let policy = casemate_record::stored_policy(directory, &policy).ok();
                self.has_credentials = policy.is_none_or(|policy: casemate_policy::Policy| {
                    policy.credentials.values().any(|own| own.from.is_some())
                });
            }
            Event::RunHost(host) => self.host = Some(host),
            Event::JailStart { role, pid, started: Some(started), uid, .. } => {
                self.jails.push(Jail { role, pid, started, uid });
            }
            Event::Broker(event) => self.note_network(event),
            Event::ProcessStart { process, .. } => {
                self.sessions.extend([format!("process {process}")])
            }
            Event::ProcessExit { process, .. } => {
                _ = self.sessions.remove(&format!("process {process}"))
            }
            Event::CopyStart { copy, direction, host_path, share, .. } => {
                self.sessions.insert(format!("copy {copy}"));
                let is_unlisted = direction == CopyDirection::Out && share.is_none();
                self.copied_out.extend(is_unlisted.then_some(host_path));
            }
            Event::CopyEnd { copy, .. } => _ = self.sessions.remove(&format!("copy {copy}")),
            Event::ShareAdd { host_path, device, writable, .. } => {
                self.shares.push(host_path.clone());
                self.writable.extend(writable.then_some((host_path, device)));
            }
            Event::GpuLease { address, .. } => self.devices.extend([(address, false)]),
            Event::GpuReset { address, when: Reset::After, result, .. } => {
                self.devices.insert(address, result == ResetResult::Done);
            }
            Event::TemplateCreate { .. } => self.has_templates = true,
            Event::ContainerCreate { .. } => self.has_containers = true,
            Event::RunContain { .. } => self.is_contained = true,
            Event::RunEnd { .. } => self.has_ended = true,
            _ => {}
        }
    }

    fn note_network(&mut self, event: BrokerEvent) {
        match event {
            _ if event.decision().and_then(Decision::denial).is_some() => {}
            BrokerEvent::NetConnect { host, port, address, .. } => {
                self.peers.extend(address);
                if self.servers.len() <= SERVER_LIMIT {
                    self.servers.insert(format!("{host}:{port}"));
                }
            }
            BrokerEvent::CredentialUse { credential, .. } => {
                self.credentials_used.extend([credential])
            }
            BrokerEvent::HttpRequest { request, .. } => self.requests.extend([request]),
            BrokerEvent::HttpResponse { request, .. } => _ = self.requests.remove(&request),
            _ => {}
        }
    }

    pub(crate) fn not_covered(&self) -> Vec<String> {
        let list = |all: &BTreeSet<String>| {
            let more = if all.len() > SERVER_LIMIT { " and more" } else { "" };
            Vec::from_iter(all.iter().take(SERVER_LIMIT).cloned()).join(", ") + more
        };
        let servers = (!self.servers.is_empty()).then(|| {
            format!("Jobs that it started, and data that it left, at {}.", list(&self.servers))
        });
        let credentials = (!self.credentials_used.is_empty()).then(|| {
            let names = list(&self.credentials_used);
            format!("Sessions and tokens that servers issued for the credentials {names}: revoke those there.")
        });
        let always = "What people and programs have done with its output, its files and its answers on published ports.";
        let again = self
            .has_containers
            .then(|| "Whether its orchestrator starts it again, as a new run.".into());
        servers.into_iter().chain(credentials).chain(again).chain([always.into()]).collect()
    }
}
