//! The containers that an orchestrator describes. Each is a set of namespaces and a cgroup, and has no
//! process until the host spawns its first.

mod devices;
mod group;
mod rights;
mod root;

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::process::Stdio;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use casemate_protocol::bundle::{Bundle, ContainerOp, Place, Usage};
use casemate_protocol::control::{Command, ContainerId};
use rustix::fs::{Mode, OFlags};
use rustix::thread::{UnshareFlags, move_into_link_name_space};

use crate::container::{HOLDER, SCRATCH, on_own_thread, unshare};
use crate::family::Family;
use crate::launch::{self, Launched};
use crate::shares::Shares;
use crate::user::User;
use crate::{lock, net};
use group::Group;
use root::Root;

#[derive(Default)]
pub struct Pod {
    members: Mutex<HashMap<ContainerId, Member>>,
    /// The process id namespace of those that share one.
    pids: Mutex<Option<File>>,
    /// The keys of the shared tmpfs mounts, in the order of their numbers.
    memories: Mutex<Vec<String>>,
}

struct Member {
    bundle: Arc<Bundle>,
    group: Group,
    namespaces: Vec<File>,
    /// Its own comes with its first process.
    pids: Option<File>,
    has_started: bool,
}

impl Pod {
    pub fn build(
        &self,
        id: ContainerId,
        bundle: Bundle,
        places: &[Place],
        shares: &Shares,
        driver: Option<&String>,
    ) -> Result<()> {
        let mount = |place| shares.mount_aside(place, &bundle.command.user);
        let places =
            places.iter().map(mount).collect::<Result<_>>().context("cannot mount a share")?;
        let group = Group::create(id)?;
        group.limit(&bundle.limits)?;
        let root = Root {
            bundle: &bundle,
            places,
            memories: root::mount_memories(&bundle, &mut lock(&self.memories))?,
            directory: directory(id).into(),
            cgroup: group.directory(),
            authority: net::authority().context("cannot get the run's CA")?,
            driver: driver.filter(|_| bundle.has_devices),
        };
        let build = || {
            let proc = File::open("/proc")?;
            let ipc = if bundle.has_own_ipc { UnshareFlags::NEWIPC } else { UnshareFlags::empty() };
            unshare(UnshareFlags::FS | UnshareFlags::NEWNS | UnshareFlags::NEWUTS | ipc)?;
            root.build()?;
            anyhow::Ok(
                ["uts", "ipc", "mnt"]
                    .into_iter()
                    .map(|name| namespace(&proc, name))
                    .collect::<io::Result<_>>()?,
            )
        };
        let namespaces = on_own_thread(|| Ok(build()))??;
        let pids = (!bundle.has_own_pids).then(|| self.shared_pids()).transpose()?;
        let member = Member { bundle: bundle.into(), group, namespaces, pids, has_started: false };
        lock(&self.members).insert(id, member);
        Ok(())
    }

    /// `None` if there is no such container here.
    pub fn launch(
        &self,
        id: ContainerId,
        command: &Command,
    ) -> Option<io::Result<(Launched, Family)>> {
        lock(&self.members).get_mut(&id).map(|member| member.launch(command))
    }

    pub fn tend(&self, id: ContainerId, care: &ContainerOp) -> Result<Usage> {
        let members = lock(&self.members);
        let group = &members.get(&id).context("the container does not exist")?.group;
        match care {
            ContainerOp::Freeze(frozen) => group.freeze(*frozen),
            ContainerOp::Limit(limits) => group.limit(limits),
            ContainerOp::Signal(signal) => group.signal(*signal),
            ContainerOp::Measure => Ok(()),
        }?;
        Ok(group.usage())
    }

    /// Gives the rest of the work, which may take a while.
    pub fn retire(&self, id: ContainerId) -> impl FnOnce() + use<> {
        let member = lock(&self.members).remove(&id);
        move || {
            drop(member);
            let _ = fs::remove_dir_all(directory(id));
        }
    }

    fn shared_pids(&self) -> io::Result<File> {
        let mut shared = lock(&self.pids);
        let make = || {
            unshare(UnshareFlags::NEWPID)?;
            let holder =
                std::process::Command::new("/init").arg(HOLDER).stdout(Stdio::null()).spawn()?;
            fs::write(format!("/proc/{}/oom_score_adj", holder.id()), "-1000")?;
            File::open("/proc/thread-self/ns/pid_for_children")
        };
        let pids = shared.take().map_or_else(|| on_own_thread(make), Ok)?;
        shared.insert(pids).try_clone()
    }
}

impl Member {
    fn launch(&mut self, command: &Command) -> io::Result<(Launched, Family)> {
        let family = Family::within(self.group.directory().into());
        let is_first = !self.has_started;
        let door = family.door()?;
        let proc = Arc::new(File::open("/proc")?);
        let bundle = self.bundle.clone();
        let rights = command.rights.clone();
        let for_child = proc.clone();
        let settle = move |user: &User| {
            unshare(UnshareFlags::NEWCGROUP)?;
            if is_first {
                root::finish(&bundle)?;
            }
            let rights = rights.as_ref().ok_or(io::ErrorKind::InvalidInput)?;
            rights::apply(rights, user, &bundle.filters, &for_child)
        };
        let (launched, pids) = on_own_thread(|| {
            unshare(UnshareFlags::FS)?;
            for namespace in self.namespaces.iter().chain(&self.pids) {
                move_into_link_name_space(namespace.as_fd(), None)?;
            }
            if self.pids.is_none() {
                unshare(UnshareFlags::NEWPID)?;
            }
            Ok((launch::launch(command, door, settle)?, namespace(&proc, "pid_for_children")?))
        })?;
        (self.pids, self.has_started) = (Some(pids), true);
        Ok((launched, family))
    }
}

/// What the container needs on the scratch disk.
fn directory(id: ContainerId) -> String {
    format!("{SCRATCH}/{}", id.0)
}

/// One of this thread's, through the VM's own `/proc`.
fn namespace(proc: &File, name: &str) -> io::Result<File> {
    let path = format!("thread-self/ns/{name}");
    Ok(rustix::fs::openat(proc, path, OFlags::CLOEXEC, Mode::empty())?.into())
}
