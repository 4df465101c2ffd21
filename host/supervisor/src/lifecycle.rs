//! One run, from its record's first event to its seal.

use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::mpsc::Receiver;
use std::time::Instant;

use anyhow::{Context, Result, anyhow, ensure};
use casemate_control::{ExitStatus, signals};
use casemate_jailer::{Cgroup, Identity};
use casemate_protocol::control::Command;
use casemate_protocol::handoff;
use casemate_record::{Event, Log, Outcome};
use casemate_state::{CONSOLE_FILE, Home, Listing, State, Summary, cgroup_name};

use crate::broker::{self, PolicyUpdater};
use crate::canaries::Canaries;
use crate::capture::CaptureConfig;
use crate::clients::Clients;
use crate::engine::{Boot, Engine};
use crate::event_loop::{EventLoop, Features, Resources};
use crate::failure::console_tail;
use crate::gpus::Gpus;
use crate::inbox::Inbox;
use crate::jails::{self, Jails};
use crate::limits::HostLimits;
use crate::machine::{Config, Effect, Failure, Input, Machine, last_response};
use crate::monitor::Monitor;
use crate::ports::Ports;
use crate::recorder::{Recorder, first_line};
use crate::run::Run;
use crate::secrets::Secrets;
use crate::shares::{Servers, Shares};
use crate::spec::Spec;
use crate::upload::{self, Upload};
use crate::vm::Vm;
use crate::{image, process, protected_paths};

/// A sandbox whose record has begun. The thread that runs it must outlive its jails.
pub(crate) struct Sandbox {
    run: Run,
    jails: Jails,
    config: Config,
    inbox: Receiver<Input>,
    shares: Shares,
    broker: broker::Inputs,
    upload: Option<Upload>,
    /// The name of the first policy's blob.
    policy: String,
}

impl Sandbox {
    /// Does all that can fail before there is a record, which may take a download, and then starts that.
    pub(crate) fn create(home: &Home, mut spec: Spec, id: String) -> Result<Self> {
        let namespace = spec.network.as_ref().and_then(|network| network.namespace.as_ref());
        let network_namespace =
            namespace.map(File::open).transpose().context("cannot open the pod's network")?;
        let (image, template) = image::find(home, &spec.root)?;
        if let Some(manifest) = template.as_ref().map(|template| &template.manifest) {
            ensure!(
                spec.engine == Engine::Kvm,
                "templates need the kvm engine. Run: casemate doctor"
            );
            spec.cpus = manifest.cpus;
            spec.memory_mib = manifest.memory_mib;
            spec.disk_mib = manifest.disk_mib;
        }
        let image_config = image.as_ref().map(|image| &image.config);
        let main = image_config.zip(spec.main.as_ref());
        let config = Config {
            id: id.clone(),
            image: image_config.map(image::defaults),
            main: main.map(|(image, main)| image::main_command(image, main)).transpose()?,
            stop_signal: main.map_or(Ok(0), |own| image::stop_signal(own.0))?,
            detach: main.is_some_and(|own| own.1.process.detach),
            is_single: spec.is_single,
            is_clone: template.is_some(),
            timeout: main.and_then(|own| own.1.process.timeout).map(|limit| limit.0),
            boot_timeout: spec.boot_timeout,
        };
        protected_paths::check_authors(home, &spec)?;
        let broker = broker::Inputs::gather(&mut spec)?;
        let secrets = Secrets::read(home, &spec.policy)?;
        let shares = Shares::find(home, &spec)?;
        let capture = CaptureConfig::new(&spec, config.main.as_ref(), &shares)?;
        let canaries = Canaries::new(&spec.policy)?;
        let collector = spec.policy.collector();
        let uploader =
            collector.map(|own| upload::uploader(home, &spec.policy, own)).transpose()?;
        let boot = Boot::prepare(home, &spec, image, template)?;

        let identity = Identity::acquire()?;
        let key = home.signing_key()?;
        let directory = home.create_run(id, spec.name.as_deref())?;
        tracing::debug!(directory = %directory.path.display(), "starting the record");
        let mut log =
            Log::create(&directory.path, &directory.id, key).context("cannot start the record")?;
        if spec.policy.monitor().durable {
            log.make_durable().context("cannot sync the record to disk")?;
        }
        let recorder = Recorder::new(log);
        let policy = recorder.blob(&serde_json::to_vec(&spec.policy)?)?;
        recorder.record(&start_event(&spec, &boot, &directory.id, &policy))?;
        recorder.record(&Event::RunHost(
            casemate_state::host_identity().context("cannot read /proc")?,
        ))?;
        let capture = capture
            .map(|capture| {
                capture.start(&recorder, directory.path.clone(), &secrets, &home.cache(), &identity)
            })
            .transpose()?;
        let upload = uploader
            .zip(collector)
            .map(|(uploader, own)| Upload::start(uploader, own.max_lag, &directory));
        let upload = upload.transpose()?;
        let (sender, inbox) = Inbox::new();
        let clients = Clients::listen(&directory.lock, sender.clone())
            .context("cannot make the control socket")?;
        let jails = Jails::new(identity, recorder.clone(), sender.clone(), spec.engine.role())?;
        let run = Run {
            spec,
            boot,
            home: home.clone(),
            cache: home.cache(),
            directory,
            network_namespace,
            recorder,
            secrets,
            canaries,
            capture,
            clients,
            inbox: sender,
        };
        Ok(Self { run, jails, config, inbox, shares, broker, upload, policy })
    }

