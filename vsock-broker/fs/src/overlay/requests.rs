//! Answers the guest's requests for its own copies.

use casemate_record::{Action, Decision, Kind};
use rustix::fs::{OFlags, RenameFlags, UTIME_NOW, UTIME_OMIT};
use rustix::io::{Errno, Result};

use super::{FILE_LIMIT, File, Name, OWN, REGULAR, SYMLINK, now};
use crate::autorun::Overlaid;
use crate::reply::{Opened, Reply};
use crate::request::{Request, Wanted};
use crate::rules::{SET_ID, no_set_id};
use crate::server::Server;
use crate::text;

impl Server {
    /// Answers a request if it is about one of these files, and says whether it was.
    pub fn serve_overlay(
        &mut self,
        node: u64,
        request: &Request,
        reply: &mut Reply,
    ) -> Result<bool> {
        match *request {
            Request::Read { handle, .. } | Request::Write { handle, .. }
                if handle & OWN != 0 && !self.overlay.files.contains_key(&handle) =>
            {
                return Err(Errno::BADF);
            }
            Request::Read { handle, offset, size } if handle & OWN != 0 => {
                let bytes = &self.overlay.file(handle)?.bytes;
                let rest = usize::try_from(offset).ok().and_then(|at| bytes.get(at..));
                let rest = rest.unwrap_or_default();
                self.bytes_read += size.min(rest.len()) as u64;
                reply.bytes(&rest[..size.min(rest.len())]);
            }
            Request::Write { handle, offset, append, bytes } if handle & OWN != 0 => {
                self.may_change_copy(handle, Action::Write)?;
                let length = self.overlay.file(handle)?.bytes.len();
                let at = if append { length } else { offset.try_into().unwrap_or(usize::MAX) };
                let file =
                    self.overlay.resize(handle, length.max(at.saturating_add(bytes.len())))?;
                file.bytes[at..][..bytes.len()].copy_from_slice(bytes);
                reply.count(bytes.len()).u32s([0]);
            }
            Request::Release { handle } if handle & OWN != 0 => {
                // The guest's kernel takes no error here. It has had one for the flush.
                let _ = self.publish_file(handle);
                self.overlay.forget(handle, 1);
            }
            Request::Sync { handle, .. } | Request::Flush { handle, .. } if handle & OWN != 0 => {
                // A shell closes one descriptor of the file before it writes to another.
                if !self.overlay.file(handle)?.bytes.is_empty() {
                    self.publish_file(handle)?;
                }
            }
            Request::Lookup(_) | Request::Create { .. } | Request::Symlink { .. } => {
                return self.serve_name(node, request, reply);
            }
            Request::Remove { name, directory: false } => {
                let Some(name) = self.overlaid_name(node, name, Some(Kind::File))? else {
                    return Ok(false);
                };
                self.overlay.slot(name.key())?.node.ok_or(Errno::NOENT)?;
                self.record_copy(Action::Remove, &name)?;
                self.overlay.put(&name, None)?;
                self.publish(&name)?;
            }
            Request::Rename { name, to, flags } => {
                return self.rename_copy((node, name), to, flags);
            }
            // Programs fall back on a copy or a rename.
            Request::Link { file, .. } if file & OWN != 0 => return Err(Errno::XDEV),
            _ if node & OWN == 0 => return Ok(false),
            Request::GetAttributes => reply.attributes(&self.overlay_attributes(node)?),
            Request::SetAttributes(ref wanted) => {
                self.set_copy_attributes(node, wanted)?;
                reply.attributes(&self.overlay_attributes(node)?);
            }
            Request::ReadLink => drop(reply.bytes(&self.overlay.file(node)?.bytes)),
            Request::Open { flags } => {
                let (read, write) = crate::files::access(OFlags::from_bits_retain(flags));
                let name = self.name_of_copy(node)?.ok_or(Errno::STALE)?;
                self.record_copy(Action::Open { read, write }, &name)?;
                self.overlay.file(node)?.references += 1;
                reply.opened(&opened(node, write));
            }
            Request::GetXattr { .. } => return Err(Errno::NODATA),
            Request::ListXattrs { size } => reply.sized(size, &[])?,
            Request::Statistics => return Ok(false),
            _ => return self.overlay.file(node).and(Err(Errno::OPNOTSUPP)),
        }
        Ok(true)
    }

