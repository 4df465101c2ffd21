//! Brings shares to the guest: the policy's before the command, and later those that clients ask for.

use std::collections::HashMap;

use anyhow::{Context, Result, bail};
use casemate_policy::share::Share;
use casemate_protocol::control::{Request, ShareId};

use super::CONTAINER;
use super::lead::Stage;
use crate::control::{Answer, Caller};
use crate::sandbox::OUT_OF_TURN;
use crate::shares::Serving;
use crate::{Sandbox, printable};

pub(super) struct Mounts {
    /// That of the sandbox's command, who owns the files in the guest.
    user: String,
    /// Served, while the guest is booting.
    early: Vec<Serving>,
    calls: Vec<(Caller, Share)>,
    /// Each that the guest has been asked to mount, with the client that wants it.
    asked: HashMap<ShareId, (Share, Option<Caller>)>,
}

impl Mounts {
    pub(super) fn new(user: String) -> Self {
        Self { user, early: Vec::new(), calls: Vec::new(), asked: HashMap::new() }
    }

    pub(super) fn is_idle(&self) -> bool {
        self.early.is_empty() && self.asked.is_empty()
    }

    /// Starts the servers of the policy's shares.
    pub(super) fn prepare(&mut self, sandbox: &mut Sandbox) -> Result<()> {
        self.early = sandbox.serve_waiting()?;
        Ok(())
    }

    pub(super) fn on_call(&mut self, caller: Caller, share: Share) {
        self.calls.push((caller, share));
    }

    pub(super) fn advance(&mut self, sandbox: &mut Sandbox, stage: Stage) -> Result<()> {
        match stage {
            Stage::Booting | Stage::Starting => {}
            Stage::Mounting => {
                for served in std::mem::take(&mut self.early) {
                    self.ask(sandbox, served, None)?;
                }
            }
            Stage::Running => {
                for (caller, share) in std::mem::take(&mut self.calls) {
                    // If it was the record that failed, the next checkpoint ends the sandbox.
                    let note = |text: &str| caller.answer(&Answer::Note(text.into()));
                    match serve_another(sandbox, share, note) {
                        Ok((served, repository)) => {
                            repository.map_or(Ok(()), |own| self.ask(sandbox, own, None))?;
                            self.ask(sandbox, served, Some(caller))?
                        }
                        Err(error) => caller.answer(&Answer::Refused(format!("{error:#}"))),
                    }
                }
            }
            _ => self.refuse_calls("the sandbox is ending"),
        }
        Ok(())
    }

    /// Refuses every client that is waiting, also for the guest.
    pub(super) fn dismiss(&mut self, reason: &str) {
        self.refuse_calls(reason);
        let callers = self.asked.drain().filter_map(|(_, (_, caller))| caller);
        callers.for_each(|caller| caller.answer(&Answer::Refused(reason.into())));
    }

    fn refuse_calls(&mut self, reason: &str) {
        self.calls.drain(..).for_each(|(caller, _)| caller.answer(&Answer::Refused(reason.into())));
    }

    pub(super) fn on_mounted(
        &mut self,
        sandbox: &mut Sandbox,
        id: ShareId,
        failure: Option<String>,
    ) -> Result<()> {
        let asked = self.asked.remove(&id);
        let (share, caller) = asked.context(OUT_OF_TURN)?;
        let explain = |why: String| {
            format!("cannot mount {}\nThe guest reports: {}", share.guest, printable(&why))
        };
        match (caller, failure.map(explain)) {
            (None, None) => {}
            (None, Some(failure)) => bail!(failure),
            (Some(caller), None) => caller.answer(&Answer::Mounted),
            (Some(caller), Some(failure)) => {
                sandbox.shares.withdraw(&share);
                caller.answer(&Answer::Refused(failure));
            }
        }
        Ok(())
    }

    fn ask(&mut self, sandbox: &Sandbox, served: Serving, caller: Option<Caller>) -> Result<()> {
        let Serving { id: share, share: own, is_directory, stream, .. } = served;
        sandbox.taint(&own)?;
        let path = own.guest.clone();
        self.asked.insert(share, (own, caller));
        sandbox.dial(&stream)?;
        let user = self.user.clone();
        sandbox.send(Request::Mount { share, container: CONTAINER, path, is_directory, user })
    }
}

/// With the repository of a linked work tree.
fn serve_another(
    sandbox: &mut Sandbox,
    share: Share,
    note: impl Fn(&str),
) -> Result<(Serving, Option<Serving>)> {
    let serve = |sandbox: &mut Sandbox, found| {
        sandbox.serve(found).inspect(|served| sandbox.shares.add(served.share.clone()))
    };
    let found = sandbox.shares.find_another(share, &sandbox.spec.policy)?;
    let served = serve(sandbox, found)?;
    served.notice.as_deref().into_iter().for_each(&note);
    let repository = sandbox.shares.find_repository(&served.share, &sandbox.spec.policy, note);
    Ok((served, repository.map(|found| serve(sandbox, found)).transpose()?))
}
