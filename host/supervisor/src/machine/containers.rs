//! A sandbox's containers, with their processes and mounts.

use std::collections::{HashMap, VecDeque};

use casemate_control::{BundleSpec, ExitStatus, Response, Update};
use casemate_engine::ROOT_DISK;
use casemate_protocol::bundle::ContainerOp;
use casemate_protocol::control::{Command, ContainerId, Notice, Request, ShareId};
use casemate_record::{ContainerAction, Event};
use casemate_state::printable;

use super::container::{Container, Root, State};
use super::outbox::{Awaited, Outbox};
use super::processes::Processes;
use super::types::{ClientId, Effect, Failure, ServedShare};

/// Orchestrators know these words.
pub const NOT_RUNNING: &str = "container not running";

#[derive(Default)]
pub struct Containers {
    pub all: Vec<Container>,
    pub processes: Processes,
    /// How many there have been.
    pub count: u32,
    /// The policy's shares, until a container on the image has them. One from a bundle mounts its own.
    pub policy_shares: Vec<ServedShare>,
    pub has_writable_share: bool,
    /// Those that the guest has been asked for, each with its path and the client that wants it.
    mounting: HashMap<ShareId, (ContainerId, String, Option<ClientId>)>,
    /// The clients that wait for [`Notice::ContainerOpDone`], in order.
    cgroup_clients: VecDeque<ClientId>,
}

impl Containers {
    pub fn add(&mut self, name: String, root: Root, command: Command) -> &mut Container {
        self.count += 1;
        self.all.push_mut(Container::new(ContainerId(self.count - 1), name, root, command))
    }

    /// By its name, or the start of that as orchestrators shorten ids. With none, the only one.
    pub fn find(&self, name: Option<&str>) -> Result<usize, String> {
        let is_meant = |own: &Container| {
            name.is_none_or(|name| {
                own.name == name || (name.len() >= 12 && own.name.starts_with(name))
            })
        };
        let exact = self.all.iter().position(|own| Some(&*own.name) == name);
        let found = Vec::from_iter((0..self.all.len()).filter(|index| is_meant(&self.all[*index])));
        match (exact, &found[..]) {
            (Some(index), _) | (None, &[index]) => Ok(index),
            (None, []) => Err(NOT_RUNNING.into()),
            _ => {
                let names = Vec::from_iter(found.iter().map(|index| &*self.all[*index].name));
                Err(format!("the pod has several containers, so name one: {}", names.join(", ")))
            }
        }
    }

    pub fn main(&mut self) -> Option<&mut Container> {
        self.all.first_mut().filter(|own| own.root == Root::Main)
    }

    /// Asks for the newest container, on the sandbox's image. A clone has its first one already.
    pub fn create_on_image(&mut self, out: &mut Outbox, exists: bool) {
        let container = ContainerId(self.count - 1);
        if !exists {
            out.send(Request::CreateContainer { container, disk: ROOT_DISK.into() });
        }
        out.expect(Awaited::Create(container));
        for share in std::mem::take(&mut self.policy_shares) {
            self.mount(out, container, share, None);
        }
        self.finish_mounting(out, container);
    }

    pub fn create_from_bundle(
        &mut self,
        out: &mut Outbox,
        client: ClientId,
        name: String,
        spec: Box<BundleSpec>,
    ) {
        self.has_writable_share |= spec.binds.iter().any(|bind| bind.is_writable)
            || self.policy_shares.iter().any(|share| share.is_writable);
        let container = self.add(name.clone(), Root::Bundle, spec.bundle.command.clone());
        container.attached = Some(client);
        out.push(Effect::Build(container.id, name, spec));
    }

    pub fn on_build_sent(&mut self, out: &mut Outbox, id: ContainerId, result: anyhow::Result<()>) {
        let Err(error) = result else { return out.expect(Awaited::Create(id)) };
        self.all
            .extract_if(.., |own| own.id == id)
            .for_each(|own| out.refuse(own.attached, &error));
    }

    pub fn mount(
        &mut self,
        out: &mut Outbox,
        container: ContainerId,
        share: ServedShare,
        client: Option<ClientId>,
    ) {
        let ServedShare { id, path, is_directory, is_writable } = share;
        let user = self.get(container).map(|own| own.command.user.clone()).unwrap_or_default();
        self.has_writable_share |= is_writable;
        self.mounting.insert(id, (container, path.clone(), client));
        out.push(Effect::ConnectShare(id));
        out.send(Request::Mount { share: id, container, path, is_directory, user });
    }