    /// Gives the host what it gets of the copies that are still open.
    pub fn publish_all(&mut self) {
        for node in Vec::from_iter(self.overlay.files.keys().copied()) {
            let _ = self.publish_file(node);
        }
    }

    fn serve_name(&mut self, directory: u64, request: &Request, reply: &mut Reply) -> Result<bool> {
        let (name, new) = match *request {
            Request::Create { name, mode, .. } => (name, Some((None, REGULAR | mode & 0o777))),
            Request::Symlink { name, target } => (name, Some((Some(target), SYMLINK | 0o777))),
            Request::Lookup(name) => (name, None),
            _ => return Ok(false),
        };
        let kind = if matches!(new, Some((Some(_), _))) { Kind::Symlink } else { Kind::File };
        let site = self.child(directory, name)?;
        // Most lookups of such names find nothing, and need no slot.
        let key = self.nodes.get(directory)?.key;
        let is_known = self.overlay.slot((key, name)).is_ok();
        if new.is_none() && site.stat.is_none() && !is_known && name != b"locked" {
            return Ok(false);
        }
        let Some(name) = self.overlaid_site(site, (directory, key), new.map(|_| kind))? else {
            return Ok(false);
        };
        let (found, Some((target, mode))) = (self.overlay.slot(name.key())?.node, new) else {
            let entry = self.overlay.slot(name.key())?.node.map(|own| self.overlay_entry(own));
            reply.entry(entry.transpose()?.as_ref());
            return Ok(true);
        };
        if found.is_some() {
            return Err(Errno::EXIST);
        }
        self.record_copy(Action::Create { kind, target: target.map(text) }, &name)?;
        let content = Some((target.unwrap_or_default().into(), mode));
        let node = self.overlay.put(&name, content)?.ok_or(Errno::IO)?;
        reply.entry(Some(&self.overlay_entry(node)?));
        if target.is_some() {
            return self.publish(&name).map(|()| true);
        }
        let file = self.overlay.file(node)?;
        (file.references, file.is_dirty) = (file.references + 1, true);
        reply.opened(&opened(node, true));
        Ok(true)
    }

    fn rename_copy(&mut self, old: (u64, &[u8]), new: (u64, &[u8]), flags: u32) -> Result<bool> {
        let source = self.child(old.0, old.1)?;
        if source.stat.is_some_and(|stat| !stat.is(Kind::File)) {
            return Ok(false);
        }
        let from = self.overlaid_name(old.0, old.1, None)?;
        let Some(to) = self.overlaid_name(new.0, new.1, None)? else {
            return from.map_or(Ok(false), |from| self.move_out(&from, new, flags).map(|()| true));
        };
        match RenameFlags::from_bits_retain(flags) {
            RenameFlags::NOREPLACE if self.overlay.slot(to.key())?.node.is_some() => {
                return Err(Errno::EXIST);
            }
            flags if !RenameFlags::NOREPLACE.contains(flags) => return Err(Errno::INVAL),
            _ => {}
        }
        let Some(from) = from else {
            // An editor's draft. The guest's kernel goes on to use its node, and gets `ESTALE`.
            let stat = self.existing(Action::Remove, &source)?;
            self.may_read(&stat)
                .map_err(|denial| self.deny(Action::Remove, &source.path, denial))?;
            self.record_copy(Action::Create { kind: Kind::File, target: None }, &to)?;
            let bytes = self.tree.read(&source.path, FILE_LIMIT)?;
            let draft = self.nodes.find(stat.key);
            self.remove(old.0, old.1, false)?;
            self.settle(true);
            draft.into_iter().for_each(|node| self.nodes.disown(node));
            self.overlay.put(&to, Some((bytes, stat.mode & !SET_ID)))?;
            return self.publish(&to).map(|()| true);
        };
        let node = self.overlay.slot(from.key())?.node.ok_or(Errno::NOENT)?;
        if from.key() != to.key() {
            self.may_change_name(&to, Action::Write)?;
            self.record_copy(
                Action::Rename { to: self.shown(&to.site.path), exchange: false },
                &from,
            )?;
            self.overlay.put(&to, None)?;
            (self.overlay.slot(from.key())?.node, self.overlay.slot(to.key())?.node) =
                (None, Some(node));
            self.overlay.file(node)?.link = Some((new.0, new.1.into()));
            self.publish(&to)?;
            self.publish(&from)?;
        }
        Ok(true)
    }

