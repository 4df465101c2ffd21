//! `exec`, `cp`, `share`, `stop` and `contain`, as their own processes see them.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Sender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use casemate_policy::share::Share;
use casemate_protocol::bundle::{ContainerOp, Usage};
use casemate_protocol::control::Output;
use casemate_protocol::tree::{self, Destination, Totals, Trust};
use casemate_protocol::{frame, handoff};
use casemate_record::Containment;
use rustix::process::{PidfdFlags, Signal};

use super::{Answer, Call, Change, Remark, Transfer};
use crate::pod::Ask;
use crate::shares::{Fenced, Outward, Safeguards};
use crate::signals::{self, Wish};
use crate::terminal::{Raw, terminal_size};
use crate::{Ending, Home, Order, PolicyFile, stream};
use casemate_state::is_running;

/// How long a supervisor has to finish, past the command's time to stop, before it is killed.
const WIND_UP: Duration = Duration::from_secs(30);
const UNEXPECTED: &str = "its supervisor spoke out of turn";

/// A connection to a running sandbox.
pub struct Client {
    directory: PathBuf,
    pub(super) socket: UnixStream,
}

pub(super) enum Step {
    Answered(Result<Answer>),
    Wished(Wish),
    /// One of the output streams has ended.
    Relayed(Result<()>),
}

impl Client {
    /// Connects to the sandbox whose run has this directory, unless it has ended.
    pub fn connect(directory: &Path) -> Result<Option<Self>> {
        let handle = File::open(directory)?;
        loop {
            match UnixStream::connect(casemate_state::socket_path(&handle)) {
                Ok(socket) => return Ok(Some(Self { directory: directory.into(), socket })),
                Err(_) if !is_running(directory) => return Ok(None),
                // Its supervisor has only just started, or is about to exit.
                Err(error)
                    if matches!(
                        error.kind(),
                        ErrorKind::NotFound | ErrorKind::ConnectionRefused
                    ) =>
                {
                    thread::sleep(Duration::from_millis(10));
                }
                Err(error) => return Err(error).context("cannot reach the sandbox's supervisor"),
            }
        }
    }

    /// Runs a command on this process's own streams and signals. If this process ends first, the
    /// command is killed with all that it started. `note` gets each refusal meanwhile.
    pub fn exec(self, order: Order, note: fn(&str)) -> Result<Ending> {
        let has_input = order.stdin;
        let has_terminal = matches!(order.output, Output::Terminal(_));
        frame::write(&self.socket, &Call::Exec(order)).context("cannot send the command")?;
        let streams = match hear_noting(&self.socket, note)? {
            Answer::Streams(count) => self.streams(count)?,
            other => return ending(other),
        };
        let (steps, inbox) = mpsc::channel();
        let for_signals = steps.clone();
        signals::watch(&[], move |wish| for_signals.send(Step::Wished(wish)).is_ok())?;
        let _raw = (has_input && has_terminal).then(Raw::enter).transpose()?;
        self.attend(streams, has_input, (steps, &inbox), note)
    }

    /// Relays a process's streams and our wishes until it has ended.
    pub(super) fn attend(
        &self,
        streams: Vec<UnixStream>,
        has_input: bool,
        (steps, inbox): (Sender<Step>, &mpsc::Receiver<Step>),
        note: fn(&str),
    ) -> Result<Ending> {
        let mut streams = streams.into_iter();
        if let Some(input) = has_input.then(|| streams.next()).flatten() {
            let steps = steps.clone();
            thread::Builder::new().spawn(move || {
                let failure = stream::copy_input(&input, wisher(&steps))
                    .context("cannot read standard input");
                failure.or_else(|error| steps.send(Step::Answered(Err(error))).map_err(drop))
            })?;
        }
        let mut outputs = streams.len();
        streams.next().map(|from| relay(from, io::stdout(), &steps)).transpose()?;
        streams.next().map(|from| relay(from, io::stderr(), &steps)).transpose()?;
        let socket = self.socket.try_clone()?;
        thread::Builder::new()
            .spawn(move || steps.send(Step::Answered(hear_noting(&socket, note))).is_ok())?;
        loop {
            let remark = match inbox.recv()? {
                Step::Answered(answer) => return ending(answer?),
                Step::Wished(Wish::End(signal)) => return Ok(Ending::Interrupted(signal)),
                Step::Wished(Wish::Pass { signal, group }) => Remark::Signal { signal, group },
                Step::Wished(Wish::Suspend) => continue,
                Step::Wished(Wish::Resize) => Remark::Resize(terminal_size()),
                Step::Relayed(result) => {
                    result?;
                    outputs -= 1;
                    if outputs > 0 {
                        continue;
                    }
                    Remark::Drained
                }
            };
            // If the supervisor has gone, the next answer says so.
            let _ = frame::write(&self.socket, &remark);
        }
    }

