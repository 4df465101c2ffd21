//! Checks a jail from outside, by what the kernel says of it in /proc.

use std::collections::BTreeSet;
use std::ffi::c_int;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::plan::Plan;
use crate::{Identity, Role, SHARE};

/// A control that was found in force.
#[derive(Clone, Copy, Debug)]
pub struct Check {
    /// The control.
    pub control: &'static str,
    /// `procfs`, or `probe` for a forbidden access that was tried before the program ran.
    pub by: &'static str,
}

/// The kernel's version of Landlock, or 0. It covers files from 1, TCP from 4 and signals from 6.
pub fn landlock_abi() -> u32 {
    const ASK_VERSION: u32 = 1;
    // SAFETY: with this flag the call takes no pointer, and makes nothing.
    let version =
        unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, 0usize, 0usize, ASK_VERSION) };
    version.try_into().unwrap_or(0)
}

/// The namespaces of a role, by their names in /proc and their `clone` flags.
pub(crate) fn namespaces(role: Role) -> impl Iterator<Item = (&'static str, c_int)> {
    let always = [
        ("user", libc::CLONE_NEWUSER),
        ("mnt", libc::CLONE_NEWNS),
        ("pid", libc::CLONE_NEWPID),
        ("ipc", libc::CLONE_NEWIPC),
        ("uts", libc::CLONE_NEWUTS),
        ("cgroup", libc::CLONE_NEWCGROUP),
    ];
    always.into_iter().chain((!role.has_network()).then_some(("net", libc::CLONE_NEWNET)))
}

pub(crate) struct Expected {
    role: Role,
    identity: Identity,
    binds: usize,
    /// The device and inode of its share, and whether that is writable.
    share: Option<((u64, u64), bool)>,
    filters: usize,
    /// The device and inode behind each descriptor, in order.
    descriptors: Vec<(u64, u64)>,
}

