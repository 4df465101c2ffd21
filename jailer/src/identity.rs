//! Who a sandbox's jails are on the host.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;

use rustix::io::Errno;
use rustix::process::{getegid, geteuid};
use rustix::thread::CapabilitySet;
use tracing::debug;

use crate::error::{Error, IoContext, Result};
use crate::id_map::{self, IdMapping, IdMappings};
use crate::procfs::read_proc;
use crate::range_lock::RangeLock;

/// Above the ranges that `useradd` and systemd give to users and containers.
const SANDBOX_IDS: Range<u32> = 0x7000_0000..0x7001_0000;
/// Byte `n` is locked while id `n` is in use. The kernel drops the lock however its holder ends.
const LEASES: &str = "/run/casemate-uids.lock";

/// The user and group inside a jail. It is not 0, so `exec` grants no capability.
const INNER_ID: u32 = 65534;

/// The user and group of one sandbox's jails.
#[derive(Debug)]
pub struct Identity {
    pub(crate) uid: u32,
    pub(crate) gid: u32,
    /// Whether root chose it. Otherwise it is the supervisor's own.
    pub(crate) is_assigned: bool,
    /// With these, also its own user and group among them.
    mappings: Option<(IdMappings, (u32, u32))>,
    lease: Option<File>,
}

impl Identity {
    /// For the host's root, an id that no other sandbox has. For anyone else, their own: that
    /// includes the root of a user namespace, who is an ordinary user outside it.
    pub fn acquire() -> Result<Self> {
        let map = read_proc("self/uid_map")?;
        let has_every_id = map.split_whitespace().eq(["0", "0", "4294967295"]);
        let uid = geteuid().as_raw();
        let gid = getegid().as_raw();
        let own = Self { uid, gid, is_assigned: false, mappings: None, lease: None };
        if !(uid == 0 && has_every_id) {
            debug!(uid, "not the host's root, so the jails run as this user");
            return Ok(own);
        }
        let mut options = File::options();
        options.write(true).create(true).mode(0o600).custom_flags(libc::O_NOFOLLOW);
        let leases = options.open(LEASES).action(format!("open {LEASES}"))?;
        for id in SANDBOX_IDS {
            if try_lock(&leases, id).action(format!("lock {LEASES}"))? {
                debug!(uid = id, "leased a user id for the jails");
                return Ok(Self {
                    uid: id,
                    gid: id,
                    is_assigned: true,
                    lease: Some(leases),
                    ..own
                });
            }
        }
        Err(Error::NoFreeUid(SANDBOX_IDS.len()))
    }

    /// The identity of a file server whose share belongs to `uid` and `gid`. Under root that is the
    /// owner, since a jail cannot override permissions. Under anyone else it is that user.
    pub fn for_file_owner(&self, uid: u32, gid: u32) -> Self {
        let (uid, gid) = if self.is_assigned { (uid, gid) } else { (self.uid, self.gid) };
        Self { uid, gid, ..self.without_lease() }
    }

    /// The identity of a container's file server, which handles the files of all its users.
    pub fn with_id_mappings(&self, mappings: IdMappings) -> Result<Self> {
        let found = id_map::find_or_root(&mappings.users, self.uid)
            .zip(id_map::find_or_root(&mappings.groups, self.gid));
        let ((inner_uid, uid), (inner_gid, gid)) = found.ok_or(Error::RootNotMapped)?;
        let mappings = Some((mappings, (inner_uid, inner_gid)));
        Ok(Self { uid, gid, mappings, lease: None, ..*self })
    }

    pub(crate) fn without_lease(&self) -> Self {
        Self { mappings: self.mappings.clone(), lease: None, ..*self }
    }

    /// Its user and group inside the jail.
    pub(crate) fn inner(&self) -> (u32, u32) {
        self.mappings.as_ref().map_or((INNER_ID, INNER_ID), |(_, inner)| *inner)
    }

    pub(crate) fn capabilities(&self) -> CapabilitySet {
        self.mappings.as_ref().map_or(CapabilitySet::empty(), |_| id_map::CAPABILITIES)
    }

    /// The jail's `uid_map` and `gid_map`.
    pub(crate) fn maps(&self) -> [String; 2] {
        let alone = |outside| id_map::format(&[IdMapping { inside: INNER_ID, outside, count: 1 }]);
        match &self.mappings {
            Some((mappings, _)) => {
                [&mappings.users, &mappings.groups].map(|map| id_map::format(map))
            }
            None => [self.uid, self.gid].map(alone),
        }
    }

    /// Whether a user id is one of those that root gives to sandboxes.
    pub fn is_sandbox_user(uid: u32) -> bool {
        SANDBOX_IDS.contains(&uid)
    }

    /// The user id, as the supervisor sees it.
    pub fn uid(&self) -> u32 {
        self.uid
    }

    /// Whether the id is this sandbox's alone.
    pub fn is_dedicated(&self) -> bool {
        self.lease.is_some()
    }
}

fn try_lock(file: &File, byte: u32) -> io::Result<bool> {
    let lock = RangeLock { kind: libc::F_WRLCK, start: byte.into(), length: 1 };
    match lock.set(file.as_fd()) {
        Err(Errno::AGAIN) => Ok(false),
        result => Ok(result.map(|()| true)?),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_leased_id_is_refused_to_a_second_holder() {
        let first = tempfile::NamedTempFile::new().unwrap();
        let second = first.reopen().unwrap();
        assert!(try_lock(first.as_file(), 7).unwrap());
        assert!(!try_lock(&second, 7).unwrap());
        assert!(try_lock(&second, 8).unwrap());
    }
}
