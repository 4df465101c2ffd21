//! The guest's processes, each from its request until the guest has forgotten it.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use casemate_control::{ExitStatus, Response, Timeout, Update};
use casemate_protocol::control::{Command, ContainerId, Exit, Notice, Output, ProcessId, Request};
use casemate_record::{Event, KillReason};
use casemate_state::printable;

use super::outbox::{Awaited, Outbox};
use super::types::{ClientId, Effect, Failure};

/// The process of `casemate run`. No other gets this number.
pub const MAIN: ProcessId = ProcessId(0);
/// How long the guest has to report the death of a process whose time has run out.
const KILL_LIMIT: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Processes {
    all: HashMap<ProcessId, Process>,
    last: u32,
    /// How many signals and kills the guest has been sent.
    pub signals: u64,
}

struct Process {
    /// Until it has had its last response, or has left.
    client: Option<ClientId>,
    command: Command,
    state: State,
    /// Whether all of its output that will be read has been.
    is_drained: bool,
    deadline: Option<Instant>,
    timeout: Option<Timeout>,
}

#[derive(Clone, Copy)]
enum State {
    Starting,
    Running,
    Exited(Exit),
    /// The guest has been asked to forget it.
    Releasing(Exit),
}

impl Processes {
    pub fn next_id(&mut self) -> ProcessId {
        self.last += 1;
        ProcessId(self.last)
    }

    pub fn spawn(
        &mut self,
        out: &mut Outbox,
        id: ProcessId,
        container: ContainerId,
        command: Command,
        client: Option<ClientId>,
        timeout: Option<Duration>,
    ) {
        out.push(Effect::Spawn(id, container, command.clone()));
        let deadline = timeout.and_then(|limit| out.now.checked_add(limit));
        let state = State::Starting;
        self.all.insert(
            id,
            Process { client, command, state, is_drained: false, deadline, timeout: None },
        );
    }

    pub fn contains(&self, id: ProcessId) -> bool {
        self.all.contains_key(&id)
    }

    /// Whether it runs, or has output that is yet to be read.
    pub fn is_busy(&self, id: ProcessId) -> bool {
        self.all.get(&id).is_some_and(|process| !matches!(process.state, State::Releasing(_)))
    }

    pub fn clients(&self) -> impl Iterator<Item = ClientId> {
        self.all.values().filter_map(|process| process.client)
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.all.values().filter_map(|process| process.deadline).min()
    }

    pub fn signal(&mut self, out: &mut Outbox, process: ProcessId, signal: i32, group: bool) {
        self.signals += 1;
        out.record(Event::ProcessSignal { process: process.0, signal });
        out.send(Request::Signal { process, signal, group });
    }

    /// With no update, the client has left.
    pub fn on_update(&mut self, out: &mut Outbox, client: ClientId, update: Option<Update>) {
        let Some((&id, process)) = self.all.iter_mut().find(|own| own.1.client == Some(client))
        else {
            return;
        };
        match update {
            Some(Update::Signal { signal, group }) => self.signal(out, id, signal, group),
            Some(Update::Resize(size)) if matches!(process.command.output, Output::Terminal(_)) => {
                out.send(Request::Resize(id, size));
            }
            Some(Update::Drained) => self.on_drained(out, id),
            Some(Update::Resize(_) | Update::Copied { .. }) => {}
            Some(Update::Interrupted { .. } | Update::Failed { .. }) | None => {
                let status = match update {
                    Some(Update::Interrupted { signal }) => ExitStatus::Interrupted { signal },
                    _ => ExitStatus::Killed,
                };
                process.finish(out, status);
                process.deadline = None;
                if let State::Starting | State::Running = process.state {
                    self.signals += 1;
                    kill(out, id, KillReason::Abandoned);
                }
                self.on_drained(out, id);
            }
        }
    }

    pub fn on_drained(&mut self, out: &mut Outbox, id: ProcessId) {
        if let Some(process) = self.all.get_mut(&id) {
            process.is_drained = true;
            process.release_if_done(out, id);
        }
    }