/// A control, and how to see it in a process's directory in /proc.
type Control = (&'static str, fn(&Expected, &str) -> Result<()>);

impl Expected {
    const CONTROLS: [Control; 7] = [
        ("namespaces", Self::namespaces),
        ("user", Self::user),
        ("root", Self::root),
        ("capabilities", Self::capabilities),
        ("no_new_privs", Self::no_new_privs),
        ("seccomp", Self::seccomp),
        ("descriptors", Self::descriptors),
    ];

    pub(crate) fn of(plan: Plan, identity: &Identity) -> Result<Self> {
        let descriptors = (plan.descriptors.iter().chain([&plan.program, &plan.link]))
            .map(|fd| rustix::fs::fstat(fd).map(|stat| (stat.st_dev, stat.st_ino)))
            .collect::<Result<_, _>>()?;
        let binds = plan.binds.len();
        let filters = plan.filters.len();
        let share = plan.share.map(|share| (share.file, share.writable));
        let identity = identity.without_lease();
        Ok(Self { role: plan.role, identity, binds, share, filters, descriptors })
    }

    pub(crate) fn check(&self, pid: u32) -> Result<Vec<Check>> {
        let mut checks = Vec::new();
        for (control, check) in Self::CONTROLS {
            check(self, &format!("/proc/{pid}"))
                .with_context(|| format!("its {control} control is not in force"))?;
            checks.push(Check { control, by: "procfs" });
        }
        // The child does not get as far as being checked unless its trial of Landlock passed.
        checks.push(Check { control: "landlock", by: "probe" });
        Ok(checks)
    }

    /// The controls of a jail whose program is running. Its descriptors are its own affair by then,
    /// and its share is left alone, since a network file system could keep us waiting.
    pub(crate) fn recheck(&self, pid: u32) -> Result<()> {
        let process = format!("/proc/{pid}");
        for (control, check) in Self::CONTROLS {
            match control {
                "descriptors" => Ok(()),
                "root" => self.mounts(&process),
                _ => check(self, &process),
            }
            .with_context(|| format!("its {control} control is not in force"))?;
        }
        Ok(())
    }

    /// Whether this file was passed in.
    pub(crate) fn was_given(&self, file: &fs::Metadata) -> bool {
        self.descriptors.contains(&(file.dev(), file.ino()))
    }

    fn namespaces(&self, process: &str) -> Result<()> {
        for (name, _) in namespaces(self.role) {
            let of = |process| fs::read_link(format!("{process}/ns/{name}"));
            ensure!(of(process)? != of(OURSELVES)?, "it shares the {name} namespace");
        }
        Ok(())
    }

    fn user(&self, process: &str) -> Result<()> {
        let status = Status::of(process)?;
        for (field, id) in [("Uid", self.identity.uid), ("Gid", self.identity.gid)] {
            let ids = status.field(field)?;
            ensure!(ids.split_whitespace().all(|own| own == id.to_string()), "{field} is {ids}");
        }
        let groups = status.field("Groups")?;
        ensure!(groups.is_empty() || !self.identity.is_assigned, "it has the groups {groups}");
        Ok(())
    }

    fn root(&self, process: &str) -> Result<()> {
        self.mounts(process)?;
        if let Some((file, _)) = self.share {
            let found = fs::metadata(format!("{process}/root/{}", SHARE.to_str()?))?;
            ensure!((found.dev(), found.ino()) == file, "its share was replaced meanwhile");
        }
        Ok(())
    }

    fn mounts(&self, process: &str) -> Result<()> {
        let table = fs::read_to_string(format!("{process}/mountinfo"))?;
        let mounts: Vec<Vec<&str>> = table.lines().map(|line| line.split(' ').collect()).collect();
        let share = Path::new("/").join(SHARE.to_str()?);
        let mut others = 0;
        // The fields are in proc_pid_mountinfo(5).
        for mount in &mounts {
            let [_, _, _, _, place, options, rest @ ..] = &mount[..] else {
                anyhow::bail!("its mounts cannot be read");
            };
            let wanted: &[_] = match self.share.filter(|_| Path::new(place).starts_with(&share)) {
                Some((_, true)) => &["nosuid", "nodev", "noexec", "nosymfollow"],
                Some((_, false)) => &["ro", "nosuid", "nodev", "noexec", "nosymfollow"],
                None => {
                    others += 1;
                    &["ro", "nosuid", "nodev"]
                }
            };
            let has = |option: &&str| options.split(',').any(|own| own == *option);
            ensure!(wanted.iter().all(has), "{place} is mounted {options}");
            ensure!(*place != "/" || rest.contains(&"tmpfs"), "its root is not its own");
        }
        ensure!(others == self.binds + 1, "it has {others} mounts");
        Ok(())
    }

    fn capabilities(&self, process: &str) -> Result<()> {
        let status = Status::of(process)?;
        for set in ["CapInh", "CapPrm", "CapEff", "CapBnd", "CapAmb"] {
            let bits = status.field(set)?;
            let others = u64::from_str_radix(bits, 16)? & !self.identity.capabilities().bits();
            ensure!(others == 0, "{set} is {bits}");
        }
        Ok(())
    }

    fn no_new_privs(&self, process: &str) -> Result<()> {
        ensure!(Status::of(process)?.field("NoNewPrivs")? == "1", "it can gain privileges");
        Ok(())
    }

    /// The supervisor may itself run under filters, which the child inherits.
    fn seccomp(&self, process: &str) -> Result<()> {
        let count = |process| anyhow::Ok(Status::of(process)?.field("Seccomp_filters")?.parse()?);
        let (theirs, ours): (usize, usize) = (count(process)?, count(OURSELVES)?);
        ensure!(theirs == ours + self.filters, "it has {theirs} filters");
        Ok(())
    }

    fn descriptors(&self, process: &str) -> Result<()> {
        let mut found = BTreeSet::new();
        for entry in fs::read_dir(format!("{process}/fd"))? {
            let entry = entry?;
            let number = entry.file_name();
            let file = fs::metadata(entry.path())?;
            found.insert((number.to_string_lossy().parse::<usize>()?, (file.dev(), file.ino())));
        }
        let passed = self.descriptors.iter().copied().enumerate();
        ensure!(found.into_iter().eq(passed), "it holds others than those passed in");
        Ok(())
    }
}

const OURSELVES: &str = "/proc/thread-self";

struct Status(String);

impl Status {
    fn of(process: &str) -> Result<Self> {
        Ok(Self(fs::read_to_string(format!("{process}/status"))?))
    }

    fn field(&self, name: &str) -> Result<&str> {
        let value = self.0.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
        value.map(str::trim).with_context(|| format!("the kernel does not show {name}"))
    }
}

#[cfg(test)]
mod tests {
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn every_check_fails_on_a_process_that_is_not_jailed() {
        let mut free = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
        let mut identity = Identity::acquire().unwrap();
        identity.uid += 1;
        let role = Role::Vmm;
        let descriptors = vec![(0, 0)];
        let expected = Expected { role, identity, binds: 0, share: None, filters: 1, descriptors };
        // Some containers set this for every process in them.
        let inherited = Status::of(OURSELVES).unwrap().field("NoNewPrivs").unwrap() == "1";
        for (control, check) in Expected::CONTROLS {
            let passed = check(&expected, &format!("/proc/{}", free.id())).is_ok();
            assert_eq!(passed, control == "no_new_privs" && inherited, "{control}");
        }
        free.wait().unwrap();
    }
}
