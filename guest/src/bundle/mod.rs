//! The containers that an orchestrator describes. Each is a set of namespaces and a cgroup, and has no
//! process until the host spawns its first.

mod cgroup;
mod privileges;
mod root;

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::process::Stdio;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use casemate_protocol::bundle::{Bundle, ContainerOp, Place, Usage};
use casemate_protocol::control::{Command, ContainerId};
use rustix::fs::{Mode, OFlags};
use rustix::thread::UnshareFlags;

use crate::cgroup::ProcessCgroup;
use crate::container::{Container, PAUSE, SCRATCH};
use crate::launch::{self, Launched};
use crate::net;
use crate::shares::Shares;
use crate::threads::{enter_namespaces, lock, on_own_thread, unshare};
use crate::user::User;
use cgroup::ContainerCgroup;
use root::Root;

#[derive(Default)]
pub struct Pod {
    containers: Mutex<HashMap<ContainerId, PodContainer>>,
    /// The process id namespace of those that share one.
    pids: Mutex<Option<File>>,
    /// The keys of the shared tmpfs mounts, in the order of their numbers.
    tmpfs_keys: Mutex<Vec<String>>,
}

struct PodContainer {
    bundle: Arc<Bundle>,
    cgroup: ContainerCgroup,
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
        let mount = |place| shares.mount_in_vm(place, &bundle.command.user);
        let places =
            places.iter().map(mount).collect::<Result<_>>().context("cannot mount a share")?;
        let cgroup = ContainerCgroup::create(id)?;
        cgroup.limit(&bundle.limits)?;
        let root = Root {
            bundle: &bundle,
            places,
            tmpfs_keys: root::mount_shared_tmpfs(&bundle, &mut lock(&self.tmpfs_keys))?,
            directory: directory(id).into(),
            cgroup: cgroup.directory(),
            ca_pem: net::ca_pem().context("cannot get the run's CA")?,
            driver: driver.filter(|_| bundle.has_devices),
        };
        let build = || {
            let proc = File::open("/proc")?;
            let ipc = if bundle.has_own_ipc { UnshareFlags::NEWIPC } else { UnshareFlags::empty() };
            unshare(UnshareFlags::FS | UnshareFlags::NEWNS | UnshareFlags::NEWUTS | ipc)?;
            root.build()?;
            let names = ["uts", "ipc", "mnt"].into_iter();
            names.map(|name| Ok(namespace(&proc, name)?)).collect::<Result<_>>()
        };
        let namespaces = on_own_thread(|| Ok(build()))??;
        let pids = (!bundle.has_own_pids).then(|| self.shared_pids()).transpose()?;
        let container =
            PodContainer { bundle: bundle.into(), cgroup, namespaces, pids, has_started: false };
        lock(&self.containers).insert(id, container);
        Ok(())
    }

    /// `None` if there is no such container here.
    pub fn launch(
        &self,
        id: ContainerId,
        command: &Command,
    ) -> Option<io::Result<(Launched, ProcessCgroup)>> {
        lock(&self.containers).get_mut(&id).map(|container| container.launch(command))
    }

    /// For a copy or a later share, once its process has started.
    pub fn container(&self, id: ContainerId) -> Option<Container> {
        let containers = lock(&self.containers);
        let PodContainer { namespaces, pids, .. } = containers.get(&id)?;
        // The mount namespace is the last.
        let mounts = namespaces.last()?.try_clone().ok()?;
        Some(Container::of_pod(pids.as_ref()?.try_clone().ok()?, mounts))
    }

    pub fn apply(&self, id: ContainerId, operation: &ContainerOp) -> Result<Usage> {
        let containers = lock(&self.containers);
        let cgroup = &containers.get(&id).context("the container does not exist")?.cgroup;
        match operation {
            ContainerOp::Freeze(frozen) => cgroup.freeze(*frozen),
            ContainerOp::Limit(limits) => cgroup.limit(limits),
            ContainerOp::Signal(signal) => cgroup.signal(*signal),
            ContainerOp::Measure => Ok(()),
        }?;
        Ok(cgroup.usage())
    }

    /// Gives the rest of the work, which may take a while.
    pub fn delete(&self, id: ContainerId) -> impl FnOnce() + use<> {
        let container = lock(&self.containers).remove(&id);
        move || {
            drop(container);
            let _ = fs::remove_dir_all(directory(id));
        }
    }

    fn shared_pids(&self) -> io::Result<File> {
        let mut shared = lock(&self.pids);
        let make = || {
            unshare(UnshareFlags::NEWPID)?;
            let pause =
                std::process::Command::new("/init").arg(PAUSE).stdout(Stdio::null()).spawn()?;
            fs::write(format!("/proc/{}/oom_score_adj", pause.id()), "-1000")?;
            File::open("/proc/thread-self/ns/pid_for_children")
        };
        let pids = shared.take().map_or_else(|| on_own_thread(make), Ok)?;
        shared.insert(pids).try_clone()
    }
}

impl PodContainer {
    fn launch(&mut self, command: &Command) -> io::Result<(Launched, ProcessCgroup)> {
        let process_cgroup = ProcessCgroup::shared(self.cgroup.directory().into());
        let is_first = !self.has_started;
        let procs_file = process_cgroup.procs_file()?;
        let proc = Arc::new(File::open("/proc")?);
        let bundle = self.bundle.clone();
        let rights = command.rights.clone();
        let for_child = proc.clone();
        let pre_exec = move |user: &User| {
            unshare(UnshareFlags::NEWCGROUP)?;
            if is_first {
                root::finish(&bundle)?;
            }
            let rights = rights.as_ref().ok_or(io::ErrorKind::InvalidInput)?;
            privileges::apply(rights, user, &bundle.filters, &for_child)
        };
        let (launched, pids) = on_own_thread(|| {
            enter_namespaces(self.namespaces.iter().chain(&self.pids))?;
            if self.pids.is_none() {
                unshare(UnshareFlags::NEWPID)?;
            }
            let launched = launch::launch(command, procs_file, pre_exec)?;
            Ok((launched, namespace(&proc, "pid_for_children")?))
        })?;
        self.pids = Some(pids);
        self.has_started = true;
        Ok((launched, process_cgroup))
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
