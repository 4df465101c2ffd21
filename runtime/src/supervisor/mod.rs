//! `casemate run`: a sandbox from its start to its end, with this process as its supervisor.

mod detach;
mod hold;
mod lead;
mod mounts;
mod visitors;

use std::time::Instant;

use anyhow::{Context, Result};
use casemate_evidence::{Containment, Event, Outcome};
use casemate_jailer::{Cgroup, Limits};
use casemate_protocol::control::{ContainerId, Notice};

use crate::listing::{Listing, State, Summary, cgroup_name};
use crate::sandbox::{Message, reason, shown};
use crate::{Ending, Happening, Home, Job, Sandbox, Spec, control, signals};
use lead::Lead;
use mounts::Mounts;
use visitors::Visitors;

const CONTAINER: ContainerId = ContainerId(0);

/// Runs the job in a new sandbox. However it returns, no process is left and the record is sealed,
/// unless it is the record that failed.
pub fn run(home: &Home, spec: Spec, mut job: Job) -> Result<Ending> {
    if job.detach {
        detach::follow_parent()?;
    }
    let mut sandbox = Sandbox::create(home, spec)?;
    sandbox.secrets.disguise(&mut job.command);
    sandbox.canaries.add_to(&mut job.command);
    let mut listing = Listing::new(summary(&sandbox, &job), job.remove);
    let mut visitors = Visitors::new(job.command.clone());
    let mut mounts = Mounts::new(job.command.user.clone());
    let mut lead = Lead::new(job, sandbox.spec.boot_timeout, home.note);

    let cgroup = Cgroup::locate(&cgroup_name(&sandbox.folder.id));
    listing.cgroups = cgroup.as_ref().map(Cgroup::folders).unwrap_or_default();
    let mut in_force = None;
    let mut ending = open_doors(&sandbox).and_then(|()| home.list(&listing)).and_then(|()| {
        in_force = confine(&sandbox, cgroup)?;
        sandbox.launch()?;
        mounts.prepare(&mut sandbox)?;
        drive(&mut sandbox, &mut lead, &mut visitors, &mut mounts)
    });
    if in_force.as_ref().is_some_and(Cgroup::ran_out_of_memory) {
        ending = ending.context("the sandbox's processes went past their memory limit on the host");
    }

    let outcome = match &ending {
        Ok(Ending::TimedOut { .. }) => Outcome::Timeout,
        Ok(Ending::Interrupted(_)) => Outcome::Interrupted,
        _ if sandbox.contained == Some(Containment::Terminate) => Outcome::Terminated,
        _ if lead.was_stopped() => Outcome::Stopped,
        _ => Outcome::Finished,
    };
    drop(mounts);
    let cut = visitors.cut_copies(&sandbox);
    let ending = sandbox.end(ending.and_then(|ending| cut.map(|()| ending)), outcome);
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
    if ending.is_ok() {
        visitors.dismiss();
    }
    ending
}

fn summary(Sandbox { spec, folder, .. }: &Sandbox, job: &Job) -> Summary {
    Summary {
        id: folder.id.clone(),
        name: spec.name.clone(),
        image: spec.image.reference.clone(),
        command: shown(&job.command),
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

fn drive(
    sandbox: &mut Sandbox,
    lead: &mut Lead,
    visitors: &mut Visitors,
    mounts: &mut Mounts,
) -> Result<Ending> {
    loop {
        let deadline = lead.deadline().into_iter().chain(visitors.deadline()).min();
        let happening = sandbox.next(deadline)?;
        lead.postpone(std::mem::take(&mut sandbox.paused));
        let (mut ending, mut asker) = (None, None);
        match happening {
            None => visitors.on_time(sandbox, Instant::now())?,
            Some(Happening::Guest(notice))
                if notice.process().is_some_and(|id| id != lead::PROCESS) =>
            {
                visitors.on_notice(sandbox, notice)?;
            }
            Some(Happening::Guest(Notice::Mounted(share, failure))) => {
                mounts.on_mounted(sandbox, share, failure)?;
            }
            Some(Happening::Guest(notice)) => ending = lead.on_notice(sandbox, notice)?,
            Some(Happening::Signal(wish)) => ending = lead.on_wish(sandbox, wish)?,
            Some(Happening::Drained) => lead.on_drained(),
            Some(Happening::Client(_, control::Heard::Call(_, control::Call::Stop(grace)))) => {
                ending = lead.on_stop(sandbox, grace)?;
            }
            Some(Happening::Client(
                _,
                control::Heard::Call(caller, control::Call::Share(share)),
            )) => {
                mounts.on_call(caller, share);
            }
            Some(Happening::Client(
                _,
                control::Heard::Call(caller, control::Call::Contain(action)),
            )) => {
                sandbox.contain(action, hold::OPERATOR.into())?;
                asker = Some(caller);
            }
            Some(Happening::Alarm(action, by)) => sandbox.contain(action, by)?,
            Some(Happening::Client(number, heard)) => visitors.on_client(sandbox, number, heard)?,
        }
        if sandbox.is_isolated() {
            visitors.cut_copies(sandbox)?;
            visitors.dismiss();
            mounts.dismiss(hold::ISOLATED);
        }
        asker.inspect(|caller| caller.answer(&control::Answer::Contained));
        match sandbox.contained {
            Some(Containment::Terminate) => return Ok(Ending::Cut),
            Some(Containment::Isolate) => return hold::hold(sandbox, lead),
            Some(Containment::Restrict) | None => {}
        }
        if ending.is_none() {
            mounts.advance(sandbox, lead.stage())?;
            if mounts.is_idle() {
                lead.start(sandbox)?;
            }
            visitors.admit(sandbox, lead.stage())?;
            ending = lead.advance(sandbox, visitors.is_empty())?;
        }
        if let Some(ending) = ending {
            return Ok(ending);
        }
    }
}
