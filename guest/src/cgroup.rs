//! The cgroups that each hold one process and all that it starts.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};

pub const MOUNT: &str = "/cgroups";
pub const ROOT: &str = "/cgroups/sandbox";

pub struct ProcessCgroup {
    directory: PathBuf,
    /// The group's count of kills when this process got it.
    earlier_kills: u64,
    /// Whether the group is a container's, which its processes all share.
    is_shared: bool,
}

/// Groups are used again, since one that is removed lingers for as long as its cached pages do.
pub struct CgroupPool {
    made: usize,
    released: Vec<PathBuf>,
}

impl CgroupPool {
    pub fn mount() -> Result<Self> {
        let enable = |group| fs::write(format!("{group}/cgroup.subtree_control"), "+memory");
        crate::boot::mount("cgroup2", MOUNT, "")
            .and_then(|()| {
                Ok(enable(MOUNT).and(fs::create_dir(ROOT)).and_then(|()| enable(ROOT))?)
            })
            .context("the kernel needs CGROUPS and MEMCG")?;
        // A kernel without CGROUP_PIDS leaves init to wait for threads with everyone else.
        let _ = reserve_threads();
        Ok(Self { made: 0, released: Vec::new() })
    }

    pub fn create(&mut self) -> io::Result<ProcessCgroup> {
        let directory = match self.released.iter().position(|group| is_empty(group)) {
            Some(index) => self.released.swap_remove(index),
            None => {
                self.made += 1;
                let directory = PathBuf::from(format!("{ROOT}/{}", self.made));
                fs::create_dir(&directory).map(|()| directory)?
            }
        };
        Ok(ProcessCgroup::new(directory, false))
    }

    /// Any process that is still in it lives on.
    pub fn release(&mut self, cgroup: ProcessCgroup) {
        self.released.extend((!cgroup.is_shared).then_some(cgroup.directory));
    }
}

impl ProcessCgroup {
    fn new(directory: PathBuf, is_shared: bool) -> Self {
        let earlier_kills = count(directory.join("memory.events"), "oom_kill");
        Self { directory, earlier_kills, is_shared }
    }

    /// For a process of a container that has one cgroup for them all.
    pub fn shared(directory: PathBuf) -> Self {
        Self::new(directory, true)
    }

    pub fn is_shared(&self) -> bool {
        self.is_shared
    }

    /// Its `cgroup.procs`. A process joins by writing `0` to this.
    pub fn procs_file(&self) -> io::Result<File> {
        File::options().write(true).open(self.directory.join("cgroup.procs"))
    }

    pub fn kill(&self) -> Result<()> {
        fs::write(self.directory.join("cgroup.kill"), "1")
            .context("cannot kill a process tree, which needs Linux 5.14")
    }

    /// Whether it has processes left. A container's group holds others' too, and does not say.
    pub fn is_populated(&self) -> bool {
        !self.is_shared && !is_empty(&self.directory)
    }

    pub fn ran_out_of_memory(&self) -> bool {
        count(self.directory.join("memory.events"), "oom_kill") > self.earlier_kills
    }
}

/// Stops every process of the sandbox, or lets them go on. A stop takes a while: see [`await_frozen`].
pub fn freeze(frozen: bool) -> Result<()> {
    fs::write(format!("{ROOT}/cgroup.freeze"), if frozen { "1" } else { "0" })
        .context("cannot freeze or thaw the processes")
}

/// Says whether they have all stopped, and gives up once that is no longer wanted.
pub fn await_frozen(is_wanted: impl Fn() -> bool) -> bool {
    while is_wanted() && count(format!("{ROOT}/cgroup.events").into(), "frozen") == 0 {
        thread::sleep(Duration::from_millis(1));
    }
    is_wanted()
}

/// Keeps a quarter of the kernel's threads for init, so that a fork bomb can still be killed.
fn reserve_threads() -> Result<()> {
    let all: u64 = fs::read_to_string("/proc/sys/kernel/threads-max")?.trim().parse()?;
    let ids: u64 = fs::read_to_string("/proc/sys/kernel/pid_max")?.trim().parse()?;
    fs::write(format!("{MOUNT}/cgroup.subtree_control"), "+pids")?;
    Ok(fs::write(format!("{ROOT}/pids.max"), (all.min(ids) / 4 * 3).to_string())?)
}

fn is_empty(group: &Path) -> bool {
    count(group.join("cgroup.events"), "populated") == 0
}

/// The value of a key in a flat keyed file, such as `memory.events`, or 0.
pub fn count(file: PathBuf, name: &str) -> u64 {
    let text = fs::read_to_string(file).unwrap_or_default();
    let value = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
    value.and_then(|value| value.parse().ok()).unwrap_or(0)
}
