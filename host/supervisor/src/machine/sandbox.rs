//! The sandbox's own states, and what each input does in them.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use anyhow::anyhow;
use casemate_control::signals::SignalAction;
use casemate_control::{BundleSpec, Call, ExitStatus, Request, Response, Timeout, Update};
use casemate_protocol::VERSION;
use casemate_protocol::bundle::ContainerOp;
use casemate_protocol::control::{self as guest, Command, Notice};
use casemate_record::{Containment, Event, Outcome};
use casemate_state::printable;
use signal_hook::consts::SIGKILL;

use super::container::{self, Root};
use super::containers::{Containers, NOT_RUNNING};
use super::outbox::{Awaited, Outbox};
use super::processes::MAIN;
use super::snapshot::Snapshot;
use super::types::{ClientId, Effect, Failure, Input, ServedShare};
use crate::notes::NoteFilter;

const ISOLATED: &str = "the sandbox is isolated";
const ENDING: &str = "the sandbox is ending";
/// How long servers and clients have to take what was sent to them before the last command ended.
const DRAIN_LIMIT: Duration = Duration::from_secs(30);
/// In a forced stop a hostile guest gains this long with its shares, and no time on the network.
const WRITEBACK_LIMIT: Duration = Duration::from_secs(10);
/// How long a guest has to kill the only container that it has, before it is ended itself.
const KILL_LIMIT: Duration = Duration::from_secs(3);
/// When one process dies the others follow. This is how long the first cause has to show itself.
const DIAGNOSIS_LIMIT: Duration = Duration::from_secs(2);

/// What the machine needs to know of a sandbox.
pub struct Config {
    /// The run's id.
    pub id: String,
    /// What the image gives each command, if there is an image.
    pub image: Option<Command>,
    /// The command of `casemate run`.
    pub main: Option<Command>,
    pub stop_signal: i32,
    /// Whether that command starts with no client.
    pub detach: bool,
    /// Whether the sandbox is for one container, and ends with that.
    pub is_single: bool,
    pub is_clone: bool,
    pub timeout: Option<Duration>,
    pub boot_timeout: Duration,
}

enum State {
    /// The guest is booting.
    Starting,
    Running,
    /// Isolated and frozen, until it is told to end.
    Paused,
    /// Its only container has ended. Servers and clients are taking what was sent to them.
    Draining(ExitStatus),
    /// It is being ended under its containers. The guest writes their mapped pages to the shares, and
    /// then sends these notices.
    Stopping(ExitStatus, Vec<Notice>, Instant),
    /// It has broken, and waits this long to hear of a better reason than this one.
    Failing(anyhow::Error, Instant),
    Stopped(Option<Result<ExitStatus, Failure>>),
}

pub struct Machine {
    config: Config,
    state: State,
    containment: Option<Containment>,
    /// When `--timeout` passes.
    timeout: Option<Instant>,
    /// When `stop` has waited long enough.
    stop: Option<Instant>,
    /// Whether the guest has answered the flush that follows its last container.
    is_flushed: bool,
    containers: Containers,
    snapshot: Snapshot,
    clients: Clients,
    out: Outbox,
}

#[derive(Default)]
struct Clients {
    /// Their calls cannot be served yet.
    queued: Vec<(ClientId, Box<Call>)>,
    copying: HashSet<ClientId>,
    /// Each has a process, and is told of every refusal: the host cannot know which process asked.
    listening: HashMap<ClientId, NoteFilter>,
}

impl Machine {
    /// For a guest that has just been launched.
    pub fn new(config: Config, now: Instant) -> Self {
        let mut out = Outbox::new(now, config.boot_timeout);
        out.expect(Awaited::Hello);
        let mut containers = Containers::default();
        if let Some(command) = config.main.clone() {
            containers.add(config.id.clone(), Root::Main, command).stop_signal = config.stop_signal;
        }
        Self {
            config,
            state: State::Starting,
            containment: None,
            timeout: None,
            stop: None,
            is_flushed: false,
            containers,
            snapshot: Snapshot::default(),
            clients: Clients::default(),
            out,
        }
    }

