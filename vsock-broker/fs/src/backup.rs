//! What a server asks of the supervisor's backup server: all that reaches past the jail.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use casemate_protocol::frame::{self, Message};
use casemate_protocol::handoff;
use rustix::io::{Errno, Result};
use serde::{Deserialize, Serialize};

/// A request. A path is one within the share: empty, or starting with a slash.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Back up what is at a path. The answer is its number, or `EDQUOT` past the limit.
    BackUp {
        /// Where.
        path: Vec<u8>,
        /// Whether it is about to lose its only name, so that a hard link will do.
        may_link: bool,
    },
    /// Let go of one that did not change after all.
    Discard(u64),
    /// Open a single-file share by its path. The answer is 0 if that is still the file in the jail,
    /// and otherwise 1, which a descriptor follows.
    Reopen {
        /// Whether for writing too.
        write: bool,
    },
    /// Put it on record if the host has moved the share.
    Locate,
}

/// A number, or an error's.
#[derive(Serialize, Deserialize)]
pub struct Response(pub std::result::Result<u64, i32>);

impl Message for Request {
    const LIMIT: usize = 20 << 10;
}

impl Message for Response {
    const LIMIT: usize = 256;
}

pub(crate) struct BackupClient(pub(crate) UnixStream);

impl BackupClient {
    pub(crate) fn request(&self, request: &Request) -> Result<u64> {
        let answer = frame::write(&self.0, request).and_then(|()| frame::read(&self.0));
        let Response(answer) = answer.ok().flatten().ok_or(Errno::IO)?;
        answer.map_err(Errno::from_raw_os_error)
    }

    pub(crate) fn reopen(&self, write: bool) -> Result<Option<OwnedFd>> {
        if self.request(&Request::Reopen { write })? == 0 {
            return Ok(None);
        }
        Ok(Some(handoff::accept(&self.0).ok().flatten().ok_or(Errno::IO)?.1.into()))
    }
}