    /// Copies a file or directory of the host into the guest.
    pub fn copy_in(self, source: &Path, destination: &OsStr) -> Result<Totals> {
        source.metadata().with_context(|| format!("cannot read {}", source.display()))?;
        let name = own_name(source.as_os_str());
        self.copy(None, source, destination, name, |guest, _, totals| {
            match tree::send(source, guest, totals) {
                // The guest has stopped taking it, and says why.
                Err(error)
                    if matches!(
                        error.kind(),
                        ErrorKind::BrokenPipe | ErrorKind::ConnectionReset
                    ) =>
                {
                    tree::acknowledgement(guest).and(Err(error))
                }
                sent => sent.and_then(|()| tree::acknowledgement(guest)),
            }
        })
    }

    /// Copies a file or directory out of the guest, up to `limit` bytes. Gives too the reason for each
    /// entry that was left out.
    pub fn copy_out(
        self,
        home: &Home,
        (source, destination): (&OsStr, &Path),
        limit: u64,
        safeguards: Safeguards,
    ) -> Result<(Totals, Vec<String>)> {
        let to =
            Destination { path: destination, name: own_name(source), trust: Trust::Guest(limit) };
        let outward = Outward { destination: to.top()?.into(), safeguards };
        let mut refusals = Vec::new();
        let totals =
            self.copy(Some(&outward), destination, source, None, |guest, rules, totals| {
                let (fenced, streams) = rules.ok_or_else(|| io::Error::other(UNEXPECTED))?;
                let (mut gate, _grant) =
                    outward.gate(home, fenced, streams).map_err(io::Error::other)?;
                let received = tree::receive(guest, &to, &mut gate, totals);
                received.and(gate.finish().map(|all| refusals = all))
            })?;
        Ok((totals, refusals))
    }

    /// Returns when the guest has mounted one more share, whose host path must be absolute. `note` is
    /// told what it hides.
    pub fn share(self, share: Share, note: fn(&str)) -> Result<()> {
        frame::write(&self.socket, &Call::Share(share))?;
        ensure!(matches!(hear_noting(&self.socket, note)?, Answer::Mounted), UNEXPECTED);
        Ok(())
    }

    /// Returns when the broker decides by this policy, unless it is wider and that is not accepted.
    pub fn set_policy(self, file: PolicyFile, accept_wider: bool) -> Result<Change> {
        frame::write(&self.socket, &Call::Policy { file, accept_wider })?;
        let Answer::Policy(change) = hear(&self.socket)? else {
            bail!(UNEXPECTED);
        };
        Ok(change)
    }

    /// Returns when there is a template of the sandbox by this name.
    pub fn make_template(self, name: &str) -> Result<()> {
        frame::write(&self.socket, &Call::Template(name.into()))?;
        ensure!(matches!(hear(&self.socket)?, Answer::Done), UNEXPECTED);
        Ok(())
    }

    /// Returns when the first process of a pod's container runs.
    pub fn start(self, id: &str) -> Result<()> {
        self.ask(Ask::Start(id.into())).map(drop)
    }

    /// Signals that process, or with `all` each of the container's.
    pub fn signal(self, id: &str, signal: i32, all: bool) -> Result<()> {
        self.ask(Ask::Signal { id: id.into(), signal, all }).map(drop)
    }

    /// Gives what the guest says that the container takes.
    pub fn tend(self, id: &str, care: ContainerOp) -> Result<Usage> {
        let Answer::Tended(usage) = self.ask(Ask::Tend(id.into(), care))? else {
            bail!(UNEXPECTED)
        };
        Ok(usage)
    }

    /// Ends a pod's VM, unless it has a container.
    pub fn vacate(self) -> Result<()> {
        self.ask(Ask::Vacate)?;
        ensure!(self.ends_within(2 * WIND_UP), "the pod's VM has not ended");
        Ok(())
    }

    pub(super) fn ask(&self, ask: Ask) -> Result<Answer> {
        frame::write(&self.socket, &Call::Pod(ask)).context("cannot reach the pod's supervisor")?;
        hear(&self.socket)
    }

    /// Returns when the supervisor, and so the sandbox, has ended.
    pub fn stop(self, grace: Duration) -> Result<()> {
        self.end(&Call::Stop(grace), grace)
    }

    /// Returns when the supervisor says that it is done, or to terminate, when that has ended.
    pub fn contain(self, action: Containment) -> Result<()> {
        if action == Containment::Terminate {
            return self.end(&Call::Contain(action), Duration::ZERO);
        }
        frame::write(&self.socket, &Call::Contain(action))?;
        self.socket.set_read_timeout(Some(WIND_UP))?;
        let answer = frame::read(&self.socket);
        ensure!(
            matches!(answer, Ok(Some(Answer::Contained)))
                || self.ends_within(Duration::from_secs(1)),
            "its supervisor does not answer: `terminate` needs no answer"
        );
        Ok(())
    }

