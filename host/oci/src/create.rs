//! `create`: from a bundle to a container that waits for its start.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use casemate_control::Request;
use casemate_jailer::join_cgroup;

use crate::arguments::{Cli, Create};
use crate::bundle::{Config, Namespace, POLICY, Role, writable_binds};
use crate::proxy::{Child, Instruction};
use crate::settings::Settings;
use crate::state::{LockedState, Runtime, State, Status, VmConfig, is_host_root};
use crate::vm::{self, is_same};
use crate::{hooks, log};

impl Runtime {
    /// If it fails, nothing is left of the container but a record, if it got that far.
    pub fn create(&self, cli: &Cli, args: &Create, is_foreground: bool) -> Result<Child> {
        let Create { id, options, .. } = args;
        let settings = Settings::load(cli.config.as_deref())?;
        let config = Config::read(&args.bundle)?;
        let role = config.role();
        ensure!(role != Role::Member(id), "a container cannot be its own pod");
        let policy = config.annotation(POLICY).or(cli.policy.as_deref());
        let (vm, mut pod) = match role {
            Role::Member(pod) => {
                self.find_pod(pod, &config, &settings, policy).map(|(vm, pod)| (vm, Some(pod)))?
            }
            Role::Single | Role::Pause => (new_vm_config(&config, &settings, policy)?, None),
        };
        let (container, boot_options) = config.container_config(&vm, &settings)?;
        let state = State { vm: pod.is_none().then_some(vm), ..config.state(id) };
        let mut own = self.claim(state)?;
        let build = || {
            let child = Child::spawn(container.bundle.command.output, options, is_foreground)?;
            own.state.proxy = child.handle;
            own.save()?;
            if let Some(path) = config.cgroup(cli.systemd_cgroup)? {
                let joined = join_cgroup(&path, child.handle.pid, &mut own.state.cgroups);
                // An ordinary user may have no cgroup to give. The record then says so.
                own.state
                    .vm
                    .iter_mut()
                    .for_each(|vm| vm.cgroup = joined.is_ok().then(|| path.clone()));
                own.save()?;
                if is_host_root() {
                    joined?;
                }
            }
            child.instruct(&Instruction::Namespaces(config.network()))?;
            config.creation_hooks().try_for_each(|hook| hooks::run(hook, &own.state))?;
            if own.state.is_pause {
                child.instruct(&Instruction::Pause)?;
            } else {
                if let Some(pod) = &mut pod {
                    let vm = pod.state.vm.as_mut().context("its pod has no VM")?;
                    vm.writable.extend(writable_binds(&container.binds));
                    pod.save()?;
                }
                let owner = pod.as_mut().unwrap_or(&mut own);
                let run = vm::provide(owner, boot_options, &settings, &self.root)?;
                own.state.run = Some(run.clone());
                let request = Request::Create { id: id.clone(), bundle: Some(container.into()) };
                child.instruct(&Instruction::Call { run, container: None, request })?;
            }
            own.state.status = Status::Created;
            own.save().and_then(|()| child.write_pid_file(options)).map(|()| child)
        };
        let built = build();
        // A hook may call on the pod.
        drop(pod);
        if built.is_err() {
            let _ = self.destroy(own).inspect_err(log::warn);
        }
        built
    }

    /// An annotation could name any pod. That it was given the pod's network is the orchestrator's word.
    fn find_pod(
        &self,
        id: &str,
        config: &Config,
        settings: &Settings,
        policy: Option<&str>,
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
            settings.path_text()
        );
        ensure!(
            policy.is_none() || policy == vm.policy.as_deref().or(settings.default.as_deref()),
            "its policy must be that of its pod"
        );
        Ok((vm.clone(), pod))
    }
}

fn new_vm_config(config: &Config, settings: &Settings, policy: Option<&str>) -> Result<VmConfig> {
    if config.annotation(POLICY).is_some() && config.is_podmans() && !settings.podman_annotations {
        bail!(
            "under Podman, {POLICY} may be the image's own annotation: pass --runtime-flag policy=NAME, \
            or put podman_annotations = true in {}",
            settings.path_text()
        );
    }
    // So that a pod fails now, and not at its first container.
    settings.policy(policy)?;
    settings.engine()?;
    let (cpus, memory_limit) = config.size();
    let policy = policy.map(String::from);
    let hostname = config.hostname();
    let sysctls = config.sysctls()?;
    Ok(VmConfig { policy, hostname, sysctls, cpus, memory_limit, ..VmConfig::default() })
}
