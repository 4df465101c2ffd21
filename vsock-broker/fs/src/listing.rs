//! Lists directories, with each entry's attributes.

use std::mem::MaybeUninit;

use casemate_record::{Action, Kind};
use rustix::fs::{self, OFlags, RawDir, SeekFrom};
use rustix::io::{Errno, Result};

use crate::reply::{Opened, Reply};
use crate::server::Server;
use crate::tree::{dup, join};

/// Where the offsets of the guest's [own copies](crate::overlay) start, which are listed first. Among
/// the host's offsets, which are small numbers or hashes, none is to be expected here.
const COPIES: u64 = 0x4ca5_e3a7_0000_0000;

impl Server {
    /// With `O_NOATIME` the listing is never from the guest's cache, which holds no attributes.
    pub fn opendir(&mut self, node: u64, flags: u32) -> Result<Opened> {
        let (dentry, stat) = self.locate(node)?;
        let action = Action::Open { read: true, write: false };
        self.may_open_more().map_err(|denial| self.deny(action, &dentry.path, denial))?;
        let directory =
            self.tree.same_file(self.tree.open(&dentry.path, OFlags::DIRECTORY)?, &stat)?;
        let is_unchanged = self.is_as_cached(node, &stat)? && flags & OFlags::NOATIME.bits() == 0;
        Ok(Opened { is_unchanged, ..self.add_handle(node, directory, dentry.path, false)? })
    }

    /// Offsets are the host's own, so a listing keeps its place as entries come and go.
    pub fn readdirplus(
        &mut self,
        handle: u64,
        offset: u64,
        size: usize,
        reply: &mut Reply,
    ) -> Result<()> {
        let handle = self.handles.get(handle)?;
        let node = handle.node;
        let directory = dup(&handle.file)?;
        // The host may have moved it out of the share, or to a name that is hidden.
        let (_, own) = self.locate(node)?;
        let (path, path_state) = self.directory_path(node)?;
        let copies = self.overlay.listed(own.key);
        let is_among_copies = offset == 0 || offset >> 32 == COPIES >> 32;
        for (next, (name, mode)) in (COPIES + 1..).zip(&copies) {
            if let Some(mode) = mode.filter(|_| is_among_copies && next > offset) {
                if !reply.fits_direntplus(name, size) {
                    return Ok(());
                }
                reply.direntplus(name, next, mode, None, next);
            }
        }
        let offset = if is_among_copies { 0 } else { offset };
        fs::seek(&directory, SeekFrom::Start(offset))?;
        let mut buffer = [MaybeUninit::uninit(); 2048];
        let mut entries = RawDir::new(&directory, &mut buffer);
        while let Some(entry) = entries.next() {
            let entry = entry?;
            let name = entry.file_name().to_bytes();
            let next = entry.next_entry_cookie();
            if !reply.fits_direntplus(name, size) {
                break;
            }
            if matches!(name, b"." | b"..") {
                // The guest resolves these by itself.
                let number = own.number ^ own.key.inode ^ entry.ino();
                reply.direntplus(name, number, own.mode, None, next);
                continue;
            }
            let stat = self.tree.stat(&directory, name);
            let path = join(&path, name);
            let path_state = self.config.guard.enter(&path_state, name);
            let is_copied = copies.binary_search_by(|own| (*own.0).cmp(name)).is_ok()
                && stat.is_ok_and(|stat| stat.is(Kind::File));
            if is_copied || self.may_see_at(&path, &path_state, stat.as_ref().ok()).is_err() {
                continue;
            }
            match stat {
                // The guest has to look it up, and then gets its copy.
                Ok(stat) if self.overlay_kind(&path, Some(&stat)).is_some() => {
                    reply.direntplus(name, stat.number, stat.mode, None, next);
                }
                Ok(stat) => {
                    let entry = self.entry(node, name, stat).ok();
                    reply.direntplus(name, stat.number, stat.mode, entry.as_ref(), next);
                }
                Err(Errno::NOENT) => {}
                // A directory may be readable, and not searchable.
                Err(_) => {
                    reply.direntplus(name, entry.ino(), entry.file_type().as_raw_mode(), None, next)
                }
            }
        }
        Ok(())
    }
}
