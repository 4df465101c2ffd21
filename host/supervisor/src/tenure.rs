//! What every supervisor does around its own work: the listing, the doors, the cgroup and the seal.

use std::thread;

use anyhow::{Context, Result, anyhow};
use casemate_jailer::{Cgroup, Limits};
use casemate_record::{Containment, Event, Outcome};

use crate::sandbox::{Message, reason};
use crate::{Ending, Happening, Home, Sandbox, control, signals};
use casemate_state::{Listing, State, Summary, cgroup_name};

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
    let cgroup = Cgroup::locate(&cgroup_name(&sandbox.directory.id)).map_err(Into::into);
    listing.cgroups = cgroup.as_ref().map(Cgroup::directories).unwrap_or_default();
    let mut ending = open_doors(sandbox).and_then(|()| home.list(&listing)).and_then(|()| {
        confine(sandbox, cgroup)?;
        sandbox.launch()?;
        match sandbox.cgroup.clone().filter(|_| sandbox.jails.cgroup_fd.is_some()) {
            Some((cgroup, _)) => while_entering(&cgroup, sandbox, drive),
            None => drive(sandbox),
        }
    });
    if sandbox.cgroup.as_ref().is_some_and(|(cgroup, _)| cgroup.ran_out_of_memory()) {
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
    sandbox.cgroup = None;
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

fn summary(Sandbox { spec, directory, .. }: &Sandbox, command: String) -> Summary {
    Summary {
        id: directory.id.clone(),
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
    let for_signals = sandbox.messages.clone();
    let for_clients = sandbox.messages.clone();
    signals::watch(&[signal_hook::consts::SIGTSTP], move |wish| {
        for_signals.send(Message::Happened(Happening::Signal(wish))).is_ok()
    })?;
    let deliver = move |number, heard| {
        let _ = for_clients.send(Message::Happened(Happening::Client(number, heard)));
    };
    control::listen(&sandbox.directory.lock, deliver).context("cannot make the control socket")
}

/// Sees that every jail will be born in the cgroup. Where the host gives none, the record says so.
fn confine(sandbox: &mut Sandbox, cgroup: Result<Cgroup>) -> Result<()> {
    let limits @ Limits { memory_mib, cpus, threads } = sandbox.spec.limits(sandbox.gpus.bar_mib());
    let cgroup = cgroup.and_then(|cgroup| {
        cgroup.make(limits)?;
        sandbox.jails.cgroup_fd = cgroup.fd();
        if sandbox.jails.cgroup_fd.is_none() { cgroup.enter() } else { Ok(()) }?;
        Ok(cgroup)
    });
    sandbox.record(&match &cgroup {
        Ok(cgroup) => Event::LimitsSet { cgroup: cgroup.version(), memory_mib, cpus, threads },
        Err(error) => Event::LimitsMissing { reason: format!("{error:#}") },
    })?;
    sandbox.cgroup = cgroup.ok().map(|cgroup| (cgroup.into(), limits));
    Ok(())
}

/// The jails are in the group already, so the guest need not wait for the supervisor to follow them.
fn while_entering<T>(
    cgroup: &Cgroup,
    sandbox: &mut Sandbox,
    drive: impl FnOnce(&mut Sandbox) -> Result<T>,
) -> Result<T> {
    let messages = sandbox.messages.clone();
    let alert = move |why: &_| drop(messages.try_send(Message::Broke(anyhow!("{why:#}"))));
    thread::scope(|scope| {
        let entry = thread::Builder::new().spawn_scoped(scope, || {
            cgroup.enter().map_err(anyhow::Error::from).inspect_err(alert)
        })?;
        let ending = drive(sandbox);
        entry.join().map_err(|_| anyhow!("a thread panicked"))?.and(ending)
    })
}
