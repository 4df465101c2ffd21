//! What a record says that a run had, and so what there is to look for.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::SocketAddr;
use std::path::Path;

use casemate_record::{HostIdentity, Lineage};
use serde::Deserialize;
use serde_json::Value;

/// The most servers that are named as beyond sight.
const SERVER_LIMIT: usize = 50;

#[derive(Default)]
pub(super) struct History {
    pub(super) host: Option<HostIdentity>,
    /// For a clone.
    pub(super) template: Option<Lineage>,
    pub(super) jails: Vec<Jail>,
    pub(super) published: Vec<SocketAddr>,
    /// Each address that the broker connected to.
    pub(super) peers: BTreeSet<SocketAddr>,
    pub(super) has_credentials: bool,
    /// The processes, copies and allowed requests that have a start and no end.
    pub(super) sessions: BTreeSet<String>,
    pub(super) requests: BTreeSet<u64>,
    pub(super) shares: Vec<String>,
    /// Each share that it could change, with the number of its file system.
    pub(super) writable: Vec<(String, Option<u64>)>,
    pub(super) copied_out: BTreeSet<String>,
    /// Each device, and whether it was reset after the guest.
    pub(super) devices: BTreeMap<String, bool>,
    /// Whether a template of it may have been made.
    pub(super) has_templates: bool,
    pub(super) has_ended: bool,
    pub(super) is_contained: bool,
    /// Whether it was an orchestrator's.
    has_containers: bool,
    servers: BTreeSet<String>,
    credentials_used: BTreeSet<String>,
}

#[derive(Deserialize)]
pub(super) struct Jail {
    pub(super) role: String,
    pub(super) pid: u32,
    pub(super) started: u64,
    pub(super) uid: u32,
}

impl History {
    /// Lines that cannot be read are passed over: `verify` speaks for those.
    pub(super) fn read(directory: &Path) -> io::Result<Self> {
        let mut history = Self::default();
        for event in casemate_record::entries(directory)?.flatten() {
            history.note(directory, &event);
        }
        Ok(history)
    }

    fn note(&mut self, directory: &Path, event: &Value) {
        let text = |name: &str| event[name].as_str().unwrap_or_default().to_owned();
        let is_allowed = event["decision"] == "allow";
        let request = event["request"].as_u64();
        let session = |name: &str| format!("{name} {}", event[name]);
        match event["kind"].as_str().unwrap_or_default() {
            "run.start" => {
                self.template = Lineage::deserialize(&event["template"]).ok();
                let address = |own: &Value| own["address"].as_str()?.parse().ok();
                self.published = event["published"]
                    .as_array()
                    .into_iter()
                    .flatten()
                    .filter_map(address)
                    .collect();
                let policy = casemate_record::stored_policy(directory, &text("policy")).ok();
                self.has_credentials = policy.is_none_or(|policy: casemate_policy::Policy| {
                    policy.credentials().values().any(|own| own.from.is_some())
                });
            }
            "run.host" => self.host = HostIdentity::deserialize(event).ok(),
            "jail.start" => self.jails.extend(Jail::deserialize(event)),
            "net.connect" if is_allowed => {
                self.peers.extend(text("address").parse::<SocketAddr>());
                if self.servers.len() <= SERVER_LIMIT {
                    self.servers.insert(format!("{}:{}", text("host"), event["port"]));
                }
            }
            "credential.use" if is_allowed => self.credentials_used.extend([text("credential")]),
            "http.request" if is_allowed => self.requests.extend(request),
            "http.response" => drop(request.map(|number| self.requests.remove(&number))),
            "process.start" => self.sessions.extend([session("process")]),
            "process.exit" => drop(self.sessions.remove(&session("process"))),
            "copy.start" => {
                self.sessions.insert(session("copy"));
                self.copied_out.extend((event["direction"] == "out").then(|| text("host_path")));
            }
            "copy.end" => drop(self.sessions.remove(&session("copy"))),
            "share.add" => {
                self.shares.push(text("host_path"));
                let share = (text("host_path"), event["device"].as_u64());
                self.writable.extend((event["writable"] == true).then_some(share));
            }
            "gpu.lease" => self.devices.extend([(text("address"), false)]),
            "gpu.reset" if event["when"] == "after" => {
                self.devices.insert(text("address"), event["result"] == "done");
            }
            "template.create" => self.has_templates = true,
            "container.create" => self.has_containers = true,
            "run.contain" => self.is_contained = true,
            "run.end" => self.has_ended = true,
            _ => {}
        }
    }

    pub(super) fn beyond_sight(&self) -> Vec<String> {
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
