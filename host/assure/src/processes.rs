//! Finds a run's processes in `/proc`.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use casemate_jailer::{Descriptor, Stat};
use casemate_protocol::permit::Permit;
use casemate_record::JailRole;
use casemate_state::{host_identity, is_running};
use rustix::fs::{Mode, OFlags};

use crate::history::History;

/// How long the jails of a supervisor that has gone may take to follow it.
const EXIT_TIMEOUT: Duration = Duration::from_secs(5);

/// What is left of them now.
#[derive(Default)]
pub(crate) struct Processes {
    /// Why the run's processes cannot be seen from here, if they cannot.
    pub(crate) invisible: Option<String>,
    pub(crate) has_rebooted: bool,
    pub(crate) shares_network: bool,
    pub(crate) has_supervisor: bool,
    /// The jails that are there.
    pub(crate) jails: Vec<LiveJail>,
}

pub(crate) struct LiveJail {
    pub(crate) role: JailRole,
    pub(crate) pid: u32,
    pub(crate) is_frozen: bool,
}

impl Processes {
    pub(crate) fn find(directory: &Path, history: &History) -> Self {
        let start = Instant::now();
        loop {
            let mut processes = Self { has_supervisor: is_running(directory), ..Self::default() };
            processes.invisible = processes.scan(history).err().map(|error| error.to_string());
            if is_running(directory)
                || (processes.jails.is_empty() && !processes.has_supervisor)
                || start.elapsed() > EXIT_TIMEOUT
            {
                return processes;
            }
            thread::sleep(Duration::from_millis(20));
        }
    }

    fn scan(&mut self, history: &History) -> io::Result<()> {
        let unseen = |why: String| Err(io::Error::other(why));
        let (Some(then), now) = (&history.host, host_identity()?) else {
            return unseen("the record does not say where it ran".into());
        };
        if then.boot != now.boot {
            if then.machine.is_none()
                || (&then.hostname, &then.machine) != (&now.hostname, &now.machine)
            {
                return unseen(format!("it ran on {}, which may not be this host", then.hostname));
            }
            self.has_rebooted = true;
            self.shares_network = true;
            return Ok(());
        }
        self.shares_network = then.net_namespace == now.net_namespace;
        if then.pid_namespace != now.pid_namespace {
            return unseen("it ran in another process id namespace".into());
        }
        // A supervisor that has sealed the record and let go of the directory has no more part in it.
        self.has_supervisor |= !history.has_ended && !threads(then.pid, then.started)?.is_empty();
        // The parser answers only the supervisor, so it counts as a part of that while there is one.
        let has_supervisor = self.has_supervisor;
        for jail in
            history.jails.iter().filter(|jail| jail.role != JailRole::Parser || !has_supervisor)
        {
            let threads = threads(jail.pid, jail.started)?;
            let is_frozen = threads.iter().all(|thread| thread.is_stopped());
            let live = LiveJail { role: jail.role, pid: jail.pid, is_frozen };
            self.jails.extend((!threads.is_empty()).then_some(live));
        }
        Ok(())
    }

    pub(crate) fn with_role(&self, roles: &[JailRole]) -> impl Iterator<Item = &LiveJail> {
        self.jails.iter().filter(|jail| roles.contains(&jail.role))
    }
}

impl LiveJail {
    /// Whether the permit that it holds, which is the one pipe that it can read, has been revoked.
    pub(crate) fn is_restricted(&self) -> bool {
        let is_permit = |own: &&Descriptor| {
            own.target.starts_with("pipe:")
                && own.path.symlink_metadata().is_ok_and(|link| link.mode() & 0o600 == 0o400)
        };
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let all = Descriptor::all(self.pid).unwrap_or_default();
        let pipe =
            all.iter().find(is_permit).map(|own| rustix::fs::open(&own.path, flags, Mode::empty()));
        pipe.is_some_and(|pipe| pipe.is_ok_and(|pipe| !Permit(pipe).is_valid()))
    }
}

/// None if the id has passed to another process.
fn threads(pid: u32, started: u64) -> io::Result<Vec<Stat>> {
    match Stat::of(pid)? {
        Some(stat) if stat.started == started => Stat::of_threads(pid),
        _ => Ok(Vec::new()),
    }
}

pub(crate) fn all_pids() -> Vec<u32> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

/// The live processes of a sandbox's user that are no jail. A later sandbox may have the user by now,
/// and each of its jails is the first process of a namespace.
pub(crate) fn strays(uid: u32) -> Vec<u32> {
    let is_stray = |pid: &u32| {
        let status = fs::read(format!("/proc/{pid}/status")).unwrap_or_default();
        let status = String::from_utf8_lossy(&status);
        let field =
            |name| status.lines().find_map(|line| line.strip_prefix(name)).unwrap_or_default();
        field("Uid:").split_whitespace().any(|own| own.parse() == Ok(uid))
            && !field("NSpid:").ends_with("\t1")
            && Stat::of_threads(*pid).is_ok_and(|threads| !threads.is_empty())
    };
    all_pids().into_iter().filter(is_stray).collect()
}
