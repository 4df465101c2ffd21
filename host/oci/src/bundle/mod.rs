//! Reads a bundle's `config.json`, and says what the guest is to build. What it cannot is refused by name.

mod devices;
mod mounts;
mod process;
mod refusals;
mod resources;
mod seccomp;

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Read;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use casemate_control::{Bind, BundleSpec};
use casemate_jailer::{IdMapping, IdMappings};
use casemate_protocol::bundle::Bundle;
use oci_spec::runtime::{Hook, Linux, LinuxIdMapping, LinuxNamespaceType as Kind, Spec};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::settings::Settings;
use crate::state::{State, VmConfig};
use devices::Devices;
use mounts::Mounts;
pub use mounts::{mount_options, read_small, writable_binds};
pub use process::{capability, command, read_process};
pub use resources::read_limits;

/// The annotation that picks a policy by its name.
pub const POLICY: &str = "io.casemate.policy";
/// Those that give a container's part in a pod, and the pod's id: containerd's, and CRI-O's and Podman's.
const POD_ANNOTATIONS: [[&str; 2]; 2] = [
    ["io.kubernetes.cri.container-type", "io.kubernetes.cri.sandbox-id"],
    ["io.kubernetes.cri-o.ContainerType", "io.kubernetes.cri-o.SandboxID"],
];
/// The commands of Podman's infra containers, which version 4.3 gives no annotation.
const PAUSES: [&[&str]; 2] = [&["/catatonit", "-P"], &["/pause"]];
/// The largest `config.json`.
const FILE_LIMIT: u64 = 4 << 20;

pub struct Config {
    directory: PathBuf,
    spec: Spec,
    linux: Linux,
    not_applied: Vec<String>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Role<'a> {
    Single,
    /// It holds a pod's namespaces.
    Pause,
    /// Of the pod whose pause container has this id.
    Member(&'a str),
}

#[derive(PartialEq, Serialize, Deserialize)]
pub enum Namespace {
    /// The runtime's own.
    Inherited,
    New,
    Joined(PathBuf),
}

/// What the container for which a VM boots adds to its [`VmConfig`].
#[derive(Serialize, Deserialize)]
pub struct BootOptions {
    pub devices: BTreeSet<String>,
    pub resolver: Option<PathBuf>,
    pub oom_score: Option<i32>,
}

impl Config {
    pub fn read(bundle: &Path) -> Result<Self> {
        let directory = std::path::absolute(bundle)?.components().collect::<PathBuf>();
        let (spec, json): (Spec, _) = read_json(&directory.join("config.json"))?;
        ensure!(
            spec.version().starts_with("1."),
            "ociVersion is {:?}, and only 1.x is known",
            spec.version()
        );
        let linux =
            serde_json::from_value(json["linux"].as_object().cloned().unwrap_or_default().into())?;
        let this = Self { directory, spec, linux, not_applied: Vec::new() };
        Ok(Self { not_applied: refusals::check(&json, this.role() != Role::Single)?, ..this })
    }

    pub fn annotation(&self, name: &str) -> Option<&str> {
        self.spec.annotations().as_ref()?.get(name).map(String::as_str)
    }

    pub fn role(&self) -> Role<'_> {
        let role = |[kind, pod]: &[&str; 2]| match self.annotation(kind)? {
            "sandbox" => Some(Role::Pause),
            "container" => self.annotation(pod).map(Role::Member),
            _ => None,
        };
        // Under Podman, containerd's could only be the image's.
        let trusted = &POD_ANNOTATIONS[usize::from(self.is_podmans())..];
        let args = self.spec.process().as_ref().and_then(|own| own.args().as_deref());
        let is_infra =
            self.is_podmans() && PAUSES.iter().any(|own| *own == args.unwrap_or_default());
        trusted.iter().find_map(role).unwrap_or(if is_infra { Role::Pause } else { Role::Single })
    }

    /// By a mount too, since an image could set any annotation.
    pub fn is_podmans(&self) -> bool {
        let mut mounts = self.spec.mounts().iter().flatten();
        mounts.any(|own| own.destination() == Path::new("/run/.containerenv"))
            || self.annotation("io.container.manager") == Some("libpod")
    }

    pub fn network(&self) -> Namespace {
        self.namespace(Kind::Network)
    }

    pub fn hostname(&self) -> String {
        let host = || rustix::system::uname().nodename().to_string_lossy().into();
        self.spec.hostname().clone().filter(|name| !name.is_empty()).unwrap_or_else(host)
    }

