//! Makes a sandbox, and starts its jails.

use std::os::unix::net::UnixStream;
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use anyhow::{Context, Result, anyhow, ensure};
use casemate_images::scratch;
use casemate_protocol::permit::Grant;
use casemate_protocol::{CONTROL_PORT, EGRESS_PORT, STRAY_PORT, handoff};
use casemate_record::{Event, Log};

use crate::canaries::Canaries;
use crate::capture::CaptureConfig;
use crate::delivery::{self, Delivery};
use crate::engine::{Boot, Engine, Origin, Wiring};
use crate::gpus::{Gpus, Means};
use crate::jails::{self, Jails};
use crate::monitor::Monitor;
use crate::policy::Steward;
use crate::recorder::Recorder;
use crate::secrets::Secrets;
use crate::shares::Shares;
use crate::{Spec, broker, fences, guest, new_signer, printable, programs};
use casemate_state::Home;

use super::{CHECKPOINT_INTERVAL, Happening, INBOX_LIMIT, Link, Message, Sandbox};

impl Sandbox {
    /// Leases its devices and has them scrubbed, gets the guest's files, which may take a download, and
    /// starts the record. Nothing of its own runs yet.
    pub fn create(home: &Home, mut spec: Spec) -> Result<Self> {
        ensure!(
            spec.gpus.wants.is_empty() || spec.engine == Engine::Kvm,
            "the emulated engine cannot pass a device through. Run: casemate doctor"
        );
        casemate_jailer::reserve_descriptors();
        let id = Home::new_id()?;
        let gpus = Gpus::lease(&spec.gpus, &id, false)?;
        spec.driver = spec.driver.or_else(|| gpus.driver());
        let gpus = gpus.scrub(home, &spec)?;
        Self::create_with(home, spec, id, gpus)
    }

