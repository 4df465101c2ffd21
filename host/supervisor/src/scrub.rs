//! Runs an operator's image on devices between their tenants. Nobody promises that a reset clears
//! video memory.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use casemate_control::ProcessSpec;
use casemate_gpus::Lease;
use casemate_state::{Home, printable};

use crate::gpus::Gpus;
use crate::image;
use crate::internal_sandbox::with_guest;
use crate::lock;
use crate::spec::{Main, Root, Spec};

/// How long the image's command may take.
const TIME_LIMIT: Duration = Duration::from_secs(30 * 60);

/// Scrubs them for `tenant`, if it asks for that and they have not been since their last use.
pub(crate) fn scrub(home: &Home, tenant: &Spec, gpus: &mut Gpus) -> Result<()> {
    let is_needed = gpus.leases.iter().any(|lease| !lease.history().scrubbed);
    let Some(root) = tenant.gpus.scrub.clone().filter(|_| is_needed).map(Root::Image) else {
        return Ok(());
    };
    let image = image::find(home, &root)?.0.context("it has no image")?;
    let command =
        image::main_command(&image.config, &Main::default()).context("cannot scrub the devices")?;
    let spec = Spec {
        cpus: tenant.cpus,
        memory_mib: tenant.memory_mib,
        kernel: tenant.kernel.clone(),
        driver: tenant.driver.clone(),
        ..Spec::minimal(tenant.engine, root, tenant.boot_timeout)
    };
    let id = Home::new_id()?;
    (home.note)(&format!("scrubbing the devices first, in run {id}"));
    let fault = gpus.fault.clone();
    let scrubbed = with_guest(home, spec, id.clone(), gpus, |guest| {
        *lock(&fault) = Some(format!("its scrub failed, in run {id}"));
        let (code, output) = guest.run(ProcessSpec::from(command), TIME_LIMIT)?;
        let last = output.lines().rfind(|line| !line.is_empty()).unwrap_or_default();
        ensure!(
            code == 0,
            "its command exited with {code}\nIt said last: {:.200}",
            printable(last)
        );
        *lock(&fault) = None;
        Ok(())
    });
    scrubbed.context(match gpus.devices().any(|device| device.quarantine.is_some()) {
        true => "the scrub failed, and the devices are quarantined",
        false => "cannot scrub the devices",
    })?;
    gpus.scrubbed_by = Some(id);
    Ok(gpus.leases.iter_mut().try_for_each(Lease::mark_scrubbed)?)
}
