//! One sandbox, from its record's first event to its seal.

mod flush;
mod start;

use std::cell::Cell;
use std::fs;
use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, SyncSender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Error, Result, anyhow, bail};
use casemate_images::Cache;
use casemate_jailer::{Cgroup, Limits};
use casemate_protocol::broker::Signer;
use casemate_protocol::control::{Attach, Command, ContainerId, Exit, Notice, Output};
use casemate_protocol::control::{ProcessId, Request, Stream};
use casemate_protocol::evidence::Sent;
use casemate_protocol::permit::Grant;
use casemate_protocol::{STREAM_PORT, VERSION, frame, handoff};
use casemate_record::{Containment, Event, KillReason, Outcome};

use crate::canaries::Canaries;
use crate::capture::{Capture, Tap};
use crate::clock::{Clock, Now};
use crate::control::{Call, Heard};
use crate::delivery::Delivery;
use crate::engine::{Boot, DRIVER_DISK, ROOT_DISK, SCRATCH_DISK};
use crate::failure::{diagnose, last_words};
use crate::gpus::{Gpus, Means};
use crate::jails::{Jails, Launch};
use crate::monitor::Monitor;
use crate::policy::{Step, Steward};
use crate::recorder::Recorder;
use crate::refusals::Explained;
use crate::secrets::Secrets;
use crate::shares::Shares;
use crate::signals::Wish;
use crate::{Spec, broker, printable};
use casemate_state::{Home, RunDirectory};

/// How long an event may go unsigned, and an assumption unchecked.
pub(crate) const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(1);
pub(crate) const OUT_OF_TURN: &str = "the guest broke the protocol: it spoke out of turn";
/// How long servers and clients have to take what was sent to them before the last command ended.
pub(crate) const FLUSH_LIMIT: Duration = Duration::from_secs(30);
/// When one process dies the others follow. This is how long the first cause has to show itself.
const DIAGNOSIS: Duration = Duration::from_secs(2);
/// The most happenings that wait for the supervisor. Past it the guest waits.
const INBOX_LIMIT: usize = 64;

/// Something for whoever drives the sandbox to act on.
#[derive(Debug)]
pub enum Happening {
    /// The guest said this.
    Guest(Notice),
    /// The supervisor got a signal.
    Signal(Wish),
    /// The client of the control socket with this number said something.
    Client(u32, Heard),
    /// One of a process's output streams has been passed on in full.
    Drained,
    /// The guest was refused something, which these words explain.
    Refusal(String),
    /// The canary from this place in the policy was touched, and calls for this.
    Alarm(Containment, String),
    /// The files of a template have been written, or that has failed.
    Saved(Result<()>),
}

pub(crate) enum Message {
    Happened(Happening),
    Policy(Step),
    /// The sandbox cannot go on.
    Broke(Error),
    /// Nor after this, but it is likely to be the echo of another failure.
    Echo(Error),
    /// The guest powered off, reset or panicked.
    Stopped,
}

/// A sandbox. The thread that launches it must outlive it.
pub struct Sandbox {
    pub(crate) spec: Spec,
    supplies: broker::Supplies,
    pub(crate) secrets: Secrets,
    pub(crate) shares: Shares,
    pub(crate) boot: Boot,
    pub(crate) signer: Signer,
    pub(crate) home: Home,
    pub(crate) cache: Cache,
    pub(crate) note: fn(&str),
    pub(crate) canaries: Canaries,
    /// If the run keeps its evidence.
    capture: Option<Capture>,
    /// The right to use credentials and to change shares.
    pub(crate) grant: Grant,
    pub(crate) contained: Option<Containment>,
    /// The name of the first policy's blob.
    policy: String,
    /// From the launch until the jails have ended.
    pub(crate) monitor: Option<Monitor>,
    /// From the launch.
    pub(crate) steward: Option<Steward>,
    pub(crate) delivery: Option<Delivery>,
    /// Time for which the guest has been paused, and that its other deadlines have yet to be moved by.
    pub(crate) paused: Duration,
    /// How many signals and kills the guest has been sent.
    pub(crate) signals: Cell<u64>,
    /// Whether the guest has been given a share that it may write.
    pub(crate) has_writable_share: Cell<bool>,
    /// What the checks at its end found.
    last_checks: Result<()>,
    pub(crate) jails: Jails,
    /// The cgroup and its usual limits, if the host gives one.
    pub(crate) cgroup: Option<(Arc<Cgroup>, Limits)>,
    /// After the jails, so that the leases outlast the VMM.
    pub(crate) gpus: Gpus,
    pub(crate) directory: RunDirectory,
    pub(crate) recorder: Recorder,
    inbox: Receiver<Message>,
    pub(crate) messages: SyncSender<Message>,
    link: Option<Link>,
    console: Option<JoinHandle<Vec<u8>>>,
    /// The console's last lines, once the guest has been stopped for a failure of its own.
    last_words: String,
    /// Set from the launch until the guest's first message.
    pub(crate) boot_deadline: Option<Instant>,
    next_checkpoint: Instant,
    /// From when the guest is up.
    clock: Option<Clock>,
}

