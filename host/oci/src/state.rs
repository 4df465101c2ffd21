//! What is known of each container between commands: a directory in the runtime's root, by its id.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use casemate_control::Client;
use casemate_jailer::{IdMappings, Stat};
use casemate_state::is_name;
use oci_spec::runtime::{Hook, Process};
use rustix::event::{PollFd, PollFlags};
use rustix::process::{Pid, PidfdFlags, Signal};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// The version of the OCI runtime specification.
pub const SPEC_VERSION: &str = "1.2.0";
const FILE: &str = "state.json";
const VERSION: u32 = 1;

/// All containers.
pub struct Runtime {
    /// The directory of their state.
    pub root: PathBuf,
}

/// One container.
#[derive(Default, Serialize, Deserialize)]
pub struct State {
    pub version: u32,
    pub id: String,
    pub bundle: PathBuf,
    /// When it was made, in RFC 3339.
    pub created: String,
    pub status: Status,
    #[serde(rename = "stand_in")]
    pub proxy: Handle,
    pub rootfs: PathBuf,
    pub annotations: BTreeMap<String, String>,
    /// What an exec starts from.
    pub process: Option<Process>,
    pub poststart: Vec<Hook>,
    pub poststop: Vec<Hook>,
    /// Those that were made for it.
    pub cgroups: Vec<PathBuf>,
    /// Unless it is a member of a pod.
    #[serde(rename = "anchor")]
    pub vm: Option<VmConfig>,
    /// Whether it only holds a pod's namespaces, and has no process in the guest.
    pub is_pause: bool,
    /// The directory of the run that it is in. That of a pause container is its pod's latest.
    pub run: Option<PathBuf>,
}

/// What a VM is made from, whichever container it boots for.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct VmConfig {
    pub policy: Option<String>,
    pub hostname: String,
    pub sysctls: Vec<(String, String)>,
    pub cgroup: Option<PathBuf>,
    pub cpus: Option<u64>,
    pub memory_limit: Option<u64>,
    /// The PCI addresses that its latest VM has.
    pub devices: BTreeSet<String>,
    /// Where the members of its pod have been able to write.
    pub writable: BTreeSet<PathBuf>,
}

/// As the OCI runtime specification has it, with runc's `paused`.
#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    /// `create` has not returned.
    #[default]
    Creating,
    /// It waits for `start`.
    Created,
    /// Its process has started, and has not ended.
    Running,
    /// The guest has frozen its processes.
    Paused,
    /// Its proxy process has ended.
    Stopped,
}

/// Names one process, even after its id has passed to another.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Handle {
    pub pid: u32,
    started: u64,
}

/// A container's directory, which no other command changes meanwhile.
pub struct LockedState {
    pub state: State,
    directory: PathBuf,
    _lock: File,
}

impl Runtime {
    pub fn new(root: Option<&Path>) -> Result<Self> {
        let per_user = std::env::var_os("XDG_RUNTIME_DIR").filter(|own| !own.is_empty());
        let root = match (root, per_user) {
            (Some(root), _) => root.into(),
            (None, Some(base)) if !is_host_root() => Path::new(&base).join("casemate-oci"),
            _ if rustix::process::geteuid().is_root() => "/run/casemate-oci".into(),
            _ => bail!("pass --root, or set XDG_RUNTIME_DIR"),
        };
        Ok(Self { root: std::path::absolute(root)? })
    }

    pub fn state(&self, id: &str) -> Result<State> {
        let bytes = fs::read(self.directory(id)?.join(FILE)).map_err(|error| missing(error, id))?;
        let mut state =
            State::parse(&bytes).with_context(|| format!("cannot read the state of {id}"))?;
        let is_gone = state.status != Status::Creating || state.proxy.pid != 0;
        if is_gone && state.proxy.open().is_none() {
            state.status = Status::Stopped;
        }
        Ok(state)
    }

    /// All containers, by id.
    pub fn list(&self) -> Result<Vec<State>> {
        let entries = match fs::read_dir(&self.root) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries.with_context(|| format!("cannot read {}", self.root.display()))?,
        };
        let ids = entries.flatten().flat_map(|entry| entry.file_name().into_string());
        let mut all = Vec::from_iter(ids.flat_map(|id| self.state(&id)));
        all.sort_by(|a, b| a.id.cmp(&b.id));
        Ok(all)
    }

    pub fn lock(&self, id: &str) -> Result<LockedState> {
        let directory = self.directory(id)?;
        let lock = File::open(&directory).map_err(|error| missing(error, id))?;
        lock.lock()?;
        Ok(LockedState { state: self.state(id)?, directory, _lock: lock })
    }

    /// Takes an id that no container has.
    pub fn claim(&self, state: State) -> Result<LockedState> {
        let directory = self.directory(&state.id)?;
        let made = DirBuilder::new().recursive(true).mode(0o700).create(&self.root);
        made.with_context(|| format!("cannot make {} (--root moves it)", self.root.display()))?;
        // It appears whole and locked, or not at all.
        let draft = tempfile::tempdir_in(&self.root)?;
        let lock = File::open(&draft)?;
        lock.lock()?;
        let state = State { version: VERSION, ..state };
        let locked = LockedState { state, directory: draft.path().into(), _lock: lock };
        locked.save()?;
        match fs::rename(draft.keep(), &directory) {
            Ok(()) => Ok(LockedState { directory, ..locked }),
            Err(error) => {
                let id = locked.state.id.clone();
                let is_taken = directory.exists();
                locked.remove()?;
                ensure!(!is_taken, "container with given ID already exists: {id}");
                Err(error).with_context(|| format!("cannot make {}", directory.display()))
            }
        }
    }

    fn directory(&self, id: &str) -> Result<PathBuf> {
        ensure!(
            is_name(id),
            "{id:.300?} cannot be a container's id: use up to 255 letters, digits, _ . + and -, \
            starting with a letter or digit"
        );
        Ok(self.root.join(id))
    }
}

