//! Starts a share's server, and attends to it.

use std::fs::File;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::thread;

use anyhow::{Context, Result};
use casemate_jailer::Role;
use casemate_policy::share::{Access, Guard, Share};
use casemate_protocol::control::{Attach, ShareId};
use casemate_protocol::frame;
use casemate_record::{Decision, Event};
use casemate_scan::{Findings, User};
use casemate_shares::{Ownership, ServerConfig, ShareConfig, text};
use casemate_undo::BackupServer;

use super::Found;
use crate::jails::Launch;
use crate::{Home, Sandbox, programs};

/// In the state directory, which secret files git tracked in each writable share.
const MARKS: &str = "tracked";
/// The most hidden files that the user is told by name.
const NAME_LIMIT: usize = 5;

/// A share whose server is running.
pub(crate) struct Serving {
    pub(crate) id: ShareId,
    pub(crate) share: Share,
    pub(crate) is_directory: bool,
    /// The guest's end of the way to it. Shutting that down ends the server.
    pub(crate) stream: UnixStream,
    /// What to tell the user of the secret files that it hides.
    pub(crate) notice: Option<String>,
}

pub(super) fn user(home: &Home) -> User {
    User::from_env(home.state.join(MARKS))
}

impl Sandbox {
    pub(crate) fn taint(&self, share: &Share) -> Result<()> {
        if share.access == Access::ReadOnly {
            return Ok(());
        }
        self.has_writable_share.set(true);
        let noted = self.home.taint(&share.host, &self.directory.id);
        noted.with_context(|| format!("cannot note that {} is shared", share.host.display()))
    }

    /// Starts a share's server, on the record.
    pub(crate) fn serve(&mut self, found: Found) -> Result<Serving> {
        let Found { share, is_directory, device, canary, ownership, file, owner } = found;
        let number = self.shares.next_number();
        let is_writable = share.access == Access::ReadWrite;
        self.shares.has_served = true;
        let Findings { scan, rules: fences, hidden } = match canary {
            Some(_) => Findings::default(),
            None => casemate_scan::scan(&share, &self.shares.guard(&share), &user(&self.home)),
        };
        let guard = match canary {
            Some(_) => Guard::new(&share, &[], &[]),
            None => {
                Guard::new(&share, &self.shares.all, &[&self.shares.fences[..], &fences].concat())
            }
        };
        // A container's root would use up the room for evidence with its programs, and its single files
        // stay what they were, as under any runtime.
        let is_plain = canary.is_none() && ownership == Ownership::SimulatedOwners;
        let capture = self.shares.capture && is_plain;
        let follows_path = !is_directory && is_plain;
        let share_config = ShareConfig {
            ownership,
            capture,
            follows_path,
            ..ShareConfig::new(&share, guard, scan)
        };

        let (guest, stream) = UnixStream::pair()?;
        frame::write(&guest, &Attach::Share(ShareId(number)))?;
        self.jails.add_crossing(&guest)?;
        let (recorder, backup, journal) = self.attend(number, &share, canary)?;
        let permit = self.grant.permit()?;
        let mut launch =
            Launch::briefed(Role::Files, programs::FILES.path(&self.cache)?, |jail| {
                jail.share(share.host.clone(), file, is_writable);
                ServerConfig {
                    share_config,
                    guest: jail.pass(guest),
                    recorder: jail.pass(recorder),
                    backup: jail.pass(backup),
                    journal: journal.map(|own| jail.pass(own)),
                    permit: jail.pass(permit.0),
                }
            })?;
        launch.serves_for = Some(owner);
        self.start(launch)?;
        // The server can do nothing yet, as it has no guest.
        self.record(&Event::ShareAdd {
            share: number,
            host_path: shown(&share.host),
            device: Some(device),
            guest_path: text(share.guest.as_bytes()),
            writable: is_writable,
            all_owners: ownership == Ownership::Real,
            hidden: hidden.iter().take(100).map(|own| shown(own)).collect(),
            decision: Decision::Allow { rule: share.source.clone() },
        })?;
        let notice = notice(&share, &hidden);
        Ok(Serving { id: ShareId(number), share, is_directory, stream, notice })
    }

    /// Those of the policy, and the canaries' files.
    pub(crate) fn serve_waiting(&mut self) -> Result<Vec<Serving>> {
        let waiting = std::mem::take(&mut self.shares.waiting);
        let all = waiting.into_iter().map(|found| self.serve(found)).collect::<Result<Vec<_>>>()?;
        all.iter().filter_map(|own| own.notice.as_deref()).for_each(self.note);
        Ok(all)
    }

    /// Starts the threads that record a server's events and keep its old files. Gives the server's
    /// ends of the ways to them, and its journal.
    pub(super) fn attend(
        &self,
        number: u32,
        share: &Share,
        canary: Option<usize>,
    ) -> Result<(UnixStream, UnixStream, Option<File>)> {
        let events = UnixStream::pair()?;
        let asks = UnixStream::pair()?;
        let is_writable = share.access == Access::ReadWrite;
        let what = || format!("cannot keep the old files of {}", share.host.display());
        let mut backup =
            BackupServer::new(&self.directory.path, &share.host, is_writable).with_context(what)?;
        let journal = (is_writable && share.undo)
            .then(|| backup.start_journal(number, &share.guest, share.limits.undo));
        let journal = journal.transpose().with_context(what)?;
        let recorder = self.recorder.clone();
        thread::Builder::new().spawn(move || {
            // If the record has failed, the next checkpoint ends the sandbox.
            let on_move = |path: &Path| {
                drop(recorder.record(&Event::ShareMove { share: number, host_path: shown(path) }))
            };
            backup.serve(&asks.0, on_move)
        })?;
        self.record_from(events.0, (Some(number), canary), move |event| Event::File {
            event,
            share: number,
        })?;
        Ok((events.1, asks.1, journal))
    }
}

fn notice(share: &Share, hidden: &[PathBuf]) -> Option<String> {
    let names = Vec::from_iter(hidden.iter().take(NAME_LIMIT).map(|own| shown(own)));
    let more = Some(hidden.len() - names.len()).filter(|count| *count > 0);
    Some(format!(
        "hid secret files in {} that git does not track: {}{}. To reveal one, add the option `reveal={}` to the share",
        share.guest,
        crate::printable(&names.join(", ")),
        more.map(|count| format!(" and {count} more")).unwrap_or_default(),
        crate::printable(names.first()?),
    ))
}

pub(super) fn shown(path: &Path) -> String {
    text(path.as_os_str().as_encoded_bytes())
}
