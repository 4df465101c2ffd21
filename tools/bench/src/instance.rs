//! One run of the workload under some runtime: its process, its lines, and its end.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read};
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, ChildStdout, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, anyhow, bail, ensure};
use casemate_protocol::handoff;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{FdFlags, fcntl_setfd, retry_on_intr};
use rustix::process::{Pid, PidfdFlags, Signal, kill_process, pidfd_open};
use tempfile::TempDir;

use crate::processes::{self, ProcessTree};
use crate::waiting;
use crate::workspace::Workspace;

const ERRORS: &str = "stderr";
/// The most that is read as one line, and that is quoted of a failure.
const LINE_LIMIT: u64 = 4096;
const QUOTE_LIMIT: usize = 400;
/// How long a runtime has to end when it is asked.
const GRACE: Duration = Duration::from_secs(30);

/// All that a start needs, made before its clock starts.
pub(crate) struct Launch {
    pub(crate) command: Command,
    /// Its working directory.
    pub(crate) directory: TempDir,
    pub(crate) stop: Stop,
    pub(crate) inherited: Vec<OwnedFd>,
    pub(crate) listener: Option<VsockListener>,
    /// Our ends of whatever else it was given.
    pub(crate) channels: Vec<UnixStream>,
}

pub(crate) enum Stop {
    Signal(Signal),
    Command(Box<Command>),
}

/// Where a bare guest's vsock connections arrive.
pub(crate) enum VsockListener {
    Socket(UnixListener),
    Handoff(OwnedFd),
}

/// Dropping it ends it.
pub(crate) struct Instance<'a> {
    workspace: &'a Workspace<'a>,
    pub(crate) launch: Launch,
    child: Child,
    ended: OwnedFd,
    output: BufReader<ChildStdout>,
    /// The last of what it printed that was not the workload's.
    noise: String,
    /// Just before its process was made.
    pub(crate) start: Mark,
    /// The same moment, by the clock that a record is written with.
    pub(crate) start_time: SystemTime,
}

/// The clocks and counters at one moment.
#[derive(Clone, Copy)]
pub(crate) struct Mark {
    pub(crate) at: Instant,
    pub(crate) wall: Option<SystemTime>,
    pub(crate) exits: Option<u64>,
}

impl Launch {
    pub(crate) fn new(command: Command, directory: TempDir) -> Self {
        let stop = Stop::Signal(Signal::KILL);
        Self {
            command,
            directory,
            stop,
            inherited: Vec::new(),
            listener: None,
            channels: Vec::new(),
        }
    }

    pub(crate) fn spawn<'a>(self, workspace: &'a Workspace) -> Result<Instance<'a>> {
        self.spawn_at(workspace, workspace.wall.now())
    }

    /// For a burst, in which the wall clock is read only once.
    pub(crate) fn spawn_at<'a>(
        mut self,
        workspace: &'a Workspace,
        wall: Option<SystemTime>,
    ) -> Result<Instance<'a>> {
        if self.command.get_current_dir().is_none() {
            self.command.current_dir(&self.directory);
        }
        // In a group of its own, so that Ctrl-C reaches only us and each is ended in order.
        self.command.stdin(Stdio::null()).stdout(Stdio::piped()).process_group(0);
        self.command.stderr(File::create(self.directory.path().join(ERRORS))?);
        self.inherited.iter().try_for_each(|fd| fcntl_setfd(fd, FdFlags::empty()))?;
        let start_time = SystemTime::now();
        let at = Instant::now();
        let spawned = self.command.spawn();
        self.inherited.clear();
        let program = Path::new(self.command.get_program()).display();
        let mut child = spawned.with_context(|| format!("cannot run {program}"))?;
        Ok(Instance {
            workspace,
            launch: self,
            ended: pidfd_open(Pid::from_child(&child), PidfdFlags::empty())?,
            output: BufReader::new(child.stdout.take().context("no pipe")?),
            child,
            noise: String::new(),
            start: Mark { at, wall, exits: Some(0) },
            start_time,
        })
    }
}

