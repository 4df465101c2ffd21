//! Starts a share's server, and the threads that serve it.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Write;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::thread;

use anyhow::{Context, Result};
use casemate_jailer::Role;
use casemate_policy::share::{Access, Guard, Share};
use casemate_programs::{FILES, Launch};
use casemate_protocol::control::{Attach, ShareId};
use casemate_protocol::frame;
use casemate_record::{Decision, Event};
use casemate_scan::{Findings, User};
use casemate_shares::{Ownership, ServerConfig, ShareConfig};
use casemate_undo::BackupServer;

use super::table::{Found, Shares};
use crate::jail_events::JailEvents;
use crate::jails::Jails;
use crate::run::Run;

/// The most hidden files that the user is told by name.
const NAME_LIMIT: usize = 5;

/// A share whose server is running.
pub(super) struct Server {
    pub(super) id: ShareId,
    pub(super) share: Share,
    pub(super) is_directory: bool,
    /// The guest's end of the way to it. Shutting that down ends the server.
    pub(super) stream: Option<UnixStream>,
    pub(super) is_connected: bool,
}

/// Must come before a guest can write to the share.
pub(crate) fn taint(run: &Run, share: &Share) -> Result<()> {
    let noted =
        (share.access == Access::ReadWrite).then(|| run.home.taint(&share.host, &run.directory.id));
    noted
        .unwrap_or(Ok(()))
        .with_context(|| format!("cannot note that {} is shared", share.host.display()))
}

/// Starts a share's server, on the record. `note` is told of the secret files that it hides.
pub(super) fn launch(
    run: &Run,
    jails: &mut Jails,
    shares: &mut Shares,
    found: Found,
    note: impl Fn(&str),
) -> Result<Server> {
    let Found { share, is_directory, device, canary, ownership, file, owner } = found;
    let number = shares.next_number();
    let is_writable = share.access == Access::ReadWrite;
    let Findings { scan, rules, hidden } = match canary {
        Some(_) => Findings::default(),
        None => casemate_scan::scan(
            &share,
            &shares.guard(&share),
            &User::from_env(run.home.tracked_directory()),
        ),
    };
    let guard = match canary {
        Some(_) => Guard::new(&share, &[], &[]),
        None => Guard::new(&share, &shares.all, &[&shares.rules[..], &rules].concat()),
    };
    // A container's root would use up the room for evidence with its programs, and its single files
    // stay what they were, as under any runtime.
    let is_plain = canary.is_none() && ownership == Ownership::SimulatedOwners;
    let capture = shares.capture && is_plain;
    let follows_path = !is_directory && is_plain;
    let share_config =
        ShareConfig { ownership, capture, follows_path, ..ShareConfig::new(&share, guard, scan) };

    let (guest, stream) = UnixStream::pair()?;
    frame::write(&guest, &Attach::Share(ShareId(number)))?;
    jails.add_guest_socket(&guest)?;
    let (recorder, backup, journal) = server_channels(run, number, &share, canary)?;
    let permit = jails.revoker.permit()?;
    let mut launch = Launch::with_config(Role::Files, FILES.path(&jails.cache)?, |jail| {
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
    jails.start(launch)?;
    // The server can do nothing yet, as it has no guest.
    run.record(&Event::ShareAdd {
        share: number,
        host_path: text(&share.host),
        device: Some(device),
        guest_path: text(&share.guest),
        writable: is_writable,
        all_owners: ownership == Ownership::Real,
        hidden: hidden.iter().take(100).map(text).collect(),
        decision: Decision::Allow { rule: share.source.clone() },
    })?;
    notice(&share, &hidden).as_deref().into_iter().for_each(note);
    Ok(Server {
        id: ShareId(number),
        share,
        is_directory,
        stream: Some(stream),
        is_connected: false,
    })
}

/// Starts the threads that record a server's events and keep its old files. Gives the server's
/// ends of the ways to them, and its journal.
pub(crate) fn server_channels(
    run: &Run,
    number: u32,
    share: &Share,
    canary: Option<usize>,
) -> Result<(UnixStream, UnixStream, Option<File>)> {
    let events = UnixStream::pair()?;
    let asks = UnixStream::pair()?;
    let is_writable = share.access == Access::ReadWrite;
    let what = || format!("cannot keep the old files of {}", share.host.display());
    let mut backup =
        BackupServer::new(&run.directory.path, &share.host, is_writable).with_context(what)?;
    let journal = (is_writable && share.undo)
        .then(|| backup.start_journal(number, &share.guest, share.limits.undo));
    let journal = journal.transpose().with_context(what)?;
    let recorder = run.recorder.clone();
    thread::Builder::new().spawn(move || {
        // If the record has failed, the next checkpoint ends the sandbox.
        let on_move = |path: &Path| {
            drop(recorder.record(&Event::ShareMove { share: number, host_path: text(path) }))
        };
        backup.serve(&asks.0, on_move)
    })?;
    let writer = events.0.try_clone()?;
    let route = move |event| Some(Event::File { event, share: number });
    let acknowledge = move |count| (&writer).write_all(&vec![0; count]).is_ok();
    JailEvents::new(run, Some(number), canary).spawn(events.0, route, acknowledge)?;
    Ok((events.1, asks.1, journal))
}

fn notice(share: &Share, hidden: &[PathBuf]) -> Option<String> {
    let names = Vec::from_iter(hidden.iter().take(NAME_LIMIT).map(text));
    let more = Some(hidden.len() - names.len()).filter(|count| *count > 0);
    Some(format!(
        "hid secret files in {} that git does not track: {}{}. To reveal one, add the option `reveal={}` to the share",
        share.guest,
        casemate_state::printable(&names.join(", ")),
        more.map(|count| format!(" and {count} more")).unwrap_or_default(),
        casemate_state::printable(names.first()?),
    ))
}

/// A path as the record has it.
pub(crate) fn text(path: impl AsRef<OsStr>) -> String {
    casemate_shares::text(path.as_ref().as_encoded_bytes())
}
