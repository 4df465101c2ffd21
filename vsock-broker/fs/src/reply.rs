//! Writes the replies of linux/fuse.h.

use std::time::Duration;

use casemate_jailer::RangeLock;
use casemate_protocol::fuse::{MESSAGE_LIMIT, Owner, TRANSFER_LIMIT};
use rustix::fs::StatVfs;
use rustix::io::{Errno, Result};

use crate::tree::Stat;

/// How long the guest may trust a name or its attributes. An edit on the host must show within a
/// second, and the reply takes some of that.
const VALIDITY: Duration = Duration::from_millis(800);
const HEADER: usize = 16;
/// `fuse_entry_out` and `fuse_dirent`, without the name.
const LISTED: usize = 128 + 24;

/// A file as the guest is to see it.
pub struct Attributes {
    pub stat: Stat,
    pub owner: Owner,
}

/// A node that the guest now holds one more lookup of.
pub struct Entry {
    pub node: u64,
    pub attributes: Attributes,
    /// Whether the guest may not remember the name.
    pub is_volatile: bool,
}

pub struct Opened {
    pub handle: u64,
    /// Whether what the guest has cached of the file is still good.
    pub is_unchanged: bool,
    /// Whether each `close` is to be told. That costs a round trip, and only it ends a process's locks
    /// while others still have the descriptor.
    pub needs_flush: bool,
}

/// The one reply that is being made.
pub struct Reply {
    buffer: Vec<u8>,
    end: usize,
}

impl Reply {
    pub fn new() -> Self {
        Self { buffer: vec![0; MESSAGE_LIMIT], end: HEADER }
    }

    /// The whole message. The next reply starts empty.
    pub fn finish(&mut self, unique: u64, result: Result<()>) -> &[u8] {
        let end = if result.is_ok() { self.end } else { HEADER };
        let error = result.map_or_else(|errno| -errno.raw_os_error(), |()| 0);
        self.end = 0;
        self.count(end).u32s([error.cast_unsigned()]).u64s([unique]);
        &self.buffer[..end]
    }

    /// Agrees on the version, and on those of `offered` that we use.
    pub fn init(&mut self, major: u32, minor: u32, offered: u32) -> Result<()> {
        const VERSION: (u32, u32) = (7, 31);
        // ASYNC_READ, POSIX_LOCKS, BIG_WRITES, FLOCK_LOCKS, AUTO_INVAL_DATA, DO_READDIRPLUS,
        // ASYNC_DIO, PARALLEL_DIROPS, HANDLE_KILLPRIV, MAX_PAGES and HANDLE_KILLPRIV_V2, without which
        // each write asks for `security.capability`. There is no writeback cache, under which the
        // guest would ignore the host's changes of size. With ATOMIC_O_TRUNC, we would empty a running
        // program before its kernel had refused that.
        const FEATURES: [u32; 11] = [0, 1, 5, 10, 12, 13, 15, 18, 19, 22, 28];
        /// The most requests in the background, and how many count as congestion.
        const BACKGROUND: u32 = 1024 | 768 << 16;
        if major != VERSION.0 || minor < VERSION.1 {
            return Err(Errno::PROTO);
        }
        let flags = FEATURES.iter().fold(0, |flags, bit| flags | 1 << bit) & offered;
        self.u32s([VERSION.0, VERSION.1]).count(TRANSFER_LIMIT).u32s([flags, BACKGROUND]);
        self.count(TRANSFER_LIMIT).u32s([1]).count(TRANSFER_LIMIT / 4096).u32s([0; 8]);
        Ok(())
    }

    /// `None` is a name that does not exist, which the guest may remember too.
    pub fn entry(&mut self, entry: Option<&Entry>) {
        let (node, is_volatile) = entry.map_or((0, false), |own| (own.node, own.is_volatile));
        let name = if is_volatile { Duration::ZERO } else { VALIDITY };
        self.u64s([node, 0, name.as_secs(), VALIDITY.as_secs()]);
        self.u32s([name.subsec_nanos(), VALIDITY.subsec_nanos()]);
        match entry {
            Some(entry) => self.file(&entry.attributes),
            None => drop(self.u64s([0; 11])),
        }
    }

    pub fn attributes(&mut self, attributes: &Attributes) {
        self.u64s([VALIDITY.as_secs()]).u32s([VALIDITY.subsec_nanos(), 0]).file(attributes);
    }

