//! Makes a template of the sandbox, while the supervisor goes on watching it.

use std::io::{self, ErrorKind::InvalidData, ErrorKind::WouldBlock};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use casemate_jailer::Limits;
use casemate_protocol::control::Request;
use casemate_record::Event;

use super::lead::Stage;
use crate::control::{Answer, Caller};
use crate::sandbox::{Message, OUT_OF_TURN};
use crate::{Happening, Home, Sandbox};
use casemate_state::Draft;

/// How long the guest's processes have to stop.
const FREEZE_LIMIT: Duration = Duration::from_secs(30);

pub(super) struct Templating<'a> {
    home: &'a Home,
    /// Each client that waits, and the name that it wants. They take turns.
    calls: Vec<(Caller, String)>,
    work: Option<Work>,
    /// The number of the last request to freeze.
    freezes: u32,
    /// What its templates take of the host's memory, where they are on a tmpfs.
    held_mib: u32,
}

struct Work {
    caller: Caller,
    draft: Draft,
    /// Until the guest has said that it is frozen.
    deadline: Option<Instant>,
    /// How many signals the guest had been sent before.
    signals: u64,
    /// What the sandbox had on a tmpfs before.
    tmpfs_mib: u32,
}

impl<'a> Templating<'a> {
    pub(super) fn new(home: &'a Home) -> Self {
        Self { home, calls: Vec::new(), work: None, freezes: 0, held_mib: 0 }
    }

    pub(super) fn is_idle(&self) -> bool {
        self.work.is_none()
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.work.as_ref()?.deadline
    }

    pub(super) fn on_call(&mut self, caller: Caller, name: String) {
        self.calls.push((caller, name));
    }

    pub(super) fn advance(&mut self, sandbox: &Sandbox, stage: Stage) -> Result<()> {
        if self.deadline().is_some_and(|deadline| Instant::now() >= deadline) {
            sandbox.send(Request::Thaw)?;
            self.end(sandbox, Err(anyhow!("the guest did not stop within {FREEZE_LIMIT:?}")))?;
        }
        let is_starting = matches!(stage, Stage::Booting | Stage::Mounting | Stage::Starting);
        while self.is_idle() && !is_starting && !self.calls.is_empty() {
            let (caller, name) = self.calls.remove(0);
            match require_running(stage).and_then(|()| draft(self.home, sandbox, name)) {
                Ok(draft) => {
                    let own = draft.manifest.lineage.clone();
                    sandbox.record(&Event::TemplateCreate { name: own.name, id: own.id })?;
                    make_room(sandbox, self.held_mib.saturating_add(draft.limit_mib()))?;
                    self.freezes += 1;
                    sandbox.send(Request::Freeze(self.freezes))?;
                    let deadline = Some(Instant::now() + FREEZE_LIMIT);
                    self.work = Some(Work {
                        caller,
                        draft,
                        deadline,
                        signals: sandbox.signals.get(),
                        tmpfs_mib: tmpfs_mib(sandbox),
                    });
                }
                Err(error) => caller.answer(&Answer::Refused(format!("{error:#}"))),
            }
        }
        Ok(())
    }

    /// An answer that comes after its deadline is passed over.
    pub(super) fn on_frozen(&mut self, sandbox: &Sandbox, number: u32) -> Result<()> {
        ensure!((1..=self.freezes).contains(&number), OUT_OF_TURN);
        let is_due = |work: &&mut Work| work.deadline.is_some() && number == self.freezes;
        let Some(work) = self.work.as_mut().filter(is_due) else { return Ok(()) };
        work.deadline = None;
        let draft = work.draft.clone();
        let messages = sandbox.messages.clone();
        let (vmm, requests) = sandbox.camera()?;
        // A guest can keep the VMM's devices too busy to answer. Passing over zeros takes time too.
        let gib = (draft.manifest.memory_mib + draft.manifest.disk_mib) >> 10;
        let silence = sandbox.spec.boot_timeout.saturating_add(Duration::from_secs(gib.into()));
        vmm.set_read_timeout(Some(silence))?;
        thread::Builder::new().spawn(move || {
            let taken = draft.take(&vmm);
            let _ = requests.send(Request::Thaw);
            let saved = taken.and_then(|files| draft.complete(files));
            let _ = messages.send(Message::Happened(Happening::Saved(saved)));
        })?;
        Ok(())
    }