    /// With devices that are leased already.
    pub(crate) fn create_with(home: &Home, mut spec: Spec, id: String, gpus: Gpus) -> Result<Self> {
        let cache = home.cache();
        let listeners = spec.listen()?;
        fences::check_authors(home, &spec)?;
        let supplies = broker::Supplies::gather(&spec, listeners)?;
        let secrets = Secrets::read(home, &spec.policy)?;
        let shares = Shares::find(home, &spec)?;
        let plan = CaptureConfig::new(&spec, &shares)?;
        let canaries = Canaries::new(&spec.policy)?;
        let collector = spec.policy.collector();
        let uploader =
            collector.map(|own| delivery::uploader(home, &spec.policy, own)).transpose()?;
        let (origin, driver, signer) = match &spec.template {
            Some(template) => {
                ensure!(
                    spec.engine == Engine::Kvm,
                    "templates need the kvm engine. Run: casemate doctor"
                );
                (Origin::Template(template.clone()), None, template.signer(home)?)
            }
            None => {
                let kernel = cache.guest_kernel(spec.kernel.as_deref())?;
                let driver = spec.driver.as_deref().filter(|name| *name != "none");
                let driver = driver.map(|name| cache.driver(name, &kernel)).transpose()?;
                let initramfs =
                    cache.initramfs(&kernel, programs::INIT.id, programs::INIT.bytes)?;
                (Origin::Kernel { kernel: kernel.image, initramfs }, driver, new_signer()?)
            }
        };
        let (kernel, initramfs) = origin.digests();
        let cpus = spec.cpus;
        let memory_mib = spec.memory_mib;
        let image = spec.image.as_ref();
        let root = image.map(|image| image.disk.clone());
        let boot = Boot { cpus, memory_mib, origin, root, driver };

        let jails = Jails::new()?;
        let key = home.signing_key()?;
        let directory = home.create_run(id, spec.name.as_deref())?;
        let mut log =
            Log::create(&directory.path, &directory.id, key).context("cannot start the record")?;
        if spec.policy.monitor().durable {
            log.make_durable().context("cannot sync the record to disk")?;
        }
        let recorder = Recorder::new(log);
        let policy = recorder.blob(&serde_json::to_vec(&spec.policy)?)?;
        recorder.record(&Event::RunStart {
            run: directory.id.clone(),
            name: spec.name.clone(),
            casemate: env!("CARGO_PKG_VERSION").into(),
            engine: spec.engine.into(),
            cpus,
            memory_mib,
            kernel,
            initramfs,
            image: image.map(|image| image.disk.digest.clone()),
            image_reference: image.and_then(|image| image.reference.clone()),
            image_manifest: image.and_then(|image| image.digest.clone()),
            driver: boot.driver.as_ref().map(|layer| layer.digest.clone()),
            disk_mib: Some(spec.disk_mib),
            published: spec.published.clone(),
            policy: policy.clone(),
            witness: collector.map(|own| own.key.trim().into()),
            template: spec.template.as_ref().map(|own| own.manifest.lineage.clone().into()),
        })?;
        recorder.record(&Event::RunHost(
            casemate_state::host_identity().context("cannot read /proc")?,
        ))?;
        let capture = plan.map(|plan| {
            plan.start(&recorder, directory.path.clone(), &secrets, &cache, jails.identity())
        });
        let capture = capture.transpose()?;
        let deliver = |(uploader, own): (_, &casemate_policy::Collector)| {
            Delivery::start(uploader, own.max_lag, directory.path.clone(), directory.id.clone())
        };
        let delivery = uploader.zip(collector).map(deliver).transpose()?;
        let (messages, inbox) = mpsc::sync_channel(INBOX_LIMIT);
        Ok(Self {
            spec,
            supplies,
            secrets,
            shares,
            boot,
            signer,
            cache,
            note: home.note,
            home: home.clone(),
            canaries,
            capture,
            grant: Grant::new()?,
            contained: None,
            policy,
            monitor: None,
            steward: None,
            delivery,
            paused: Duration::ZERO,
            signals: 0.into(),
            has_writable_share: false.into(),
            last_checks: Ok(()),
            jails,
            cgroup: None,
            gpus,
            directory,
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
        self.canaries.plant(&self.recorder, &self.directory.path, &mut self.shares)?;
        let control = handoff::channel()?;
        let egress = handoff::channel()?;
        let dialer = handoff::channel()?;
        let console = io::pipe()?;
        let events = UnixStream::pair()?;
        let listeners = vec![
            (CONTROL_PORT, control.1),
            (STRAY_PORT, egress.1.try_clone()?),
            (EGRESS_PORT, egress.1),
        ];
        self.jails.add_crossing(&egress.0)?;
        let make = if self.spec.template.is_some() { scratch::blank } else { scratch::create };
        let scratch = make(&self.directory.path, self.spec.disk_mib)?;
        let snapshots = UnixStream::pair()?;
        let wiring = Wiring {
            console: console.1.into(),
            listeners,
            dialer: dialer.1,
            scratch,
            snapshots: snapshots.1.into(),
        };
        self.console = Some(jails::tail(console.0)?);
        self.boot_deadline = Instant::now().checked_add(self.spec.boot_timeout);

        // The guest boots while the broker starts.
        let mut launches = self.spec.engine.launches(
            &self.cache,
            &self.boot,
            wiring,
            &self.gpus,
            &self.directory,
        )?;
        let supplies = std::mem::take(&mut self.supplies);
        let renewals = UnixStream::pair()?;
        let (questions, attestations) = UnixStream::pair()?;
        let terms = self.spec.policy.monitor();
        let policy = self.policy.clone();
        self.monitor = Some(Monitor::new(terms, self.recorder.clone(), policy, questions)?);
        let (proposals, amendments) = UnixStream::pair()?;
        self.steward = Some(Steward::new(proposals));
        let permit = self.grant.permit()?;
        let (listeners, for_broker) =
            self.spec.network.as_ref().map(|_| handoff::channel()).transpose()?.unzip();
        let wiring = broker::Wiring {
            listeners: for_broker,
            guest: egress.0,
            recorder: events.1,
            renewals: renewals.1,
            attestations,
            amendments,
            permit,
            signer: self.signer.clone(),
        };
        let mut broker = supplies.launch(
            &self.cache,
            &self.spec.policy,
            (self.secrets.loans(), self.canaries.tokens()),
            wiring,
        )?;
        broker.network = self.spec.network_namespace().map(fs::File::try_clone).transpose()?;
        launches.push(broker);
        launches.into_iter().try_for_each(|launch| self.start(launch))?;

        self.record_from(events.0, (None, None), Event::Broker)?;
        let secrets = self.secrets.clone();
        let recorder = self.recorder.clone();
        let note = self.note;
        thread::Builder::new().spawn(move || secrets.renew(&renewals.0, &recorder, note))?;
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
        self.link = Some(Link { requests, dialer: dialer.0, listeners, snapshots: snapshots.0 });
        Ok(())
    }
}
