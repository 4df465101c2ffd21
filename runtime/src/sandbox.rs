//! One sandbox, from its record's first event to its seal.

use std::fs;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, Receiver, Sender, SyncSender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use casemate_evidence::{Containment, Event, Log, Outcome, Oversight};
use casemate_images::Cache;
use casemate_protocol::control::{Attach, Command, ContainerId, Exit, Notice, Output};
use casemate_protocol::control::{ProcessId, Request};
use casemate_protocol::permit::Grant;
use casemate_protocol::{
    CONTROL_PORT, EGRESS_PORT, STRAY_PORT, STREAM_PORT, VERSION, frame, handoff,
};

use crate::canaries::Canaries;
use crate::clock::{Clock, Now};
use crate::control::{Call, Heard};
use crate::delivery::{self, Delivery};
use crate::engine::{Boot, DRIVER_DISK, Engine, ROOT_DISK, SCRATCH_DISK, Wiring};
use crate::failure::{diagnose, last_words};
use crate::gpus::{Gpus, Means};
use crate::home::{Home, RunFolder};
use crate::jails::{self, Jails, Launch};
use crate::monitor::Monitor;
use crate::recorder::Recorder;
use crate::secrets::Secrets;
use crate::shares::Shares;
use crate::signals::Wish;
use crate::{Spec, assure, broker, guest, listing, printable, programs, scratch};

/// How long an event may go unsigned, and an assumption unchecked.
pub(crate) const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(1);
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
    /// The canary from this place in the policy was touched, and calls for this.
    Alarm(Containment, String),
}

pub(crate) enum Message {
    Happened(Happening),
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
    boot: Boot,
    pub(crate) cache: Cache,
    pub(crate) note: fn(&str),
    pub(crate) canaries: Canaries,
    /// The right to use credentials and to change shares.
    pub(crate) grant: Grant,
    pub(crate) contained: Option<Containment>,
    /// The name of the policy's blob.
    policy: String,
    /// From the launch until the jails have ended.
    pub(crate) monitor: Option<Monitor>,
    pub(crate) delivery: Option<Delivery>,
    /// Time for which the guest has been paused, and that its other deadlines have yet to be moved by.
    pub(crate) paused: Duration,
    /// What the checks at its end found.
    last_checks: Result<()>,
    pub(crate) jails: Jails,
    /// After the jails, so that the leases outlast the VMM.
    pub(crate) gpus: Gpus,
    pub(crate) folder: RunFolder,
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
}

impl Sandbox {
    /// Leases its devices and has them scrubbed, gets the guest's files, which may take a download, and
    /// starts the record. Nothing of its own runs yet.
    pub fn create(home: &Home, mut spec: Spec) -> Result<Self> {
        ensure!(
            spec.gpus.wants.is_empty() || spec.engine == Engine::Kvm,
            "the emulated engine cannot pass a device through. Run: casemate doctor"
        );
        let id = Home::new_id()?;
        let gpus = Gpus::lease(&spec.gpus, &id, false)?;
        spec.driver = spec.driver.or_else(|| gpus.driver());
        let gpus = gpus.scrub(home, &spec)?;
        Self::create_with(home, spec, id, gpus)
    }

