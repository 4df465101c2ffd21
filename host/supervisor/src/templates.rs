//! Writes a template of the sandbox, while the supervisor goes on watching it.

use std::io::{self, ErrorKind};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use casemate_protocol::control::Request;
use casemate_record::Event;
use casemate_state::{Draft, TemplateSource};

use crate::limits::HostLimits;
use crate::machine::Input;
use crate::run::Run;
use crate::vm::Vm;

/// The supervisor writes a template, so its pages count against the sandbox's limit. On a tmpfs they
/// could not be dropped, and the sandbox would be killed for them. So the limit grows by that much.
#[derive(Default)]
pub(crate) struct Templates {
    /// With what the sandbox had on a tmpfs before it.
    draft: Option<(Draft, u32)>,
    /// What its templates take on a tmpfs.
    held_mib: u32,
}

impl Templates {
    /// Fails if the sandbox can have no template, or the name is taken.
    pub(crate) fn begin(
        &mut self,
        run: &Run,
        limits: &HostLimits,
        has_shares: bool,
        name: String,
    ) -> Result<()> {
        let Run { spec, boot, .. } = run;
        spec.engine.require_snapshots()?;
        ensure!(
            spec.gpus.wants.is_empty() && boot.driver.is_none(),
            "a sandbox with a GPU or its driver can have no template, since a GPU's state cannot be saved"
        );
        ensure!(
            !has_shares,
            "a sandbox with shares or canary files can have no template. Bring files in with `casemate cp`, and give the shares to the clones"
        );
        let source = TemplateSource {
            run: &run.directory,
            image: boot.image.as_ref().context("it has no image")?,
            parent: boot.template().map(|template| &template.manifest),
            signer: &boot.signer,
            digests: boot.origin.digests(),
            cpus: spec.cpus,
            memory_mib: spec.memory_mib,
            disk_mib: spec.disk_mib,
        };
        let draft = Draft::new(&run.home, source, name)?;
        let lineage = draft.manifest.lineage.clone();
        run.record(&Event::TemplateCreate { name: lineage.name, id: lineage.id })?;
        let room = self.held_mib.saturating_add(draft.limit_mib());
        self.draft = Some((draft, limits.tmpfs_mib()));
        limits.allow_more(run, room)
    }

    pub(crate) fn save(&self, run: &Run, vm: &Vm) -> Result<()> {
        let (draft, _) = self.draft.clone().context("no template is being made")?;
        let vmm = vm.snapshots.try_clone()?;
        let requests = vm.requests.clone();
        let inbox = run.inbox.clone();
        // A guest can keep the VMM's devices too busy to answer. Passing over zeros takes time too.
        let gib = (run.spec.memory_mib + run.spec.disk_mib) >> 10;
        vmm.set_read_timeout(Some(
            run.spec.boot_timeout.saturating_add(Duration::from_secs(gib.into())),
        ))?;
        thread::Builder::new().spawn(move || {
            let taken = draft.take(&vmm);
            let _ = requests.send(Request::Thaw);
            let saved = taken.and_then(|files| draft.complete(files));
            let saved = saved.map_err(anyhow::Error::from);
            let cause = saved.as_ref().err().and_then(|own| own.root_cause().downcast_ref());
            inbox.send(match cause.map(io::Error::kind) {
                Some(ErrorKind::WouldBlock | ErrorKind::InvalidData) => Input::Failed(anyhow!(
                    "the VMM sent no valid snapshot in time (see --boot-timeout)"
                )),
                _ => Input::TemplateSaved(saved),
            })
        })?;
        Ok(())
    }

    /// Publishes the template if `result` is no error. The outer error is the sandbox's.
    pub(crate) fn end(
        &mut self,
        run: &Run,
        limits: &HostLimits,
        result: Result<()>,
    ) -> Result<Result<()>> {
        let Some((draft, before)) = self.draft.take() else { return Ok(result) };
        run.record(&Event::TemplateEnd {
            id: draft.manifest.lineage.id.clone(),
            complete: result.is_ok(),
        })?;
        let result = result.and_then(|()| Ok(draft.publish()?)).inspect_err(|_| draft.discard());
        self.held_mib += limits.tmpfs_mib().saturating_sub(before).min(draft.limit_mib());
        limits.allow_more(run, self.held_mib).map(|()| result)
    }
}