impl Instance<'_> {
    /// What its runtime knows it by.
    pub(crate) fn name(&self) -> String {
        name(&self.launch.directory)
    }

    pub(crate) fn directory(&self) -> &Path {
        self.launch.directory.path()
    }

    pub(crate) fn process_tree(&self) -> Result<ProcessTree> {
        ProcessTree::of(self.child.id())
    }

    pub(crate) fn exits(&self) -> Option<u64> {
        processes::vm_exits(self.child.id())
    }

    pub(crate) fn mark(&self) -> Mark {
        Mark { at: Instant::now(), exits: self.exits(), wall: self.workspace.wall.now() }
    }

    /// Waits for the workload's next line, which must start with `word`, and returns the rest.
    pub(crate) fn expect(&mut self, word: &str) -> Result<String> {
        let line = self.next_line().map_err(|error| self.explain(&error))?;
        let (first, rest) = line.split_once(' ').unwrap_or((&line, ""));
        ensure!(first == word, "where {word} was due, the workload said: {line:.QUOTE_LIMIT$}");
        Ok(rest.into())
    }

    fn next_line(&mut self) -> Result<String> {
        let mut line = Vec::new();
        let timeout = self.workspace.options.timeout;
        let deadline = Instant::now() + timeout;
        loop {
            if self.output.buffer().is_empty() {
                waiting::readable(self.output.get_ref(), timeout)?;
            }
            let count = self.output.fill_buf()?.len() as u64;
            ensure!(count > 0, "it ended with {}", self.wait()?);
            (&mut self.output).take(count).read_until(b'\n', &mut line)?;
            if line.ends_with(b"\n") || line.len() as u64 > LINE_LIMIT {
                let text = String::from_utf8_lossy(&std::mem::take(&mut line)).into_owned();
                match text.trim().strip_prefix('@') {
                    Some(own) => return Ok(own.into()),
                    None => self.noise = output_tail(&format!("{} {text}", self.noise)),
                }
            }
            ensure!(Instant::now() < deadline, "the workload said nothing in {timeout:?}");
        }
    }

    /// Takes the guest's next vsock connection.
    pub(crate) fn accept(&self) -> Result<UnixStream> {
        let timeout = self.workspace.options.timeout;
        let stream = match &self.launch.listener {
            Some(VsockListener::Socket(listener)) => {
                waiting::readable(listener, timeout).and_then(|()| Ok(listener.accept()?.0))
            }
            Some(VsockListener::Handoff(channel)) => waiting::readable(channel, timeout)
                .and_then(|()| Ok(handoff::accept(channel)?.context("the VMM has ended")?.1)),
            None => bail!("it has no vsock device"),
        };
        let stream = stream.map_err(|error| self.explain(&error.context("no connection")))?;
        stream.set_read_timeout(Some(timeout))?;
        stream.set_write_timeout(Some(timeout))?;
        Ok(stream)
    }

    /// Waits for it to end by itself.
    pub(crate) fn wait(&mut self) -> Result<ExitStatus> {
        waiting::readable(&self.ended, self.workspace.options.timeout).context("it did not end")?;
        Ok(self.child.wait()?)
    }

    /// Asks it to end, and kills it if it does not.
    pub(crate) fn stop(&mut self) {
        if !matches!(self.child.try_wait(), Ok(None)) {
            return;
        }
        match &mut self.launch.stop {
            Stop::Signal(signal) => drop(kill_process(Pid::from_child(&self.child), *signal)),
            Stop::Command(command) => drop(output(self.workspace, command)),
        }
        let _ = reap(&mut self.child, &self.ended, GRACE);
    }

    /// Adds what it said for itself.
    pub(crate) fn explain(&self, error: &anyhow::Error) -> anyhow::Error {
        let errors = fs::read(self.directory().join(ERRORS)).unwrap_or_default();
        match output_tail(&format!("{} {}", self.noise, String::from_utf8_lossy(&errors))) {
            words if words.is_empty() => anyhow!("{error:#}"),
            words => anyhow!("{error:#}: {words}"),
        }
    }
}

impl Drop for Instance<'_> {
    fn drop(&mut self) {
        self.stop();
    }
}

pub(crate) fn name(directory: &TempDir) -> String {
    directory.path().file_name().unwrap_or_default().to_string_lossy().into()
}

/// The output of a command that must succeed in time. It is waited for even after an interrupt,
/// since it may be what cleans up.
pub(crate) fn output(workspace: &Workspace, command: &mut Command) -> Result<String> {
    let program = Path::new(command.get_program()).display().to_string();
    let directory = workspace.new_directory()?;
    let [text, errors] = ["stdout", ERRORS].map(|name| directory.path().join(name));
    command.stdin(Stdio::null()).stdout(File::create(&text)?).stderr(File::create(&errors)?);
    let mut child = command.spawn().with_context(|| format!("cannot run {program}"))?;
    let ended = pidfd_open(Pid::from_child(&child), PidfdFlags::empty())?;
    let status = reap(&mut child, &ended, workspace.options.timeout.max(GRACE))?;
    let read = |path| fs::read(path).map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    ensure!(status.success(), "it ended with {status}: {}", output_tail(&read(errors)?));
    Ok(read(text)?)
}

/// Kills it if it has not ended within `limit`.
fn reap(child: &mut Child, ended: &OwnedFd, limit: Duration) -> std::io::Result<ExitStatus> {
    let _ = retry_on_intr(|| {
        poll(&mut [PollFd::new(ended, PollFlags::IN)], limit.try_into().ok().as_ref())
    });
    child.kill().and_then(|()| child.wait())
}

fn output_tail(text: &str) -> String {
    let text = Vec::from_iter(text.split_whitespace()).join(" ");
    text[text.ceil_char_boundary(text.len().saturating_sub(QUOTE_LIMIT))..].into()
}