struct Link {
    requests: Sender<Request>,
    dialer: OwnedFd,
    /// In a pod, the channel by which the broker gets listeners.
    listeners: Option<OwnedFd>,
    snapshots: UnixStream,
}

impl Sandbox {
    /// Waits for the next happening, or returns `None` at the deadline. The first from the guest
    /// is its `Hello`. After an error the sandbox can only be ended.
    pub fn next(&mut self, deadline: Option<Instant>) -> Result<Option<Happening>> {
        loop {
            let now = Instant::now();
            if now >= self.next_checkpoint {
                self.watch()?;
                self.next_checkpoint = now + CHECKPOINT_INTERVAL;
            }
            if self.clock.as_mut().is_some_and(|clock| clock.is_due(Now::read())) {
                self.send(Request::ReadClock)?;
            }
            if deadline.is_some_and(|deadline| now >= deadline) {
                return Ok(None);
            }
            if self.boot_deadline.is_some_and(|deadline| now >= deadline) {
                let limit = self.spec.boot_timeout;
                return Err(self.blame_guest(&format!(
                    "did not come up within {limit:?} (see --boot-timeout)"
                )));
            }
            let wake = [deadline, self.boot_deadline]
                .into_iter()
                .flatten()
                .fold(self.next_checkpoint, Instant::min);
            match self.inbox.recv_timeout(wake - now) {
                Ok(Message::Happened(Happening::Guest(_))) if self.is_isolated() => {}
                Ok(Message::Happened(Happening::Guest(Notice::Clock(time)))) => {
                    self.set_right(time)?
                }
                Ok(Message::Happened(Happening::Guest(notice))) => {
                    return self.hear(notice).map(Some);
                }
                Ok(Message::Happened(Happening::Client(
                    _,
                    Heard::Call(caller, Call::Policy { file, accept_wider }),
                ))) => self.propose(caller, file, accept_wider),
                Ok(Message::Policy(step)) => self.on_step(step)?,
                Ok(Message::Happened(happening)) => return Ok(Some(happening)),
                Ok(Message::Broke(error)) => return Err(error),
                Ok(Message::Echo(error)) => return Err(self.first_cause(error)),
                Ok(Message::Stopped) => return Err(self.stopped()),
                Err(_) => {}
            }
        }
    }

    /// Asks for a container on the sandbox's image.
    pub fn create_container(&self, container: ContainerId) -> Result<()> {
        self.send(Request::CreateContainer { container, disk: ROOT_DISK.into() })
    }

    /// Asks for the end of a container and all that runs in it.
    pub fn remove_container(&self, container: ContainerId) -> Result<()> {
        self.send(Request::RemoveContainer(container))
    }

    /// Records a process, and asks for it.
    pub fn spawn(
        &self,
        process: ProcessId,
        container: ContainerId,
        command: Command,
    ) -> Result<()> {
        let args = command.args.iter().flat_map(|arg| arg.as_bytes().iter().chain(&[0]));
        let brief = |text: &str| text.chars().take(4096).collect();
        self.recorder.record(&Event::ProcessStart {
            process: process.0,
            container: container.0,
            args: self.recorder.blob(&args.copied().collect::<Vec<_>>())?,
            command: shown(&command),
            user: brief(&command.user),
            workdir: brief(&command.workdir.to_string_lossy()),
            terminal: matches!(command.output, Output::Terminal(_)),
        })?;
        self.send(Request::Spawn { process, container, command })
    }

    /// Records a signal, and sends it.
    pub(crate) fn signal(&self, process: ProcessId, signal: i32, group: bool) -> Result<()> {
        self.recorder.record(&Event::ProcessSignal { process: process.0, signal })?;
        self.signals.update(|count| count + 1);
        self.send(Request::Signal { process, signal, group })
    }

    /// Connects to one of a started process's streams, or starts a copy.
    pub fn attach(&self, attach: &Attach) -> Result<UnixStream> {
        let (ours, theirs) = UnixStream::pair()?;
        frame::write(&ours, attach)?;
        self.dial(&theirs).map(|()| ours)
    }

