//! Who a sandbox's jails are on the host.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;

use anyhow::{Context, Result, bail};
use rustix::io::Errno;
use rustix::process::{getegid, geteuid};
use rustix::thread::CapabilitySet;

use crate::RangeLock;
use crate::owners::{self, Ids, Owners};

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
    owners: Option<(Owners, (u32, u32))>,
    lease: Option<File>,
}

impl Identity {
    /// For the host's root, an id that no other sandbox has. For anyone else, their own: that
    /// includes the root of a user namespace, who is an ordinary user outside it.
    pub fn acquire() -> Result<Self> {
        let map = fs::read_to_string("/proc/self/uid_map").context("cannot read /proc")?;
        let has_every_id = map.split_whitespace().eq(["0", "0", "4294967295"]);
        if !(geteuid().is_root() && has_every_id) {
            return Ok(Self {
                uid: geteuid().as_raw(),
                gid: getegid().as_raw(),
                is_assigned: false,
                owners: None,
                lease: None,
            });
        }
        let mut options = File::options();
        options.write(true).create(true).mode(0o600).custom_flags(libc::O_NOFOLLOW);
        let leases = options.open(LEASES).with_context(|| format!("cannot open {LEASES}"))?;
        for id in SANDBOX_IDS {
            if try_lock(&leases, id).with_context(|| format!("cannot lock {LEASES}"))? {
                return Ok(Self {
                    uid: id,
                    gid: id,
                    is_assigned: true,
                    owners: None,
                    lease: Some(leases),
                });
            }
        }
        bail!("all {} sandbox user ids are in use", SANDBOX_IDS.len())
    }

    /// Who is to serve files that belong to `uid` and `gid`. Root hands that to their owner, since
    /// a jail cannot override permissions. Anyone else serves them in person.
    pub fn for_files_of(&self, uid: u32, gid: u32) -> Self {
        let (uid, gid) = if self.is_assigned { (uid, gid) } else { (self.uid, self.gid) };
        Self { uid, gid, ..self.without_lease() }
    }

    /// Who is to serve the files of a container, whichever of its users they belong to.
    pub fn for_files_of_all(&self, all: Owners) -> Result<Self> {
        let found = owners::member(&all.users, self.uid).zip(owners::member(&all.groups, self.gid));
        let ((inner_uid, uid), (inner_gid, gid)) =
            found.context("the container's id mappings have no root")?;
        Ok(Self { uid, gid, owners: Some((all, (inner_uid, inner_gid))), ..self.without_lease() })
    }

    pub(crate) fn without_lease(&self) -> Self {
        Self { owners: self.owners.clone(), lease: None, ..*self }
    }

    /// Its user and group inside the jail.
    pub(crate) fn inner(&self) -> (u32, u32) {
        self.owners.as_ref().map_or((INNER_ID, INNER_ID), |(_, inner)| *inner)
    }

    pub(crate) fn capabilities(&self) -> CapabilitySet {
        self.owners.as_ref().map_or(CapabilitySet::empty(), |_| owners::RIGHTS)
    }

    /// The jail's `uid_map` and `gid_map`.
    pub(crate) fn maps(&self) -> [String; 2] {
        let alone = |outside| owners::lines(&[Ids { inside: INNER_ID, outside, count: 1 }]);
        match &self.owners {
            Some((all, _)) => [&all.users, &all.groups].map(|map| owners::lines(map)),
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