    /// Must come before the first step.
    pub fn add_policy_shares(&mut self, shares: Vec<ServedShare>) {
        self.containers.policy_shares = shares;
    }

    pub fn step(&mut self, now: Instant, input: Input) -> Vec<Effect> {
        self.out.now = now;
        if let Err(failure) = self.handle(input).and_then(|()| self.advance()) {
            self.state = State::Stopped(Some(Err(failure)));
        }
        std::mem::take(&mut self.out.effects)
    }

    /// When it next needs an [`Input::Timer`].
    pub fn deadline(&self) -> Option<Instant> {
        if let State::Stopping(.., deadline) | State::Failing(_, deadline) = self.state {
            return Some(deadline);
        }
        let answer = self.out.next_due().map(|own| own.1);
        [self.timeout, self.stop, answer, self.containers.processes.deadline()]
            .into_iter()
            .flatten()
            .min()
    }

    /// How the sandbox ended, once it has.
    pub fn take_result(&mut self) -> Option<Result<ExitStatus, Failure>> {
        if let State::Stopped(result) = &mut self.state { result.take() } else { None }
    }

    /// What the record is to say of that.
    pub fn outcome(&self, status: &ExitStatus) -> Outcome {
        match status {
            ExitStatus::TimedOut { .. } => Outcome::Timeout,
            ExitStatus::Interrupted { .. } => Outcome::Interrupted,
            _ if self.containment == Some(Containment::Terminate) => Outcome::Terminated,
            _ if self.stop.is_some() => Outcome::Stopped,
            _ => Outcome::Finished,
        }
    }

    /// The last responses to the clients that are left, for after the record is sealed.
    pub fn finish(mut self, result: &anyhow::Result<ExitStatus>) -> Vec<Effect> {
        let reason = result.as_ref().map_or_else(|error| format!("{error:#}"), |_| ENDING.into());
        // A client that is attached is answered as that, even if its call is still queued.
        self.clients
            .queued
            .retain(|own| self.containers.all.iter().all(|c| c.attached != Some(own.0)));
        if result.is_ok() {
            self.containers.processes.abandon(&mut self.out);
            for container in self.containers.all.iter().filter(|own| own.process.is_none()) {
                self.out.reply(container.attached, Response::Exited { status: ExitStatus::Killed });
            }
        }
        self.refuse_waiting(&reason);
        for container in &self.containers.all {
            self.out.reply(container.attached, last_response(result));
        }
        self.out.effects
    }

