//! Resets the devices of one lease, in a VMM that runs no guest.

use std::io::{self, Read};
use std::time::{Duration, Instant};

use anyhow::{Error, Result, anyhow};
use casemate_gpus::Lease;
use casemate_jailer::{Jail, Role};
use casemate_programs::{VMM, null};
use casemate_protocol::machine::{Job, RESET_FAILED};
use casemate_record::{Event, Reset, ResetResult};
use casemate_state::printable;

use crate::jails::Jails;

/// How long the VMM of a supervisor that was killed has to let go of the devices.
const BUSY_LIMIT: Duration = Duration::from_secs(10);

enum Failure {
    /// It did not come to a reset.
    Unreached(Error),
    Reset(Error),
}

/// A failure quarantines the devices, unless they could not be opened and have had no tenant since.
pub(super) fn reset(lease: &mut Lease, when: Reset, jails: &Jails) -> Result<()> {
    let start = Instant::now();
    let failure = loop {
        match attempt(lease, jails).unwrap_or_else(|error| Some(Failure::Unreached(error))) {
            Some(Failure::Unreached(_)) if start.elapsed() < BUSY_LIMIT => {
                std::thread::sleep(Duration::from_millis(100));
            }
            Some(Failure::Unreached(error)) if when == Reset::Before => return Err(error),
            Some(Failure::Unreached(error) | Failure::Reset(error)) => {
                break Some(format!("{error:#}"));
            }
            None => break None,
        }
    };
    let kept = failure.as_deref().map_or(Ok(()), |reason| Ok(lease.quarantine(reason)?));
    for device in lease.devices() {
        let result = match (&failure, device.reset_methods.is_empty()) {
            (Some(_), _) => ResetResult::Failed,
            (None, true) => ResetResult::Unavailable,
            (None, false) => ResetResult::Done,
        };
        let address = device.address.to_string();
        let reason = failure.clone();
        jails.recorder.record(&Event::GpuReset { address, when, result, reason })?;
    }
    let (Some(reason), Some(device)) = (failure, lease.devices().first()) else { return kept };
    kept.and(Err(anyhow!(
        "{reason}. It is quarantined. Run: casemate gpu check {}",
        device.address
    )))
}

fn attempt(lease: &Lease, jails: &Jails) -> Result<Option<Failure>> {
    let (mut said, stderr) = io::pipe()?;
    let mut jail = Jail::new(Role::Vmm, VMM.path(&jails.cache)?, [null()?, null()?, stderr.into()]);
    jail.allow_vfio(0);
    let devices = super::open(std::slice::from_ref(lease), false, &mut jail)?;
    jail.args([serde_json::to_string(&Job::Reset(devices))?]);
    let process = jail.build(&jails.identity)?.start()?;
    let mut reason = String::new();
    said.read_to_string(&mut reason)?;
    let status = process.wait()?;
    let reason = printable(reason.trim());
    Ok(match status.code() {
        Some(0) => None,
        Some(code) if code == i32::from(RESET_FAILED) => Some(Failure::Reset(anyhow!(reason))),
        Some(_) => Some(Failure::Unreached(anyhow!(reason))),
        None => Some(Failure::Reset(anyhow!("its reset was ended by {status}"))),
    })
}