    /// Each of a command's streams, with what keeps it if anything does.
    pub(crate) fn streams(
        &self,
        process: ProcessId,
        command: &Command,
    ) -> Vec<(Stream, Option<Tap>)> {
        let tap = |stream| self.capture.as_ref()?.tap(process, stream);
        command.streams().into_iter().map(|stream| (stream, tap(stream))).collect()
    }

    /// Joins a stream to the guest's init, which expects it to start with an [`Attach`].
    pub(crate) fn dial(&self, stream: &UnixStream) -> Result<()> {
        handoff::send(&self.link()?.dialer, STREAM_PORT, stream).context("cannot reach the guest")
    }

    /// Has the broker of a pod take connections for this port of the guest.
    pub(crate) fn hand_over(&self, listener: &TcpListener, port: u16) -> Result<()> {
        let channel = self.link()?.listeners.as_ref().context("it is no pod")?;
        handoff::send(channel, port.into(), listener).context("the guest takes no connections")
    }

    /// For another thread, the ways to ask the VMM for a snapshot and to talk to the guest.
    pub(crate) fn camera(&self) -> Result<(UnixStream, Sender<Request>)> {
        Ok((self.link()?.snapshots.try_clone()?, self.link()?.requests.clone()))
    }

    /// Starts a jail, whose failure is then the sandbox's.
    pub(crate) fn start(&mut self, launch: Launch) -> Result<()> {
        let messages = self.messages.clone();
        let runs_guest = self.spec.engine.role();
        let on_death = move |death| {
            if let Some(message) = diagnose(&death, runs_guest) {
                let _ = messages.send(message);
            }
        };
        self.jails.start(launch, &self.recorder, on_death)
    }

    /// Records what a jail sends on `events`. It may serve a share, which may be a canary's file.
    pub(crate) fn record_from<M: frame::Message>(
        &self,
        events: UnixStream,
        (share, canary): (Option<u32>, Option<usize>),
        into_event: impl Fn(M) -> Event + Send + 'static,
    ) -> Result<()> {
        let recorder = self.recorder.clone();
        let messages = self.messages.clone();
        let note = self.note;
        let canaries = self.canaries.clone();
        let capture = self.capture.clone();
        thread::Builder::new().spawn(move || {
            let observe = |event: &Event| {
                if let Some((action, by)) = canaries.alarm(event) {
                    let _ = messages.send(Message::Happened(Happening::Alarm(action, by)));
                }
                Canaries::opening(event, canary)
            };
            let into_event = |sent| match sent {
                Sent::Event(message) => Ok(into_event(message)),
                Sent::Evidence(evidence) => {
                    capture.as_ref().context("a jail sent material unasked")?.admit(evidence, share)
                }
            };
            let mut explained = Explained::default();
            let explain = |text: String| {
                // In a flood, or once the sandbox is ending, it is only recorded.
                let _ = messages.try_send(Message::Happened(Happening::Refusal(text.clone())));
                explained.tell(&text, note);
            };
            let served = recorder.serve(&events, into_event, observe, explain);
            served.or_else(|error| messages.send(Message::Broke(error)).or(Err(())))
        })?;
        Ok(())
    }

    /// Ends every process, resets the devices, and seals the record. It says `outcome`, unless `result`
    /// or a reset is a failure.
    pub fn end<T>(&mut self, result: Result<T>, outcome: Outcome) -> Result<T> {
        self.halt();
        let checks = std::mem::replace(&mut self.last_checks, Ok(()));
        let result = result.and_then(|value| checks.map(|()| value));
        let kept = self.capture.take().map_or(Ok(()), |capture| capture.finish(self.note));
        let result = result.and_then(|value| kept.map(|()| value));
        let means = Means { cache: &self.cache, jails: &self.jails, recorder: &self.recorder };
        let result = match (result, self.gpus.give_back(&means)) {
            (Err(error), Err(also)) => {
                (self.note)(&format!("{also:#}"));
                Err(error)
            }
            (result, reset) => reset.and(result),
        };
        let (outcome, reason) = result
            .as_ref()
            .map_or_else(|error| (Outcome::Failed, reason(error)), |_| (outcome, None));
        let sealed = self.recorder.seal(&Event::RunEnd { outcome, reason });
        if let (Some(delivery), Ok(signed)) = (self.delivery.take(), &sealed)
            && let Err(error) = delivery.finish(*signed)
            && result.is_ok()
        {
            let fix = format!("Run: casemate deliver {} --policy FILE", self.directory.id);
            (self.note)(&format!("the collector lacks the end of the record: {error:#}. {fix}"));
        }
        result.and_then(|value| sealed.map(|_| value))
    }