    fn handle(&mut self, input: Input) -> Result<(), Failure> {
        let is_live = self.is_live();
        let is_main = matches!(input, Input::Update(client, _) if self.is_main_client(client));
        let out = &mut self.out;
        match input {
            Input::Timer => {}
            Input::Call(client, call) => self.on_call(client, call),
            Input::Update(_, Update::Failed { reason }) if is_main => {
                return Err(anyhow!(printable(&reason)).into());
            }
            Input::Update(client, update) => self.on_update(client, Some(update)),
            Input::Disconnected(client) => self.on_update(client, None),
            Input::Signal(action) => self.on_signal(action),
            Input::Guest(notice) => self.on_notice(notice)?,
            Input::GuestStopped if out.is_expected(Awaited::Hello) => {
                return Err(Failure::StoppedBooting);
            }
            Input::GuestStopped => return Err(Failure::Stopped),
            Input::Frozen(is_frozen) => out.set_frozen(is_frozen),
            Input::Drained(process) if is_live => {
                self.containers.processes.on_drained(out, process)
            }
            Input::Drained(_) => {}
            Input::Refusal(note) => {
                for (client, filter) in &mut self.clients.listening {
                    filter.pass(&note, |text| {
                        out.reply(*client, Response::Note { text: text.into() })
                    });
                }
            }
            Input::CanaryTouched(action, rule) => self.contain(action, rule),
            Input::BuildSent(container, result) => {
                self.containers.on_build_sent(out, container, result)
            }
            Input::SharesServed(client, container, shares) => {
                for (rest, share) in (0..shares.len()).rev().zip(shares) {
                    self.containers.mount(out, container, share, (rest == 0).then_some(client));
                }
            }
            Input::PolicyChecked(policy) => out.push(Effect::SetPolicy(match self.containment {
                Some(Containment::Isolate | Containment::Terminate) => Err(ISOLATED),
                Some(Containment::Restrict) if !policy.comparison.is_no_wider() => {
                    Err("the sandbox is contained, so its policy can only be narrowed")
                }
                _ => Ok(policy),
            })),
            // The broker has been ended on purpose.
            Input::PolicyLost(_) if !is_live => {}
            Input::PolicyLost(error) | Input::Failed(error) => return Err(error.into()),
            Input::TemplateSaved(saved) => {
                let is_running =
                    self.containers.all.iter().all(|own| own.state == container::State::Running);
                let still_fits = match self.containment {
                    Some(_) => Err(anyhow!("the sandbox was contained meanwhile")),
                    None => is_running.then_some(()).ok_or_else(|| anyhow!(ENDING)),
                };
                self.snapshot.on_saved(
                    out,
                    saved.and(still_fits),
                    self.containers.processes.signals,
                );
            }
            Input::Lost(_) if matches!(self.state, State::Failing(..)) => {}
            Input::Lost(error) => {
                // The guest may be running still, and may have brought this on to gain time.
                out.push(Effect::Revoke);
                self.state = State::Failing(error, out.now + DIAGNOSIS_LIMIT);
            }
        }
        Ok(())
    }

    /// Whether the guest is given any more work.
    fn is_live(&self) -> bool {
        matches!(self.state, State::Starting | State::Running | State::Draining(_))
    }

    fn on_notice(&mut self, notice: Notice) -> Result<(), Failure> {
        let out = &mut self.out;
        match (&mut self.state, notice) {
            (State::Paused | State::Failing(..) | State::Stopped(_), _) => {}
            (_, Notice::Failed(reason)) => return Err(Failure::GuestFailed(printable(&reason))),
            (State::Stopping(_, awaited, _), notice) => awaited.retain(|own| *own != notice),
            (State::Starting, Notice::Hello { version: VERSION }) => {
                self.state = State::Running;
                self.timeout = self.config.timeout.and_then(|limit| out.now.checked_add(limit));
                out.received(Awaited::Hello);
                out.record(Event::GuestReady);
                out.push(Effect::Configure);
                if self.containers.main().is_some() {
                    self.containers.create_on_image(out, self.config.is_clone);
                }
            }
            (State::Starting, _) | (_, Notice::Hello { .. }) => return Err(Failure::BadHello),
            (_, Notice::Clock(time)) => out.push(Effect::SyncClock(time)),
            (_, Notice::Listening(ports)) => out.push(Effect::Listen(ports)),
            (_, Notice::Frozen(number)) => self.snapshot.on_frozen(out, number)?,
            (State::Draining(_), Notice::Flushed) if !self.is_flushed => self.is_flushed = true,
            (_, notice) => {
                let has_started = notice == Notice::Started(MAIN);
                self.containers.on_notice(out, notice)?;
                if has_started {
                    self.detach();
                }
            }
        }
        Ok(())
    }