/// The error for a container that is not there. Orchestrators know its words.
#[derive(Debug, thiserror::Error)]
#[error("container does not exist: {0}")]
pub struct Missing(String);

fn missing(error: io::Error, id: &str) -> anyhow::Error {
    match error.kind() {
        ErrorKind::NotFound => Missing(id.into()).into(),
        _ => anyhow::Error::from(error).context(format!("cannot read the state of {id}")),
    }
}

impl State {
    /// As `state` prints it, and as hooks get it. `record` is the id of its run.
    pub fn to_json(&self) -> Value {
        json!({
            "ociVersion": SPEC_VERSION,
            "id": self.id,
            "pid": if self.status == Status::Stopped { 0 } else { self.proxy.pid },
            "status": self.status,
            "bundle": self.bundle.to_string_lossy(),
            "rootfs": self.rootfs.to_string_lossy(),
            "created": self.created,
            "annotations": self.annotations,
            "record": self.run.as_deref().and_then(Path::file_name).map(|id| id.to_string_lossy()),
        })
    }

    pub fn command(&self) -> String {
        let args = self.process.as_ref().and_then(|own| own.args().as_deref());
        args.unwrap_or_default().join(" ")
    }

    /// The way to its supervisor, if that is running.
    pub fn client(&self) -> Result<Option<Client>> {
        let run = self.run.as_deref().filter(|directory| directory.exists());
        Ok(run.map_or(Ok(None), Client::connect)?)
    }

    fn parse(bytes: &[u8]) -> Result<Self> {
        let value: Value = serde_json::from_slice(bytes)?;
        if value["version"] != VERSION {
            bail!("it is of version {}, and this Casemate reads {VERSION}", value["version"]);
        }
        Ok(serde_json::from_value(value)?)
    }
}

impl LockedState {
    pub fn save(&self) -> Result<()> {
        write_whole(&self.directory.join(FILE), &serde_json::to_vec(&self.state)?)
    }

    pub fn remove(self) -> Result<()> {
        fs::remove_dir_all(&self.directory)
            .with_context(|| format!("cannot remove {}", self.directory.display()))
    }
}

impl Handle {
    pub fn of(pid: u32) -> Result<Self> {
        Ok(Self { pid, started: Stat::of(pid)?.context("a process has vanished")?.started })
    }

    /// Its pidfd, unless it has ended.
    pub fn open(self) -> Option<OwnedFd> {
        let pid = Pid::from_raw(self.pid.try_into().ok()?)?;
        let pidfd = rustix::process::pidfd_open(pid, PidfdFlags::empty()).ok()?;
        let stat = Stat::of(self.pid).ok()??;
        (stat.started == self.started && !ends_within(&pidfd, Some(Duration::ZERO)))
            .then_some(pidfd)
    }

    pub fn signal(self, signal: Signal) {
        let _ = self.open().map(|pidfd| rustix::process::pidfd_send_signal(pidfd, signal));
    }

    /// Whether it has ended by then.
    pub fn wait(self, limit: Option<Duration>) -> bool {
        self.open().is_none_or(|pidfd| ends_within(&pidfd, limit))
    }
}

fn ends_within(pidfd: &OwnedFd, limit: Option<Duration>) -> bool {
    let limit = limit.and_then(|limit| limit.try_into().ok());
    let watched = &mut [PollFd::new(pidfd, PollFlags::IN)];
    rustix::io::retry_on_intr(|| rustix::event::poll(watched, limit.as_ref())) == Ok(1)
}

/// Whether this process is the host's root, and not just that of a user namespace.
pub fn is_host_root() -> bool {
    let all = IdMappings::all().ok().flatten();
    all.is_some_and(|all| all.users.iter().any(|ids| ids.count == u32::MAX))
}

/// No reader sees a part of it.
pub fn write_whole(path: &Path, bytes: &[u8]) -> Result<()> {
    let write = || {
        let mut draft =
            tempfile::NamedTempFile::new_in(std::path::absolute(path)?.with_file_name(""))?;
        draft.write_all(bytes)?;
        draft.persist(path).map(drop).map_err(io::Error::from)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_version_1_state_is_read_whole() {
        let state = State::parse(include_bytes!("../fixtures/state-v1.json")).unwrap();
        assert_eq!((state.id.as_str(), state.command().as_str()), ("web", "sleep 60"));
        assert!(state.status == Status::Running && state.vm.is_some());
        assert_eq!(state.to_json()["record"], "0123456789abcdef");
        assert!(State::parse(br#"{"version":2}"#).err().unwrap().to_string().contains("version 2"));
    }
}
