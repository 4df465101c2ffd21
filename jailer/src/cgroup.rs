//! A control group around this process and all that it starts, on cgroups v1 or v2.
//!
//! It is made where no limit that this process is under would be left behind.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use rustix::fs::Access;
use tracing::{debug, trace};

use crate::error::{Error, IoContext, Result};
use crate::procfs::read_proc;

const CONTROLLERS: [&str; 3] = ["memory", "cpu", "pids"];
/// The microseconds over which CPU time is counted.
const PERIOD: u64 = 100_000;

/// What a group's processes may take together.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Memory and swap, in MiB.
    pub memory_mib: u32,
    /// CPUs' worth of time.
    pub cpus: u8,
    /// Threads.
    pub threads: u32,
}

/// A group. Dropping it leaves and removes it.
pub struct Cgroup {
    /// One on v2. On v1, one for each of [`CONTROLLERS`].
    hierarchies: Vec<Hierarchy>,
}

struct Hierarchy {
    /// The group that this process was in.
    origin: PathBuf,
    directory: PathBuf,
}

impl Cgroup {
    /// Finds where a group of this name can go, without making it.
    pub fn locate(name: &str) -> Result<Self> {
        let groups = read_proc("self/cgroup")?;
        let mounts = read_proc("self/mountinfo")?;
        let own = |controller| own_group(&groups, &mounts, controller);
        let v1: Option<Vec<_>> = CONTROLLERS.into_iter().map(own).collect();
        let hierarchies = match (v1, own("")) {
            (Some(origins), _) => origins
                .into_iter()
                .map(|origin| Hierarchy { directory: origin.join(name), origin })
                .collect(),
            (None, Some(origin)) => {
                vec![Hierarchy { directory: v2_parent(&origin)?.join(name), origin }]
            }
            (None, None) => return Err(Error::NoCgroups),
        };
        Ok(Self { hierarchies })
    }

    /// 1 or 2.
    pub fn version(&self) -> u8 {
        if self.hierarchies.len() == 1 { 2 } else { 1 }
    }

    /// What has to be removed if this process is killed.
    pub fn directories(&self) -> Vec<PathBuf> {
        self.hierarchies.iter().map(|hierarchy| hierarchy.directory.clone()).collect()
    }

    /// Makes the group, and sets its limits.
    pub fn make(&self, limits: Limits) -> Result<()> {
        for Hierarchy { directory, .. } in &self.hierarchies {
            fs::create_dir_all(directory).action(format!("make {}", directory.display()))?;
        }
        debug!(version = self.version(), directories = ?self.directories(), ?limits, "made a cgroup");
        let memory = u64::from(limits.memory_mib) << 20;
        let quota = u64::from(limits.cpus) * PERIOD;
        // The files for swap are missing where the kernel does not count it.
        let always = None;
        let if_there = Some(ErrorKind::NotFound);
        let settings = match self.version() {
            1 => vec![
                (0, "memory.limit_in_bytes", memory.to_string(), always),
                (0, "memory.memsw.limit_in_bytes", memory.to_string(), if_there),
                (1, "cpu.cfs_period_us", PERIOD.to_string(), always),
                // v1 refuses a quota above the parent's, which then binds.
                (1, "cpu.cfs_quota_us", quota.to_string(), Some(ErrorKind::InvalidInput)),
                (2, "pids.max", limits.threads.to_string(), always),
            ],
            _ => vec![
                (0, "memory.max", memory.to_string(), always),
                (0, "memory.swap.max", "0".into(), if_there),
                (0, "cpu.max", format!("{quota} {PERIOD}"), always),
                (0, "pids.max", limits.threads.to_string(), always),
            ],
        };
        for (hierarchy, name, value, ignored) in settings {
            let file = self.hierarchies[hierarchy].directory.join(name);
            match write(&file, &value) {
                Err(error) if Some(error.kind()) == ignored => {
                    debug!(?file, %error, "skipped a cgroup setting");
                }
                result => result.action(format!("write {}", file.display()))?,
            }
        }
        Ok(())
    }