    /// Has this process's signals act on the sandbox.
    pub(crate) fn catch_signals(&self) -> Result<()> {
        let inbox = self.run.inbox.clone();
        Ok(signals::watch(&[signal_hook::consts::SIGTSTP], move |action| {
            inbox.send(Input::Signal(action))
        })?)
    }

    /// `ready` gets the run's directory once the jails have started. However this returns, no process is
    /// left and the record is sealed, unless it is the record that failed.
    pub(crate) fn run(
        self,
        gpus: &mut Gpus,
        ready: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<ExitStatus> {
        let Self { run, jails, config, inbox, mut shares, broker, mut upload, policy } = self;
        let mut listing = Listing::new(summary(&run, config.main.clone()), run.spec.remove);
        let cgroup = Cgroup::locate(&cgroup_name(&run.directory.id)).map_err(Into::into);
        listing.cgroups = cgroup.as_ref().map(Cgroup::directories).unwrap_or_default();
        let (console, console_writer) = io::pipe()?;
        let console = jails::tail(console)?;
        let mut resources =
            Resources { jails, limits: HostLimits::default(), gpus: std::mem::take(gpus) };

        let launch = |resources: &mut Resources, console: OwnedFd| {
            let Resources { jails, limits, gpus } = resources;
            run.home.list(&listing)?;
            *limits = HostLimits::apply(&run, cgroup, jails, gpus.bar_mib())?;
            gpus.acquire(&run.cache, jails, &run.recorder)?;
            run.canaries.plant(&run.recorder, &run.directory.path, &mut shares)?;
            // The guest boots while the broker and the file servers start.
            let egress = handoff::channel()?;
            let vm = Vm::launch(&run, jails, gpus, console, egress.1)?;
            let started = Instant::now();
            let (channel, replies) = broker.launch(&run, jails, egress.0)?;
            let features = Features {
                vm,
                monitor: Monitor::new(
                    &run,
                    policy,
                    channel.clone(),
                    replies.attestations,
                    upload.take(),
                ),
                policy: PolicyUpdater::new(&run, channel.clone(), replies.policy),
                servers: Servers::new(shares),
                ports: Ports::new(&run.spec, channel),
                copies: Default::default(),
                templates: Default::default(),
                clock: None,
                idle_stdin: Vec::new(),
            };
            anyhow::Ok((features, started))
        };
        let mut launched = None;
        let result = launch(&mut resources, console_writer.into()).map_err(Failure::Host).and_then(
            |(features, started)| {
                let (features, machine) =
                    launched.insert((features, Machine::new(config, started)));
                resources.limits.enter(&run)?;
                machine.add_policy_shares(features.servers.start(&run, &mut resources.jails)?);
                ready(&run.directory.path)?;
                EventLoop { run: &run, resources: &mut resources, features }.run(machine, inbox)
            },
        );
        tracing::debug!(?result, "ending the sandbox");

        let (mut features, machine) = launched.unzip();
        let Resources { jails, limits, gpus: leased } = &mut resources;
        let checked = match &mut features {
            Some(Features { monitor, .. }) => monitor.finish(jails, leased),
            None => {
                jails.end();
                Ok(())
            }
        };
        let console = console.join().unwrap_or_default();
        // It is a convenience, and no part of the record.
        let _ = fs::write(run.directory.path.join(CONSOLE_FILE), &console);
        let result = limits.check(result.map_err(|failure| with_console(failure, &console)));
        let kept = run.capture.as_ref().map_or(Ok(()), |capture| capture.finish(run.home.note));
        let result = result.and_then(|status| checked.and(kept).map(|()| status));
        let reset = leased.release(&run.cache, jails, &run.recorder);
        if let (Err(_), Err(also)) = (&result, &reset) {
            (run.home.note)(&format!("{also:#}"));
        }
        let result = result.and_then(|status| reset.map(|()| status));
        let outcome = machine
            .as_ref()
            .zip(result.as_ref().ok())
            .map_or(Outcome::Failed, |(machine, status)| machine.outcome(status));
        let result =
            seal(&run, features.and_then(|own| own.monitor.upload).or(upload), result, outcome);
        *gpus = std::mem::take(&mut resources.gpus);
        drop(resources);

        listing.summary = Summary {
            state: State::Exited,
            exit_code: Some(result.as_ref().map_or(125, ExitStatus::code)),
            out_of_memory: matches!(result, Ok(ExitStatus::Exited(exit)) if exit.out_of_memory),
            outcome: Some(if result.is_ok() { outcome } else { Outcome::Failed }),
            reason: result.as_ref().err().map(first_line),
            ..listing.summary
        };
        // If this fails, a later command does it.
        let _ = run.home.retire(&listing);
        for effect in machine.into_iter().flat_map(|machine| machine.finish(&result)) {
            if let Effect::Reply(client, response) = effect {
                run.clients.reply(client, &response);
            }
        }
        run.clients.close(&last_response(&result));
        result
    }
}

fn start_event(spec: &Spec, boot: &Boot, id: &str, policy: &str) -> Event {
    let (kernel, initramfs) = boot.origin.digests();
    let image = boot.image.as_ref();
    Event::RunStart {
        run: id.into(),
        name: spec.name.clone(),
        casemate: env!("CARGO_PKG_VERSION").into(),
        engine: spec.engine.into(),
        cpus: spec.cpus,
        memory_mib: spec.memory_mib,
        kernel,
        initramfs,
        image: image.map(|image| image.disk.digest.clone()),
        image_reference: image.and_then(|image| image.reference.clone()),
        image_manifest: image.and_then(|image| image.digest.clone()),
        driver: boot.driver.as_ref().map(|layer| layer.digest.clone()),
        disk_mib: Some(spec.disk_mib),
        published: spec.published.clone(),
        policy: policy.into(),
        witness: spec.policy.collector().map(|own| own.key.trim().into()),
        template: boot.template().map(|own| own.manifest.lineage.clone().into()),
    }
}

fn summary(run: &Run, mut main: Option<Command>) -> Summary {
    main.iter_mut().for_each(|command| run.prepare(command));
    let kind = if run.spec.is_single { "(container)" } else { "(pod)" };
    Summary {
        id: run.directory.id.clone(),
        name: run.spec.name.clone(),
        image: run.boot.image.as_ref().and_then(|image| image.reference.clone()),
        command: main.as_ref().map_or(kind.into(), process::summary),
        engine: run.spec.engine.name().into(),
        created: format!("{:.6}", jiff::Timestamp::now()),
        pid: std::process::id(),
        published: run.spec.published.clone(),
        state: State::Running,
        ..Summary::default()
    }
}

/// Where the guest has stopped or fallen silent, its console may say why.
fn with_console(failure: Failure, console: &[u8]) -> anyhow::Error {
    match failure {
        Failure::Host(error) => error,
        Failure::BootTimeout(_) | Failure::StoppedBooting | Failure::Stopped => {
            anyhow!("{failure}{}", console_tail(console))
        }
        failure => failure.into(),
    }
}

fn seal(
    run: &Run,
    upload: Option<Upload>,
    result: Result<ExitStatus>,
    outcome: Outcome,
) -> Result<ExitStatus> {
    let sealed = run
        .recorder
        .seal(&Event::RunEnd { outcome, reason: result.as_ref().err().map(first_line) });
    if let (Some(upload), Ok(signed)) = (upload, &sealed)
        && let Err(error) = upload.finish(*signed)
        && result.is_ok()
    {
        let fix = format!("Run: casemate deliver {} --policy FILE", run.directory.id);
        (run.home.note)(&format!("the collector lacks the end of the record: {error:#}. {fix}"));
    }
    result.and_then(|status| sealed.map(|_| status))
}
