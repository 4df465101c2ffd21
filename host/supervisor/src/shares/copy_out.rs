//! A copy out of the guest. It gets the rules, the record and the undo of a share at its destination.
//!
//! The client writes the files, and stands where a share's server would.

use std::ffi::OsString;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use casemate_policy::share::{Access, Glob, Guard, Share};
use casemate_protocol::permit::Grant;
use casemate_shares::{Channels, CopyGate, ShareConfig};
use serde::{Deserialize, Serialize};

use crate::{Home, Sandbox};

/// Which of the defaults a copy out keeps.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Safeguards {
    /// What the host would run by itself is left out.
    pub protect: bool,
    /// What it replaces is kept.
    pub undo: bool,
}

/// What a client asks for.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Outward {
    /// What the guest's path is to become, absolute and free of links.
    pub(crate) destination: OsString,
    pub(crate) safeguards: Safeguards,
}

/// What the supervisor answers. The streams follow: the guest's, the recorder's, the keeper's, and the
/// journal if there is one.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Fenced {
    guard: Guard,
    pub(crate) guest_path: String,
}

impl Outward {
    /// The destination, as the record has it.
    pub(crate) fn shown(&self) -> String {
        super::serve::shown(self.destination.as_ref())
    }

    fn share(&self, guest_path: &str) -> Share {
        let Safeguards { protect, undo } = self.safeguards;
        let host = PathBuf::from(&self.destination);
        let guest = guest_path.into();
        Share {
            protect_git: protect,
            writable: Vec::from_iter((!protect).then(Glob::everything)),
            // The guest reads nothing by a copy.
            reveal: vec![Glob::everything()],
            undo,
            ..Share::new("casemate cp".into(), host, guest, Access::ReadWrite)
        }
    }

    /// The client's side. The grant must outlive the gate.
    pub(crate) fn gate(
        &self,
        home: &Home,
        fenced: Fenced,
        streams: Vec<UnixStream>,
    ) -> Result<(CopyGate, Grant)> {
        let share = self.share(&fenced.guest_path);
        let grant = Grant::new()?;
        let scan = casemate_scan::scan(&share, &fenced.guard, &super::serve::user(home)).scan;
        let mut streams = streams.into_iter();
        let (recorder, backup) = streams.next().zip(streams.next()).context("no stream came")?;
        let journal = streams.next().map(|own| File::from(OwnedFd::from(own)));
        // The operator may copy from a sandbox whose own rights have been taken away.
        let channels = Channels { recorder, backup, journal, permit: grant.permit()? };
        Ok((CopyGate::new(ShareConfig::new(&share, fenced.guard, scan), channels)?, grant))
    }
}

impl Sandbox {
    /// Gives the copy's number among the shares, and what its client needs.
    pub(crate) fn admit_copy(
        &mut self,
        outward: &Outward,
        guest_path: &Path,
    ) -> Result<(u32, Fenced, Vec<UnixStream>)> {
        let guest_path =
            guest_path.components().collect::<PathBuf>().to_string_lossy().into_owned();
        let share = outward.share(&guest_path);
        let number = self.shares.next_number();
        self.taint(&share)?;
        let (recorder, backup, journal) = self.attend(number, &share, None)?;
        let journal = journal.map(|own| UnixStream::from(OwnedFd::from(own)));
        let fenced = Fenced { guard: self.shares.guard(&share), guest_path };
        Ok((number, fenced, [recorder, backup].into_iter().chain(journal).collect()))
    }
}
