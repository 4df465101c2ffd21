//! `cp`. The client reads and writes the host's files itself.
//!
//! A copy out gets the rules, the record and the undo of a share at its destination, and the client
//! does what that share's server would.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::Path;

use casemate_policy::share::{Access, Glob, Share};
use casemate_protocol::frame;
use casemate_protocol::permit::Revoker;
use casemate_protocol::tree::{self, Destination, Totals, Trust};
use casemate_shares::{Channels, CopyGate, ShareConfig};
use casemate_state::Home;

use crate::api::{CopyOut, CopyRules, CopySpec, Request, Response, Update};
use crate::client::Client;
use crate::error::{Error, Result};
use crate::process::Text;
use crate::signals;

impl CopyOut {
    /// The share that it is treated as.
    pub fn share(&self, guest_path: &str) -> Share {
        let host = self.destination.0.clone().into();
        Share {
            protect_git: self.protect,
            writable: Vec::from_iter((!self.protect).then(Glob::everything)),
            // The guest reads nothing by a copy.
            reveal: vec![Glob::everything()],
            undo: self.undo,
            ..Share::new("casemate cp".into(), host, guest_path.into(), Access::ReadWrite)
        }
    }
}

impl Client {
    /// Copies a file or directory of the host into the guest.
    pub fn copy_in(self, source: &Path, destination: &OsStr) -> Result<Totals> {
        source.metadata().map_err(Error::io(format!("cannot read {}", source.display())))?;
        let name = own_name(source.as_os_str()).map(|name| Text(name.into()));
        let copy = CopySpec { name, ..spec(source, destination)? };
        self.transfer(self.call(Request::Copy { copy })?, |guest, _, totals| {
            match tree::send(source, guest, totals) {
                // The guest has stopped taking it, and says why.
                Err(error)
                    if matches!(
                        error.kind(),
                        ErrorKind::BrokenPipe | ErrorKind::ConnectionReset
                    ) =>
                {
                    tree::acknowledgement(guest).and(Err(error))
                }
                sent => sent.and_then(|()| tree::acknowledgement(guest)),
            }
        })
    }

    /// Copies a file or directory out of the guest, up to `limit` bytes. Gives too the reason for each
    /// entry that was left out.
    pub fn copy_out(
        self,
        home: &Home,
        source: &OsStr,
        given: &CopyOut,
        limit: u64,
    ) -> Result<(Totals, Vec<String>)> {
        let path = given.destination.0.as_ref();
        let to = Destination { path, name: own_name(source), trust: Trust::Guest(limit) };
        let out = CopyOut { destination: Text(to.top()?.into()), ..*given };
        let copy = CopySpec { out: Some(out.clone()), ..spec(path, source)? };
        let Response::CopyRules(rules) = self.call(Request::Copy { copy })? else {
            return Err(Error::Unexpected);
        };
        let mut refusals = Vec::new();
        let totals = self.transfer(self.response()?, |guest, streams, totals| {
            // The operator may copy from a sandbox whose own rights have been taken away.
            let revoker = Revoker::new()?;
            let mut gate = gate(home, &out, *rules, streams, &revoker)?;
            let received = tree::receive(guest, &to, &mut gate, totals);
            received.and(gate.finish().map(|all| refusals = all))
        })?;
        Ok((totals, refusals))
    }

    /// `work` gets the guest's stream, and the others.
    fn transfer(
        &self,
        response: Response,
        work: impl FnOnce(&UnixStream, Vec<UnixStream>, &mut Totals) -> io::Result<()>,
    ) -> Result<Totals> {
        let Response::Streams { count: count @ 1.. } = response else {
            return Err(Error::Unexpected);
        };
        let mut streams = self.streams(count)?;
        let guest = streams.remove(0);
        // Ending the stream has either side remove the file that it is half way through.
        let handle = guest.try_clone()?;
        signals::watch(&[], move |action| {
            action.ends(false).is_none() || handle.shutdown(Shutdown::Both).is_ok()
        })?;
        let mut totals = Totals::default();
        let result = work(&guest, streams, &mut totals);
        let _ = guest.shutdown(Shutdown::Both);
        // The copy stands even if the sandbox has ended since.
        let update = Update::Copied { totals, complete: result.is_ok() };
        let _ = frame::write(&self.socket, &update).map(|()| self.response());
        Ok(result.map(|()| totals)?)
    }
}

fn spec(host_path: &Path, guest_path: &OsStr) -> Result<CopySpec> {
    let host_path = std::path::absolute(host_path)?.to_string_lossy().into();
    Ok(CopySpec { out: None, host_path, guest_path: Text(guest_path.into()), name: None })
}

fn gate(
    home: &Home,
    out: &CopyOut,
    rules: CopyRules,
    streams: Vec<UnixStream>,
    revoker: &Revoker,
) -> io::Result<CopyGate> {
    let share = out.share(&rules.guest_path);
    let user = casemate_scan::User::from_env(home.tracked_directory());
    let scan = casemate_scan::scan(&share, &rules.guard, &user).scan;
    let mut streams = streams.into_iter();
    let (recorder, backup) = streams.next().zip(streams.next()).ok_or(ErrorKind::InvalidData)?;
    let journal = streams.next().map(|own| File::from(OwnedFd::from(own)));
    let channels = Channels { recorder, backup, journal, permit: revoker.permit()? };
    CopyGate::new(ShareConfig::new(&share, rules.guard, scan), channels)
}

/// The last part of a path, if it is a name. `Path::file_name` would skip a last `.`, which
/// stands for a directory's contents.
fn own_name(path: &OsStr) -> Option<&OsStr> {
    let last = path.as_bytes().rsplit(|byte| *byte == b'/').find(|part| !part.is_empty())?;
    (!matches!(last, b"." | b"..")).then(|| OsStr::from_bytes(last))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_source_has_a_name_unless_it_ends_in_dots() {
        let name =
            |path: &'static str| super::own_name(path.as_ref()).and_then(|name| name.to_str());
        assert_eq!(
            ["a/b", "b/", "a/.", "a/..", "/"].map(name),
            [Some("b"), Some("b"), None, None, None]
        );
    }
}