    /// Moves a copy to a name that is the host's. The guest's kernel goes on to use its node, and gets
    /// `ESTALE`.
    fn move_out(&mut self, from: &Name, (directory, name): (u64, &[u8]), flags: u32) -> Result<()> {
        let site = self.child(directory, name)?;
        let node = self.overlay.slot(from.key())?.node.ok_or(Errno::NOENT)?;
        let File { bytes, mode, .. } = self.overlay.file(node)?;
        let bytes = bytes.clone();
        let is_plain = *mode & !0o666 == REGULAR;
        if flags != 0 || site.stat.is_some() || !is_plain {
            // `mv` then copies it.
            return Err(Errno::XDEV);
        }
        let action = Action::Rename { to: self.shown(&site.path), exchange: false };
        let verdict = self.may_create(&site, Kind::File).and(self.may_make_more());
        verdict.map_err(|denial| self.deny(action.clone(), &from.site.path, denial))?;
        self.record_copy(action, from)?;
        self.replace(&site, Some(bytes))?;
        self.overlay.put(from, None)?;
        self.overlay.forget(node, u64::MAX);
        self.publish(from)
    }

    fn set_copy_attributes(&mut self, node: u64, wanted: &Wanted) -> Result<()> {
        self.may_change_copy(node, Action::Write)?;
        if let Some(size) = wanted.size {
            self.overlay.resize(node, size.try_into().unwrap_or(usize::MAX))?;
        }
        let file = self.overlay.file(node)?;
        if let Some(mode) = wanted.mode {
            no_set_id(Kind::File, mode).map_err(|denial| denial.errno)?;
            file.mode = file.mode & !0o7777 | mode & 0o777;
        }
        match wanted.times.map(|[_, modified]| (modified.tv_sec, modified.tv_nsec)) {
            None | Some((_, UTIME_OMIT)) => {}
            Some((_, UTIME_NOW)) => file.modified = now(),
            Some((seconds, rest)) => file.modified = (seconds, rest.try_into().unwrap_or(0)),
        }
        Ok(())
    }

    fn publish_file(&mut self, node: u64) -> Result<()> {
        if !self.overlay.file(node)?.is_dirty {
            return Ok(());
        }
        self.name_of_copy(node)?.map_or(Ok(()), |name| self.publish(&name))
    }

    /// Where a copy is, if it is still the guest's file there.
    fn name_of_copy(&mut self, node: u64) -> Result<Option<Name>> {
        let Some((directory, name)) = self.overlay.file(node)?.link.clone() else {
            return Ok(None);
        };
        let name = self.overlaid_name(directory, &name, None)?;
        Ok(name
            .filter(|name| self.overlay.slot(name.key()).is_ok_and(|slot| slot.node == Some(node))))
    }

    fn may_change_copy(&mut self, node: u64, action: Action) -> Result<()> {
        let name = self.name_of_copy(node)?.ok_or(Errno::STALE)?;
        self.may_change_name(&name, action)
    }

    /// The policy's own rules hold for the copy too.
    fn may_change_name(&mut self, name: &Name, action: Action) -> Result<()> {
        let mut verdict = self.may_hold(&name.site.place, Kind::File);
        if name.kind == Overlaid::CheckedOut && !self.is_checking_out() {
            verdict = verdict.and(self.spares_autorun(&name.site.path, Kind::File));
        }
        verdict.map_err(|denial| self.deny(action, &name.site.path, denial))
    }

    fn record_copy(&mut self, action: Action, name: &Name) -> Result<()> {
        if !matches!(action, Action::Open { write: false, .. }) {
            self.may_change_name(name, action.clone())?;
        }
        self.record(action, &name.site.path, Decision::Allow { rule: "guest-copy".into() })
            .map(drop)
    }
}

/// Its last close has to wait until the host has its part.
fn opened(node: u64, write: bool) -> Opened {
    Opened { handle: node, is_unchanged: false, needs_flush: write }
}
