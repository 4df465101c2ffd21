//! The processes that the host asked for: their streams, signals and ends.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::process::Child;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use casemate_protocol::control::{Command, Exit, Notice, ProcessId, Size, Stream};
use rustix::process::{Pid, PidfdFlags, Signal};
use socket2::Socket;

use crate::cgroup::{self, CgroupPool, ProcessCgroup};
use crate::container::Container;
use crate::host::{Host, reason};
use crate::launch::{self, Launched, Terminal};
use crate::output::Output;
use crate::stream;
use crate::threads::{lock, spawn_thread};

/// How long what a process started has to act on a hang-up, once the process itself has ended.
const JOBS_GRACE: Duration = Duration::from_secs(8);

pub struct Processes {
    pub host: Host,
    known: Mutex<HashMap<ProcessId, Process>>,
    cgroups: Arc<Mutex<CgroupPool>>,
    /// In a clone this stays set for the template's processes, though they go on.
    is_frozen: AtomicBool,
}

/// From its start until the host releases it.
struct Process {
    /// Until it ends.
    pid: Option<Pid>,
    pidfd: Arc<OwnedFd>,
    cgroup: ProcessCgroup,
    /// Those that the host has yet to attach.
    streams: HashMap<Stream, OwnedFd>,
    terminal: Option<Terminal>,
    /// Whether it has a terminal, and has been sent SIGHUP.
    is_hung_up: bool,
}

impl Processes {
    pub fn new(host: Host, cgroups: Arc<Mutex<CgroupPool>>) -> Self {
        Self { host, known: Mutex::default(), cgroups, is_frozen: false.into() }
    }

    pub fn is_frozen(&self) -> bool {
        self.is_frozen.load(Ordering::SeqCst)
    }

    /// Stops them all, and then tells the host.
    pub fn freeze(self: &Arc<Self>, number: u32) -> Result<()> {
        self.is_frozen.store(true, Ordering::SeqCst);
        cgroup::freeze(true)?;
        let processes = self.clone();
        spawn_thread(move || {
            if cgroup::await_frozen(|| processes.is_frozen()) {
                processes.host.notify(&Notice::Frozen(number));
            }
        });
        Ok(())
    }

    pub fn thaw(&self) -> Result<()> {
        self.is_frozen.store(false, Ordering::SeqCst);
        cgroup::freeze(false)
    }

    /// In a clone, for the streams that the source's host had yet to attach.
    pub fn abandon_streams(&self) {
        let mut known = lock(&self.known);
        let streams = known.values_mut().flat_map(|process| process.streams.drain());
        for (_, pipe) in streams.filter(|(stream, _)| *stream != Stream::Stdin) {
            spawn_thread(move || drop(stream::copy(File::from(pipe), io::sink())));
        }
    }

    /// Starts a process in a cgroup of its own.
    pub fn launch(
        &self,
        container: &Container,
        command: &Command,
    ) -> io::Result<(Launched, ProcessCgroup)> {
        let cgroup = lock(&self.cgroups).create()?;
        let launch = |procs_file| {
            container.enter(|| launch::launch(command, procs_file, launch::become_user))
        };
        match cgroup.procs_file().and_then(launch) {
            Ok(launched) => Ok((launched, cgroup)),
            Err(error) => {
                lock(&self.cgroups).release(cgroup);
                Err(error)
            }
        }
    }

    /// Tells the host what came of a start, and waits for the process.
    pub fn register(self: &Arc<Self>, id: ProcessId, start: io::Result<(Launched, ProcessCgroup)>) {
        let watch = |(Launched { child, streams, terminal }, cgroup)| {
            let pid = Pid::from_child(&child);
            let pidfd = rustix::process::pidfd_open(pid, PidfdFlags::empty())?.into();
            let pid = Some(pid);
            Ok((Process { pid, pidfd, cgroup, streams, terminal, is_hung_up: false }, child))
        };
        match start.and_then(watch) {
            Ok((process, child)) => {
                lock(&self.known).insert(id, process);
                self.host.notify(&Notice::Started(id));
                let processes = self.clone();
                spawn_thread(move || processes.wait(id, child));
            }
            Err(error) => self.host.notify(&Notice::NotStarted {
                process: id,
                not_found: error.kind() == ErrorKind::NotFound,
                reason: reason(error),
            }),
        }
    }

    pub fn signal(&self, id: ProcessId, signal: i32, group: bool) {
        if let Some(process) = lock(&self.known).get_mut(&id)
            && let Some(pid) = process.pid
        {
            process.is_hung_up |= signal == libc::SIGHUP && process.terminal.is_some();
            let pid = pid.as_raw_pid();
            // SAFETY: it takes no pointer. It fails only if the process has just ended.
            unsafe { libc::kill(if group { -pid } else { pid }, signal) };
        }
    }

    pub fn kill(&self, id: ProcessId) -> Result<()> {
        if let Some(process) =
            lock(&self.known).get(&id).filter(|process| !process.cgroup.is_shared())
        {
            return process.cgroup.kill();
        }
        self.signal(id, Signal::KILL.as_raw(), true);
        Ok(())
    }

    pub fn resize(&self, id: ProcessId, size: Size) {
        if let Some(Process { terminal: Some(terminal), .. }) = lock(&self.known).get(&id) {
            let _ = launch::resize(&terminal.master, size);
        }
    }

    pub fn release(&self, id: ProcessId) {
        if let Some(process) = lock(&self.known).remove(&id) {
            lock(&self.cgroups).release(process.cgroup);
        }
        self.host.notify(&Notice::Released(id));
    }

    /// Relays one stream. When either end goes, so does the other: the process sees the end of its
    /// input, a broken pipe, or a hang-up.
    pub fn attach(&self, id: ProcessId, stream: Stream, socket: Socket) {
        let take = |process: &mut Process| {
            let pipe = File::from(process.streams.remove(&stream)?);
            Some((pipe, process.pidfd.clone(), process.terminal.is_some()))
        };
        let Some((pipe, pidfd, is_terminal)) = lock(&self.known).get_mut(&id).and_then(take) else {
            return;
        };
        if stream == Stream::Stdin {
            let _ = stream::copy(socket, pipe);
        } else if stream::copy(Output::new(&pipe, &pidfd), socket).is_ok() || self.is_frozen() {
            // What it left in the background is not to die of a broken pipe, and nor is it in a clone.
            let _ = stream::copy(pipe, io::sink());
        } else if is_terminal {
            self.signal(id, Signal::HUP.as_raw(), true);
        }
    }

    fn wait(&self, id: ProcessId, mut child: Child) {
        let status = child.wait().map(|end| end.code().or(end.signal().map(|signal| 128 + signal)));
        let out_of_memory = lock(&self.known).get_mut(&id).is_some_and(|process| {
            process.pid = None;
            process.terminal.iter_mut().for_each(|terminal| terminal.slave = None);
            process.cgroup.ran_out_of_memory()
        });
        // A shell passes a hang-up on and exits at once. Its container is about to go, with its jobs.
        let start = Instant::now();
        let has_jobs = |process: &Process| process.is_hung_up && process.cgroup.is_populated();
        while lock(&self.known).get(&id).is_some_and(has_jobs) && start.elapsed() < JOBS_GRACE {
            thread::sleep(Duration::from_millis(10));
        }
        match status {
            Ok(Some(status)) => {
                let exit = Exit { status: status.to_le_bytes()[0], out_of_memory };
                self.host.notify(&Notice::Exited(id, exit));
            }
            other => self.host.fail(format!("cannot wait for a process: {other:?}")),
        }
    }
}
