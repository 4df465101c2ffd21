//! What every supervisor does around its own work: the listing, the doors, the cgroup and the seal.

use anyhow::{Context, Result};
use casemate_evidence::{Containment, Event, Outcome};
use casemate_jailer::{Cgroup, Limits};

use crate::listing::{Listing, State, Summary, cgroup_name};
use crate::sandbox::{Message, reason};
use crate::{Ending, Happening, Home, Sandbox, control, signals};

/// Launches the sandbox, and has `drive` take it to its end. That also says whether it was told to
/// stop. However this returns, no process is left and the record is sealed, unless it is the record
/// that failed. With `remove`, only the record is kept.
pub(crate) fn supervise(
    home: &Home,
    sandbox: &mut Sandbox,
    command: String,
    remove: bool,
    drive: impl FnOnce(&mut Sandbox) -> Result<(Ending, bool)>,
) -> Result<Ending> {
    let mut listing = Listing::new(summary(sandbox, command), remove);
    let cgroup = Cgroup::locate(&cgroup_name(&sandbox.folder.id));
    listing.cgroups = cgroup.as_ref().map(Cgroup::folders).unwrap_or_default();
    let mut in_force = None;
    let mut ending = open_doors(sandbox).and_then(|()| home.list(&listing)).and_then(|()| {
        in_force = confine(sandbox, cgroup)?;
        sandbox.launch()?;
        drive(sandbox)
    });
    if in_force.as_ref().is_some_and(Cgroup::ran_out_of_memory) {
        ending = ending.context("the sandbox's processes went past their memory limit on the host");
    }

    let outcome = match &ending {
        Ok((Ending::TimedOut { .. }, _)) => Outcome::Timeout,
        Ok((Ending::Interrupted(_), _)) => Outcome::Interrupted,
        _ if sandbox.contained == Some(Containment::Terminate) => Outcome::Terminated,
        Ok((_, true)) => Outcome::Stopped,
        _ => Outcome::Finished,
    };
    let ending = sandbox.end(ending.map(|(ending, _)| ending), outcome);
    drop(in_force);
    listing.summary = Summary {
        state: State::Exited,
        exit_code: Some(ending.as_ref().map_or(125, Ending::exit_code)),
        out_of_memory: matches!(ending, Ok(Ending::Exited(exit)) if exit.out_of_memory),
        outcome: Some(if ending.is_ok() { outcome } else { Outcome::Failed }),
        reason: ending.as_ref().err().and_then(reason),
        ..listing.summary
    };
    // If this fails, a later command does it.
    let _ = home.retire(&listing);
    ending
}

fn summary(Sandbox { spec, folder, .. }: &Sandbox, command: String) -> Summary {
    Summary {
        id: folder.id.clone(),
        name: spec.name.clone(),
        image: spec.image.as_ref().and_then(|image| image.reference.clone()),
        command,
        engine: spec.engine.name().into(),
        created: format!("{:.6}", jiff::Timestamp::now()),
        pid: std::process::id(),
        published: spec.published.clone(),
        state: State::Running,
        ..Summary::default()
    }
}

/// Lets signals and clients in.
fn open_doors(sandbox: &Sandbox) -> Result<()> {
    let (for_signals, for_clients) = (sandbox.messages.clone(), sandbox.messages.clone());
    signals::watch(&[signal_hook::consts::SIGTSTP], move |wish| {
        for_signals.send(Message::Happened(Happening::Signal(wish))).is_ok()
    })?;
    let deliver = move |number, heard| {
        let _ = for_clients.send(Message::Happened(Happening::Client(number, heard)));
    };
    control::listen(&sandbox.folder.lock, deliver).context("cannot make the control socket")
}

/// Enters the cgroup, so that every jail is born in it. Where the host gives none, the record says so.
fn confine(sandbox: &Sandbox, cgroup: Result<Cgroup>) -> Result<Option<Cgroup>> {
    let limits @ Limits { memory_mib, cpus, threads } = sandbox.spec.limits(sandbox.gpus.peers());
    let cgroup = cgroup.and_then(|cgroup| cgroup.enter(limits).map(|()| cgroup));
    sandbox.record(&match &cgroup {
        Ok(cgroup) => Event::LimitsSet { cgroup: cgroup.version(), memory_mib, cpus, threads },
        Err(error) => Event::LimitsMissing { reason: format!("{error:#}") },
    })?;
    Ok(cgroup.ok())
}
