//! Starts the process that an orchestrator takes for a container's, and is that process.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::{process, thread};

use anyhow::{Context, Result, anyhow, bail, ensure};
use casemate_control::signals::{SignalAction, Signals, relayed_signals};
use casemate_control::terminal::{Raw, terminal_size};
use casemate_control::{Attachment, Client, ExitStatus, Request, Response};
use casemate_jailer::{inherited, pivot_to_empty_root, unshare};
use casemate_protocol::control::{self, Output};
use casemate_protocol::frame::{self, Message};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use rustix::process::Signal;
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, OptionalActions, Winsize};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space};
use serde::{Deserialize, Serialize};

use crate::arguments::ProcessOptions;
use crate::bundle::Namespace;
use crate::log;
use crate::state::{Handle, write_whole};

/// The exit code of a container whose sandbox broke.
pub const BROKEN: u8 = 125;

/// What a proxy process is told.
#[derive(Serialize, Deserialize)]
pub enum Instruction {
    /// To hold namespaces, with this one for the network.
    Namespaces(Namespace),
    /// To wait for a signal, for a pod's pause container.
    Pause,
    /// To create a container or exec a process in the run that has this directory, and relay it.
    Call { run: PathBuf, container: Option<String>, request: Request },
}

#[derive(Serialize, Deserialize)]
struct Report(Option<String>);

impl Message for Instruction {
    const LIMIT: usize = control::Request::LIMIT / 2;
}

impl Message for Report {
    const LIMIT: usize = control::Request::LIMIT;
}

/// A proxy process, as its parent has it. One that has had no work ends when this is dropped.
pub struct Child {
    process: process::Child,
    pub handle: Handle,
    link: UnixStream,
    has_terminal: bool,
}

impl Child {
    /// In the foreground, this command waits for it, and gives it its own terminal.
    pub fn spawn(output: Output, options: &ProcessOptions, is_foreground: bool) -> Result<Self> {
        ensure!(
            options.preserve_fds == 0,
            "--preserve-fds cannot be honoured: no descriptor reaches a VM"
        );
        let (link, far_end) = UnixStream::pair()?;
        let mut command = process::Command::new(std::env::current_exe()?);
        command.args(["proxy", &far_end.as_raw_fd().to_string()]).current_dir("/");
        match (output, &options.console_socket) {
            (Output::Terminal(size), Some(socket)) => {
                let size =
                    Winsize { ws_row: size.rows, ws_col: size.columns, ws_xpixel: 0, ws_ypixel: 0 };
                let terminal =
                    open_terminal(socket, size).context("cannot hand over a terminal")?;
                command.arg("--terminal").stdin(terminal.try_clone()?);
                command.stdout(terminal.try_clone()?).stderr(terminal);
            }
            (Output::Terminal(_), None) => {
                ensure!(is_foreground, "process.terminal needs --console-socket");
            }
            (_, socket) => ensure!(socket.is_none(), "--console-socket needs process.terminal"),
        }
        rustix::io::fcntl_setfd(&far_end, rustix::io::FdFlags::empty())?;
        // Whatever joins its process ids must not get the host's.
        let spawn = || {
            as_root(|| Ok(unshare(UnshareFlags::NEWPID)?))?;
            anyhow::Ok(command.spawn()?)
        };
        let process = thread::scope(|scope| scope.spawn(spawn).join())
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            .context("cannot start a proxy process")?;
        let has_terminal =
            matches!(output, Output::Terminal(_)) && options.console_socket.is_none();
        Ok(Self { handle: Handle::of(process.id())?, process, link, has_terminal })
    }

    /// Returns when it has been carried out.
    pub fn instruct(&self, instruction: &Instruction) -> Result<()> {
        frame::write(&self.link, instruction).context("cannot instruct the proxy process")?;
        let Report(failure) =
            frame::read(&self.link).ok().flatten().context("the proxy process has ended")?;
        failure.map_or(Ok(()), |reason| Err(anyhow!(reason)))
    }

    pub fn write_pid_file(&self, options: &ProcessOptions) -> Result<()> {
        let Some(path) = &options.pid_file else { return Ok(()) };
        write_whole(path, self.handle.pid.to_string().as_bytes())
            .inspect_err(|_| self.handle.signal(Signal::KILL))
    }

    /// Passes signals on to it until it ends, and gives its exit code.
    pub fn wait(mut self) -> Result<u8> {
        let mut signals = relayed_signals()?;
        let handle = self.handle;
        let pass = move || {
            signals.forever().filter_map(Signal::from_named_raw).for_each(|own| handle.signal(own))
        };
        thread::Builder::new().spawn(pass)?;
        let _raw =
            (self.has_terminal && termios::isatty(io::stdin())).then(Raw::enter).transpose()?;
        let status = self.process.wait()?;
        let by_signal =
            || ExitStatus::Interrupted { signal: status.signal().unwrap_or_default() }.code();
        Ok(status.code().and_then(|code| code.try_into().ok()).unwrap_or_else(by_signal))
    }
}

/// The life of a proxy process, whose parent is at the other end of the descriptor `link`. With `terminal`,
/// its streams are a terminal of its own.
pub fn proxy(link: i32, terminal: bool) -> Result<u8> {
    let link = UnixStream::from(inherited(link)?);
    casemate_jailer::close_inherited()?;
    rustix::process::setsid()?;
    if terminal {
        rustix::process::ioctl_tiocsctty(io::stdin())?;
    }
    while let Some(instruction) = frame::read(&link)? {
        match instruction {
            Instruction::Namespaces(network) => drop(report(&link, enter_namespaces(network))),
            Instruction::Pause => {
                let mut signals = relayed_signals()?;
                report(&link, leave_root()).context("cannot leave the host's files")?;
                let ending = [Signal::TERM, Signal::INT].map(Signal::as_raw);
                signals.forever().find(|own| ending.contains(own));
                return Ok(0);
            }
            Instruction::Call { run, container, request } => {
                let relay = report(&link, Relay::new(&run, container, request));
                drop(link);
                return relay.map_or(Ok(BROKEN), Relay::run);
            }
        }
    }
    Ok(BROKEN)
}

