//! `create`: from a bundle to a container that waits for its start.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use casemate_jailer::join_cgroup;

use crate::bundle::{Config, ContainerConfig, Namespace, POLICY, Role, writable_binds};
use crate::proxy::{Child, Instruction, ProcessOptions};
use crate::settings::Settings;
use crate::state::{LockedState, State, Status};
use crate::vm::{self, VmConfig, is_same};
use crate::{Runtime, hooks, is_host_root};

impl Runtime {
    /// If it fails, nothing is left of the container but a record, if it got that far.
    pub fn create(&self, id: &str, bundle: &Path, options: &ProcessOptions) -> Result<Child> {
        let settings = Settings::load(self.settings.as_deref())?;
        let config = Config::read(bundle)?;
        let role = config.role();
        ensure!(role != Role::Member(id), "a container cannot be its own pod");
        let (vm, pod) = match role {
            Role::Member(pod) => {
                self.find_pod(pod, &config, &settings).map(|(vm, pod)| (vm, Some(pod)))?
            }
            Role::Single | Role::Pause => (self.new_vm_config(&config, &settings)?, None),
        };
        let container_config = config.container_config(&vm, &settings)?;
        let mut state = config.state(id);
        state.vm = pod.is_none().then_some(vm);
        state.is_pause = role == Role::Pause;
        let mut own = self.claim(state)?;
        let built = self.build((&mut own, pod), (&config, container_config), &settings, options);
        if built.is_err() {
            let _ = self.destroy(own).inspect_err(|error| (self.warn)(&format!("{error:#}")));
        }
        built
    }

    /// Reads the operator's settings, and holds each policy against the ceiling. Gives their names.
    pub fn check(&self) -> Result<Vec<String>> {
        Settings::load(self.settings.as_deref())?.check()
    }

    fn build(
        &self,
        (own, mut pod): (&mut LockedState, Option<LockedState>),
        (config, ContainerConfig { container, boot_options }): (&Config, ContainerConfig),
        settings: &Settings,
        options: &ProcessOptions,
    ) -> Result<Child> {
        let child = Child::spawn(container.bundle.command.output, options)?;
        own.state.proxy = child.handle;
        own.save()?;
        if let Some(path) = config.cgroup(self.has_systemd_cgroups)? {
            let joined = join_cgroup(&path, child.handle.pid, &mut own.state.cgroups);
            // An ordinary user may have no cgroup to give. The record then says so.
            own.state.vm.iter_mut().for_each(|vm| vm.cgroup = joined.is_ok().then(|| path.clone()));
            own.save().and(
                joined.or_else(|error| if is_host_root() { Err(error.into()) } else { Ok(()) }),
            )?;
        }
        child.instruct(&Instruction::Namespaces(config.network()))?;
        config.hooks_of_creation().try_for_each(|hook| hooks::run(hook, &own.state))?;
        if own.state.is_pause {
            child.instruct(&Instruction::Pause)?;
        } else {
            if let Some(pod) = &mut pod {
                let vm = pod.state.vm.as_mut().context("its pod has no VM")?;
                vm.writable.extend(writable_binds(&container.binds));
                pod.save()?;
            }
            let run = vm::provide(pod.as_mut().unwrap_or(own), boot_options, settings, &self.root)?;
            own.state.run = Some(run.clone());
            child.instruct(&Instruction::Create(run, own.state.id.clone(), container.into()))?;
        }
        own.state.status = Status::Created;
        own.save().and_then(|()| child.announce(options)).map(|()| child)
    }

    fn new_vm_config(&self, config: &Config, settings: &Settings) -> Result<VmConfig> {
        let picked = config.annotation(POLICY);
        if picked.is_some() && config.is_podmans() && !settings.podman_annotations {
            bail!(
                "under Podman, {POLICY} may be the image's own annotation: pass --runtime-flag policy=NAME, \
                or put podman_annotations = true in {}",
                settings.shown()
            );
        }
        let policy = picked.map(String::from).or(self.policy.clone());
        // So that a pod fails now, and not at its first container.
        settings.policy(policy.as_deref())?;
        settings.engine()?;
        let (cpus, memory_limit) = config.size();
        let hostname = config.hostname();
        let sysctls = config.sysctls()?;
        Ok(VmConfig {
            policy,
            hostname,
            sysctls,
            cgroup: None,
            cpus,
            memory_limit,
            devices: Default::default(),
            writable: Default::default(),
        })
    }

    /// An annotation could name any pod. That it was given the pod's network is the orchestrator's word.
    fn find_pod(
        &self,
        id: &str,
        config: &Config,
        settings: &Settings,
    ) -> Result<(VmConfig, LockedState)> {
        let pod = self.lock(id).context("cannot find its pod")?;
        let State { vm: Some(vm), is_pause: true, proxy, status, .. } = &pod.state else {
            bail!("{id} is not a pod's pause container. Under Podman, leave out --infra-command");
        };
        ensure!(*status != Status::Stopped, "its pod {id} has stopped");
        let theirs = PathBuf::from(format!("/proc/{}/ns/net", proxy.pid));
        let is_shared = match config.network() {
            Namespace::Inherited => is_same("/proc/self/ns/net".as_ref(), &theirs)?,
            Namespace::Joined(ours) => is_same(&ours, &theirs)?,
            Namespace::New => false,
        };
        ensure!(
            is_shared,
            "a pod is one VM, so each of its containers must share its network namespace"
        );
        ensure!(
            config.network() != Namespace::Inherited
                || !config.is_podmans()
                || settings.podman_annotations,
            "on the host's network, an image could name the pod itself: put podman_annotations = true in {}",
            settings.shown()
        );
        let picked = config.annotation(POLICY).or(self.policy.as_deref());
        ensure!(
            picked.is_none() || picked == vm.policy.as_deref().or(settings.default.as_deref()),
            "its policy must be that of its pod"
        );
        Ok((vm.clone(), pod))
    }
}