    fn on_call(&mut self, client: ClientId, call: Box<Call>) {
        let is_paused = matches!(self.state, State::Paused);
        match call.request {
            Request::Kill { signal, .. } if !(0..=64).contains(&signal) => {
                return self.out.refuse(client, format!("there is no signal {signal}"));
            }
            Request::Stop { grace } => self.request_stop(grace.0),
            Request::Contain { action } => self.contain(action, "operator".into()),
            // A frozen guest cannot kill one container, and an orchestrator must be able to.
            Request::Kill { signal: SIGKILL, .. } if is_paused => self.request_stop(Duration::ZERO),
            Request::Kill { .. } if is_paused => {}
            Request::SetPolicy { file, accept_wider } if self.is_live() => {
                return self.out.push(Effect::CheckPolicy(client, file, accept_wider));
            }
            Request::StopIfEmpty {} if !is_paused && self.containers.all.is_empty() => {
                self.stop_now(ExitStatus::exited(0));
            }
            Request::StopIfEmpty {} if !is_paused => {
                return self.out.refuse(client, "other containers are running in its VM");
            }
            ref request => {
                // At once, so that the container goes if its client leaves before the start.
                if let (Request::Start { attach: true }, Ok(index)) =
                    (request, self.containers.find(call.container.as_deref()))
                {
                    let container = &mut self.containers.all[index];
                    if container.process.is_none() {
                        container.attached.get_or_insert(client);
                        self.clients.listening.entry(client).or_default();
                    }
                }
                return self.clients.queued.push((client, call));
            }
        }
        self.out.reply(client, Response::Done);
    }

    /// Gives the call back if it has to wait.
    fn serve(&mut self, client: ClientId, call: Box<Call>) -> Option<Box<Call>> {
        let found = self.containers.find(call.container.as_deref());
        let container = found.as_ref().ok().map(|index| &self.containers.all[*index]);
        let must_wait = match call.request {
            _ if matches!(self.state, State::Starting) => true,
            // It waits only until the guest has been asked for the container.
            Request::Kill { all: false, .. } | Request::Kill { signal: SIGKILL, .. } => container
                .is_some_and(|own| {
                    own.state == container::State::Creating
                        && !self.out.is_expected(Awaited::Create(own.id))
                }),
            // What came now would be half made in the snapshot.
            _ if self.snapshot.is_active() => true,
            Request::Create { .. } => false,
            Request::Start { .. } => {
                container.is_some_and(|own| own.state == container::State::Creating)
            }
            _ => container.is_some_and(container::Container::is_pending),
        };
        if must_wait {
            return Some(call);
        }
        match (call.request, found) {
            (Request::Create { id, bundle }, _) => self.create(client, id, bundle),
            (_, Err(reason)) => self.out.refuse(client, reason),
            (request, Ok(index)) => self.serve_container(client, index, request),
        }
        None
    }

    fn create(&mut self, client: ClientId, name: String, bundle: Option<Box<BundleSpec>>) {
        let Self { containers, out, config, .. } = self;
        if self.stop.is_some() {
            return out.refuse(client, ENDING);
        }
        if containers.all.iter().any(|own| own.name == name)
            || (config.is_single && containers.count > 0)
        {
            return out.refuse(client, "the VM has a container with that id, or is for one alone");
        }
        match (bundle, config.image.clone()) {
            (Some(spec), None) => containers.create_from_bundle(out, client, name, spec),
            (None, Some(command)) => {
                containers.add(name, Root::Image, command).attached = Some(client);
                containers.create_on_image(out, false);
            }
            _ => {
                out.refuse(client, "a container needs a bundle in a pod, and takes none elsewhere")
            }
        }
    }

