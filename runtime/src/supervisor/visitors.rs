//! The commands and copies that clients of the control socket ask for.

use std::collections::HashMap;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use casemate_evidence::Event;
use casemate_protocol::control::{Attach, Command, Exit, Notice, Output, ProcessId, Request};
use casemate_protocol::tree::Totals;

use super::CONTAINER;
use super::lead::Stage;
use crate::control::{Answer, Call, Caller, Heard, Remark, Transfer};
use crate::{Caught, Ending, Order, Sandbox};

/// How long the guest has to report the death of a command whose time has run out.
const KILL_LIMIT: Duration = Duration::from_secs(10);

pub(super) struct Visitors {
    /// The sandbox's own command, which lends its environment, folder and user.
    base: Command,
    /// Calls that have yet to be taken up, by client.
    waiting: Vec<(u32, Caller, Call)>,
    execs: HashMap<ProcessId, Exec>,
    /// By client: the way to answer it, the copy's number, and its stream.
    copies: HashMap<u32, (Caller, u32, UnixStream)>,
    last_process: u32,
    last_copy: u32,
}

struct Exec {
    /// Until it has had its last answer, or has left.
    client: Option<(u32, Caller)>,
    command: Command,
    step: Step,
    /// Whether the client has all of the output that it will take.
    drained: bool,
    deadline: Option<Instant>,
    timed_out: Option<Caught>,
}

#[derive(Clone, Copy)]
enum Step {
    Starting,
    Running,
    Exited(Exit),
    /// The guest has been asked to forget it.
    Releasing(Exit),
}

impl Visitors {
    pub(super) fn new(base: Command) -> Self {
        let (waiting, execs, copies) = Default::default();
        Self { base, waiting, execs, copies, last_process: 0, last_copy: 0 }
    }

    /// Whether no client is waiting for anything.
    pub(super) fn is_empty(&self) -> bool {
        self.execs.values().all(|exec| exec.client.is_none()) && self.copies.is_empty()
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.execs.values().filter_map(|exec| exec.deadline).min()
    }

    /// Takes up the waiting calls, once the sandbox's own command has started.
    pub(super) fn admit(&mut self, sandbox: &Sandbox, stage: Stage) -> Result<()> {
        if matches!(stage, Stage::Booting | Stage::Mounting | Stage::Starting) {
            return Ok(());
        }
        for (client, caller, call) in std::mem::take(&mut self.waiting) {
            match (stage, call) {
                (Stage::Running, Call::Exec(order)) => {
                    self.exec(sandbox, (client, caller), order)?
                }
                (Stage::Running, Call::Copy(copy)) => self.copy(sandbox, (client, caller), copy)?,
                _ => caller.answer(&Answer::Refused("the sandbox is ending".into())),
            }
        }
        Ok(())
    }

    pub(super) fn on_client(&mut self, sandbox: &Sandbox, client: u32, heard: Heard) -> Result<()> {
        let remark = match heard {
            Heard::Call(caller, call) => {
                self.waiting.push((client, caller, call));
                return Ok(());
            }
            Heard::Remark(remark) => Some(remark),
            Heard::Left => None,
        };
        self.waiting.retain(|(number, ..)| *number != client);
        if let Some((caller, copy, _)) = self.copies.remove(&client) {
            let (Totals { entries, bytes, .. }, complete) = match remark {
                Some(Remark::Copied { totals, complete }) => (totals, complete),
                _ => Default::default(),
            };
            sandbox.record(&Event::CopyEnd { copy, entries, bytes, complete })?;
            caller.answer(&Answer::Recorded);
        }
        let is_theirs = |exec: &Exec| exec.client.as_ref().is_some_and(|own| own.0 == client);
        let Some((&process, exec)) = self.execs.iter_mut().find(|(_, exec)| is_theirs(exec)) else {
            return Ok(());
        };
        match remark {
            Some(Remark::Signal { signal, group }) => sandbox.signal(process, signal, group)?,
            Some(Remark::Resize(size)) => sandbox.send(Request::Resize(process, size))?,
            Some(Remark::Drained | Remark::Copied { .. }) => exec.drained = true,
            None => {
                if let Step::Starting | Step::Running = exec.step {
                    sandbox.kill(process, "abandoned")?;
                }
                (exec.client, exec.drained, exec.deadline) = (None, true, None);
            }
        }
        exec.release_if_done(sandbox, process)
    }

    pub(super) fn on_notice(&mut self, sandbox: &Sandbox, notice: Notice) -> Result<()> {
        const OUT_OF_TURN: &str = "the guest broke the protocol: it spoke out of turn";
        let Some((process, exec)) =
            notice.process().and_then(|id| Some((id, self.execs.get_mut(&id)?)))
        else {
            bail!(OUT_OF_TURN)
        };
        let ending = match (exec.step, notice) {
            (Step::Starting, Notice::Started(_)) => return exec.connect(sandbox, process),
            (Step::Starting, Notice::NotStarted { not_found, reason, .. }) => {
                let ending = Ending::not_started(&exec.command, not_found, &reason);
                sandbox.record_exit(
                    process,
                    Exit { status: ending.exit_code(), out_of_memory: false },
                )?;
                ending
            }
            (Step::Running, Notice::Exited(_, exit)) => {
                exec.step = Step::Exited(exit);
                sandbox.record_exit(process, exit)?;
                return exec.release_if_done(sandbox, process);
            }
            (Step::Releasing(exit), Notice::Released(_)) => {
                exec.timed_out.map_or(Ending::Exited(exit), Ending::TimedOut)
            }
            _ => bail!(OUT_OF_TURN),
        };
        exec.finish(ending);
        self.execs.remove(&process);
        Ok(())
    }

