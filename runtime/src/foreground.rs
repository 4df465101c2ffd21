//! `casemate run`: one command in a sandbox, on this process's own streams and signals.

use std::io;
use std::os::fd::AsFd;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use casemate_evidence::Outcome;
use casemate_protocol::control::{
    Attach, Command, ContainerId, Notice, ProcessId, Request, Stream,
};
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::Signals;

use crate::sandbox::Message;
use crate::stream::copy;
use crate::{Happening, Home, Sandbox, Spec, printable};

const CONTAINER: ContainerId = ContainerId(0);
const PROCESS: ProcessId = ProcessId(0);
/// How long servers have to take what the command sent before it ended.
const FLUSH_LIMIT: Duration = Duration::from_secs(30);

/// What to run.
pub struct Job {
    /// The command.
    pub command: Command,
    /// How long it may take, from when the guest is up until its output has been passed on.
    pub timeout: Option<Duration>,
}

/// How a run that did not break came to its end.
#[derive(Debug)]
pub enum Ending {
    /// The guest gave this status for the command.
    Exited(u8),
    /// The guest could not start the command: 126 or 127, and why.
    NotStarted(u8, String),
    /// The time ran out.
    TimedOut,
    /// This signal ended the sandbox.
    Interrupted(i32),
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Booting,
    Starting,
    Running,
    /// The command has ended with this status, and its output is on the way.
    Draining(u8),
    /// The output has ended too, and what the command sent to the network is on the way.
    Flushing(u8),
}

/// Runs the job in a new sandbox. However it returns, no process is left and the record is sealed,
/// unless it is the record that failed.
pub fn run(home: &Home, spec: Spec, job: Job) -> Result<Ending> {
    let start_limit = spec.boot_timeout;
    let mut sandbox = Sandbox::create(home, spec)?;
    let ending = forward_signals(&sandbox).and_then(|()| sandbox.launch()).and_then(|()| {
        let stage = Stage::Booting;
        Foreground {
            sandbox: &mut sandbox,
            job,
            stage,
            deadline: None,
            step_deadline: None,
            start_limit,
            note: home.note,
            outputs: 2,
            asked_to_stop: false,
        }
        .drive()
    });
    let (outcome, reason) = match &ending {
        Ok(Ending::Exited(_) | Ending::NotStarted(..)) => (Outcome::Finished, None),
        Ok(Ending::TimedOut) => (Outcome::Timeout, None),
        Ok(Ending::Interrupted(_)) => (Outcome::Interrupted, None),
        // Later lines are the guest's own words, which have no place in an observed event.
        Err(error) => (Outcome::Failed, format!("{error:#}").lines().next().map(String::from)),
    };
    let sealed = sandbox.end(outcome, reason);
    ending.and_then(|ending| sealed.map(|()| ending))
}

struct Foreground<'a> {
    sandbox: &'a mut Sandbox,
    job: Job,
    stage: Stage,
    deadline: Option<Instant>,
    /// The limit of a stage that is not the command's own time.
    step_deadline: Option<Instant>,
    start_limit: Duration,
    note: fn(&str),
    /// The output streams that have not ended.
    outputs: u8,
    asked_to_stop: bool,
}