    /// The CPUs and the bytes of memory that all of a VM's containers may take, if that is known.
    pub fn size(&self) -> (Option<u64>, Option<u64>) {
        let of_pod =
            |name| self.annotation(&format!("io.kubernetes.cri.sandbox-{name}"))?.parse().ok();
        let [quota, period, memory] = match self.role() {
            Role::Pause => ["cpu-quota", "cpu-period", "memory"].map(of_pod),
            _ => resources::size(self.linux.resources().as_ref()),
        }
        .map(|number| number.filter(|number| *number > 0));
        (quota.map(|quota| quota.div_ceil(period.unwrap_or(resources::PERIOD))), memory)
    }

    pub fn sysctls(&self) -> Result<Vec<(String, String)>> {
        let path = |(name, value): (&String, &String)| {
            // As in sysctl.conf(5), the first separator decides which is meant.
            let swap = |c| match c {
                '.' => '/',
                '/' => '.',
                c => c,
            };
            let is_dotted = name.chars().find(|c| "./".contains(*c)) == Some('.');
            let path = if is_dotted { name.chars().map(swap).collect() } else { name.clone() };
            ensure!(is_plain(path.as_ref()), "linux.sysctl has {name:?}, which is no setting");
            Ok((path, value.clone()))
        };
        let mut all = self.linux.sysctl().iter().flatten().map(path).collect::<Result<Vec<_>>>()?;
        all.sort();
        Ok(all)
    }

    /// As a path in the tree of cgroups. systemd.slice(5) says where a slice lies.
    pub fn cgroup(&self, is_systemds: bool) -> Result<Option<PathBuf>> {
        let Some(name) = self.linux.cgroups_path().as_ref().and_then(|path| path.to_str()) else {
            return Ok(None);
        };
        let path = match Vec::from_iter(name.split(':'))[..] {
            [""] => return Ok(None),
            [slice, prefix, unit] if is_systemds => {
                let slice = Some(slice.trim_end_matches(".slice"))
                    .filter(|own| !own.is_empty())
                    .unwrap_or("system");
                let ends = slice
                    .match_indices('-')
                    .map(|own| own.0)
                    .chain([slice.len()])
                    .filter(|_| slice != "-");
                let slices = String::from_iter(ends.map(|end| format!("/{}.slice", &slice[..end])));
                format!("{slices}/{prefix}-{unit}.scope")
            }
            _ => name.into(),
        };
        ensure!(
            is_plain(path.trim_start_matches('/').as_ref()),
            "linux.cgroupsPath {name:?} names no cgroup"
        );
        Ok(Some(path.into()))
    }

    pub fn creation_hooks(&self) -> impl Iterator<Item = &Hook> {
        let hooks = self.spec.hooks().iter();
        hooks.flat_map(|own| [own.prestart(), own.create_runtime()]).flatten().flatten()
    }

    pub fn state(&self, id: &str) -> State {
        let hooks = self.spec.hooks().clone().unwrap_or_default();
        State {
            id: id.into(),
            bundle: self.directory.clone(),
            rootfs: self.rootfs(),
            created: format!("{:.9}", jiff::Timestamp::now()),
            annotations: self.spec.annotations().clone().into_iter().flatten().collect(),
            process: self.spec.process().clone(),
            poststart: hooks.poststart().clone().unwrap_or_default(),
            poststop: hooks.poststop().clone().unwrap_or_default(),
            is_pause: self.role() == Role::Pause,
            ..State::default()
        }
    }