/// Passes this process's streams and signals to one in a pod. If it ends first, so does that one.
struct Relay {
    client: Client,
    /// For an exec. A container's process starts later.
    started: Option<Response>,
    signals: Signals,
}

impl Relay {
    /// Returns when the guest has built the container, or runs the command.
    fn new(run: &Path, container: Option<String>, request: Request) -> Result<Self> {
        let mut client =
            Client::connect(run)?.context("container not running: its VM has ended")?;
        client.container = container;
        leave_root()?;
        let signals = relayed_signals()?;
        let started = match request {
            Request::Exec { .. } => Some(client.call(request)?),
            _ => client.perform(request).map(|()| None)?,
        };
        if let Some(Response::Exited { status: ExitStatus::NotStarted { reason, .. } }) = started {
            bail!(reason);
        }
        Ok(Self { client, started, signals })
    }

    /// Gives the exit code when the process has ended, and for a container, when that is in the record.
    fn run(self) -> Result<u8> {
        let Self { client, started, mut signals } = self;
        let is_container = started.is_none();
        let started = started.map_or_else(|| client.response(), Ok)?;
        let mut attached = Attachment::new(client);
        let action = |signal| match Signal::from_named_raw(signal) {
            Some(Signal::WINCH) => SignalAction::Resize(terminal_size()),
            _ => SignalAction::Forward { signal, group: false },
        };
        let handler = attached.signal_handler();
        thread::Builder::new().spawn(move || signals.forever().map(action).all(handler))?;
        let status = attached.relay(started, true, false)?;
        match is_container.then(|| attached.wait_removed()).transpose() {
            Err(casemate_control::Error::Ended) => {
                bail!("the sandbox's supervisor has gone, and its record is not sealed")
            }
            removed => removed?,
        };
        // An orchestrator sees none of the guest's own kills, so the container's output says it.
        if matches!(status, ExitStatus::Exited(exit) if exit.out_of_memory && exit.status == 137) {
            log::report("warning", "the guest reports that it killed a process for lack of memory");
        }
        Ok(status.code())
    }
}

/// `podman cp` takes this process's root for the container's, and would copy to and from the host's.
fn leave_root() -> Result<()> {
    as_root(|| Ok(pivot_to_empty_root()?))
}

fn report<T>(parent: &UnixStream, result: Result<T>) -> Option<T> {
    let report = Report(result.as_ref().err().map(|error| format!("{error:#}")));
    frame::write(parent, &report).ok().and(result.ok())
}

/// An ordinary user can make no namespace that another of their processes could join.
fn as_root(work: impl FnOnce() -> Result<()>) -> Result<()> {
    if rustix::process::geteuid().is_root() { work() } else { Ok(()) }
}

/// An orchestrator finds a container's network by its process, and points a pod's members at the rest.
fn enter_namespaces(network: Namespace) -> Result<()> {
    let uid = rustix::process::geteuid();
    let gid = rustix::process::getegid();
    as_root(|| {
        unshare(UnshareFlags::NEWIPC | UnshareFlags::NEWUTS).context("cannot make namespaces")
    })?;
    match network {
        Namespace::Inherited => Ok(()),
        Namespace::Joined(path) => File::open(&path)
            .and_then(|file| {
                Ok(move_into_link_name_space(file.as_fd(), Some(LinkNameSpaceType::Network))?)
            })
            .with_context(|| format!("cannot join the network namespace {}", path.display())),
        Namespace::New => {
            if !uid.is_root() {
                unshare(UnshareFlags::NEWUSER).context("cannot make a user namespace")?;
                fs::write("/proc/self/setgroups", "deny")?;
                fs::write("/proc/self/gid_map", format!("{0} {0} 1", gid.as_raw()))?;
                fs::write("/proc/self/uid_map", format!("{0} {0} 1", uid.as_raw()))?;
            }
            unshare(UnshareFlags::NEWNET).context("cannot make a network namespace")?;
            casemate_jailer::bring_up_loopback().context("cannot bring its loopback up")
        }
    }
}

/// Sends the master of a new pseudoterminal, and gives its peer. The guest's terminal does all the
/// editing and echoing, so this one does none.
fn open_terminal(socket: &Path, size: Winsize) -> Result<OwnedFd> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = pty::openpt(flags)?;
    pty::unlockpt(&master)?;
    let peer = pty::ioctl_tiocgptpeer(&master, flags)?;
    let mut modes = termios::tcgetattr(&peer)?;
    modes.make_raw();
    termios::tcsetattr(&peer, OptionalActions::Now, &modes)?;
    termios::tcsetwinsize(&peer, size)?;

    let mut space = [std::mem::MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    let descriptors = [master.as_fd()];
    control.push(SendAncillaryMessage::ScmRights(&descriptors));
    let socket = UnixStream::connect(socket)
        .with_context(|| format!("cannot reach {}", socket.display()))?;
    let name = [io::IoSlice::new(b"/dev/ptmx")];
    rustix::net::sendmsg(socket, &name, &mut control, SendFlags::NOSIGNAL)?;
    Ok(peer)
}