impl Foreground<'_> {
    fn drive(mut self) -> Result<Ending> {
        loop {
            let deadline = self.deadline.into_iter().chain(self.step_deadline).min();
            let ending = match self.sandbox.next(deadline)? {
                None => Some(self.on_deadline(deadline == self.deadline)?),
                Some(Happening::Guest(notice)) => self.on_notice(notice)?,
                Some(Happening::Signal(signal)) => self.on_signal(signal)?,
                Some(Happening::Drained) => {
                    self.outputs -= 1;
                    None
                }
            };
            if let Some(ending) = ending {
                return Ok(ending);
            }
            if let (Stage::Draining(status), 0) = (self.stage, self.outputs) {
                self.sandbox.send(Request::Flush)?;
                (self.stage, self.step_deadline) =
                    (Stage::Flushing(status), Some(Instant::now() + FLUSH_LIMIT));
            }
        }
    }

    fn on_deadline(&self, is_timeout: bool) -> Result<Ending> {
        match self.stage {
            Stage::Flushing(status) => {
                (self.note)("a server had not taken all that the command sent it, and was cut off");
                Ok(Ending::Exited(status))
            }
            _ if is_timeout => Ok(Ending::TimedOut),
            _ => bail!("the guest came up, but did not start the command (see --boot-timeout)"),
        }
    }

    fn on_notice(&mut self, notice: Notice) -> Result<Option<Ending>> {
        self.stage = match (self.stage, notice) {
            (Stage::Booting, Notice::Hello { .. }) => {
                self.deadline =
                    self.job.timeout.and_then(|limit| Instant::now().checked_add(limit));
                self.step_deadline = Instant::now().checked_add(self.start_limit);
                self.sandbox.create_container(CONTAINER)?;
                self.sandbox.spawn(PROCESS, CONTAINER, self.job.command.clone())?;
                Stage::Starting
            }
            (Stage::Starting, Notice::Started(PROCESS)) => {
                self.step_deadline = None;
                self.relay_output(Stream::Stdout, io::stdout())?;
                self.relay_output(Stream::Stderr, io::stderr())?;
                if self.job.command.stdin {
                    self.relay_input()?;
                }
                Stage::Running
            }
            (Stage::Starting, Notice::NotStarted { process: PROCESS, not_found, reason }) => {
                let status = if not_found { 127 } else { 126 };
                self.sandbox.record_exit(PROCESS, status)?;
                return Ok(Some(Ending::NotStarted(status, printable(&reason))));
            }
            (Stage::Running, Notice::Exited(PROCESS, exit)) => {
                self.sandbox.record_exit(PROCESS, exit.status())?;
                // What it left running would hold its output open.
                self.sandbox.remove_container(CONTAINER)?;
                Stage::Draining(exit.status())
            }
            (Stage::Flushing(status), Notice::Flushed) => return Ok(Some(Ending::Exited(status))),
            _ => bail!("the guest broke the protocol: it spoke out of turn"),
        };
        Ok(None)
    }

    /// A signal goes to the command. One that asks for an end ends the sandbox instead if it is
    /// the second, or if there is no command to take it.
    fn on_signal(&mut self, signal: i32) -> Result<Option<Ending>> {
        let has_command = matches!(self.stage, Stage::Starting | Stage::Running);
        let ends = match signal {
            SIGINT | SIGTERM => std::mem::replace(&mut self.asked_to_stop, true) || !has_command,
            SIGHUP | SIGQUIT => !has_command,
            _ => false,
        };
        if has_command && !ends {
            // A terminal sends these to the whole foreground group.
            self.sandbox.signal(PROCESS, signal, matches!(signal, SIGINT | SIGQUIT | SIGHUP))?;
        }
        Ok(ends.then_some(Ending::Interrupted(signal)))
    }

    fn relay_output(&self, stream: Stream, to: impl AsFd + Send + 'static) -> Result<()> {
        let (from, messages) =
            (self.sandbox.attach(Attach(PROCESS, stream))?, self.sandbox.messages.clone());
        thread::Builder::new().spawn(move || {
            messages.send(match copy(from, to) {
                Ok(()) => Message::Happened(Happening::Drained),
                Err(error) => Message::Broke(anyhow!("cannot write the command's output: {error}")),
            })
        })?;
        Ok(())
    }

    fn relay_input(&self) -> Result<()> {
        let (to, messages) =
            (self.sandbox.attach(Attach(PROCESS, Stream::Stdin))?, self.sandbox.messages.clone());
        thread::Builder::new().spawn(move || {
            if let Err(error) = copy(io::stdin(), &to) {
                let _ =
                    messages.send(Message::Broke(anyhow!("cannot read standard input: {error}")));
            }
        })?;
        Ok(())
    }
}

fn forward_signals(sandbox: &Sandbox) -> Result<()> {
    let hangup = (!is_ignored(SIGHUP)).then_some(SIGHUP);
    let mut signals =
        Signals::new([SIGINT, SIGTERM, SIGQUIT, SIGUSR1, SIGUSR2].into_iter().chain(hangup))?;
    let messages = sandbox.messages.clone();
    thread::Builder::new().spawn(move || {
        signals
            .forever()
            .try_for_each(|signal| messages.send(Message::Happened(Happening::Signal(signal))))
    })?;
    Ok(())
}

/// As SIGHUP is under `nohup`.
fn is_ignored(signal: i32) -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status
        .lines()
        .find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    mask.is_some_and(|mask| mask >> (signal - 1) & 1 == 1)
}
