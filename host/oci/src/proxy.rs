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
use casemate_control::{BundleSpec, Client, ExitStatus, Response};
use casemate_jailer::{inherited, pivot_to_empty_root, unshare};
use casemate_protocol::control::{Command, Output, Request};
use casemate_protocol::frame::{self, Message};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use rustix::process::Signal;
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, OptionalActions, Winsize};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space};
use serde::{Deserialize, Serialize};

use crate::bundle::Namespace;
use crate::state::{Handle, write_whole};

/// How an orchestrator wants to hold a process.
#[derive(Default)]
pub struct ProcessOptions {
    /// Where the near end of its terminal is to be sent.
    pub console_socket: Option<PathBuf>,
    /// Where its id is to be written.
    pub pid_file: Option<PathBuf>,
    /// Whether this command waits for it, and gives it its own terminal.
    pub is_foreground: bool,
}

/// What a proxy process is told.
#[derive(Serialize, Deserialize)]
pub(crate) enum Instruction {
    /// To hold namespaces, with this one for the network.
    Namespaces(Namespace),
    /// To wait for a signal, for a pod's pause container.
    Pause,
    /// Each of these has the directory of a run, and the container's id.
    Create(PathBuf, String, Box<BundleSpec>),
    Exec(PathBuf, String, Box<Command>),
}

#[derive(Serialize, Deserialize)]
struct Report(Option<String>);

impl Message for Instruction {
    const LIMIT: usize = Request::LIMIT / 2;
}

impl Message for Report {
    const LIMIT: usize = Request::LIMIT;
}

/// A proxy process, as its parent has it. One that has had no work ends when this is dropped.
pub struct Child {
    process: process::Child,
    pub(crate) handle: Handle,
    link: UnixStream,
    has_terminal: bool,
}

impl Child {
    pub(crate) fn spawn(output: Output, options: &ProcessOptions) -> Result<Self> {
        let (link, far_end) = UnixStream::pair()?;
        let mut command = process::Command::new(std::env::current_exe()?);
        command.args(["proxy", &far_end.as_raw_fd().to_string()]).current_dir("/");
        match (output, &options.console_socket) {
            (Output::Terminal(size), Some(socket)) => {
                let size =
                    Winsize { ws_row: size.rows, ws_col: size.columns, ws_xpixel: 0, ws_ypixel: 0 };
                let terminal =
                    open_terminal(socket, size).context("cannot hand over a terminal")?;
                command
                    .arg("--terminal")
                    .stdin(terminal.try_clone()?)
                    .stdout(terminal.try_clone()?);
                command.stderr(terminal);
            }
            (Output::Terminal(_), None) => {
                ensure!(options.is_foreground, "process.terminal needs --console-socket");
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
    pub(crate) fn instruct(&self, instruction: &Instruction) -> Result<()> {
        frame::write(&self.link, instruction).context("cannot instruct the proxy process")?;
        let Report(failure) =
            frame::read(&self.link).ok().flatten().context("the proxy process has ended")?;
        failure.map_or(Ok(()), |reason| Err(anyhow!(reason)))
    }

    pub(crate) fn announce(&self, options: &ProcessOptions) -> Result<()> {
        let write = |path| write_whole(path, self.handle.pid.to_string().as_bytes());
        options
            .pid_file
            .as_deref()
            .map_or(Ok(()), write)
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
pub fn proxy(link: i32, terminal: bool) -> Result<Option<ExitStatus>> {
    let link = UnixStream::from(inherited(link)?);
    casemate_jailer::close_inherited()?;
    rustix::process::setsid()?;
    if terminal {
        rustix::process::ioctl_tiocsctty(io::stdin())?;
    }
    // `podman cp` takes this process's root for the container's, and would copy to and from the host's.
    let connect = |run: &Path| {
        let client = Client::connect(run)?.context("container not running: its VM has ended")?;
        as_root(|| Ok(pivot_to_empty_root()?)).map(|()| client)
    };
    while let Some(instruction) = frame::read(&link)? {
        let work = match instruction {
            Instruction::Namespaces(network) => {
                report(&link, enter_namespaces(network));
                continue;
            }
            Instruction::Pause => {
                let mut signals = relayed_signals()?;
                report(&link, as_root(|| Ok(pivot_to_empty_root()?)))
                    .context("cannot leave the host's files")?;
                signals
                    .forever()
                    .find(|own| [Signal::TERM, Signal::INT].map(Signal::as_raw).contains(own));
                return Ok(Some(ExitStatus::Detached));
            }
            Instruction::Create(run, id, bundle) => connect(&run).and_then(|client| {
                Relay::new(client, casemate_control::Request::Create { id, bundle: Some(bundle) })
            }),
            Instruction::Exec(run, id, command) => connect(&run).and_then(|mut client| {
                client.container = Some(id);
                Relay::new(
                    client,
                    casemate_control::Request::Exec { process: Box::new((*command).into()) },
                )
            }),
        };
        let work = report(&link, work);
        drop(link);
        return work.map(Relay::relay).transpose();
    }
    Ok(None)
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
    fn new(client: Client, request: casemate_control::Request) -> Result<Self> {
        let signals = relayed_signals()?;
        let is_exec = matches!(request, casemate_control::Request::Exec { .. });
        let started = if is_exec {
            Some(client.call(request)?)
        } else {
            client.perform(request).map(|()| None)?
        };
        if let Some(Response::Exited { status: ExitStatus::NotStarted { reason, .. } }) = started {
            bail!(reason);
        }
        Ok(Self { client, started, signals })
    }

    /// Returns when the process has ended, and for a container, when that is in the record.
    fn relay(self) -> Result<ExitStatus> {
        let Self { client, started, mut signals } = self;
        let is_container = started.is_none();
        let started = started.map_or_else(|| client.response(), Ok)?;
        let mut attached = casemate_control::Attachment::new(client);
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
            removed => Ok(removed.map(|_| status)?),
        }
    }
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

/// Sends the near end of a new terminal, and gives the far one. The guest's terminal does all the
/// editing and echoing, so this one does none.
fn open_terminal(socket: &Path, size: Winsize) -> Result<OwnedFd> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let near = pty::openpt(flags)?;
    pty::unlockpt(&near)?;
    let far = pty::ioctl_tiocgptpeer(&near, flags)?;
    let mut modes = termios::tcgetattr(&far)?;
    modes.make_raw();
    termios::tcsetattr(&far, OptionalActions::Now, &modes)?;
    termios::tcsetwinsize(&far, size)?;

    let mut space = [std::mem::MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    let descriptors = [near.as_fd()];
    control.push(SendAncillaryMessage::ScmRights(&descriptors));
    let socket = UnixStream::connect(socket)
        .with_context(|| format!("cannot reach {}", socket.display()))?;
    rustix::net::sendmsg(
        socket,
        &[io::IoSlice::new(b"/dev/ptmx")],
        &mut control,
        SendFlags::NOSIGNAL,
    )?;
    Ok(far)
}