    fn serve_container(&mut self, client: ClientId, index: usize, request: Request) {
        let Self { containers, out, .. } = self;
        let container = &mut containers.all[index];
        let is_running = container.state == container::State::Running;
        match request {
            Request::Start { attach: true }
                if container.attached.is_some_and(|own| own != client) =>
            {
                out.refuse(client, "another client is attached to the container");
            }
            Request::Kill { all: true, .. } if container.root != Root::Bundle => {
                out.refuse(client, "`all` is for a container of a pod")
            }
            Request::Start { .. } => container.start(out, &mut containers.processes, Some(client)),
            Request::Cgroup { op } => containers.cgroup(out, client, index, op),
            Request::Kill { signal, all: true } if is_running && signal != SIGKILL => {
                containers.cgroup(out, client, index, ContainerOp::Signal(signal));
            }
            Request::Kill { signal, .. } => {
                let limit = if self.config.is_single { KILL_LIMIT } else { out.timeout };
                if !matches!(self.state, State::Draining(_)) {
                    container.kill(out, &mut containers.processes, signal, limit);
                }
                out.reply(client, Response::Done);
            }
            _ if !is_running => {
                out.refuse(client, if container.root == Root::Main { ENDING } else { NOT_RUNNING })
            }
            Request::Exec { process } => {
                self.clients.listening.entry(client).or_default();
                container.exec(out, &mut containers.processes, client, *process);
            }
            Request::Copy { copy } => {
                self.clients.copying.insert(client);
                out.push(Effect::BeginCopy(client, container.id, container.command.clone(), copy));
            }
            Request::Share { share } => out.push(Effect::ServeShare(client, container.id, share)),
            Request::Template { .. } if container.root != Root::Main => {
                out.refuse(client, "a pod can have no template")
            }
            Request::Template { .. } if self.containment.is_some() => {
                out.refuse(client, "a sandbox that has been contained can have no template");
            }
            Request::Template { name } => {
                self.snapshot.begin(out, client, name, containers.processes.signals)
            }
            _ => out.refuse(client, ENDING),
        }
    }

    /// With no update, the client has left.
    fn on_update(&mut self, client: ClientId, update: Option<Update>) {
        let is_main = self.is_main_client(client);
        if let (Some(Update::Interrupted { signal }), false) = (&update, is_main) {
            let queued = self.clients.queued.extract_if(.., |own| own.0 == client);
            let status = ExitStatus::Interrupted { signal: *signal };
            queued
                .for_each(|_| self.out.reply(client, Response::Exited { status: status.clone() }));
        }
        if update.is_none() {
            self.clients.queued.retain(|own| own.0 != client);
            self.clients.listening.remove(&client);
        }
        if self.clients.copying.remove(&client) {
            let (totals, complete) = match update {
                Some(Update::Copied { totals, complete }) => (totals, complete),
                _ => Default::default(),
            };
            self.out.push(Effect::EndCopy(client, totals, complete));
        }
        match update {
            Some(Update::Interrupted { signal }) if is_main => {
                self.on_signal(SignalAction::Abort(signal))
            }
            // Its end must not wait for the guest's word.
            None if is_main => self.stop_now(self.status_if_killed()),
            update if self.is_live() => self.containers.on_update(&mut self.out, client, update),
            _ => {}
        }
    }

    /// Whether it is the client of a foreground `casemate run`.
    fn is_main_client(&self, client: ClientId) -> bool {
        self.containers
            .all
            .first()
            .is_some_and(|own| own.root == Root::Main && own.attached == Some(client))
    }

    fn on_signal(&mut self, action: SignalAction) {
        let is_running = matches!(self.state, State::Running);
        let process =
            self.containers.main().and_then(|own| own.live_process()).filter(|_| is_running);
        match (action, process, &mut self.state) {
            (SignalAction::Suspend, ..) => self.out.push(Effect::Suspend),
            (SignalAction::Abort(_), _, State::Stopping(.., deadline)) => *deadline = self.out.now,
            (SignalAction::Forward { signal, group }, Some(process), _) => {
                self.containers.processes.signal(&mut self.out, process, signal, group);
            }
            (SignalAction::Resize(size), Some(process), _) => {
                self.out.send(guest::Request::Resize(process, size))
            }
            _ => action
                .ends(false)
                .into_iter()
                .for_each(|signal| self.stop_now(ExitStatus::Interrupted { signal })),
        }
    }

