//! Writes the replies of linux/fuse.h.

use std::time::Duration;

use casemate_jailer::RangeLock;
use casemate_protocol::fuse::{MESSAGE_LIMIT, Owner, TRANSFER_LIMIT};
use fuse_abi::linux::*;
use linux_raw_sys::general::S_IFMT;
use rustix::fs::StatVfs;
use rustix::io::{Errno, Result};
use zerocopy::{Immutable, IntoBytes};

use crate::tree::Stat;

/// How long the guest may trust a name or its attributes. An edit on the host must show within a
/// second, and the reply takes some of that.
const VALIDITY: Duration = Duration::from_millis(800);
const MINOR_VERSION: u32 = 31;
/// Without `FUSE_HANDLE_KILLPRIV_V2`, each write asks for `security.capability`. There is no
/// `FUSE_WRITEBACK_CACHE`, under which the guest would ignore the host's changes of size. With
/// `FUSE_ATOMIC_O_TRUNC`, we would empty a running program before its kernel had refused that.
const FEATURES: u32 = FUSE_ASYNC_READ
    | FUSE_POSIX_LOCKS
    | FUSE_BIG_WRITES
    | FUSE_FLOCK_LOCKS
    | FUSE_AUTO_INVAL_DATA
    | FUSE_DO_READDIRPLUS
    | FUSE_ASYNC_DIO
    | FUSE_PARALLEL_DIROPS
    | FUSE_HANDLE_KILLPRIV
    | FUSE_MAX_PAGES
    | FUSE_HANDLE_KILLPRIV_V2;
