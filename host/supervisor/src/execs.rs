//! The processes whose streams and signals are those of a client of the control socket.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use casemate_protocol::control::{Attach, Command, ContainerId, Exit, Notice, Output};
use casemate_protocol::control::{ProcessId, Request};
use casemate_record::KillReason;

use crate::capture::Tap;
use crate::control::{Answer, Caller, Remark};
use crate::refusals::Explained;
use crate::sandbox::OUT_OF_TURN;
use crate::{Caught, Ending, Sandbox};

/// How long the guest has to report the death of a command whose time has run out.
const KILL_LIMIT: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(crate) struct Execs {
    all: HashMap<ProcessId, Exec>,
    /// Number 0 is kept for the command of `casemate run`.
    last: u32,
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
    explained: Explained,
}

#[derive(Clone, Copy)]
enum Step {
    Starting,
    Running,
    Exited(Exit),
    /// The guest has been asked to forget it.
    Releasing(Exit),
}

impl Execs {
    /// Whether no client is waiting for any.
    pub(crate) fn is_empty(&self) -> bool {
        self.all.values().all(|exec| exec.client.is_none())
    }

    /// Whether the guest has yet to have its last word on this one.
    pub(crate) fn has(&self, process: ProcessId) -> bool {
        self.all.contains_key(&process)
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.all.values().filter_map(|exec| exec.deadline).min()
    }

    pub(crate) fn start(
        &mut self,
        sandbox: &Sandbox,
        client: (u32, Caller),
        container: ContainerId,
        mut command: Command,
        deadline: Option<Instant>,
    ) -> Result<ProcessId> {
        sandbox.secrets.disguise(&mut command);
        self.last += 1;
        let process = ProcessId(self.last);
        sandbox.spawn(process, container, command.clone())?;
        let client = Some(client);
        let step = Step::Starting;
        self.all.insert(
            process,
            Exec {
                client,
                command,
                step,
                drained: false,
                deadline,
                timed_out: None,
                explained: Explained::default(),
            },
        );
        Ok(process)
    }

    /// With no remark, the client has left.
    pub(crate) fn on_remark(
        &mut self,
        sandbox: &Sandbox,
        client: u32,
        remark: Option<Remark>,
    ) -> Result<()> {
        let is_theirs = |exec: &Exec| exec.client.as_ref().is_some_and(|own| own.0 == client);
        let Some((&process, exec)) = self.all.iter_mut().find(|(_, exec)| is_theirs(exec)) else {
            return Ok(());
        };
        match remark {
            Some(Remark::Signal { signal, group }) => sandbox.signal(process, signal, group)?,
            Some(Remark::Resize(size)) => sandbox.send(Request::Resize(process, size))?,
            Some(Remark::Drained | Remark::Copied { .. }) => exec.drained = true,
            None => {
                if let Step::Starting | Step::Running = exec.step {
                    sandbox.kill(process, KillReason::Abandoned)?;
                }
                (exec.client, exec.drained, exec.deadline) = (None, true, None);
            }
        }
        exec.release_if_done(sandbox, process)
    }

    pub(crate) fn on_notice(&mut self, sandbox: &Sandbox, notice: Notice) -> Result<()> {
        let Some((process, exec)) =
            notice.process().and_then(|id| Some((id, self.all.get_mut(&id)?)))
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
        self.all.remove(&process);
        Ok(())
    }

    /// A client gets its answer in time even if the guest will not kill the command.
    pub(crate) fn on_time(&mut self, sandbox: &Sandbox, now: Instant) -> Result<()> {
        for (&process, exec) in &mut self.all {
            if exec.deadline.take_if(|deadline| now >= *deadline).is_none() {
                continue;
            }
            let is_over = matches!(exec.step, Step::Exited(_) | Step::Releasing(_));
            if let Some(caught) = exec.timed_out {
                exec.finish(Ending::TimedOut(if is_over { caught } else { Caught::Unanswered }));
            } else {
                sandbox.kill(process, KillReason::Timeout)?;
                exec.timed_out = Some(if is_over { Caught::Finished } else { Caught::Running });
                exec.deadline = Some(now + KILL_LIMIT);
            }
            exec.release_if_done(sandbox, process)?;
        }
        Ok(())
    }

    /// Tells each client of a refusal. The host cannot know which process asked.
    pub(crate) fn explain(&mut self, text: &str) {
        for Exec { client, explained, .. } in self.all.values_mut() {
            if let Some((_, caller)) = client {
                explained.tell(text, |text| caller.answer(&Answer::Note(text.into())));
            }
        }
    }

    /// Tells each client that its process was cut off.
    pub(crate) fn dismiss(&mut self) {
        self.all.values_mut().for_each(|exec| exec.finish(Ending::Cut));
    }
}

impl Exec {
    fn connect(&mut self, sandbox: &Sandbox, process: ProcessId) -> Result<()> {
        self.step = Step::Running;
        if self.command.output == Output::Discarded {
            self.finish(Ending::Detached);
        } else if let Some((_, caller)) = &self.client {
            let attach = |(stream, tap): (_, Option<Tap>)| {
                let guest = sandbox.attach(&Attach::Stream(process, stream))?;
                match tap {
                    Some(tap) => tap.relay(guest),
                    None => Ok(guest),
                }
            };
            let streams = sandbox.streams(process, &self.command).into_iter().map(attach);
            caller.hand_over(&streams.collect::<Result<Vec<_>>>()?);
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
