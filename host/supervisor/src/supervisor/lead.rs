//! The command that a sandbox lives for, on this process's own streams and signals.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::SyncSender;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use casemate_protocol::control::{Attach, Exit, Notice, Output, ProcessId, Request, Stream};

use super::{CONTAINER, detach::detach};
use crate::sandbox::{FLUSH_LIMIT, Message, OUT_OF_TURN};
use crate::signals::Wish;
use crate::stream::{copy_input, copy_output};
use crate::terminal::{Raw, terminal_size};
use crate::{Caught, Ending, Happening, Job, Sandbox, lock};
use casemate_state::OutputWriter;

pub(super) const PROCESS: ProcessId = ProcessId(0);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stage {
    Booting,
    /// The container has been asked for, and its shares come before the command.
    Mounting,
    Starting,
    Running,
    /// The command has ended, and its output is on the way.
    Draining(Exit),
    /// The output has ended too, and what the command sent to the network is on the way.
    Flushing(Exit),
    /// Only `exec` and `cp` may still have bytes to take.
    Flushed(Exit),
}

pub(super) struct Lead {
    job: Job,
    stage: Stage,
    start_limit: Duration,
    note: fn(&str),
    /// When `--timeout` passes.
    time_up: Option<Instant>,
    /// The limit of a stage that is not the command's own time.
    stage_deadline: Option<Instant>,
    stop_deadline: Option<Instant>,
    /// The output streams that have not ended.
    outputs: u8,
    /// The input of a detached command, which stays open and silent.
    idle_input: Option<UnixStream>,
    raw: Option<Raw>,
}

impl Lead {
    pub(super) fn new(job: Job, start_limit: Duration, note: fn(&str)) -> Self {
        Self {
            job,
            stage: Stage::Booting,
            start_limit,
            note,
            time_up: None,
            stage_deadline: None,
            stop_deadline: None,
            outputs: 0,
            idle_input: None,
            raw: None,
        }
    }

    pub(super) fn stage(&self) -> Stage {
        self.stage
    }

    pub(super) fn was_stopped(&self) -> bool {
        self.stop_deadline.is_some()
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        [self.time_up, self.stage_deadline, self.stop_deadline].into_iter().flatten().min()
    }

    /// Gives a guest that has been paused that much longer for the stage that it is in.
    pub(super) fn postpone(&mut self, time: Duration) {
        self.stage_deadline = self.stage_deadline.map(|deadline| deadline + time);
    }

    /// Goes into the background, if that is wanted and has not been done.
    pub(super) fn detach(&mut self, sandbox: &Sandbox) -> Result<()> {
        if std::mem::take(&mut self.job.detach) {
            detach(&sandbox.directory.id).context("cannot go into the background")?;
        }
        Ok(())
    }

    /// When `--timeout` or `stop` ends it, whatever the guest does.
    pub(super) fn last_moment(&self) -> Option<Instant> {
        self.time_up.into_iter().chain(self.stop_deadline).min()
    }

    /// Takes the steps that no happening calls for by itself.
    pub(super) fn advance(&mut self, sandbox: &Sandbox, is_alone: bool) -> Result<Option<Ending>> {
        let now = Instant::now();
        let has_passed = |deadline: Option<Instant>| deadline.is_some_and(|at| now >= at);
        let is_late = has_passed(self.deadline());
        Ok(Some(match self.stage {
            Stage::Draining(exit) if self.outputs == 0 => {
                sandbox.send(Request::Flush)?;
                (self.stage, self.stage_deadline) =
                    (Stage::Flushing(exit), Some(now + FLUSH_LIMIT));
                return Ok(None);
            }
            Stage::Flushed(exit) if is_alone || is_late => Ending::Exited(exit),
            _ if !is_late => return Ok(None),
            Stage::Flushing(exit) => {
                (self.note)(
                    "a server or a share had not taken all that the command sent it, and was cut off",
                );
                Ending::Exited(exit)
            }
            Stage::Draining(_) if has_passed(self.time_up) => Ending::TimedOut(Caught::Finished),
            _ if has_passed(self.time_up) => Ending::TimedOut(Caught::Running),
            _ if has_passed(self.stop_deadline) => Ending::Cut,
            _ => bail!("the guest came up, but did not start the command (see --boot-timeout)"),
        }))
    }

    /// After an ending that the guest had no part in, keeps what the command wrote through mappings.
    pub(super) fn flush(&self, sandbox: &mut Sandbox) -> Result<()> {
        let requests = match self.stage {
            Stage::Starting | Stage::Running => {
                vec![Request::RemoveContainer(CONTAINER), Request::Flush]
            }
            Stage::Draining(_) => vec![Request::Flush],
            // It has had its time, unless `stop`, `--timeout` or a signal cut that short.
            Stage::Flushing(_) if self.stage_deadline > Some(Instant::now()) => Vec::new(),
            _ => return Ok(()),
        };
        sandbox.flush_shares(requests, |notice| *notice == Notice::Flushed)
    }

    /// Asks for the command, if only the shares were keeping it.
    pub(super) fn start(&mut self, sandbox: &Sandbox) -> Result<()> {
        if self.stage == Stage::Mounting {
            sandbox.spawn(PROCESS, CONTAINER, self.job.command.clone())?;
            self.stage = Stage::Starting;
        }
        Ok(())
    }

