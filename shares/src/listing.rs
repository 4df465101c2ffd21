//! Lists folders, with each entry's attributes.

use std::mem::MaybeUninit;

use casemate_evidence::Action;
use rustix::fs::{self, OFlags, RawDir, SeekFrom};
use rustix::io::{Errno, Result};

use crate::reply::{Opened, Reply};
use crate::server::Server;

impl Server {
    /// With `O_NOATIME` the listing is never from the guest's cache, which holds no attributes.
    pub fn open_folder(&mut self, node: u64, flags: u32) -> Result<Opened> {
        let (site, stat) = self.locate(node)?;
        let action = Action::Open { read: true, write: false };
        self.may_hold_more().map_err(|denial| self.deny(action, &site.path, denial))?;
        let folder = self.tree.open(&site.path, OFlags::DIRECTORY)?;
        if self.tree.stat(&folder, b"")?.key != stat.key {
            return Err(Errno::STALE);
        }
        let is_unchanged = self.is_as_cached(node, &stat)? && flags & OFlags::NOATIME.bits() == 0;
        Ok(Opened { is_unchanged, ..self.hold(node, folder, site.path, false)? })
    }

    /// Offsets are the host's own, so a listing keeps its place as entries come and go.
    pub fn list(&mut self, handle: u64, offset: u64, size: usize, reply: &mut Reply) -> Result<()> {
        let handle = self.handles.get(handle)?;
        let (node, folder) = (handle.node, rustix::io::fcntl_dupfd_cloexec(&handle.file, 0)?);
        // The host may have moved it out of the share, or to a name that is hidden.
        let ((_, own), (_, place)) = (self.locate(node)?, self.route(node)?);
        fs::seek(&folder, SeekFrom::Start(offset))?;
        let mut buffer = [MaybeUninit::uninit(); 2048];
        let mut entries = RawDir::new(&folder, &mut buffer);
        while let Some(entry) = entries.next() {
            let entry = entry?;
            let (name, next) = (entry.file_name().to_bytes(), entry.next_entry_cookie());
            if !reply.can_list(name, size) {
                break;
            }
            if matches!(name, b"." | b"..") {
                // The guest resolves these by itself.
                let number = own.number ^ own.key.inode ^ entry.ino();
                reply.listed(name, number, own.mode, None, next);
                continue;
            }
            let stat = self.tree.stat(&folder, name);
            if self.may_see(&self.terms.guard.enter(&place, name), stat.as_ref().ok()).is_err() {
                continue;
            }
            match stat {
                Ok(stat) => {
                    let entry = self.entry(node, name, stat).ok();
                    reply.listed(name, stat.number, stat.mode, entry.as_ref(), next);
                }
                Err(Errno::NOENT) => {}
                // A folder may be readable, and not searchable.
                Err(_) => {
                    reply.listed(name, entry.ino(), entry.file_type().as_raw_mode(), None, next)
                }
            }
        }
        Ok(())
    }
}