    /// Changes the limit on memory.
    pub fn resize(&self, memory_mib: u32) -> io::Result<()> {
        let directory = &self.hierarchies[0].directory;
        let bytes = (u64::from(memory_mib) << 20).to_string();
        if self.version() == 2 {
            return write(&directory.join("memory.max"), &bytes);
        }
        // The limit with swap may be missing, and is never below the other.
        let with_swap = || drop(write(&directory.join("memory.memsw.limit_in_bytes"), &bytes));
        with_swap();
        write(&directory.join("memory.limit_in_bytes"), &bytes).map(|()| with_swap())
    }

    /// What its processes have written to files that are only in memory.
    pub fn tmpfs_mib(&self) -> u32 {
        let counts = fs::read_to_string(self.hierarchies[0].directory.join("memory.stat"));
        let counts = counts.unwrap_or_default();
        let bytes = counts.lines().find_map(|line| line.strip_prefix("shmem ")?.parse().ok());
        bytes.map_or(0, |bytes: u64| bytes.div_ceil(1 << 20).try_into().unwrap_or(u32::MAX))
    }

    /// Moves this process in. The kernel first waits out a grace period, of 10 ms or more.
    pub fn enter(&self) -> Result<()> {
        self.hierarchies.iter().try_for_each(|Hierarchy { directory, .. }| {
            write(&directory.join("cgroup.procs"), "0")
                .action(format!("enter {}", directory.display()))
        })
    }

    /// Its directory, for [`Jail::clone_into_cgroup`](crate::Jail::clone_into_cgroup), which needs no
    /// such wait. There is none on v1, or where a container's seccomp filter hides `clone3`.
    pub fn fd(&self) -> Option<OwnedFd> {
        let [Hierarchy { directory, .. }] = &self.hierarchies[..] else { return None };
        // SAFETY: with a size of zero the call reads nothing and makes nothing.
        unsafe { libc::syscall(libc::SYS_clone3, 0usize, 0usize) };
        let has_clone3 = io::Error::last_os_error().kind() == ErrorKind::InvalidInput;
        has_clone3.then(|| fs::File::open(directory).ok().map(OwnedFd::from))?
    }

    /// Whether the host's kernel has killed one of its processes for lack of memory.
    pub fn ran_out_of_memory(&self) -> bool {
        let name = if self.version() == 1 { "memory.oom_control" } else { "memory.events" };
        let counts =
            fs::read_to_string(self.hierarchies[0].directory.join(name)).unwrap_or_default();
        counts.lines().any(|line| line.strip_prefix("oom_kill ").is_some_and(|count| count != "0"))
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        for Hierarchy { origin, directory } in
            self.hierarchies.iter().filter(|hierarchy| hierarchy.directory.exists())
        {
            // The origin may have been removed while it was empty.
            let leave = |to: &Path| write(&to.join("cgroup.procs"), "0").is_ok();
            let _ = origin.ancestors().any(leave) && fs::remove_dir(directory).is_ok();
        }
    }
}

/// Moves a process into the group that an orchestrator names, in each hierarchy. A relative `path`
/// starts at the group of this process. `made` gets the directories that were not there yet.
pub fn join_cgroup(path: &Path, pid: u32, made: &mut Vec<PathBuf>) -> Result<()> {
    let groups = read_proc("self/cgroup")?;
    let mounts = read_proc("self/mountinfo")?;
    for (hierarchy, own) in
        groups.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'))
    {
        let controller = hierarchy.split(',').next().unwrap_or_default();
        let wanted = format!(":{hierarchy}:{}", Path::new(own).join(path).display());
        let Some(directory) = own_group(&wanted, &mounts, controller) else { continue };
        let missing: Vec<_> = directory.ancestors().take_while(|path| !path.exists()).collect();
        let mut make = || {
            for group in missing.iter().rev() {
                fs::create_dir_all(group)?;
                made.extend((*group == directory).then(|| directory.clone()));
                inherit_from_parent(group);
            }
            write(&directory.join("cgroup.procs"), &pid.to_string())
        };
        make().action(format!("join the cgroup {}", directory.display()))?;
        debug!(pid, ?directory, "moved a process into a cgroup");
    }
    Ok(())
}