    pub fn container_config(
        &self,
        vm: &VmConfig,
        settings: &Settings,
    ) -> Result<(BundleSpec, BootOptions)> {
        let process = self.spec.process().as_ref().context("config.json has no process")?;
        let root = self.spec.root().as_ref().context("config.json has no root")?;
        let is_member = matches!(self.role(), Role::Member(_));
        for kind in
            [Kind::Pid, Kind::Ipc, Kind::Uts, Kind::User, Kind::Cgroup, Kind::Time, Kind::Mount]
        {
            if matches!(self.namespace(kind), Namespace::Joined(_))
                && (!is_member || kind == Kind::Mount)
            {
                bail!(
                    "linux.namespaces: a VM cannot join another {kind} namespace. Put both containers in a pod"
                );
            }
        }
        let has_name = self.spec.hostname().as_ref().is_some_and(|name| !name.is_empty());
        let hostname = if has_name { self.hostname() } else { vm.hostname.clone() };
        let is_read_only = root.readonly().unwrap_or(false);
        let top = Bind {
            host: self.rootfs(),
            guest: "/".into(),
            is_writable: !is_read_only,
            protect_git: false,
        };
        let mut devices = Devices::default();
        self.linux.devices().iter().flatten().try_for_each(|device| devices.add_listed(device))?;
        let mut mounts =
            Mounts::new(top, self.directory.clone(), hostname.clone(), settings.protect_git);
        for mount in self.spec.mounts().iter().flatten() {
            mounts.add(mount, &mut devices)?;
        }
        let elsewhere = vm.writable.iter().cloned().chain(settings.writable_roots()?);
        let (mounts, binds, resolver) = mounts.finish(elsewhere.collect())?;
        let paths = |all: &Option<Vec<String>>| {
            all.iter().flatten().map(|path| Path::new("/").join(path)).collect()
        };
        let bundle = Bundle {
            command: command(process)?,
            is_read_only,
            propagation: mounts::propagation(self.linux.rootfs_propagation().as_deref())?,
            hostname,
            domainname: self.spec.domainname().clone(),
            has_own_pids: self.namespace(Kind::Pid) == Namespace::New,
            has_own_ipc: self.namespace(Kind::Ipc) == Namespace::New,
            mounts,
            nodes: devices.nodes,
            has_devices: !devices.addresses.is_empty(),
            masked: paths(self.linux.masked_paths()),
            read_only: paths(self.linux.readonly_paths()),
            sysctls: [vm.sysctls.clone(), if is_member { self.sysctls()? } else { Vec::new() }]
                .concat(),
            limits: self.linux.resources().as_ref().map_or(Ok(Vec::new()), resources::limits)?,
            filters: self.linux.seccomp().as_ref().map_or(Ok(Vec::new()), seccomp::compile)?,
        };
        let directory = self.directory.clone();
        let not_applied = self.not_applied.clone();
        let State { poststart, poststop, .. } = self.state("");
        let hooks = self.creation_hooks().chain(&poststart).chain(&poststop);
        let inputs = hooks.flat_map(|hook| crate::hooks::inputs(hook, &directory, &binds));
        let protected = inputs.chain([directory.join("config.json")]).collect();
        let owners = self.owners()?;
        let oom_score = process.oom_score_adj();
        let boot_options = BootOptions { devices: devices.addresses, resolver, oom_score };
        Ok((BundleSpec { directory, bundle, binds, protected, owners, not_applied }, boot_options))
    }

    fn rootfs(&self) -> PathBuf {
        self.directory.join(self.spec.root().as_ref().map_or(Path::new(""), |root| root.path()))
    }

    fn namespace(&self, kind: Kind) -> Namespace {
        let found = self.linux.namespaces().iter().flatten().find(|own| own.typ() == kind);
        match found.map(|own| own.path()) {
            Some(Some(path)) if path != Path::new("") => Namespace::Joined(path.clone()),
            Some(_) => Namespace::New,
            None => Namespace::Inherited,
        }
    }

    /// The guest needs no user namespace, so the mappings only say whose the host's files are.
    fn owners(&self) -> Result<Option<IdMappings>> {
        let read = |map: &Option<Vec<LinuxIdMapping>>| {
            let ids = |own: &LinuxIdMapping| IdMapping {
                inside: own.container_id(),
                outside: own.host_id(),
                count: own.size(),
            };
            Vec::from_iter(map.iter().flatten().map(ids))
        };
        let users = read(self.linux.uid_mappings());
        let groups = read(self.linux.gid_mappings());
        let all = IdMappings::all()?;
        if all.is_none() {
            let is_alone = users.iter().map(|ids| u64::from(ids.count)).sum::<u64>() <= 1;
            ensure!(
                is_alone,
                "linux.uidMappings has several users, which needs root or a user namespace"
            );
        }
        Ok(all.map(|all| if users.is_empty() { all } else { IdMappings { users, groups } }))
    }
}

/// Whether a path is relative, and leads straight down.
fn is_plain(path: &Path) -> bool {
    path != Path::new("") && path.components().all(|part| matches!(part, Component::Normal(_)))
}

/// Both as a type and as it is, since the type drops what it does not know.
fn read_json<T: DeserializeOwned>(path: &Path) -> Result<(T, Value)> {
    let read = || {
        let mut bytes = Vec::new();
        let input: Box<dyn Read> = if path == Path::new("-") {
            Box::new(std::io::stdin())
        } else {
            Box::new(File::open(path)?)
        };
        input.take(FILE_LIMIT + 1).read_to_end(&mut bytes)?;
        ensure!(bytes.len() as u64 <= FILE_LIMIT, "it is larger than {} MiB", FILE_LIMIT >> 20);
        let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
        let json = Value::Object(serde_json::from_slice(bytes)?);
        Ok((serde_json::from_slice(bytes)?, json))
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}
