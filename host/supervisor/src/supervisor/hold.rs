//! An isolated sandbox, which is kept frozen until it is told to end.

use anyhow::Result;
use casemate_record::Containment;

use super::lead::Lead;
use crate::contain::{ISOLATED, OPERATOR};
use crate::control::{Answer, Call, Heard};
use crate::signals::Wish;
use crate::{Caught, Ending, Happening, Sandbox};

pub(super) fn hold(sandbox: &mut Sandbox, lead: &mut Lead) -> Result<Ending> {
    let id = &sandbox.directory.id;
    sandbox.tell(format!("{ISOLATED} and frozen. To end it, run: casemate stop {id}"));
    lead.detach(sandbox)?;
    loop {
        let Some(happening) = sandbox.next(lead.last_moment())? else {
            return Ok(if lead.was_stopped() {
                Ending::Cut
            } else {
                Ending::TimedOut(Caught::Running)
            });
        };
        match happening {
            Happening::Signal(Wish::Suspend) => sandbox.suspend()?,
            Happening::Signal(wish) => {
                if let Some(signal) = wish.ends(false) {
                    return Ok(Ending::Interrupted(signal));
                }
            }
            Happening::Client(_, Heard::Call(_, Call::Stop(_))) => {
                lead.on_stop(sandbox, std::time::Duration::ZERO)?;
            }
            Happening::Client(_, Heard::Call(caller, Call::Contain(action))) => {
                sandbox.contain(action, OPERATOR.into())?;
                caller.answer(&Answer::Contained);
            }
            Happening::Client(_, Heard::Call(caller, _)) => {
                caller.answer(&Answer::Refused(ISOLATED.into()))
            }
            Happening::Alarm(action, by) => sandbox.contain(action, by)?,
            Happening::Client(..)
            | Happening::Guest(_)
            | Happening::Drained
            | Happening::Refusal(_)
            | Happening::Saved(_) => {}
        }
        if sandbox.contained == Some(Containment::Terminate) {
            return Ok(Ending::Cut);
        }
    }
}