/// Gives a new group what its parent has: on v2 the controllers, and on v1 the CPUs and nodes.
fn inherit_from_parent(group: &Path) {
    for controller in CONTROLLERS {
        let _ = write(&group.join("../cgroup.subtree_control"), &format!("+{controller}"));
    }
    for name in ["cpuset.cpus", "cpuset.mems"] {
        let inherited = fs::read_to_string(group.join("..").join(name));
        let _ = inherited.and_then(|value| write(&group.join(name), &value));
    }
}

/// Creates no file, so that a missing one is an error of that kind.
fn write(file: &Path, value: &str) -> io::Result<()> {
    io::Write::write_all(&mut fs::File::options().write(true).open(file)?, value.as_bytes())
}

/// The directory of this process's group for a v1 controller, or with `""` for v2.
fn own_group(groups: &str, mounts: &str, controller: &str) -> Option<PathBuf> {
    let lists = |list: &str| list.split(',').any(|name| name == controller);
    let path = groups.lines().find_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        lists(controllers).then_some(Path::new(path))
    })?;
    mounts.lines().rev().find_map(|line| {
        let (mount, kind) = line.split_once(" - ")?;
        let mut mount = mount.split(' ').skip(3);
        let mut kind = kind.split(' ');
        let matches = match kind.next()? {
            "cgroup" => lists(kind.nth(1)?),
            other => other == "cgroup2" && controller.is_empty(),
        };
        let beneath = path.strip_prefix(mount.next()?).ok().filter(|_| matches)?;
        Some(Path::new(mount.next()?).components().chain(beneath.components()).collect())
    })
}

/// On v2 a group that holds processes cannot limit groups beneath it, so ours usually goes beside.
fn v2_parent(own: &Path) -> Result<&Path> {
    for group in own.ancestors().take_while(|group| group.join("cgroup.procs").exists()) {
        let read = |name| fs::read_to_string(group.join(name)).unwrap_or_default();
        let enabled = read("cgroup.subtree_control");
        let has = |wanted: &&str| enabled.split_whitespace().any(|name| name == *wanted);
        let enable = || write(&group.join("cgroup.subtree_control"), "+memory +cpu +pids").is_ok();
        let is_writable = rustix::fs::access(group.join("cgroup.procs"), Access::WRITE_OK).is_ok();
        if is_writable && (CONTROLLERS.iter().all(has) || enable()) {
            return Ok(group);
        }
        trace!(?group, is_writable, enabled = enabled.trim(), "this cgroup cannot be the parent");
        let limits = ["memory.max", "memory.high", "cpu.max", "cpuset.cpus"].map(read);
        if limits.iter().any(|limit| limit.starts_with(|c: char| c.is_ascii_digit())) {
            return Err(Error::CgroupHasLimits(group.into()));
        }
    }
    Err(Error::CgroupNotDelegated(own.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_group_is_found_beneath_its_own_mount() {
        let groups = "4:memory:/box/job\n1:cpu,cpuacct:/\n0::/user.slice/a:b\n";
        let mounts = "37 36 0:33 / /cg/cpu rw shared:1 - cgroup cgroup rw,cpu,cpuacct\n\
            40 36 0:36 /box /cg/memory rw - cgroup cgroup rw,memory\n\
            46 36 0:42 / /cg/unified rw - cgroup2 cgroup2 rw\n";
        let found = ["memory", "cpu", "pids", ""].map(|name| own_group(groups, mounts, name));
        let expected =
            [Some("/cg/memory/job"), Some("/cg/cpu"), None, Some("/cg/unified/user.slice/a:b")];
        assert_eq!(found, expected.map(|path| path.map(PathBuf::from)));
    }

    #[test]
    fn a_v2_group_goes_beside_ours_unless_that_would_escape_a_limit() {
        let root = tempfile::tempdir().unwrap();
        let own = root.path().join("own");
        fs::create_dir(&own).unwrap();
        fs::write(root.path().join("cgroup.subtree_control"), "cpu io memory pids\n").unwrap();
        for file in
            [root.path().join("cgroup.procs"), own.join("cgroup.procs"), own.join("cpu.max")]
        {
            fs::write(file, "max 100000\n").unwrap();
        }
        assert_eq!(v2_parent(&own).unwrap(), root.path());
        fs::write(own.join("memory.max"), "1073741824\n").unwrap();
        assert!(matches!(v2_parent(&own), Err(Error::CgroupHasLimits(group)) if group == own));
    }
}
