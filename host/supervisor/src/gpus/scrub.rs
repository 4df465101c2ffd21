//! Runs an operator's image on devices between their tenants. Nobody promises that a reset clears
//! video memory.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use casemate_gpus::Lease;
use casemate_protocol::control::Output;
use casemate_record::Outcome;

use super::Gpus;
use crate::trial::Trial;
use crate::{Home, Job, Order, Sandbox, Spec, printable};

/// How long the image's command may take.
const TIME_LIMIT: Duration = Duration::from_secs(30 * 60);

impl Gpus {
    /// Scrubs them for `tenant`, if it asks for that and they have not been since their last use.
    pub(crate) fn scrub(mut self, home: &Home, tenant: &Spec) -> Result<Self> {
        let is_needed = self.leases.iter().any(|lease| !lease.history().scrubbed);
        let Some(image) = tenant.gpus.scrub.clone().filter(|_| is_needed) else { return Ok(self) };
        let (args, env, workdir, user, timeout) = Default::default();
        let order =
            Order { args, env, workdir, user, stdin: false, output: Output::Pipes, timeout };
        let command =
            Job::new(&image.config, None, order).context("cannot scrub the devices")?.command;
        let spec = Spec {
            cpus: tenant.cpus,
            memory_mib: tenant.memory_mib,
            kernel: tenant.kernel.clone(),
            driver: tenant.driver.clone(),
            ..Spec::minimal(tenant.engine, image, tenant.boot_timeout)
        };
        let id = Home::new_id()?;
        (home.note)(&format!("scrubbing the devices first, in run {id}"));
        let mut sandbox = Sandbox::create_with(home, spec, id.clone(), self)?;
        let mut has_started = false;
        let scrubbed = Trial::start(&mut sandbox).and_then(|mut trial| {
            has_started = true;
            let (code, output) = trial.run(command, TIME_LIMIT)?;
            let last = output.lines().rfind(|line| !line.is_empty()).unwrap_or_default();
            ensure!(
                code == 0,
                "its command exited with {code}\nIt said last: {:.200}",
                printable(last)
            );
            Ok(())
        });
        let scrubbed = match scrubbed {
            Err(error) if has_started => {
                let reason = format!("its scrub failed, in run {id}");
                let leases = &mut sandbox.gpus.leases;
                let kept = leases.iter_mut().try_for_each(|lease| lease.quarantine(&reason));
                kept.and(Err(error.context("the scrub failed, and the devices are quarantined")))
            }
            scrubbed => scrubbed.context("cannot scrub the devices"),
        };
        sandbox.end(scrubbed, Outcome::Finished)?;
        self = std::mem::take(&mut sandbox.gpus);
        self.leases.iter_mut().try_for_each(Lease::mark_scrubbed)?;
        Ok(Self { scrubbed_by: Some(id), ..self })
    }
}