    /// Gives the status if the notice tells of the process's end.
    pub fn on_notice(
        &mut self,
        out: &mut Outbox,
        id: ProcessId,
        notice: Notice,
    ) -> Result<Option<ExitStatus>, Failure> {
        let process = self.all.get_mut(&id).ok_or(Failure::OutOfTurn)?;
        out.received(Awaited::Start(id));
        match (process.state, notice) {
            (State::Starting, Notice::Started(_)) => {
                process.state = State::Running;
                if process.command.output == Output::Discarded {
                    process.finish(out, ExitStatus::Detached);
                } else if !process.is_drained {
                    out.push(Effect::Attach(id, process.command.clone(), process.client));
                }
                Ok(None)
            }
            (State::Starting, Notice::NotStarted { not_found, reason, .. }) => {
                let program = process.command.args.first().cloned().unwrap_or_default();
                let reason = format!("cannot run {program:?}: {}", printable(&reason));
                let status = if not_found { 127 } else { 126 };
                out.record(Event::ProcessExit {
                    process: id.0,
                    exit_code: status,
                    out_of_memory: false,
                });
                let status = ExitStatus::NotStarted { status, reason };
                process.finish(out, status.clone());
                self.all.remove(&id);
                Ok(Some(status))
            }
            (State::Running, Notice::Exited(_, exit)) => {
                let Exit { status: exit_code, out_of_memory } = exit;
                out.record(Event::ProcessExit { process: id.0, exit_code, out_of_memory });
                process.state = State::Exited(exit);
                process.release_if_done(out, id);
                Ok(Some(ExitStatus::Exited(exit)))
            }
            (State::Releasing(exit), Notice::Released(_)) => {
                let timed_out = process.timeout.map(|process| ExitStatus::TimedOut { process });
                process.finish(out, timed_out.unwrap_or(ExitStatus::Exited(exit)));
                self.all.remove(&id);
                Ok(None)
            }
            _ => Err(Failure::OutOfTurn),
        }
    }

    /// A client gets its answer in time even if the guest will not kill the process.
    pub fn on_timer(&mut self, out: &mut Outbox) {
        for (&id, process) in &mut self.all {
            if process.deadline.take_if(|deadline| out.now >= *deadline).is_none() {
                continue;
            }
            let has_exited = matches!(process.state, State::Exited(_) | State::Releasing(_));
            if let Some(timeout) = process.timeout {
                let timeout = if has_exited { timeout } else { Timeout::Unknown };
                process.finish(out, ExitStatus::TimedOut { process: timeout });
            } else {
                self.signals += 1;
                kill(out, id, KillReason::Timeout);
                process.timeout = Some(if has_exited { Timeout::Exited } else { Timeout::Killed });
                process.deadline = Some(out.now + KILL_LIMIT);
            }
            process.release_if_done(out, id);
        }
    }

    /// Tells each client that its process has gone with the sandbox.
    pub fn abandon(&mut self, out: &mut Outbox) {
        self.all.drain().for_each(|(_, mut process)| process.finish(out, ExitStatus::Killed));
    }
}

impl Process {
    fn release_if_done(&mut self, out: &mut Outbox, id: ProcessId) {
        // The time limit of a detached process holds for what it left running too.
        let is_timed = self.command.output == Output::Discarded
            && self.deadline.is_some()
            && self.timeout.is_none();
        if let (State::Exited(exit), true) = (self.state, self.is_drained && !is_timed) {
            self.state = State::Releasing(exit);
            out.send(Request::Release(id));
        }
    }

    fn finish(&mut self, out: &mut Outbox, status: ExitStatus) {
        self.is_drained = true;
        out.reply(self.client.take(), Response::Exited { status });
    }
}

/// With all that it started.
fn kill(out: &mut Outbox, process: ProcessId, reason: KillReason) {
    out.record(Event::ProcessKill { process: process.0, reason });
    out.send(Request::Kill(process));
}