    fn end(self, call: &Call, grace: Duration) -> Result<()> {
        let pid = rustix::net::sockopt::socket_peercred(&self.socket).map(|peer| peer.pid);
        let supervisor = pid.and_then(|pid| rustix::process::pidfd_open(pid, PidfdFlags::empty()));
        // If it cannot be told, it is ending already.
        let _ = frame::write(&self.socket, call);
        if !self.ends_within(grace + WIND_UP) {
            let kill = |pidfd: OwnedFd| rustix::process::pidfd_send_signal(pidfd, Signal::KILL);
            supervisor
                .and_then(kill)
                .context("its supervisor neither answers nor can be killed")?;
            ensure!(self.ends_within(WIND_UP), "its supervisor has been killed, and has not ended");
        }
        Ok(())
    }

    fn ends_within(&self, limit: Duration) -> bool {
        let start = Instant::now();
        while is_running(&self.directory) && start.elapsed() < limit {
            thread::sleep(Duration::from_millis(5));
        }
        !is_running(&self.directory)
    }

    fn copy(
        self,
        outward: Option<&Outward>,
        host_path: &Path,
        guest_path: &OsStr,
        name: Option<&OsStr>,
        transfer: impl FnOnce(
            &UnixStream,
            Option<(Fenced, Vec<UnixStream>)>,
            &mut Totals,
        ) -> io::Result<()>,
    ) -> Result<Totals> {
        let host_path = std::path::absolute(host_path)?.to_string_lossy().into();
        let guest_path = guest_path.into();
        let name = name.map(Into::into);
        let outward = outward.cloned();
        frame::write(&self.socket, &Call::Copy(Transfer { outward, host_path, guest_path, name }))?;
        let (fenced, answer) = match hear(&self.socket)? {
            Answer::Fenced(fenced) => (Some(fenced), hear(&self.socket)?),
            answer => (None, answer),
        };
        let Answer::Streams(count @ 1..) = answer else { bail!("the sandbox has ended") };
        let mut streams = self.streams(count)?;
        let mut totals = Totals::default();
        let guest = streams.remove(0);
        // Ending the stream has either side remove the file that it is half way through.
        let handle = guest.try_clone()?;
        signals::watch(&[], move |wish| {
            wish.ends(false).is_none() || handle.shutdown(Shutdown::Both).is_ok()
        })?;
        let result = transfer(&guest, fenced.map(|own| (own, streams)), &mut totals);
        let _ = guest.shutdown(Shutdown::Both);
        // The copy stands even if the sandbox has ended since.
        let remark = Remark::Copied { totals, complete: result.is_ok() };
        let _ = frame::write(&self.socket, &remark).map(|()| hear(&self.socket));
        Ok(result.map(|()| totals)?)
    }

    pub(super) fn streams(&self, count: usize) -> Result<Vec<UnixStream>> {
        let next = |_| Ok(handoff::accept(&self.socket)?.context("the sandbox has ended")?.1);
        (0..count).map(next).collect()
    }
}

pub(super) fn hear(socket: &UnixStream) -> Result<Answer> {
    match frame::read(socket) {
        Ok(Some(Answer::Refused(reason))) => bail!(reason),
        Ok(Some(answer)) => Ok(answer),
        Ok(None) | Err(_) => bail!("the sandbox has ended (`casemate ps --all` says how)"),
    }
}

fn hear_noting(socket: &UnixStream, note: fn(&str)) -> Result<Answer> {
    loop {
        match hear(socket)? {
            Answer::Note(text) => note(&text),
            answer => return Ok(answer),
        }
    }
}

fn wisher(steps: &Sender<Step>) -> impl Fn(Wish) + Send + 'static {
    let steps = steps.clone();
    move |wish| drop(steps.send(Step::Wished(wish)))
}

pub(super) fn ending(answer: Answer) -> Result<Ending> {
    let Answer::Ended(ending) = answer else { bail!(UNEXPECTED) };
    Ok(ending)
}

fn relay(from: UnixStream, to: impl AsFd + Send + 'static, steps: &Sender<Step>) -> io::Result<()> {
    let (steps, deliver) = (steps.clone(), wisher(steps));
    let copy = move || {
        stream::copy_output(from, to, |_| (), deliver).context("cannot write the command's output")
    };
    thread::Builder::new().spawn(move || steps.send(Step::Relayed(copy())).is_ok()).map(drop)
}

/// The last part of a path, if it is a name. `Path::file_name` would skip a last `.`, which
/// stands for a directory's contents.
fn own_name(path: &OsStr) -> Option<&OsStr> {
    let last = path.as_bytes().rsplit(|byte| *byte == b'/').find(|part| !part.is_empty())?;
    (!matches!(last, b"." | b"..")).then(|| OsStr::from_bytes(last))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_source_has_a_name_unless_it_ends_in_dots() {
        let name =
            |path: &'static str| super::own_name(path.as_ref()).and_then(|name| name.to_str());
        assert_eq!(
            ["a/b", "b/", "a/.", "a/..", "/"].map(name),
            [Some("b"), Some("b"), None, None, None]
        );
    }
}
