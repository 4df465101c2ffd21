//! Decides requests, and records the decisions.

use casemate_policy::share::{Place, Refusal};
use casemate_record::{Action, Decision, FileEvent, Kind};
use rustix::io::{Errno, Result};

use crate::recorder::Recorded;
use crate::server::Server;
use crate::tree::{Site, Stat};

/// `S_ISUID` and `S_ISGID`.
pub const SET_ID: u32 = 0o6000;

pub struct Denial {
    pub errno: Errno,
    pub refusal: Refusal,
}

pub type Verdict = std::result::Result<(), Denial>;

/// Refuses with `errno`, if there is a reason to.
pub fn unless(refusal: Option<&Refusal>, errno: Errno) -> Verdict {
    refusal.map_or(Ok(()), |refusal| Err(Denial { errno, refusal: refusal.clone() }))
}

pub fn refuse(errno: Errno, rule: &str, reason: &str) -> Verdict {
    Err(Denial { errno, refusal: Refusal::new(rule, reason) })
}

/// Refuses what would go past one of the share's `limits`.
pub fn within(is_within: bool, errno: Errno, key: &str, limit: u64) -> Verdict {
    if is_within {
        return Ok(());
    }
    let refusal =
        Refusal::new("limit", format!("is past the share's limit of {limit} for `{key}`"));
    let remedy = Some(format!("raise the share's `limits.{key}` in a policy"));
    Err(Denial { errno, refusal: Refusal { remedy, ..refusal } })
}

/// A directory's set-group-id bit only passes its group on.
pub fn no_set_id(kind: Kind, mode: u32) -> Verdict {
    if mode & SET_ID == 0 || kind == Kind::Directory {
        return Ok(());
    }
    refuse(Errno::PERM, "special-files", "would be a set-id file")
}

impl Server {
    /// Records the verdict. An error is what the guest is to be told.
    pub fn decide(&mut self, action: Action, path: &[u8], verdict: Verdict) -> Result<Recorded> {
        match verdict {
            Ok(()) => self.record(action, path, Decision::Allow { rule: self.terms.rule.clone() }),
            Err(denial) => Err(self.deny(action, path, denial)),
        }
    }

    pub fn deny(&mut self, action: Action, path: &[u8], denial: Denial) -> Errno {
        let Refusal { rule, reason, remedy } = denial.refusal;
        let reason = format!("{} {reason}", self.shown(path));
        self.record(action, path, Decision::Deny { rule, reason, remedy })
            .err()
            .unwrap_or(denial.errno)
    }

    pub fn is_visible(&self, site: &Site) -> bool {
        self.may_see(site).is_ok()
    }

    pub fn may_see(&self, site: &Site) -> Verdict {
        self.may_see_at(&site.path, &site.place, site.stat.as_ref())
    }

    pub fn may_see_at(&self, path: &[u8], place: &Place, stat: Option<&Stat>) -> Verdict {
        unless(self.terms.guard.hidden(place), Errno::NOENT)?;
        if stat.is_some_and(|stat| stat.is_kernel_interface) {
            return refuse(Errno::NOENT, "special-files", "is an interface of the host's kernel");
        }
        stat.map_or(Ok(()), |stat| self.spares_secret(path, stat))
    }

    pub fn may_make_more(&self) -> Verdict {
        let limit = self.terms.limits.files;
        within(self.changes.files_made() < limit, Errno::DQUOT, "files", limit.into())
    }

    /// Whether this many more bytes may be written.
    pub fn may_write_more(&self, bytes: u64) -> Verdict {
        let limit = self.terms.limits.bytes_written;
        let is_within = self.bytes_written.checked_add(bytes).is_some_and(|sum| sum <= limit);
        within(is_within, Errno::DQUOT, "bytes_written", limit)
    }

    /// Whether the guest may still change anything at all.
    pub fn may_write(&self) -> Verdict {
        if self.permit.stands() {
            return Ok(());
        }
        refuse(Errno::ROFS, "contained", "is read-only, as the sandbox has been restricted")
    }

    /// Whether a file of this kind may appear at a place, or leave it.
    pub fn may_hold(&self, place: &Place, kind: Kind) -> Verdict {
        self.may_write()?;
        let guard = &self.terms.guard;
        let is_all_read_only = guard.protected(guard.root()).is_some();
        unless(guard.protected(place), if is_all_read_only { Errno::ROFS } else { Errno::ACCESS })?;
        if kind == Kind::Symlink
            && let Some(refusal) = guard.leads_to_protected(place)
        {
            let reason = format!("cannot be a link, as a path beneath it {}", refusal.reason);
            unless(Some(&Refusal { reason, ..refusal.clone() }), Errno::ACCESS)?;
        }
        Ok(())
    }

    pub fn may_create(&self, site: &Site, kind: Kind) -> Verdict {
        self.may_hold(&site.place, kind)?;
        if kind == Kind::Device {
            return refuse(Errno::PERM, "special-files", "would be a device");
        }
        self.may_see(site).map_err(|denial| Denial { errno: Errno::ACCESS, ..denial })?;
        self.spares_autorun(&site.path, kind)?;
        self.may_complete_repository(&site.path, kind, false)?;
        self.changes.has_room(site.path.len(), 1)
    }

    /// Whether what is at a site may lose that name.
    pub fn may_remove(&self, site: &Site, stat: &Stat) -> Verdict {
        self.may_see(site)?;
        self.may_hold(&site.place, stat.key.kind)?;
        self.spares_autorun(&site.path, stat.key.kind)?;
        self.spares_repository(&site.path, stat)?;
        self.changes.has_room(site.path.len(), 1)
    }

    /// Whether the file itself may change, which shows under all of its names.
    pub fn may_change(&mut self, site: &Site, stat: &Stat) -> Verdict {
        self.may_hold(&site.place, Kind::File)?;
        // Closing one of the host's directories would turn its hooks off.
        let is_own = self.own_directories.contains(&stat.identity());
        self.spares_autorun(&site.path, if is_own { Kind::Directory } else { Kind::File })?;
        self.spares_repository(&site.path, stat)?;
        if stat.is(Kind::Device) {
            return refuse(Errno::PERM, "special-files", "is a device");
        }
        self.other_names(stat).may_change()?;
        self.changes.has_room(site.path.len(), 1)
    }

    pub fn may_read(&mut self, stat: &Stat) -> Verdict {
        let guard = &self.terms.guard;
        if guard.may_hide(guard.root()) { self.other_names(stat).may_read() } else { Ok(()) }
    }

    pub fn record(&mut self, action: Action, path: &[u8], decision: Decision) -> Result<Recorded> {
        let event = FileEvent::Request { action, path: self.shown(path), decision };
        self.recorder.record(&[event]).or(Err(Errno::IO))
    }
}
