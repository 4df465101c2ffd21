//! Looks ahead for a program that goes through a folder name by name, as `git status` does.
//!
//! Each name costs a round trip, while a listing brings the kernel some twenty at once. So after a few
//! lookups in one folder, init lists it and throws the result away.

use std::collections::HashMap;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::mpsc::{self, SyncSender};
use std::time::{Duration, Instant};

use rustix::fs::{Mode, OFlags, RawDir};

use crate::background;

/// How many lookups in a folder within `WINDOW` start a listing.
const LOOKUPS: u32 = 6;
/// About as long as the kernel trusts what a listing brought.
const WINDOW: Duration = Duration::from_millis(700);
/// The most entries in one listing, so that a huge folder costs a few lookups little.
const ENTRIES: usize = 512;
/// The most folders that are counted, or waiting to be listed.
const FOLDERS: usize = 64;

pub struct Ahead {
    /// By node: the lookups since a time.
    counts: HashMap<u64, (u32, Instant)>,
    folders: SyncSender<u64>,
}

impl Ahead {
    pub fn new(root: Arc<OwnedFd>) -> Self {
        let (folders, queue) = mpsc::sync_channel(FOLDERS);
        background(move || {
            let mut mount = None;
            for node in queue {
                let open = || rustix::fs::openat(&root, c".", OFlags::CLOEXEC, Mode::empty()).ok();
                mount = mount.or_else(open);
                mount.as_ref().and_then(|mount| open_node(mount, node)).inspect(list);
            }
        });
        Self { counts: HashMap::new(), folders }
    }

    /// Takes note of a request, by the opcode and node in its `fuse_in_header`.
    pub fn observe(&mut self, request: &[u8]) {
        const LOOKUP: u8 = 1;
        /// SYMLINK, MKDIR and CREATE, each of which follows a lookup that a listing cannot spare.
        const MAKES: [u8; 3] = [6, 9, 35];
        let Some(node) = request.get(16..).and_then(<[u8]>::first_chunk) else { return };
        let (opcode, node) = (request[4], u64::from_le_bytes(*node));
        if MAKES.contains(&opcode) {
            self.counts.remove(&node);
        } else if opcode == LOOKUP {
            let now = Instant::now();
            if self.counts.len() >= FOLDERS {
                self.counts.clear();
            }
            let own = self.counts.entry(node).or_insert((0, now));
            *own = if now - own.1 > WINDOW { (1, now) } else { (own.0 + 1, own.1) };
            if own.0 == LOOKUPS {
                let _ = self.folders.try_send(node);
            }
        }
    }
}

fn open_node(mount: &OwnedFd, node: u64) -> Option<OwnedFd> {
    const FILEID_INO64_GEN: u32 = 0x81;
    // `struct file_handle`: its length and type, then the node's two halves and its generation.
    let (high, low) = ((node >> 32).try_into().ok()?, (node & 0xffff_ffff).try_into().ok()?);
    let handle: [u32; 5] = [12, FILEID_INO64_GEN, high, low, 0];
    let flags = libc::O_DIRECTORY | libc::O_CLOEXEC;
    // SAFETY: the call only reads `handle`, which is as long as it says.
    let fd = unsafe {
        libc::syscall(libc::SYS_open_by_handle_at, mount.as_raw_fd(), &raw const handle, flags)
    };
    let fd = fd.try_into().ok().filter(|fd| *fd >= 0)?;
    // SAFETY: the kernel has just made this descriptor for us.
    Some(unsafe { OwnedFd::from_raw_fd(fd) })
}

fn list(folder: &OwnedFd) {
    let mut buffer = [MaybeUninit::uninit(); 8192];
    let mut entries = RawDir::new(folder, &mut buffer);
    (0..ENTRIES).take_while(|_| entries.next().is_some_and(|entry| entry.is_ok())).for_each(drop);
}