    /// With devices that are leased already.
    pub(crate) fn create_with(home: &Home, mut spec: Spec, id: String, gpus: Gpus) -> Result<Self> {
        let (cache, listeners) = (home.cache(), spec.listen()?);
        let supplies = broker::Supplies::gather(&spec.policy, &spec.policy_folder, listeners)?;
        let secrets = Secrets::read(&spec.policy, &spec.policy_folder)?;
        let shares = Shares::find(home, &spec)?;
        let canaries = Canaries::new(&spec.policy)?;
        let collector = spec.policy.collector();
        let courier =
            collector.map(|own| delivery::courier(own, &spec.policy_folder)).transpose()?;
        let kernel = cache.guest_kernel(spec.kernel.as_deref())?;
        let driver = spec.driver.as_deref().filter(|name| *name != "none");
        let driver = driver.map(|name| cache.driver(name, &kernel)).transpose()?;
        let initramfs = cache.initramfs(&kernel, programs::INIT.id, programs::INIT.bytes)?;
        let (cpus, memory_mib, root) = (spec.cpus, spec.memory_mib, spec.image.disk.clone());
        let boot = Boot { cpus, memory_mib, kernel: kernel.image, initramfs, root, driver };

        let (jails, key) = (Jails::new()?, home.signing_key()?);
        let folder = home.create_run(id, spec.name.as_deref())?;
        let log = Log::create(&folder.path, &folder.id, key).context("cannot start the record")?;
        let recorder = Recorder::new(log);
        let policy = recorder.blob(&serde_json::to_vec(&spec.policy)?)?;
        recorder.record(&Event::RunStart {
            run: folder.id.clone(),
            name: spec.name.clone(),
            casemate: env!("CARGO_PKG_VERSION"),
            engine: spec.engine.name(),
            cpus,
            memory_mib,
            kernel: boot.kernel.digest.clone(),
            initramfs: boot.initramfs.digest.clone(),
            image: boot.root.digest.clone(),
            image_reference: spec.image.reference.clone(),
            image_manifest: spec.image.digest.clone(),
            driver: boot.driver.as_ref().map(|layer| layer.digest.clone()),
            disk_mib: spec.disk_mib,
            published: spec.published.clone(),
            policy: policy.clone(),
            witness: collector.map(|own| own.key.trim().into()),
        })?;
        recorder.oversee(Oversight::Host(assure::here().context("cannot read /proc")?))?;
        let deliver = |(courier, own): (_, &casemate_policy::Collector)| {
            Delivery::start(courier, own.max_lag, folder.path.clone(), folder.id.clone())
        };
        let delivery = courier.zip(collector).map(deliver).transpose()?;
        let (messages, inbox) = mpsc::sync_channel(INBOX_LIMIT);
        Ok(Self {
            spec,
            supplies,
            secrets,
            shares,
            boot,
            cache,
            note: home.note,
            canaries,
            grant: Grant::new()?,
            contained: None,
            policy,
            monitor: None,
            delivery,
            paused: Duration::ZERO,
            last_checks: Ok(()),
            jails,
            gpus,
            folder,
            recorder,
            inbox,
            messages,
            link: None,
            console: None,
            last_words: String::new(),
            boot_deadline: None,
            next_checkpoint: Instant::now() + CHECKPOINT_INTERVAL,
            clock: None,
        })
    }

    /// Starts the jails. Requests can be made once the guest has said `Hello`.
    pub fn launch(&mut self) -> Result<()> {
        self.gpus.take(&Means {
            cache: &self.cache,
            jails: &self.jails,
            recorder: &self.recorder,
        })?;
        self.canaries.plant(&self.recorder, &self.folder.path, &mut self.shares)?;
        let (control, egress, dialer) =
            (handoff::channel()?, handoff::channel()?, handoff::channel()?);
        let (console, events) = (io::pipe()?, UnixStream::pair()?);
        let listeners = vec![
            (CONTROL_PORT, control.1),
            (STRAY_PORT, egress.1.try_clone()?),
            (EGRESS_PORT, egress.1),
        ];
        self.jails.add_crossing(&egress.0)?;
        let scratch = scratch::create(&self.folder.path, self.spec.disk_mib)?;
        let wiring = Wiring { console: console.1.into(), listeners, dialer: dialer.1, scratch };
        self.console = Some(jails::tail(console.0)?);
        self.boot_deadline = Instant::now().checked_add(self.spec.boot_timeout);

        // The guest boots while the broker starts.
        let mut launches =
            self.spec.engine.launches(&self.cache, &self.boot, wiring, &self.gpus, &self.folder)?;
        let (supplies, renewals) = (std::mem::take(&mut self.supplies), UnixStream::pair()?);
        let (questions, attestations) = UnixStream::pair()?;
        let (terms, policy) = (self.spec.policy.monitor(), self.policy.clone());
        self.monitor = Some(Monitor::new(terms, self.recorder.clone(), policy, questions)?);
        let permit = self.grant.permit()?;
        let wiring = broker::Wiring {
            guest: egress.0,
            recorder: events.1,
            renewals: renewals.1,
            attestations,
            permit,
        };
        launches.push(supplies.launch(
            &self.cache,
            &self.spec.policy,
            (self.secrets.loans(), self.canaries.tokens()),
            wiring,
        )?);
        launches.into_iter().try_for_each(|launch| self.start(launch))?;

        self.record_from(events.0, None, Event::Crossing)?;
        let (secrets, note) = (self.secrets.clone(), self.note);
        thread::Builder::new().spawn(move || secrets.renew(&renewals.0, note))?;
        let messages = self.messages.clone();
        let requests = guest::connect(control.0, move |heard| {
            let message = match heard {
                Ok(Some(notice)) => Message::Happened(Happening::Guest(notice)),
                Ok(None) => Message::Echo(anyhow!("the guest closed its control connection")),
                Err(error) => Message::Broke(anyhow!(
                    "the guest broke the protocol\n{}",
                    printable(&error.to_string())
                )),
            };
            messages.send(message).is_ok()
        })?;
        self.link = Some(Link { requests, dialer: dialer.0 });
        Ok(())
    }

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
    pub fn signal(&self, process: ProcessId, signal: i32, group: bool) -> Result<()> {
        self.recorder.record(&Event::ProcessSignal { process: process.0, signal })?;
        self.send(Request::Signal { process, signal, group })
    }

