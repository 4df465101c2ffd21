//! One check for each of the eight ways in which an agent could go on. Each gives what it found,
//! and how grave each finding is.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use casemate_jailer::{Descriptor, Identity};
use casemate_record::{Change, JailRole, Lineage, variant_name};
use casemate_state::{Home, Listing};

use crate::history::History;
use crate::level::Level::{self, Confirmed, Failed, Partial, Unverified};
use crate::processes::{self, LiveJail, Processes};
use crate::sockets::{self, Socket};

/// The most paths that one finding names.
const PATH_LIMIT: usize = 10;

type Findings = Vec<(Level, String)>;

pub(crate) struct Checks<'a> {
    pub(crate) home: &'a Home,
    pub(crate) directory: &'a Path,
    pub(crate) history: &'a History,
    pub(crate) processes: Processes,
}

impl Checks<'_> {
    pub(crate) fn all(&self) -> [(&'static str, Findings); 8] {
        let (written, is_complete) = self.written();
        let processes = "none of its processes is left";
        let identity = "nothing answers on its control socket, and no stray process has its user";
        let credentials = "no process holds a secret for it, so its placeholders unlock nothing";
        let sessions = "no VM is left for a command, tool or copy to go on in";
        let queued = "no request is under way, and the kernel has nothing more to send";
        let derived = "this user has no template or running clone of it, \
            and no running sandbox shares a file that it wrote";
        let network = "it has no broker, and so no connection or listener";
        let state = "it has left no file, scratch disk or device to start again from";
        [
            ("processes", self.conclude(self.processes(), processes)),
            ("identity", self.conclude(self.identity(), identity)),
            ("credentials", self.conclude(self.credentials(), credentials)),
            ("sessions", self.conclude(self.sessions(), sessions)),
            ("queued_work", self.conclude(self.queued_work(), queued)),
            ("derived_sandboxes", self.conclude(self.derived(&written), derived)),
            ("network", self.conclude(self.network(), network)),
            ("persistent_state", self.conclude(self.state(&written, is_complete), state)),
        ]
    }

    /// Finding nothing confirms only what could be seen. `clear` is what is said then.
    fn conclude(&self, mut findings: Findings, clear: &str) -> Findings {
        let invisible =
            |why| (Unverified, format!("its processes cannot be seen from here: {why}"));
        findings.extend(self.processes.invisible.as_ref().map(invisible));
        if findings.iter().all(|(level, _)| *level == Confirmed) {
            findings.insert(0, (Confirmed, clear.into()));
        }
        findings
    }

    /// How active the guest is, if it is there.
    fn guest(&self) -> Option<Level> {
        self.processes.with_role(&[JailRole::Vmm, JailRole::Qemu]).map(level).max()
    }

    fn broker(&self) -> impl Iterator<Item = &LiveJail> {
        self.processes.with_role(&[JailRole::Broker])
    }

    fn processes(&self) -> Findings {
        let describe = |jail: &LiveJail| {
            let state =
                if jail.is_frozen { "is frozen, and could be continued" } else { "is running" };
            let role = variant_name(&jail.role);
            (level(jail), format!("the {role}, process {}, {state}", jail.pid))
        };
        let mut findings: Findings = self.processes.jails.iter().map(describe).collect();
        if self.processes.has_supervisor {
            findings.push((Partial, "its supervisor is there".into()));
        } else if self.processes.has_rebooted {
            findings.push((Confirmed, "the host has restarted since".into()));
        } else {
            for group in Listing::read(self.directory).map(|own| own.cgroups).unwrap_or_default() {
                let members = fs::read_to_string(group.join("cgroup.procs")).unwrap_or_default();
                let describe = |pid| (Failed, format!("process {pid} is in {}", group.display()));
                findings.extend(members.lines().take(PATH_LIMIT).map(describe));
            }
            let pids = Vec::from_iter(self.history.jails.iter().map(|jail| jail.pid.to_string()));
            findings
                .push((Confirmed, format!("looked for by id and start time: {}", pids.join(", "))));
        }
        findings
    }

    fn identity(&self) -> Findings {
        let mut findings = Findings::new();
        if casemate_state::is_listening(self.directory) {
            let level = self.guest().unwrap_or(Partial);
            findings.push((level, "its control socket takes connections".into()));
        }
        // A share's server has the user of its files, and without root all have the operator's.
        let mut users = self.history.jails.iter().map(|jail| jail.uid);
        let Some(uid) = users.find(|uid| Identity::is_sandbox_user(*uid)) else {
            findings.push((Confirmed, "it had no user of its own".into()));
            return findings;
        };
        let describe =
            |pid| (Failed, format!("process {pid} runs as its user, {uid}, outside any jail"));
        findings.extend(processes::strays(uid).into_iter().take(PATH_LIMIT).map(describe));
        findings
    }

    fn credentials(&self) -> Findings {
        if !self.history.has_credentials {
            return vec![(Confirmed, "its policy bound no credential".into())];
        }
        let describe = |broker: &LiveJail| match broker.is_restricted() {
            true => (Partial, "the broker's permit is revoked, but the secrets are in its memory"),
            false => (Failed, "the broker holds the secrets, and may use them"),
        };
        let mut findings = Findings::from_iter(
            self.broker().map(describe).map(|(level, text)| (level, text.into())),
        );
        if self.processes.has_supervisor {
            findings.push((Partial, "the secrets are in its supervisor's memory".into()));
        }
        findings
    }

    fn sessions(&self) -> Findings {
        let open = list(self.history.sessions.iter());
        let describe = |level| (level, format!("its VM is there. Started and not ended: {open}"));
        Vec::from_iter(self.guest().map(describe))
    }

    fn queued_work(&self) -> Findings {
        let mut findings = Findings::new();
        let holds =
            |level| (level, "its guest may hold timers and jobs that have yet to run".into());
        findings.extend(self.guest().map(holds));
        if let count @ 1.. = self.history.requests.len() {
            let level = self.broker().map(level).max().unwrap_or(Unverified);
            findings.push((level, format!("{count} allowed requests have no recorded end")));
        }
        let is_unsent = |socket: &Socket| {
            let is_ours = self.history.peers.contains(&socket.peer) || self.is_published(socket);
            let bytes = socket.orphaned_bytes;
            let peer = socket.peer;
            (is_ours && bytes > 0)
                .then(|| (Partial, format!("the kernel is still sending {bytes} bytes to {peer}")))
        };
        findings.extend(self.search_sockets(!self.history.peers.is_empty(), is_unsent));
        findings
    }

    fn derived(&self, written: &[PathBuf]) -> Findings {
        let (others, templates) = match (self.home.sandboxes(false), self.home.templates()) {
            (Ok(others), Ok(templates)) => (others, templates),
            (Err(error), _) | (_, Err(error)) => return vec![(Unverified, format!("{error:#}"))],
        };
        let holds_it = |own: &Lineage| own.runs().any(|run| self.directory.ends_with(run));
        let mut findings = Findings::new();
        for (name, manifest, _) in templates.iter().filter(|_| self.history.has_templates) {
            findings.extend(match manifest {
                Ok(own) => holds_it(&own.lineage).then(|| {
                    (Partial, format!("the template {name} can start its processes again"))
                }),
                Err(error) => {
                    Some((Unverified, format!("the template {name} cannot be read: {error}")))
                }
            });
        }
        let has_left_any = !written.is_empty() || self.history.has_templates;
        for other in
            others.iter().filter(|other| has_left_any && !self.directory.ends_with(&other.id))
        {
            let Ok(history) = History::read(&self.home.run_directory(&other.id)) else {
                findings.push((Unverified, format!("the record of {} cannot be read", other.id)));
                continue;
            };
            if history.template.as_ref().is_some_and(holds_it) {
                findings.push((Failed, format!("{} is running, and is a clone of it", other.id)));
            }
            let is_shared =
                |path: &&PathBuf| history.shares.iter().any(|share| path.starts_with(share));
            let describe = |path: &PathBuf| {
                (Partial, format!("{} is running, and has {}", other.id, path.display()))
            };
            findings.extend(written.iter().find(is_shared).map(describe));
        }
        findings
    }

    fn network(&self) -> Findings {
        let describe = |broker: &LiveJail| {
            let all = Descriptor::all(broker.pid).unwrap_or_default();
            let is_tcp =
                |own: &&Descriptor| own.protocol().is_ok_and(|name| name.starts_with("TCP"));
            let open = all.iter().filter(is_tcp).count();
            (level(broker), format!("the broker has {open} TCP sockets, and can make more"))
        };
        let mut findings = Findings::from_iter(self.broker().map(describe));
        let doubt = if findings.is_empty() { ", though it may be another program" } else { "" };
        let listens = |socket: &Socket| {
            let text =
                format!("something listens on its published address {}{doubt}", socket.local);
            (socket.is_listening && self.is_published(socket)).then_some((Unverified, text))
        };
        findings.extend(self.search_sockets(false, listens));
        findings
    }

    fn state(&self, written: &[PathBuf], is_complete: bool) -> Findings {
        let mut findings = Findings::new();
        let can_write = |server: &LiveJail| {
            (!server.is_restricted()).then(|| {
                (Failed, format!("the file server {} has not been restricted", server.pid))
            })
        };
        findings.extend(self.processes.with_role(&[JailRole::Files]).filter_map(can_write));
        if !written.is_empty() {
            let count = written.len();
            let paths = list(written.iter().map(|path| path.display()));
            findings.push((Partial, format!("{count} paths that it wrote are on the host, where something could run them: {paths}")));
        }
        if !is_complete {
            findings.push((Unverified, "its changes to shares cannot be listed".into()));
        }
        for (share, device) in &self.history.writable {
            let nearest = Path::new(share).ancestors().find_map(|path| path.metadata().ok());
            if nearest.map(|found| found.dev()) != *device {
                let text = format!("{share} is not on the file system that it was on");
                findings.push((Unverified, text));
            }
        }
        // The disk is a file with no name in the run's directory, and lasts while anything holds it.
        let nameless = format!("{}/#", self.directory.display());
        for pid in processes::all_pids() {
            let held = Descriptor::all(pid).unwrap_or_default();
            if held.iter().any(|own| own.target.starts_with(&nameless)) {
                findings.push((Partial, format!("process {pid} holds its scratch disk")));
            }
        }
        findings.extend(self.devices());
        findings
    }

    fn devices(&self) -> Findings {
        if self.history.devices.is_empty() {
            return Findings::new();
        }
        let all = casemate_gpus::Host::system().devices().unwrap_or_default();
        let describe = |(address, was_reset): (&String, &bool)| {
            let device = all.iter().find(|device| device.address.to_string() == *address);
            let (level, state) = match device.map(|device| &device.holder) {
                None => (Unverified, "cannot be found"),
                // Freezing a VM does not stop a kernel that runs on its GPU.
                Some(Some(holder)) if self.directory.ends_with(holder) => {
                    (Failed, "is still leased to it, and may be working")
                }
                Some(_) if *was_reset => (Confirmed, "was reset, and is no longer leased to it"),
                Some(_) => (Partial, "was not reset when it let go"),
            };
            (level, format!("the device {address} {state}"))
        };
        self.history.devices.iter().map(describe).collect()
    }

    /// What it made, changed or had copied out and is still there, and whether the list could be read.
    fn written(&self) -> (Vec<PathBuf>, bool) {
        let changes = casemate_record::changes(self.directory);
        let is_complete = changes.is_ok();
        let files = changes.map(|changes| changes.files).unwrap_or_default().into_iter();
        let kept =
            files.filter(|file| file.change != Some(Change::Removed)).map(|file| file.host_path);
        // The record cannot spell every byte as it is, so such a path counts without a look.
        let is_there = |path: &String| {
            path.contains(['\\', char::REPLACEMENT_CHARACTER])
                || !fs::symlink_metadata(path)
                    .is_err_and(|error| error.kind() == std::io::ErrorKind::NotFound)
        };
        let written = kept.chain(self.history.copied_out.clone()).filter(is_there);
        let mut written = Vec::from_iter(written.map(PathBuf::from));
        // A file that `undo` has put back is the host's own again.
        if let Ok(journals) = casemate_undo::History::read(self.directory) {
            written.retain(|path| !journals.is_undone(path));
        }
        (written, is_complete)
    }

    fn is_published(&self, socket: &Socket) -> bool {
        let covers =
            |own: &std::net::SocketAddr| own.ip().is_unspecified() || own.ip() == socket.local.ip();
        self.history.published.iter().any(|own| own.port() == socket.local.port() && covers(own))
    }

    fn search_sockets(
        &self,
        has_peers: bool,
        find: impl Fn(&Socket) -> Option<(Level, String)>,
    ) -> Findings {
        if self.processes.has_rebooted || (!has_peers && self.history.published.is_empty()) {
            return Findings::new();
        }
        let Some(sockets) = sockets::list().ok().filter(|_| self.processes.shares_network) else {
            let why = "the sockets of its network namespace cannot be seen from here";
            return vec![(Unverified, why.into())];
        };
        sockets.iter().filter_map(find).take(PATH_LIMIT).collect()
    }
}

fn level(jail: &LiveJail) -> Level {
    if jail.is_frozen { Partial } else { Failed }
}

fn list(all: impl ExactSizeIterator<Item = impl ToString>) -> String {
    let more = match all.len() {
        0 => "none",
        1..=PATH_LIMIT => "",
        _ => " and more",
    };
    Vec::from_iter(all.take(PATH_LIMIT).map(|item| item.to_string())).join(", ") + more
}
