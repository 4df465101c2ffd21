//! Brings shares to the guest: the policy's before the command, and later those that clients ask for.

use std::collections::HashMap;
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, bail};
use casemate_evidence::{Decision, Event};
use casemate_policy::share::{Access, Share};
use casemate_protocol::control::{Attach, Request, ShareId};
use casemate_protocol::frame;
use casemate_shares::text;

use super::CONTAINER;
use super::lead::Stage;
use crate::control::{Answer, Caller};
use crate::shares::Found;
use crate::{Sandbox, printable};

pub(super) struct Mounts {
    /// That of the sandbox's command, who owns the files in the guest.
    user: String,
    /// Served, while the guest is booting.
    early: Vec<Served>,
    calls: Vec<(Caller, Share)>,
    /// Each that the guest has been asked to mount, with its path and the client that wants it.
    asked: HashMap<ShareId, (String, Option<Caller>)>,
    count: u32,
}

/// A share whose server is running.
struct Served {
    id: ShareId,
    path: String,
    is_folder: bool,
    /// The guest's end of the way to it.
    stream: UnixStream,
}

impl Mounts {
    pub(super) fn new(user: String) -> Self {
        Self { user, early: Vec::new(), calls: Vec::new(), asked: HashMap::new(), count: 0 }
    }

    pub(super) fn is_idle(&self) -> bool {
        self.early.is_empty() && self.asked.is_empty()
    }

    /// Starts the servers of the policy's shares.
    pub(super) fn prepare(&mut self, sandbox: &mut Sandbox) -> Result<()> {
        for found in std::mem::take(&mut sandbox.shares.waiting) {
            let served = self.serve(sandbox, found)?;
            self.early.push(served);
        }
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
                    match self.serve_another(sandbox, share) {
                        Ok(served) => self.ask(sandbox, served, Some(caller))?,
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
        let (path, caller) = asked.context("the guest broke the protocol: it spoke out of turn")?;
        let explain =
            |why: String| format!("cannot mount {path}\nThe guest reports: {}", printable(&why));
        match (caller, failure.map(explain)) {
            (None, None) => {}
            (None, Some(failure)) => bail!(failure),
            (Some(caller), None) => caller.answer(&Answer::Mounted),
            (Some(caller), Some(failure)) => {
                sandbox.shares.withdraw(&path);
                caller.answer(&Answer::Refused(failure));
            }
        }
        Ok(())
    }

    fn serve_another(&mut self, sandbox: &mut Sandbox, share: Share) -> Result<Served> {
        let found = sandbox.shares.find_another(share)?;
        let share = found.share.clone();
        self.serve(sandbox, found).inspect(|_| sandbox.shares.add(share))
    }

    fn serve(&mut self, sandbox: &mut Sandbox, found: Found) -> Result<Served> {
        let (share, Found { share: Share { host, guest, access, source, .. }, is_folder, .. }) =
            (self.count, &found);
        self.count += 1;
        let added = Event::ShareAdd {
            share,
            host_path: text(host.as_os_str().as_encoded_bytes()),
            device: found.device,
            guest_path: text(guest.as_bytes()),
            writable: *access == Access::ReadWrite,
            decision: Decision::Allow { rule: source.clone() },
        };
        let ((ours, stream), events) = (UnixStream::pair()?, UnixStream::pair()?);
        let served =
            Served { id: ShareId(share), path: guest.clone(), is_folder: *is_folder, stream };
        frame::write(&ours, &Attach::Share(served.id))?;
        sandbox.jails.add_crossing(&ours)?;
        let (canary, permit) = (found.canary, sandbox.grant.permit()?);
        sandbox.start(sandbox.shares.launch(&sandbox.cache, found, permit, (ours, events.1))?)?;
        // The server can do nothing yet: it has no guest, and none of its events is answered.
        sandbox.record(&added)?;
        sandbox.record_from(events.0, canary, move |event| Event::File { event, share })?;
        Ok(served)
    }

    fn ask(&mut self, sandbox: &Sandbox, served: Served, caller: Option<Caller>) -> Result<()> {
        let Served { id: share, path, is_folder, stream } = served;
        self.asked.insert(share, (path.clone(), caller));
        sandbox.dial(&stream)?;
        let user = self.user.clone();
        sandbox.send(Request::Mount { share, container: CONTAINER, path, is_folder, user })
    }
}