const PAGE_SIZE: usize = 4096;
/// What programs size their buffers by. Each write is a round trip.
const BLOCK_SIZE: u32 = 64 << 10;
const HEADER: usize = size_of::<fuse_out_header>();
const DIRENT_ALIGN: usize = align_of::<fuse_dirent>();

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
        let end = std::mem::replace(&mut self.end, 0);
        let end = if result.is_ok() { end } else { HEADER };
        let error = result.map_or_else(|errno| -errno.raw_os_error(), |()| 0);
        self.push(&fuse_out_header { len: narrow(end), error, unique });
        &self.buffer[..end]
    }

    /// Agrees on the version, and on those of the offered features that we use.
    pub fn init(&mut self, offer: &fuse_init_in) -> Result<()> {
        if offer.major != FUSE_KERNEL_VERSION || offer.minor < MINOR_VERSION {
            return Err(Errno::PROTO);
        }
        self.push(&fuse_init_out {
            major: FUSE_KERNEL_VERSION,
            minor: MINOR_VERSION,
            max_readahead: narrow(TRANSFER_LIMIT),
            flags: FEATURES & offer.flags,
            max_background: 1024,
            congestion_threshold: 768,
            max_write: narrow(TRANSFER_LIMIT),
            time_gran: 1,
            max_pages: (TRANSFER_LIMIT / PAGE_SIZE).try_into().unwrap_or(u16::MAX),
            ..Default::default()
        });
        Ok(())
    }

    /// `None` is a name that does not exist, which the guest may remember too.
    pub fn entry(&mut self, entry: Option<&Entry>) {
        let is_volatile = entry.is_some_and(|entry| entry.is_volatile);
        let name_validity = if is_volatile { Duration::ZERO } else { VALIDITY };
        self.push(&fuse_entry_out {
            nodeid: entry.map_or(0, |entry| entry.node),
            generation: 0,
            entry_valid: name_validity.as_secs(),
            attr_valid: VALIDITY.as_secs(),
            entry_valid_nsec: name_validity.subsec_nanos(),
            attr_valid_nsec: VALIDITY.subsec_nanos(),
            attr: entry.map(|entry| entry.attributes.to_fuse()).unwrap_or_default(),
        });
    }

    pub fn attr(&mut self, attributes: &Attributes) {
        self.push(&fuse_attr_out {
            attr_valid: VALIDITY.as_secs(),
            attr_valid_nsec: VALIDITY.subsec_nanos(),
            dummy: 0,
            attr: attributes.to_fuse(),
        });
    }

    pub fn opened(&mut self, opened: &Opened) {
        let open_flags = FOPEN_CACHE_DIR
            | if opened.is_unchanged { FOPEN_KEEP_CACHE } else { 0 }
            | if opened.needs_flush { 0 } else { FOPEN_NOFLUSH };
        self.push(&fuse_open_out { fh: opened.handle, open_flags, backing_id: 0 });
    }

    pub fn written(&mut self, size: usize) {
        self.push(&fuse_write_out { size: narrow(size), padding: 0 });
    }

    /// The lock that stands in the way, if any. Its holder's process id is not known.
    pub fn getlk(&mut self, lock: Option<RangeLock>) {
        let none = RangeLock { kind: RangeLock::UNLOCK, start: 0, length: 0 };
        let RangeLock { kind, start, length } = lock.unwrap_or(none);
        let last = if length == 0 { i64::MAX } else { start + (length - 1) };
        let [start, end] = [start, last].map(i64::cast_unsigned);
        let lk = fuse_file_lock { start, end, type_: kind.cast_unsigned(), pid: 0 };
        self.push(&fuse_lk_out { lk });
    }

    /// An attribute or a list of them, or with a `size` of 0 its length.
    pub fn xattr(&mut self, size: usize, bytes: &[u8]) -> Result<()> {
        match size {
            0 => self.push(&fuse_getxattr_out { size: narrow(bytes.len()), padding: 0 }),
            _ if bytes.len() > size => return Err(Errno::RANGE),
            _ => self.push(bytes),
        }
        Ok(())
    }

    pub fn statfs(&mut self, disk: &StatVfs) {
        let st = fuse_kstatfs {
            blocks: disk.f_blocks,
            bfree: disk.f_bfree,
            bavail: disk.f_bavail,
            files: disk.f_files,
            ffree: disk.f_ffree,
            bsize: narrow(disk.f_bsize),
            namelen: narrow(disk.f_namemax),
            frsize: narrow(disk.f_frsize),
            ..Default::default()
        };
        self.push(&fuse_statfs_out { st });
    }

    /// Whether a listing of at most `size` bytes has room for `name`.
    pub fn fits_direntplus(&self, name: &[u8], size: usize) -> bool {
        let length = size_of::<fuse_direntplus>() + name.len();
        self.end - HEADER + length.next_multiple_of(DIRENT_ALIGN) <= size
    }

    /// `off` is the offset at which the listing goes on.
    pub fn direntplus(
        &mut self,
        name: &[u8],
        ino: u64,
        mode: u32,
        entry: Option<&Entry>,
        off: u64,
    ) {
        let type_ = mode >> S_IFMT.trailing_zeros();
        self.entry(entry);
        let namelen = narrow(name.len());
        self.push(&fuse_dirent { ino, off, namelen, type_, ..Default::default() });
        self.push(name);
        self.push(&[0_u8; DIRENT_ALIGN][..name.len().next_multiple_of(DIRENT_ALIGN) - name.len()]);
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

    pub fn push(&mut self, value: &(impl IntoBytes + Immutable + ?Sized)) {
        let bytes = value.as_bytes();
        self.buffer[self.end..][..bytes.len()].copy_from_slice(bytes);
        self.end += bytes.len();
    }
}

impl Attributes {
    fn to_fuse(&self) -> fuse_attr {
        let Self { stat, owner } = self;
        fuse_attr {
            ino: stat.number,
            size: stat.size,
            blocks: stat.blocks,
            atime: stat.accessed.0.cast_unsigned(),
            mtime: stat.modified.0.cast_unsigned(),
            ctime: stat.changed.0.cast_unsigned(),
            atimensec: stat.accessed.1,
            mtimensec: stat.modified.1,
            ctimensec: stat.changed.1,
            mode: stat.mode,
            nlink: stat.links,
            uid: owner.uid,
            gid: owner.gid,
            blksize: BLOCK_SIZE,
            ..Default::default()
        }
    }
}

/// A whole message that has the guest drop a file's pages and attributes.
pub fn notify_inval_inode(node: u64) -> Vec<u8> {
    let body = fuse_notify_inval_inode_out { ino: node, off: 0, len: 0 };
    let error = fuse_notify_code::FUSE_NOTIFY_INVAL_INODE as i32;
    let header = fuse_out_header { len: narrow(HEADER + size_of_val(&body)), error, unique: 0 };
    [header.as_bytes(), body.as_bytes()].concat()
}

fn narrow(number: impl TryInto<u32>) -> u32 {
    number.try_into().unwrap_or(u32::MAX)
}
