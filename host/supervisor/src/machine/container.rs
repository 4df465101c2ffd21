//! One container, from its creation until nothing is left of it.

use std::time::Duration;

use casemate_control::{ExitStatus, ProcessSpec, Response};
use casemate_protocol::control::{Command, ContainerId, Notice, Output, ProcessId, Request};
use casemate_record::{ContainerAction, Event};
use signal_hook::consts::{SIGHUP, SIGINT, SIGKILL, SIGQUIT, SIGTERM};

use super::outbox::{Awaited, Outbox};
use super::processes::{MAIN, Processes};
use super::types::{ClientId, Effect, Failure};

/// More than Linux takes, and less than would overfill a message to the guest.
const ARGUMENT_LIMIT: usize = 3 << 20;

pub struct Container {
    pub id: ContainerId,
    /// What clients call it.
    pub name: String,
    pub root: Root,
    /// Its own process, whose end is the container's. With no arguments it has none, and idles.
    pub command: Command,
    pub stop_signal: i32,
    pub state: State,
    pub process: Option<ProcessId>,
    /// The client that has its streams. If that leaves, the container is removed.
    pub attached: Option<ClientId>,
    /// Another client that waits for its start.
    pub starter: Option<ClientId>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Root {
    /// The sandbox's image, and the container of `casemate run`.
    Main,
    /// The sandbox's image.
    Image,
    /// An orchestrator's files.
    Bundle,
}

#[derive(Clone, PartialEq)]
pub enum State {
    Creating,
    Created,
    Starting,
    Running,
    Removing(ExitStatus),
    Removed(ExitStatus),
}

impl Container {
    pub fn new(id: ContainerId, name: String, root: Root, command: Command) -> Self {
        Self {
            id,
            name,
            root,
            command,
            stop_signal: SIGTERM,
            state: State::Creating,
            process: None,
            attached: None,
            starter: None,
        }
    }

    /// Whether a request for it should wait, since it is about to run.
    pub fn is_pending(&self) -> bool {
        matches!(self.state, State::Creating | State::Starting)
            || (self.state == State::Created && self.root == Root::Main)
    }

    /// Its own process, unless that has ended.
    pub fn live_process(&self) -> Option<ProcessId> {
        self.process.filter(|_| matches!(self.state, State::Starting | State::Running))
    }

    /// Whether anything may have run in it, and it is not gone yet.
    pub fn is_active(&self) -> bool {
        self.state == State::Running || self.process.is_some()
    }

    pub fn on_created(&mut self, out: &mut Outbox) {
        out.received(Awaited::Create(self.id));
        if self.state == State::Creating {
            self.state = if self.command.args.is_empty() { State::Running } else { State::Created };
            out.reply(self.attached.filter(|_| self.root != Root::Main), Response::Done);
        }
    }

    pub fn start(
        &mut self,
        out: &mut Outbox,
        processes: &mut Processes,
        starter: Option<ClientId>,
    ) {
        if self.state != State::Created {
            return out.refuse(starter, "container is not in the created state");
        }
        let id = if self.root == Root::Main { MAIN } else { processes.next_id() };
        processes.spawn(out, id, self.id, self.command.clone(), self.attached, None);
        out.expect(Awaited::Start(id));
        self.state = State::Starting;
        self.process = Some(id);
        self.starter = starter.filter(|_| starter != self.attached);
    }

    pub fn exec(
        &self,
        out: &mut Outbox,
        processes: &mut Processes,
        client: ClientId,
        spec: ProcessSpec,
    ) {
        let timeout = spec.timeout.map(|limit| limit.0);
        let is_detached = spec.detach;
        let mut command = spec.resolve(&self.command);
        if is_detached {
            command.stdin = false;
            command.output = Output::Discarded;
        }
        let texts = command.env.iter().flat_map(|own| [&own.0, &own.1]).chain(&command.args);
        // Each counts for its pointer too, as in execve(2).
        let size: usize = texts.chain([&command.workdir]).map(|text| text.len() + 8).sum();
        if command.args.is_empty() || size + command.user.len() > ARGUMENT_LIMIT {
            return out.refuse(
                client,
                "a command needs a program, and has at most 3 MiB of arguments and environment",
            );
        }
        let id = processes.next_id();
        processes.spawn(out, id, self.id, command, Some(client), timeout);
        // An orchestrator sets no limit of its own.
        if self.root == Root::Bundle {
            out.expect(Awaited::Start(id));
        }
    }

    /// The guest has spoken of its own process, which has ended if there is a status.
    pub fn on_process(&mut self, out: &mut Outbox, status: Option<ExitStatus>) {
        let started = status.clone().map_or(Response::Done, |status| Response::Exited { status });
        out.reply(self.starter.take(), started);
        match status {
            Some(status) => self.remove(out, status),
            None if self.state == State::Starting => self.state = State::Running,
            None => {}
        }
    }

    /// After SIGKILL the guest has `limit` to be done with it.
    pub fn kill(
        &mut self,
        out: &mut Outbox,
        processes: &mut Processes,
        signal: i32,
        limit: Duration,
    ) {
        if signal == SIGKILL && !out.is_expected(Awaited::Kill(self.id)) {
            out.expect_within(Awaited::Kill(self.id), limit);
        }
        if let Some(process) = self.live_process() {
            processes.signal(out, process, signal, false);
        } else if [SIGKILL, SIGTERM, SIGINT, SIGQUIT, SIGHUP].contains(&signal) {
            self.remove(out, ExitStatus::exited(ExitStatus::Interrupted { signal }.code()));
        }
    }

    pub fn remove(&mut self, out: &mut Outbox, status: ExitStatus) {
        if matches!(self.state, State::Removing(_) | State::Removed(_)) {
            return;
        }
        if self.process.is_none() {
            out.reply(self.attached, Response::Exited { status: status.clone() });
        }
        if self.root == Root::Bundle {
            out.record(Event::ContainerChange {
                container: self.id.0,
                change: ContainerAction::Remove,
            });
            out.push(Effect::Retire(self.id));
            out.expect(Awaited::Remove(self.id));
            self.state = State::Removing(status);
        } else {
            out.send(Request::RemoveContainer(self.id));
            self.state = State::Removed(status);
        }
    }

    pub fn on_retired(&mut self, out: &mut Outbox) -> Result<(), Failure> {
        let State::Removing(status) = &self.state else { return Err(Failure::OutOfTurn) };
        self.state = State::Removed(status.clone());
        out.received(Awaited::Remove(self.id));
        out.push(Effect::CloseShares(self.id));
        Ok(())
    }

    /// Kills its processes in a sandbox that is being ended. Gives the notice that will say so, if any.
    pub fn force_remove(&self, out: &mut Outbox) -> Option<Notice> {
        match (&self.state, self.root) {
            (State::Creating | State::Created | State::Removed(_), _) => return None,
            (State::Removing(_), _) => {}
            (_, Root::Bundle) => out.send(Request::Retire(self.id, Vec::new())),
            _ => out.send(Request::RemoveContainer(self.id)),
        }
        (self.root == Root::Bundle).then_some(Notice::Retired(self.id))
    }
}