    /// Connects to one of a started process's streams, or starts a copy.
    pub fn attach(&self, attach: &Attach) -> Result<UnixStream> {
        let (ours, theirs) = UnixStream::pair()?;
        frame::write(&ours, attach)?;
        self.dial(&theirs).map(|()| ours)
    }

    /// Joins a stream to the guest's init, which expects it to start with an [`Attach`].
    pub(crate) fn dial(&self, stream: &UnixStream) -> Result<()> {
        handoff::send(&self.link()?.dialer, STREAM_PORT, stream).context("cannot reach the guest")
    }

    /// Starts a jail, whose failure is then the sandbox's.
    pub(crate) fn start(&mut self, launch: Launch) -> Result<()> {
        let (messages, runs_guest) = (self.messages.clone(), self.spec.engine.role());
        let on_death = move |death| {
            if let Some(message) = diagnose(&death, runs_guest) {
                let _ = messages.send(message);
            }
        };
        self.jails.start(launch, &self.recorder, on_death)
    }

    /// Records what a jail sends on `events`. `canary` is the one whose file it serves.
    pub(crate) fn record_from<M: frame::Message>(
        &self,
        events: UnixStream,
        canary: Option<usize>,
        into_event: impl Fn(M) -> Event + Send + 'static,
    ) -> Result<()> {
        let (recorder, messages, note) = (self.recorder.clone(), self.messages.clone(), self.note);
        let canaries = self.canaries.clone();
        thread::Builder::new().spawn(move || {
            let observe = |event: &Event| {
                if let Some((action, by)) = canaries.alarm(event) {
                    let _ = messages.send(Message::Happened(Happening::Alarm(action, by)));
                }
                Canaries::opening(event, canary)
            };
            let served = recorder.serve(&events, into_event, observe, note);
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
            let mend = format!("Run: casemate deliver {} --policy FILE", self.folder.id);
            (self.note)(&format!("the collector lacks the end of the record: {error:#}. {mend}"));
        }
        result.and_then(|value| sealed.map(|_| value))
    }

    /// Records why a process and all that it started are to be killed, and asks for that.
    pub(crate) fn kill(&self, process: ProcessId, reason: &'static str) -> Result<()> {
        self.record(&Event::ProcessKill { process: process.0, reason })?;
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
                self.send(Request::Configure {
                    hostname: self.folder.id.clone(),
                    now: SystemTime::now(),
                    scratch: SCRATCH_DISK.into(),
                    driver: self.boot.driver.as_ref().map(|_| DRIVER_DISK.into()),
                    ingress: !self.spec.published.is_empty(),
                })?;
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

    fn set_right(&mut self, guest_time: i64) -> Result<()> {
        let clock = self.clock.as_mut().filter(|clock| clock.is_waiting());
        let clock = clock.context("the guest broke the protocol: it spoke out of turn")?;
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
            let _ = fs::write(self.folder.path.join(listing::CONSOLE), console);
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