    fn request_stop(&mut self, grace: Duration) {
        let grace = if self.is_live() { grace } else { Duration::ZERO };
        for container in
            self.containers.all.iter().filter(|_| self.stop.is_none() && !grace.is_zero())
        {
            if let Some(process) = container.live_process() {
                self.containers.processes.signal(
                    &mut self.out,
                    process,
                    container.stop_signal,
                    false,
                );
            }
        }
        self.stop = self.stop.into_iter().chain([self.out.now + grace]).min();
    }

    fn contain(&mut self, action: Containment, by: String) {
        if self.containment < Some(action) {
            self.containment = Some(action);
            self.out.record(Event::RunContain { action, by });
            self.out.push(Effect::Revoke);
            if action == Containment::Isolate {
                self.out.push(Effect::Isolate);
                self.out.set_frozen(true);
            }
        }
        match (&mut self.state, action) {
            // A sandbox that is contained gets no more time.
            (State::Stopping(_, awaited, _), _) => awaited.clear(),
            (State::Failing(_, deadline), _) => *deadline = self.out.now,
            (_, Containment::Terminate) => self.stop_now(self.status_if_killed()),
            (State::Paused, _) | (_, Containment::Restrict) => {}
            (_, Containment::Isolate) => {
                self.state = State::Paused;
                self.snapshot.end(&mut self.out, Err(anyhow!(ISOLATED)));
                self.containers.refuse_waiting(&mut self.out, ISOLATED);
                self.containers.processes.abandon(&mut self.out);
                let advice = format!("To end it, run: casemate stop {}", self.config.id);
                self.out.push(Effect::Note(format!("{ISOLATED} and frozen. {advice}")));
                self.detach();
            }
        }
    }

    /// Takes the steps that no input calls for by itself.
    fn advance(&mut self) -> Result<(), Failure> {
        if self.is_live() {
            self.containers.processes.on_timer(&mut self.out);
            self.check_answers()?;
        }
        if self.is_live() {
            for (client, call) in std::mem::take(&mut self.clients.queued) {
                let waiting = self.serve(client, call);
                self.clients.queued.extend(waiting.map(|call| (client, call)));
            }
            self.advance_containers();
        }
        if self.out.has_passed(self.timeout) {
            self.stop_now(self.status_if_timed_out());
        }
        let is_idle = !self.containers.all.iter().any(container::Container::is_active);
        if self.out.has_passed(self.stop) || (self.stop.is_some() && is_idle) {
            self.stop_now(self.status_if_killed());
        }
        let has_clients = self.containers.processes.clients().next().is_some()
            || !self.clients.copying.is_empty();
        let result = match &mut self.state {
            State::Draining(status) if self.is_flushed && !has_clients => Ok(status.clone()),
            State::Stopping(status, awaited, _) if awaited.is_empty() => Ok(status.clone()),
            State::Stopping(status, _, deadline) if self.out.now >= *deadline => {
                let cut = "the guest was ended before it had written all of its mapped pages to its shares";
                self.out.push(Effect::Note(cut.into()));
                Ok(status.clone())
            }
            State::Failing(error, deadline) if self.out.now >= *deadline => {
                Err(std::mem::replace(error, anyhow!(ENDING)).into())
            }
            State::Paused => {
                let is_attached =
                    |client| self.containers.all.iter().any(|own| own.attached == Some(client));
                let refused = self.clients.queued.extract_if(.., |own| !is_attached(own.0));
                refused.for_each(|(client, _)| self.out.refuse(client, ISOLATED));
                return Ok(());
            }
            _ => return Ok(()),
        };
        self.state = State::Stopped(Some(result));
        Ok(())
    }