    /// Records why a process and all that it started are to be killed, and asks for that.
    pub(crate) fn kill(&self, process: ProcessId, reason: KillReason) -> Result<()> {
        self.record(&Event::ProcessKill { process: process.0, reason })?;
        self.signals.update(|count| count + 1);
        self.send(Request::Kill(process))
    }

    pub(crate) fn record_exit(&self, process: ProcessId, exit: Exit) -> Result<()> {
        let Exit { status: exit_code, out_of_memory } = exit;
        self.record(&Event::ProcessExit { process: process.0, exit_code, out_of_memory })
    }

    pub(crate) fn record(&self, event: &Event) -> Result<()> {
        self.recorder.record(event)
    }

    /// If the connection has gone, [`Self::next`] says why.
    pub(crate) fn send(&self, request: Request) -> Result<()> {
        let _ = self.link()?.requests.send(request);
        Ok(())
    }

    fn link(&self) -> Result<&Link> {
        self.link.as_ref().context("the sandbox has not been launched")
    }

    fn hear(&mut self, notice: Notice) -> Result<Happening> {
        match (&notice, self.boot_deadline.take()) {
            (Notice::Hello { version: VERSION }, Some(_)) => {
                self.recorder.record(&Event::GuestReady)?;
                self.first_watch()?;
                self.send(self.welcome()?)?;
                self.clock = Some(Clock::new(Now::read()));
            }
            (Notice::Failed(reason), _) => {
                bail!("the guest cannot go on\nIt reports: {}", printable(reason))
            }
            (Notice::Hello { .. }, _) | (_, Some(_)) => {
                bail!("the guest broke the protocol: it greeted wrongly")
            }
            _ => {}
        }
        Ok(Happening::Guest(notice))
    }

    /// The first request.
    fn welcome(&self) -> Result<Request> {
        let hostname = self.directory.id.clone();
        let now = SystemTime::now();
        let ingress = !self.spec.published.is_empty() || self.spec.network.is_some();
        if self.spec.template.is_some() {
            let mut seed = [0; 32];
            getrandom::fill(&mut seed).map_err(std::io::Error::other)?;
            return Ok(Request::Resume { hostname, now, seed, ingress });
        }
        let driver = self.boot.driver.as_ref().map(|_| DRIVER_DISK.into());
        Ok(Request::Configure { hostname, now, scratch: SCRATCH_DISK.into(), driver, ingress })
    }

    fn set_right(&mut self, guest_time: i64) -> Result<()> {
        let clock = self.clock.as_mut().filter(|clock| clock.is_waiting());
        let clock = clock.context(OUT_OF_TURN)?;
        clock
            .correct(guest_time, Now::read())
            .map_or(Ok(()), |by| self.send(Request::ShiftClock(by)))
    }

    fn first_cause(&mut self, echo: Error) -> Error {
        // The guest may be running still, and may have brought this on to gain time.
        let _ = self.grant.revoke();
        let deadline = Instant::now() + DIAGNOSIS;
        while let Some(left) = deadline.checked_duration_since(Instant::now()) {
            match self.inbox.recv_timeout(left) {
                Ok(Message::Broke(error)) => return error,
                Ok(Message::Stopped) => return self.stopped(),
                Ok(Message::Happened(Happening::Alarm(action, by))) => {
                    return self.contain(action, by).err().unwrap_or(echo);
                }
                Ok(Message::Happened(Happening::Client(_, Heard::Call(_, Call::Contain(_))))) => {
                    break;
                }
                _ => {}
            }
        }
        echo
    }

    fn stopped(&mut self) -> Error {
        self.blame_guest(match self.boot_deadline {
            Some(_) => "stopped before it came up",
            None => "stopped while its command was running",
        })
    }

    fn blame_guest(&mut self, what: &str) -> Error {
        self.halt();
        anyhow!("the guest {what}{}", self.last_words)
    }

    fn halt(&mut self) {
        if let Err(error) = self.last_watch() {
            self.last_checks = Err(error);
        }
        if let Some(console) = self.console.take().and_then(|tail| tail.join().ok()) {
            self.last_words = last_words(&console);
            // It is a convenience, and no part of the record.
            let _ = fs::write(self.directory.path.join(casemate_state::CONSOLE_FILE), console);
        }
    }
}

/// Later lines are the guest's own words, which have no place in an observed event.
pub(crate) fn reason(error: &Error) -> Option<String> {
    format!("{error:#}").lines().next().map(String::from)
}

/// The start of a command line, for people.
pub(crate) fn shown(command: &Command) -> String {
    let words: Vec<_> = command.args.iter().map(|arg| arg.to_string_lossy()).collect();
    words.join(" ").chars().take(200).collect()
}
