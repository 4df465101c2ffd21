//! Checks a jail whose program is running.

use std::fs;

use crate::error::{CheckError, require};
use crate::process::Jailed;
use crate::procfs::{Descriptor, Stat};

type Result<T> = std::result::Result<T, CheckError>;

impl Jailed {
    /// Whether it has ended, or is about to. `/proc` then no longer shows its controls.
    pub fn is_ending(&self) -> bool {
        Stat::of(self.pid).is_ok_and(|stat| stat.is_none_or(Stat::is_ending))
    }

    /// Whether each of its threads is stopped.
    pub fn is_stopped(&self) -> std::io::Result<bool> {
        Ok(Stat::of_threads(self.pid)?.into_iter().all(Stat::is_stopped))
    }

    /// Its namespaces, user, root, capabilities, `no_new_privs` and seccomp filters.
    pub fn check_controls(&self) -> Result<()> {
        self.expected.as_ref().map_or(Ok(()), |expected| expected.recheck(self.pid))
    }

    /// That it is in the cgroups in which it started.
    pub fn check_cgroups(&self) -> Result<()> {
        let now = fs::read_to_string(format!("/proc/{}/cgroup", self.pid))?;
        let ours = |line: &&str| line.contains("/casemate-");
        require!(
            self.cgroups.lines().filter(ours).eq(now.lines().filter(ours)),
            "it has left its cgroup"
        );
        Ok(())
    }

    /// That it holds nothing that leads out of its jail, but for what it was given.
    pub fn check_descriptors(&self) -> Result<()> {
        for descriptor in Descriptor::all(self.pid)? {
            let verdict = self.check_descriptor(&descriptor);
            if verdict.is_err() && descriptor.is_current() {
                return verdict;
            }
        }
        Ok(())
    }

    /// That it holds a KVM machine with this many vCPUs.
    pub fn check_machine(&self, cpus: u8) -> Result<()> {
        let all = Descriptor::all(self.pid)?;
        let vcpus = all.iter().filter(|fd| fd.target.starts_with("anon_inode:kvm-vcpu:"));
        require!(vcpus.count() >= cpus.into(), "it holds no KVM machine with {cpus} vCPUs");
        Ok(())
    }

    fn check_descriptor(&self, descriptor: &Descriptor) -> Result<()> {
        let target = &descriptor.target;
        if target.starts_with("socket:") {
            let protocol = descriptor.protocol()?;
            require!(protocol.starts_with("UNIX"), "it holds a {protocol} socket");
            return Ok(());
        }
        if ["anon_inode:", "pipe:", "/memfd:"].iter().any(|kind| target.starts_with(kind)) {
            return Ok(());
        }
        let file = fs::metadata(&descriptor.path)?;
        if self.expected.as_ref().is_some_and(|expected| expected.was_given(&file)) {
            return Ok(());
        }
        let info =
            fs::read_to_string(descriptor.path.to_string_lossy().replace("/fd/", "/fdinfo/"))?;
        let mount = info.lines().find_map(|line| line.strip_prefix("mnt_id:")).map(str::trim);
        let mounts = fs::read_to_string(format!("/proc/{}/mountinfo", self.pid))?;
        require!(mounts.lines().any(|line| line.split(' ').next() == mount), "it holds {target}");
        Ok(())
    }
}