    pub(super) fn on_notice(
        &mut self,
        sandbox: &Sandbox,
        notice: Notice,
    ) -> Result<Option<Ending>> {
        self.stage = match (self.stage, notice) {
            (Stage::Booting, Notice::Hello { .. }) => {
                self.time_up = self.job.timeout.and_then(|limit| Instant::now().checked_add(limit));
                self.stage_deadline = Instant::now().checked_add(self.start_limit);
                if sandbox.spec.template.is_none() {
                    sandbox.create_container(CONTAINER)?;
                }
                Stage::Mounting
            }
            (Stage::Starting, Notice::Started(PROCESS)) => {
                self.stage_deadline = None;
                self.connect(sandbox)?;
                Stage::Running
            }
            (Stage::Starting, Notice::NotStarted { not_found, reason, .. }) => {
                let ending = Ending::not_started(&self.job.command, not_found, &reason);
                sandbox.record_exit(
                    PROCESS,
                    Exit { status: ending.exit_code(), out_of_memory: false },
                )?;
                return Ok(Some(ending));
            }
            (Stage::Running, Notice::Exited(PROCESS, exit)) => {
                sandbox.record_exit(PROCESS, exit)?;
                sandbox.remove_container(CONTAINER)?;
                Stage::Draining(exit)
            }
            (Stage::Flushing(exit), Notice::Flushed) => Stage::Flushed(exit),
            _ => bail!(OUT_OF_TURN),
        };
        Ok(None)
    }

    pub(super) fn on_wish(&self, sandbox: &mut Sandbox, wish: Wish) -> Result<Option<Ending>> {
        match wish {
            Wish::Suspend => sandbox.suspend()?,
            _ if !self.has_command() => {}
            Wish::Pass { signal, group } => sandbox.signal(PROCESS, signal, group)?,
            Wish::Resize => sandbox.send(Request::Resize(PROCESS, terminal_size()))?,
            Wish::End(_) => {}
        }
        Ok(wish.ends(self.has_command()).map(Ending::Interrupted))
    }

    pub(super) fn on_stop(&mut self, sandbox: &Sandbox, grace: Duration) -> Result<Option<Ending>> {
        if self.has_command() && !self.was_stopped() && !grace.is_zero() {
            sandbox.signal(PROCESS, self.job.stop_signal, false)?;
        }
        self.stop_deadline =
            self.stop_deadline.into_iter().chain(Instant::now().checked_add(grace)).min();
        Ok(matches!(self.stage, Stage::Booting | Stage::Mounting).then_some(Ending::Cut))
    }

    pub(super) fn on_drained(&mut self) {
        self.outputs -= 1;
    }

    fn has_command(&self) -> bool {
        matches!(self.stage, Stage::Starting | Stage::Running)
    }

    fn connect(&mut self, sandbox: &Sandbox) -> Result<()> {
        let Job { detach: is_detached, remove, .. } = self.job;
        let command = &self.job.command.clone();
        // A detached sandbox's output can be read only from there.
        let log = (is_detached || !remove).then(|| OutputWriter::create(&sandbox.directory.path));
        let log =
            Arc::new(Mutex::new(log.transpose().context("cannot keep the command's output")?));
        if is_detached {
            self.detach(sandbox)?;
        } else if let (true, Output::Terminal(_)) = (command.stdin, command.output) {
            self.raw = Some(Raw::enter().context("cannot take over the terminal")?);
            // It may have changed while the guest was booting.
            sandbox.send(Request::Resize(PROCESS, terminal_size()))?;
        }
        for (stream, tap) in sandbox.streams(PROCESS, command) {
            let guest = sandbox.attach(&Attach::Stream(PROCESS, stream))?;
            let log = keeper(log.clone(), stream, self.note);
            let keep = move |bytes: &[u8]| {
                tap.iter().for_each(|tap| tap.add(bytes));
                log(bytes);
            };
            match stream {
                Stream::Stdin if is_detached => self.idle_input = Some(guest),
                Stream::Stdin => relay_input(sandbox, guest)?,
                Stream::Stdout => relay_output(sandbox, guest, io::stdout(), keep)?,
                Stream::Stderr => relay_output(sandbox, guest, io::stderr(), keep)?,
            }
            self.outputs += u8::from(stream != Stream::Stdin);
        }
        Ok(())
    }
}

/// What adds a stream's bytes to the log. A log that fails is given up, and the command goes on.
fn keeper(log: Arc<Mutex<Option<OutputWriter>>>, stream: Stream, note: fn(&str)) -> impl Fn(&[u8]) {
    move |bytes| {
        let mut log = lock(&log);
        if let Some(Err(error)) = log.as_mut().map(|log| log.append(stream, bytes)) {
            note(&format!("`casemate logs` will lack the rest of the output: {error}"));
            *log = None;
        }
    }
}

fn wisher(messages: &SyncSender<Message>) -> impl Fn(Wish) + Send + 'static {
    let messages = messages.clone();
    move |wish| drop(messages.send(Message::Happened(Happening::Signal(wish))))
}

fn relay_output(
    sandbox: &Sandbox,
    from: UnixStream,
    to: impl AsFd + Send + 'static,
    keep: impl Fn(&[u8]) + Send + 'static,
) -> io::Result<()> {
    let messages = sandbox.messages.clone();
    thread::Builder::new().spawn(move || {
        let _ = messages.send(match copy_output(from, to, keep, wisher(&messages)) {
            Ok(()) => Message::Happened(Happening::Drained),
            Err(error) => Message::Broke(anyhow!("cannot write the command's output: {error}")),
        });
    })?;
    Ok(())
}

fn relay_input(sandbox: &Sandbox, to: UnixStream) -> io::Result<()> {
    let messages = sandbox.messages.clone();
    thread::Builder::new().spawn(move || {
        if let Err(error) = copy_input(&to, wisher(&messages)) {
            let _ = messages.send(Message::Broke(anyhow!("cannot read standard input: {error}")));
        }
    })?;
    Ok(())
}