    pub fn opened(&mut self, opened: &Opened) {
        const KEEP_CACHE: u32 = 1 << 1;
        const CACHE_LISTING: u32 = 1 << 3;
        const NO_FLUSH: u32 = 1 << 5;
        let flags = CACHE_LISTING
            | if opened.is_unchanged { KEEP_CACHE } else { 0 }
            | if opened.needs_flush { 0 } else { NO_FLUSH };
        self.u64s([opened.handle]).u32s([flags, 0]);
    }

    /// A whole message that has the guest drop a file's pages and attributes.
    pub fn invalidation(&mut self, node: u64) -> &[u8] {
        const NOTIFY_INVAL_INODE: u32 = 2;
        self.end = 0;
        self.count(HEADER + 24).u32s([NOTIFY_INVAL_INODE]).u64s([0, node, 0, 0]);
        let end = std::mem::replace(&mut self.end, HEADER);
        &self.buffer[..end]
    }

    /// `fuse_lk_out`. The holder's process id is not known.
    pub fn conflict(&mut self, lock: Option<RangeLock>) {
        let none = RangeLock { kind: RangeLock::UNLOCK, start: 0, length: 0 };
        let RangeLock { kind, start, length } = lock.unwrap_or(none);
        let last = if length == 0 { i64::MAX } else { start + (length - 1) };
        self.u64s([start, last].map(i64::cast_unsigned)).u32s([kind.cast_unsigned(), 0]);
    }

    /// An attribute or a list of them, or with a `size` of 0 its length.
    pub fn sized(&mut self, size: usize, bytes: &[u8]) -> Result<()> {
        match size {
            0 => self.count(bytes.len()).u32s([0]),
            _ if bytes.len() > size => return Err(Errno::RANGE),
            _ => self.bytes(bytes),
        };
        Ok(())
    }

    /// `fuse_kstatfs`.
    pub fn statistics(&mut self, disk: &StatVfs) {
        self.u64s([disk.f_blocks, disk.f_bfree, disk.f_bavail, disk.f_files, disk.f_ffree]);
        let sizes = [disk.f_bsize, disk.f_namemax, disk.f_frsize];
        self.u32s(sizes.map(|size| size.try_into().unwrap_or(u32::MAX))).u32s([0; 7]);
    }

    /// Whether a listing of at most `size` bytes has room for `name`.
    pub fn can_list(&self, name: &[u8], size: usize) -> bool {
        self.end - HEADER + (LISTED + name.len()).next_multiple_of(8) <= size
    }

    /// `next` is the offset at which the listing goes on.
    pub fn listed(
        &mut self,
        name: &[u8],
        number: u64,
        mode: u32,
        entry: Option<&Entry>,
        next: u64,
    ) {
        self.entry(entry);
        self.u64s([number, next]).count(name.len()).u32s([mode >> 12]).bytes(name);
        self.bytes(&[0; 8][..name.len().next_multiple_of(8) - name.len()]);
    }

    /// Has `read` put up to `size` bytes straight into the reply.
    pub fn fill(
        &mut self,
        size: usize,
        read: impl FnOnce(&mut [u8]) -> Result<usize>,
    ) -> Result<()> {
        self.end += read(&mut self.buffer[self.end..][..size])?;
        Ok(())
    }

    pub fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.buffer[self.end..][..bytes.len()].copy_from_slice(bytes);
        self.end += bytes.len();
        self
    }

    pub fn u64s<const N: usize>(&mut self, numbers: [u64; N]) -> &mut Self {
        self.bytes(numbers.map(u64::to_le_bytes).as_flattened())
    }

    pub fn u32s<const N: usize>(&mut self, numbers: [u32; N]) -> &mut Self {
        self.bytes(numbers.map(u32::to_le_bytes).as_flattened())
    }

    pub fn count(&mut self, count: usize) -> &mut Self {
        self.u32s([count.try_into().unwrap_or(u32::MAX)])
    }

    /// `fuse_attr`.
    fn file(&mut self, Attributes { stat, owner }: &Attributes) {
        /// What programs size their buffers by. Each write is a round trip.
        const BLOCK: u32 = 64 << 10;
        let times = [stat.accessed, stat.modified, stat.changed];
        self.u64s([stat.number, stat.size, stat.blocks]);
        self.u64s(times.map(|time| time.0.cast_unsigned())).u32s(times.map(|time| time.1));
        self.u32s([stat.mode, stat.links, owner.uid, owner.gid, 0, BLOCK, 0]);
    }
}