    pub fn cgroup(&mut self, out: &mut Outbox, client: ClientId, index: usize, op: ContainerOp) {
        let Container { id, root: Root::Bundle, state: State::Created | State::Running, .. } =
            self.all[index]
        else {
            return out.refuse(client, NOT_RUNNING);
        };
        let change = match op {
            ContainerOp::Freeze(true) => Some(ContainerAction::Pause),
            ContainerOp::Freeze(false) => Some(ContainerAction::Resume),
            ContainerOp::Limit(_) => Some(ContainerAction::Limit),
            ContainerOp::Signal(_) => Some(ContainerAction::Signal),
            ContainerOp::Measure => None,
        };
        if let Some(change) = change {
            out.record(Event::ContainerChange { container: id.0, change });
        }
        self.cgroup_clients.push_back(client);
        out.expect(Awaited::Cgroup);
        out.send(Request::ContainerOp(id, op));
    }

    /// With no update, the client has left.
    pub fn on_update(&mut self, out: &mut Outbox, client: ClientId, update: Option<Update>) {
        let has_left = update.is_none();
        self.processes.on_update(out, client, update);
        for container in self.all.iter_mut().filter(|own| has_left && own.attached == Some(client))
        {
            container.remove(out, ExitStatus::exited(ExitStatus::Killed.code()));
        }
    }

    pub fn on_notice(&mut self, out: &mut Outbox, notice: Notice) -> Result<(), Failure> {
        let reports = |why: String| format!("the guest reports: {}", printable(&why));
        match notice {
            Notice::Built(id, failure) if out.received(Awaited::Create(id)) => {
                let container = self.get(id).filter(|own| own.root == Root::Bundle);
                let container = container.ok_or(Failure::OutOfTurn)?;
                match failure {
                    None => container.on_created(out),
                    Some(why) => {
                        out.refuse(container.attached, reports(why));
                        container.remove(out, ExitStatus::exited(125));
                    }
                }
            }
            Notice::Mounted(share, failure) => {
                let (container, path, client) =
                    self.mounting.remove(&share).ok_or(Failure::OutOfTurn)?;
                match failure.map(|why| Failure::Mount(path, printable(&why))) {
                    None => out.reply(client, Response::Done),
                    Some(failure) if client.is_none() => return Err(failure),
                    Some(failure) => {
                        out.push(Effect::DropShare(share));
                        out.refuse(client, failure);
                    }
                }
                self.finish_mounting(out, container);
            }
            Notice::ContainerOpDone(result) if out.received(Awaited::Cgroup) => {
                let response =
                    result.map_or_else(|why| Response::error(reports(why)), Response::Usage);
                out.reply(self.cgroup_clients.pop_front(), response);
            }
            Notice::Retired(id) => self.get(id).ok_or(Failure::OutOfTurn)?.on_retired(out)?,
            notice => {
                let id = notice.process().ok_or(Failure::OutOfTurn)?;
                let status = self.processes.on_notice(out, id, notice)?;
                if let Some(container) = self.all.iter_mut().find(|own| own.process == Some(id)) {
                    container.on_process(out, status);
                }
            }
        }
        Ok(())
    }

    /// Lets go of those whose files are on the host and whose output has been read.
    pub fn reap(&mut self, out: &mut Outbox) {
        self.all.retain(|container| match &container.state {
            State::Removed(status)
                if !container.process.is_some_and(|id| self.processes.contains(id)) =>
            {
                out.received(Awaited::Kill(container.id));
                out.reply(container.attached, Response::Removed { status: status.clone() });
                false
            }
            _ => true,
        });
    }

    /// Refuses each client that waits for the guest. Those that are attached wait on, for the end.
    pub fn refuse_waiting(&mut self, out: &mut Outbox, reason: &str) {
        let starters = self.all.iter_mut().filter_map(|container| container.starter.take());
        let mounters = self.mounting.drain().filter_map(|(_, (.., client))| client);
        starters
            .chain(mounters)
            .chain(self.cgroup_clients.drain(..))
            .for_each(|client| out.refuse(client, reason));
    }

    fn get(&mut self, id: ContainerId) -> Option<&mut Container> {
        self.all.iter_mut().find(|container| container.id == id)
    }

    fn finish_mounting(&mut self, out: &mut Outbox, id: ContainerId) {
        if self.mounting.values().all(|own| own.0 != id) {
            self.get(id).into_iter().for_each(|container| container.on_created(out));
        }
    }
}