    fn check_answers(&mut self) -> Result<(), Failure> {
        let Some((answer, _)) = self.out.next_due().filter(|own| self.out.now >= own.1) else {
            return Ok(());
        };
        match (answer, &self.state) {
            (Awaited::Hello, _) => return Err(Failure::BootTimeout(self.out.timeout)),
            (Awaited::Freeze, _) => self.snapshot.on_timeout(&mut self.out),
            // Only the end of the VM will kill it.
            (Awaited::Kill(_), _) => self.stop_now(ExitStatus::Killed),
            (Awaited::Flush, State::Draining(status)) => {
                let status = status.clone();
                self.note_unflushed();
                self.state = State::Stopped(Some(Ok(status)));
            }
            _ => return Err(Failure::NoAnswer(self.out.timeout)),
        }
        Ok(())
    }

    fn advance_containers(&mut self) {
        let Self { containers, out, .. } = self;
        match (&self.state, containers.all.first_mut()) {
            (State::Running, _) if !self.config.is_single => containers.reap(out),
            (State::Running, Some(only)) => match &only.state {
                container::State::Created if self.config.detach => {
                    only.start(out, &mut containers.processes, None)
                }
                container::State::Removed(status)
                    if !only.process.is_some_and(|id| containers.processes.is_busy(id)) =>
                {
                    self.state = State::Draining(status.clone());
                    out.received(Awaited::Kill(only.id));
                    out.expect_within(Awaited::Flush, DRAIN_LIMIT);
                    out.send(guest::Request::Flush);
                }
                _ => {}
            },
            _ => {}
        }
    }

    /// Ends the sandbox without the guest's help, but keeps what it has written through mappings.
    fn stop_now(&mut self, status: ExitStatus) {
        let is_draining = matches!(self.state, State::Draining(_));
        if !self.is_live() && !matches!(self.state, State::Paused) {
            return;
        }
        if is_draining && matches!(status, ExitStatus::Exited(_)) {
            self.note_unflushed();
        }
        let may_have_pages = self.containers.has_writable_share
            && self.containers.all.iter().any(container::Container::is_active)
            && !self.is_flushed;
        if !may_have_pages || self.containment.is_some() || self.out.is_frozen() {
            self.state = State::Stopped(Some(Ok(status)));
            return;
        }
        self.out.push(Effect::CutNetwork);
        self.snapshot.end(&mut self.out, Err(anyhow!(ENDING)));
        let removals = self.containers.all.iter().filter_map(|own| own.force_remove(&mut self.out));
        let awaited = removals.chain([Notice::Flushed]).collect();
        if !is_draining {
            self.out.send(guest::Request::Flush);
        }
        self.state = State::Stopping(status, awaited, self.out.now + WRITEBACK_LIMIT);
    }

    fn status_if_killed(&self) -> ExitStatus {
        match &self.state {
            State::Draining(status) => status.clone(),
            _ if self.containers.all.is_empty() => ExitStatus::exited(0),
            _ => ExitStatus::Killed,
        }
    }

    fn status_if_timed_out(&self) -> ExitStatus {
        match (&self.state, self.containers.all.first().map(|own| &own.state)) {
            (State::Draining(status), _) => status.clone(),
            (State::Running, Some(container::State::Removed(_))) => {
                ExitStatus::TimedOut { process: Timeout::Exited }
            }
            _ => ExitStatus::TimedOut { process: Timeout::Killed },
        }
    }

    fn note_unflushed(&mut self) {
        if !self.is_flushed {
            let cut =
                "a server or a share had not taken all that the command sent it, and was cut off";
            self.out.push(Effect::Note(cut.into()));
        }
    }

    fn detach(&mut self) {
        if std::mem::take(&mut self.config.detach) {
            self.out.push(Effect::Detach);
        }
    }

    fn refuse_waiting(&mut self, reason: &str) {
        self.containers.refuse_waiting(&mut self.out, reason);
        self.clients.queued.drain(..).for_each(|(client, _)| self.out.refuse(client, reason));
    }
}

/// For a client that has waited for the sandbox's end.
pub fn last_response(result: &anyhow::Result<ExitStatus>) -> Response {
    result
        .as_ref()
        .map_or_else(Response::error, |status| Response::Removed { status: status.clone() })
}
