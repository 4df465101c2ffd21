//! The processes that the host asked for: starting them, their streams, signals and ends.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::process::{self, Child, Stdio};
use std::sync::{Arc, Mutex};

use casemate_protocol::control::{Attach, Command, Exit, Notice, ProcessId, Stream};
use casemate_protocol::frame;
use rustix::process::{Pid, Signal};
use socket2::Socket;

use crate::container::Container;
use crate::control::{Host, brief};
use crate::{background, lock, relay};

#[derive(Clone)]
pub struct Processes {
    host: Host,
    running: Arc<Mutex<HashMap<ProcessId, Pid>>>,
    /// The pipes that the host has yet to attach.
    pipes: Arc<Mutex<HashMap<Attach, OwnedFd>>>,
}

impl Processes {
    pub fn new(host: Host) -> Self {
        Self { host, running: Arc::default(), pipes: Arc::default() }
    }

    pub fn spawn(&self, process: ProcessId, container: Option<&Container>, command: &Command) {
        let mut child = match start(container, command) {
            Ok(child) => child,
            Err(error) => {
                let (not_found, reason) =
                    (error.kind() == ErrorKind::NotFound, brief(&error.to_string()));
                return self.host.tell(&Notice::NotStarted { process, not_found, reason });
            }
        };
        let pipes = [
            (Stream::Stdin, child.stdin.take().map(OwnedFd::from)),
            (Stream::Stdout, child.stdout.take().map(OwnedFd::from)),
            (Stream::Stderr, child.stderr.take().map(OwnedFd::from)),
        ];
        let pipes =
            pipes.into_iter().filter_map(|(stream, pipe)| Some((Attach(process, stream), pipe?)));
        lock(&self.pipes).extend(pipes);
        lock(&self.running).insert(process, Pid::from_child(&child));
        self.host.tell(&Notice::Started(process));
        let processes = self.clone();
        background(move || processes.wait(process, child));
    }

    pub fn signal(&self, process: ProcessId, signal: i32, group: bool) {
        use rustix::process::{kill_process, kill_process_group};
        if let (Some(pid), Some(signal)) =
            (lock(&self.running).get(&process), Signal::from_named_raw(signal))
        {
            // It fails only if the process has just ended.
            let _ =
                if group { kill_process_group(*pid, signal) } else { kill_process(*pid, signal) };
        }
    }

    /// Relays the stream that a connection from the host names. When either end goes, so does the
    /// other: the process sees the end of its input, or a broken pipe.
    pub fn attach(&self, socket: &Socket) {
        let Ok(Some(attach @ Attach(_, stream))) = frame::read(socket) else { return };
        let Some(pipe) = lock(&self.pipes).remove(&attach).map(File::from) else { return };
        let _ = match stream {
            Stream::Stdin => relay::copy(socket, pipe),
            Stream::Stdout | Stream::Stderr => relay::copy(pipe, socket),
        };
    }

    fn wait(&self, process: ProcessId, mut child: Child) {
        let status = child.wait();
        lock(&self.running).remove(&process);
        let byte = |number: i32| number.to_le_bytes()[0];
        self.host.tell(&match status.map(|status| (status.code(), status.signal())) {
            Ok((Some(code), _)) => Notice::Exited(process, Exit::Code(byte(code))),
            Ok((_, Some(signal))) => Notice::Exited(process, Exit::Signal(byte(signal))),
            other => Notice::Failed(format!("cannot wait for a process: {other:?}")),
        });
    }
}

fn start(container: Option<&Container>, command: &Command) -> io::Result<Child> {
    let container = container.ok_or_else(|| io::Error::other("its container does not exist"))?;
    let (program, args) = command.args.split_first().ok_or(ErrorKind::NotFound)?;
    let mut child = process::Command::new(program);
    child.args(args).env_clear().envs(command.env.iter().cloned());
    child.stdin(if command.stdin { Stdio::piped() } else { Stdio::null() });
    child.stdout(Stdio::piped()).stderr(Stdio::piped());
    container.spawn(child, command.workdir.as_ref())
}
