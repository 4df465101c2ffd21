//! Prefetches entries for a program that goes through a directory name by name, as `git status` does.
//!
//! Each name costs a round trip, while a listing brings the kernel some twenty at once. So after a few
//! lookups in one directory, init lists it and throws the result away.

use std::collections::HashMap;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use rustix::fs::{Mode, OFlags, RawDir};

use crate::abi::{FUSE_CREATE, FUSE_LOOKUP, FUSE_MKDIR, FUSE_SYMLINK, FuseInHeader};

/// How many lookups in a directory within `WINDOW` start a listing.
const LOOKUPS: u32 = 4;
/// About as long as the kernel trusts what a listing brought.
const WINDOW: Duration = Duration::from_millis(700);
/// The most entries in one listing, so that a huge directory costs a few lookups little.
const ENTRIES: usize = 512;
/// The most directories that are counted.
const DIRECTORIES: usize = 256;
/// The most directories that are listed at once. `git status` has up to 20 threads, each in its own.
const LISTERS: usize = 20;

pub struct Prefetcher {
    /// By node: the lookups since a time.
    counts: HashMap<u64, (u32, Instant)>,
    /// Each thread that is listing has a clone.
    mount: Arc<Mount>,
}

struct Mount {
    root: Arc<OwnedFd>,
    /// Opening by handle needs more than `O_PATH`.
    opened: OnceLock<Option<OwnedFd>>,
}

impl Prefetcher {
    pub fn new(root: Arc<OwnedFd>) -> Self {
        Self { counts: HashMap::new(), mount: Arc::new(Mount { root, opened: OnceLock::new() }) }
    }

    pub fn observe(&mut self, request: &FuseInHeader) {
        let node = request.nodeid;
        // Each of these follows a lookup that a listing cannot spare.
        if [FUSE_SYMLINK, FUSE_MKDIR, FUSE_CREATE].contains(&request.opcode) {
            self.counts.remove(&node);
        } else if request.opcode == FUSE_LOOKUP {
            let now = Instant::now();
            if self.counts.len() >= DIRECTORIES {
                self.counts.clear();
            }
            let (count, since) = self.counts.entry(node).or_insert((0, now));
            if now - *since > WINDOW {
                *count = 0;
                *since = now;
            }
            *count += 1;
            if *count == LOOKUPS && Arc::strong_count(&self.mount) <= LISTERS {
                let mount = self.mount.clone();
                let _ = thread::Builder::new().stack_size(64 << 10).spawn(move || mount.list(node));
            }
        }
    }
}

impl Mount {
    fn list(&self, node: u64) -> Option<usize> {
        let open = || rustix::fs::openat(&self.root, c".", OFlags::CLOEXEC, Mode::empty()).ok();
        let directory = open_node(self.opened.get_or_init(open).as_ref()?, node)?;
        let mut buffer = [MaybeUninit::uninit(); 8192];
        let mut entries = RawDir::new(directory, &mut buffer);
        Some((0..ENTRIES).take_while(|_| entries.next().is_some_and(|entry| entry.is_ok())).count())
    }
}

fn open_node(mount: &OwnedFd, node: u64) -> Option<OwnedFd> {
    const FILEID_INO64_GEN: u32 = 0x81;
    // `struct file_handle`: its length and type, then the node's two halves and its generation.
    let high = (node >> 32).try_into().ok()?;
    let low = (node & 0xffff_ffff).try_into().ok()?;
    let handle: [u32; 5] = [12, FILEID_INO64_GEN, high, low, 0];
    // `O_NOATIME` has the server list it anew.
    let flags = libc::O_NOATIME | libc::O_DIRECTORY | libc::O_CLOEXEC;
    // SAFETY: the call only reads `handle`, which is as long as it says.
    let fd = unsafe {
        libc::syscall(libc::SYS_open_by_handle_at, mount.as_raw_fd(), &raw const handle, flags)
    };
    let fd = fd.try_into().ok().filter(|fd| *fd >= 0)?;
    // SAFETY: the kernel has just made this descriptor for us.
    Some(unsafe { OwnedFd::from_raw_fd(fd) })
}
