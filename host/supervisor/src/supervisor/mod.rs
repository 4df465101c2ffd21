//! `casemate run`: a sandbox from its start to its end, with this process as its supervisor.

mod detach;
mod hold;
mod lead;
mod mounts;
mod templating;
mod visitors;

use std::time::Instant;

use anyhow::Result;
use casemate_protocol::control::{ContainerId, Notice};
use casemate_record::Containment;

use crate::contain::{ISOLATED, OPERATOR};
use crate::sandbox::shown;
use crate::tenure::supervise;
use crate::{Ending, Happening, Home, Job, Sandbox, Spec, control};
use lead::Lead;
use mounts::Mounts;
use templating::Templating;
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
    let mut visitors = Visitors::new(job.command.clone());
    let mut mounts = Mounts::new(job.command.user.clone());
    let command = shown(&job.command);
    let remove = job.remove;
    let mut lead = Lead::new(job, sandbox.spec.boot_timeout, home.note);
    let mut templating = Templating::new(home);
    let ending = supervise(home, &mut sandbox, command, remove, |sandbox| {
        let ending = mounts
            .prepare(sandbox)
            .and_then(|()| drive(sandbox, &mut lead, &mut visitors, &mut mounts, &mut templating));
        drop(mounts);
        let cut =
            visitors.cut_copies(sandbox).and(templating.dismiss(sandbox, "the sandbox has ended"));
        let ending = ending?;
        cut.and_then(|()| lead.flush(sandbox)).map(|()| (ending, lead.was_stopped()))
    });
    if ending.is_ok() {
        visitors.dismiss();
    }
    ending
}

fn drive(
    sandbox: &mut Sandbox,
    lead: &mut Lead,
    visitors: &mut Visitors,
    mounts: &mut Mounts,
    templating: &mut Templating,
) -> Result<Ending> {
    loop {
        let deadlines = [lead.deadline(), visitors.execs.deadline(), templating.deadline()];
        let happening = sandbox.next(deadlines.into_iter().flatten().min())?;
        lead.postpone(std::mem::take(&mut sandbox.paused));
        let mut ending = None;
        let mut asker = None;
        match happening {
            None => visitors.execs.on_time(sandbox, Instant::now())?,
            Some(Happening::Guest(notice))
                if notice.process().is_some_and(|id| id != lead::PROCESS) =>
            {
                visitors.execs.on_notice(sandbox, notice)?;
            }
            Some(Happening::Guest(Notice::Mounted(share, failure))) => {
                mounts.on_mounted(sandbox, share, failure)?;
            }
            Some(Happening::Guest(Notice::Frozen(number))) => {
                templating.on_frozen(sandbox, number)?
            }
            Some(Happening::Saved(saved)) => templating.on_saved(sandbox, lead.stage(), saved)?,
            Some(Happening::Client(
                _,
                control::Heard::Call(caller, control::Call::Template(name)),
            )) => {
                templating.on_call(caller, name);
            }
            Some(Happening::Guest(notice)) => ending = lead.on_notice(sandbox, notice)?,
            Some(Happening::Signal(wish)) => ending = lead.on_wish(sandbox, wish)?,
            Some(Happening::Refusal(text)) => visitors.execs.explain(&text),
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
                sandbox.contain(action, OPERATOR.into())?;
                asker = Some(caller);
            }
            Some(Happening::Alarm(action, by)) => sandbox.contain(action, by)?,
            Some(Happening::Client(number, heard)) => visitors.on_client(sandbox, number, heard)?,
        }
        if sandbox.is_isolated() {
            visitors.cut_copies(sandbox)?;
            visitors.dismiss();
            mounts.dismiss(ISOLATED);
            templating.dismiss(sandbox, ISOLATED)?;
        }
        asker.inspect(|caller| caller.answer(&control::Answer::Contained));
        match sandbox.contained {
            Some(Containment::Terminate) => return Ok(Ending::Cut),
            Some(Containment::Isolate) => return hold::hold(sandbox, lead),
            Some(Containment::Restrict) | None => {}
        }
        if ending.is_none() {
            templating.advance(sandbox, lead.stage())?;
            // A share or a command that came now would be half made in the snapshot.
            if templating.is_idle() {
                mounts.advance(sandbox, lead.stage())?;
                if mounts.is_idle() {
                    lead.start(sandbox)?;
                }
                visitors.admit(sandbox, lead.stage())?;
            }
            ending = lead.advance(sandbox, visitors.is_empty())?;
        }
        if let Some(ending) = ending {
            return Ok(ending);
        }
    }
}