    /// A client gets its answer in time even if the guest will not kill the command.
    pub(super) fn on_time(&mut self, sandbox: &Sandbox, now: Instant) -> Result<()> {
        for (&process, exec) in &mut self.execs {
            if exec.deadline.take_if(|deadline| now >= *deadline).is_none() {
                continue;
            }
            let is_over = matches!(exec.step, Step::Exited(_) | Step::Releasing(_));
            if let Some(caught) = exec.timed_out {
                exec.finish(Ending::TimedOut(if is_over { caught } else { Caught::Unanswered }));
            } else {
                sandbox.kill(process, "timeout")?;
                exec.timed_out = Some(if is_over { Caught::Finished } else { Caught::Running });
                exec.deadline = Some(now + KILL_LIMIT);
            }
            exec.release_if_done(sandbox, process)?;
        }
        Ok(())
    }

    /// Ends each copy that is still going, and records that.
    pub(super) fn cut_copies(&mut self, sandbox: &Sandbox) -> Result<()> {
        self.copies.drain().try_for_each(|(_, (caller, copy, stream))| {
            let _ = stream.shutdown(Shutdown::Both);
            sandbox.record(&Event::CopyEnd { copy, entries: 0, bytes: 0, complete: false })?;
            caller.answer(&Answer::Recorded);
            Ok(())
        })
    }

    /// Tells those that are left that the sandbox has been ended or isolated.
    pub(super) fn dismiss(&mut self) {
        let refusal = Answer::Refused("the sandbox takes no more commands".into());
        self.waiting.drain(..).for_each(|(_, caller, _)| caller.answer(&refusal));
        self.execs.values_mut().for_each(|exec| exec.finish(Ending::Cut));
    }

    fn exec(&mut self, sandbox: &Sandbox, client: (u32, Caller), order: Order) -> Result<()> {
        let deadline = order.timeout.and_then(|limit| Instant::now().checked_add(limit));
        let mut command = order.over(&self.base);
        sandbox.secrets.disguise(&mut command);
        self.last_process += 1;
        let process = ProcessId(self.last_process);
        sandbox.spawn(process, CONTAINER, command.clone())?;
        let (client, step) = (Some(client), Step::Starting);
        self.execs.insert(
            process,
            Exec { client, command, step, drained: false, deadline, timed_out: None },
        );
        Ok(())
    }

    fn copy(
        &mut self,
        sandbox: &Sandbox,
        (client, caller): (u32, Caller),
        copy: Transfer,
    ) -> Result<()> {
        let Transfer { inward, host_path, guest_path, name } = copy;
        // As for a command, a relative path starts in the working folder.
        let path = std::path::Path::new(&self.base.workdir).join(guest_path).into_os_string();
        if path.len().max(host_path.len()) > 4096 {
            caller.answer(&Answer::Refused("a path is longer than 4096 bytes".into()));
            return Ok(());
        }
        self.last_copy += 1;
        sandbox.record(&Event::CopyStart {
            copy: self.last_copy,
            direction: if inward { "in" } else { "out" },
            host_path,
            guest_path: path.to_string_lossy().into(),
        })?;
        let (container, user) = (CONTAINER, self.base.user.clone());
        let stream = sandbox.attach(&match inward {
            true => Attach::CopyIn { container, path, name, user },
            false => Attach::CopyOut { container, path },
        })?;
        caller.hand_over(std::slice::from_ref(&stream));
        self.copies.insert(client, (caller, self.last_copy, stream));
        Ok(())
    }
}

impl Exec {
    fn connect(&mut self, sandbox: &Sandbox, process: ProcessId) -> Result<()> {
        self.step = Step::Running;
        if self.command.output == Output::Discarded {
            self.finish(Ending::Detached);
        } else if let Some((_, caller)) = &self.client {
            let attach = |stream| sandbox.attach(&Attach::Stream(process, stream));
            caller.hand_over(
                &self.command.streams().into_iter().map(attach).collect::<Result<Vec<_>>>()?,
            );
        }
        Ok(())
    }

    fn release_if_done(&mut self, sandbox: &Sandbox, process: ProcessId) -> Result<()> {
        let (Step::Exited(exit), true) = (self.step, self.drained) else { return Ok(()) };
        // The time limit of a detached command holds for what it left running too.
        if self.command.output == Output::Discarded
            && self.deadline.is_some()
            && self.timed_out.is_none()
        {
            return Ok(());
        }
        self.step = Step::Releasing(exit);
        sandbox.send(Request::Release(process))
    }

    fn finish(&mut self, ending: Ending) {
        self.drained = true;
        self.client.take().inspect(|(_, caller)| caller.answer(&Answer::Ended(ending)));
    }
}