    /// Until the snapshot, the sandbox may have changed in ways that rule a template out.
    pub(super) fn on_saved(
        &mut self,
        sandbox: &Sandbox,
        stage: Stage,
        saved: Result<()>,
    ) -> Result<()> {
        let cause = saved.as_ref().err().and_then(|error| error.downcast_ref::<io::Error>());
        if cause.is_some_and(|own| matches!(own.kind(), WouldBlock | InvalidData)) {
            bail!("the VMM fell silent or spoke nonsense during a snapshot (see --boot-timeout)");
        }
        let signals = self.work.as_ref().map(|work| work.signals);
        let result = saved.and_then(|()| {
            // It would be waiting in every clone.
            ensure!(signals == Some(sandbox.signals.get()), "a process was signalled meanwhile");
            ensure!(sandbox.contained.is_none(), "the sandbox was contained meanwhile");
            require_running(stage)
        });
        self.end(sandbox, result)
    }

    /// Refuses every client that is waiting.
    pub(super) fn dismiss(&mut self, sandbox: &Sandbox, reason: &str) -> Result<()> {
        self.calls.drain(..).for_each(|(caller, _)| caller.answer(&Answer::Refused(reason.into())));
        if self.is_idle() { Ok(()) } else { self.end(sandbox, Err(anyhow!("{reason}"))) }
    }

    fn end(&mut self, sandbox: &Sandbox, result: Result<()>) -> Result<()> {
        let Work { caller, draft, tmpfs_mib: before, .. } =
            self.work.take().context("no template is being made")?;
        let id = draft.manifest.lineage.id.clone();
        sandbox.record(&Event::TemplateEnd { id, complete: result.is_ok() })?;
        let result = result.and_then(|()| draft.publish()).inspect_err(|_| draft.discard());
        self.held_mib += tmpfs_mib(sandbox).saturating_sub(before).min(draft.limit_mib());
        make_room(sandbox, self.held_mib)?;
        caller.answer(
            &result.map_or_else(|why| Answer::Refused(format!("{why:#}")), |()| Answer::Done),
        );
        Ok(())
    }
}

/// The supervisor writes a template, so its pages count against the sandbox's limit. On a tmpfs
/// they could not be dropped, and the sandbox would be killed for them.
fn make_room(sandbox: &Sandbox, extra_mib: u32) -> Result<()> {
    let Some((cgroup, Limits { memory_mib, cpus, threads })) = sandbox.cgroup.clone() else {
        return Ok(());
    };
    let memory_mib = memory_mib.saturating_add(extra_mib);
    sandbox.record(&Event::LimitsSet { cgroup: cgroup.version(), memory_mib, cpus, threads })?;
    cgroup.resize(memory_mib).context("cannot change the sandbox's limit on memory")
}

fn tmpfs_mib(sandbox: &Sandbox) -> u32 {
    sandbox.cgroup.as_ref().map_or(0, |(cgroup, _)| cgroup.tmpfs_mib())
}

fn require_running(stage: Stage) -> Result<()> {
    ensure!(stage == Stage::Running, "the sandbox is ending");
    Ok(())
}

fn draft(home: &Home, sandbox: &Sandbox, name: String) -> Result<Draft> {
    let Sandbox { spec, boot, directory: run, .. } = sandbox;
    ensure!(
        spec.engine == crate::Engine::Kvm,
        "templates need the kvm engine. Run: casemate doctor"
    );
    ensure!(
        sandbox.gpus.is_empty() && boot.driver.is_none(),
        "a sandbox with a GPU or its driver can have no template, since a GPU's state cannot be saved"
    );
    ensure!(
        !sandbox.shares.has_served(),
        "a sandbox with shares or canary files can have no template. Bring files in with `casemate cp`, and give the shares to the clones"
    );
    ensure!(sandbox.contained.is_none(), "a sandbox that has been contained can have no template");
    let source = casemate_state::TemplateSource {
        run,
        image: spec.image.as_ref().context("it has no image")?,
        parent: spec.template.as_ref().map(|template| &template.manifest),
        signer: &sandbox.signer,
        digests: boot.origin.digests(),
        cpus: spec.cpus,
        memory_mib: spec.memory_mib,
        disk_mib: spec.disk_mib,
    };
    Draft::new(home, source, name)
}
