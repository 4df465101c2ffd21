//! Makes a template of the sandbox, while the supervisor goes on watching it.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use casemate_evidence::Event;
use casemate_protocol::control::Request;

use super::lead::Stage;
use crate::control::{Answer, Caller};
use crate::sandbox::{Message, OUT_OF_TURN};
use crate::template::Draft;
use crate::{Happening, Home, Sandbox};

/// How long the guest's processes have to stop.
const FREEZE_LIMIT: Duration = Duration::from_secs(30);

pub(super) struct Templating<'a> {
    home: &'a Home,
    /// Each client that waits, and the name that it wants. They take turns.
    calls: Vec<(Caller, String)>,
    work: Option<Work>,
    /// How many requests to freeze the guest has not answered.
    unanswered: u32,
}

struct Work {
    caller: Caller,
    draft: Draft,
    /// Until the guest has said that it is frozen.
    deadline: Option<Instant>,
}

impl<'a> Templating<'a> {
    pub(super) fn new(home: &'a Home) -> Self {
        Self { home, calls: Vec::new(), work: None, unanswered: 0 }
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
            match require_running(stage).and_then(|()| Draft::new(self.home, sandbox, name)) {
                Ok(draft) => {
                    let own = draft.manifest.lineage.clone();
                    sandbox.record(&Event::TemplateCreate { name: own.name, id: own.id })?;
                    sandbox.send(Request::Freeze)?;
                    self.unanswered += 1;
                    let deadline = Some(Instant::now() + FREEZE_LIMIT);
                    self.work = Some(Work { caller, draft, deadline });
                }
                Err(error) => caller.answer(&Answer::Refused(format!("{error:#}"))),
            }
        }
        Ok(())
    }

    /// An answer that comes after its deadline is passed over.
    pub(super) fn on_frozen(&mut self, sandbox: &Sandbox) -> Result<()> {
        self.unanswered = self.unanswered.checked_sub(1).context(OUT_OF_TURN)?;
        let Some(work) = self.work.as_mut().filter(|work| work.deadline.is_some()) else {
            return Ok(());
        };
        work.deadline = None;
        let (draft, messages) = (work.draft.clone(), sandbox.messages.clone());
        let (vmm, requests) = sandbox.camera()?;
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
        let result = saved.and_then(|()| {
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
        let Work { caller, draft, .. } = self.work.take().context("no template is being made")?;
        let id = draft.manifest.lineage.id.clone();
        sandbox.record(&Event::TemplateEnd { id, complete: result.is_ok() })?;
        let result = result.and_then(|()| draft.publish()).inspect_err(|_| draft.discard());
        caller.answer(
            &result.map_or_else(|why| Answer::Refused(format!("{why:#}")), |()| Answer::Done),
        );
        Ok(())
    }
}

fn require_running(stage: Stage) -> Result<()> {
    ensure!(stage == Stage::Running, "the sandbox is ending");
    Ok(())
}
