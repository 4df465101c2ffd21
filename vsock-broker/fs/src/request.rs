//! Reads the requests of linux/fuse.h, version 7.31 and later.

use casemate_jailer::RangeLock;
use casemate_protocol::fuse::{Owner, TRANSFER_LIMIT};
use rustix::fs::{Timespec, UTIME_NOW, UTIME_OMIT};
use rustix::io::{Errno, Result};

use crate::locks::Lock;

/// `NAME_MAX`.
const NAME_LIMIT: usize = 255;

pub struct Header {
    opcode: u32,
    pub unique: u64,
    pub node: u64,
    /// The guest's word for who is asking.
    pub caller: Owner,
}

/// One step down a path: never empty, `.` or `..`, and with no slash or zero byte.
#[derive(Clone, Copy)]
pub struct Name<'a>(&'a [u8]);

impl<'a> Name<'a> {
    pub fn new(bytes: &'a [u8]) -> Result<Self> {
        if bytes.len() > NAME_LIMIT {
            return Err(Errno::NAMETOOLONG);
        }
        if matches!(bytes, b"" | b"." | b"..") || bytes.contains(&b'/') || bytes.contains(&0) {
            return Err(Errno::INVAL);
        }
        Ok(Self(bytes))
    }

    pub fn bytes(self) -> &'a [u8] {
        self.0
    }
}

/// Names are as the guest sent them, so that a bad one can be refused on the record.
pub enum Request<'a> {
    Init {
        major: u32,
        minor: u32,
        flags: u32,
    },
    Lookup(&'a [u8]),
    /// Each node, and by how many lookups.
    Forget(Vec<(u64, u64)>),
    GetAttributes,
    SetAttributes(Wanted),
    ReadLink,
    Symlink {
        name: &'a [u8],
        target: &'a [u8],
    },
    MakeNode {
        name: &'a [u8],
        mode: u32,
    },
    MakeDirectory {
        name: &'a [u8],
        mode: u32,
    },
    Remove {
        name: &'a [u8],
        directory: bool,
    },
    Rename {
        name: &'a [u8],
        to: (u64, &'a [u8]),
        flags: u32,
    },
    Link {
        name: &'a [u8],
        file: u64,
    },
    Open {
        flags: u32,
    },
    Create {
        name: &'a [u8],
        flags: u32,
        mode: u32,
    },
    Read {
        handle: u64,
        offset: u64,
        size: usize,
    },
    Write {
        handle: u64,
        offset: u64,
        append: bool,
        bytes: &'a [u8],
    },
    Allocate {
        handle: u64,
        offset: u64,
        length: u64,
        mode: u32,
    },
    Seek {
        handle: u64,
        offset: u64,
        whence: u32,
    },
    Sync {
        handle: u64,
        data_only: bool,
    },
    Release {
        handle: u64,
    },
    OpenDirectory {
        flags: u32,
    },
    List {
        handle: u64,
        offset: u64,
        size: usize,
    },
    Lock {
        lock: Lock,
        wait: bool,
    },
    TestLock(Lock),
    /// A process has closed one of its descriptors.
    Flush {
        handle: u64,
        owner: u64,
    },
    /// With a size of 0, only the value's length is wanted.
    GetXattr {
        name: &'a [u8],
        size: usize,
    },
    ListXattrs {
        size: usize,
    },
    /// A value and the flags of `setxattr`, or none to remove it.
    SetXattr {
        name: &'a [u8],
        value: Option<(&'a [u8], u32)>,
    },
    Interrupt {
        unique: u64,
    },
    Statistics,
}

/// The attributes that are to change.
pub struct Wanted {
    pub handle: Option<u64>,
    pub size: Option<u64>,
    pub mode: Option<u32>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    /// Of access and of modification, as `utimensat` takes them.
    pub times: Option<[Timespec; 2]>,
}

/// An error is a message too short for its header.
pub fn split(message: &[u8]) -> Result<(Header, &[u8])> {
    let mut fields = Fields(message);
    let opcode = fields.skip(4)?.u32()?;
    let unique = fields.u64()?;
    let node = fields.u64()?;
    let caller = Owner { uid: fields.u32()?, gid: fields.u32()? };
    Ok((Header { opcode, unique, node, caller }, fields.skip(8)?.0))
}

/// `ENOSYS` tells the guest's kernel to do without, as for `ioctl`.
pub fn parse<'a>(header: &Header, body: &'a [u8]) -> Result<Request<'a>> {
    const WRITE_FROM_CACHE: u32 = 1;
    let mut f = Fields(body);
    Ok(match header.opcode {
        1 => Request::Lookup(f.text()?),
        2 => Request::Forget(vec![(header.node, f.u64()?)]),
        3 => Request::GetAttributes,
        4 => Request::SetAttributes(wanted(f)?),
        5 => Request::ReadLink,
        6 => Request::Symlink { name: f.text()?, target: f.text()? },
        8 => Request::MakeNode { mode: f.u32()?, name: f.skip(12)?.text()? },
        9 => Request::MakeDirectory { mode: f.u32()?, name: f.skip(4)?.text()? },
        10 | 11 => Request::Remove { name: f.text()?, directory: header.opcode == 11 },
        12 | 45 => {
            let directory = f.u64()?;
            let flags = if header.opcode == 45 { (f.u32()?, f.u32()?).0 } else { 0 };
            Request::Rename { name: f.text()?, to: (directory, f.text()?), flags }
        }
        13 => Request::Link { file: f.u64()?, name: f.text()? },
        14 => Request::Open { flags: f.u32()? },
        15 => Request::Read { handle: f.u64()?, offset: f.u64()?, size: f.size()? },
        16 => {
            let handle = f.u64()?;
            let offset = f.u64()?;
            let size = f.size()?;
            let how = f.u32()?;
            let is_appending = f.skip(8)?.u32()? & rustix::fs::OFlags::APPEND.bits() != 0;
            let append = is_appending && how & WRITE_FROM_CACHE == 0;
            Request::Write { handle, offset, append, bytes: f.skip(4)?.take(size)? }
        }
        17 => Request::Statistics,
        18 | 29 => Request::Release { handle: f.u64()? },
        20 | 30 => Request::Sync { handle: f.u64()?, data_only: f.u32()? & 1 != 0 },
        21 => {
            let size = f.size()?;
            let flags = f.u32()?;
            let name = f.text()?;
            Request::SetXattr { name, value: Some((f.take(size)?, flags)) }
        }
        22 => Request::GetXattr { size: f.size()?, name: f.skip(4)?.text()? },
        23 => Request::ListXattrs { size: f.size()? },
        24 => Request::SetXattr { name: f.text()?, value: None },
        25 => Request::Flush { handle: f.u64()?, owner: f.skip(8)?.u64()? },
        26 => Request::Init { major: f.u32()?, minor: f.u32()?, flags: f.skip(4)?.u32()? },
        27 => Request::OpenDirectory { flags: f.u32()? },
        31 => Request::TestLock(lock(f)?),
        32 | 33 => Request::Lock { lock: lock(f)?, wait: header.opcode == 33 },
        35 => Request::Create { flags: f.u32()?, mode: f.u32()?, name: f.skip(8)?.text()? },
        36 => Request::Interrupt { unique: f.u64()? },
        42 => {
            let count = (f.u32()?, f.u32()?).0;
            Request::Forget((0..count).map(|_| Ok((f.u64()?, f.u64()?))).collect::<Result<_>>()?)
        }
        43 => Request::Allocate {
            handle: f.u64()?,
            offset: f.u64()?,
            length: f.u64()?,
            mode: f.u32()?,
        },
        44 => Request::List { handle: f.u64()?, offset: f.u64()?, size: f.size()? },
        46 => Request::Seek { handle: f.u64()?, offset: f.u64()?, whence: f.u32()? },
        _ => return Err(Errno::NOSYS),
    })
}

/// `fuse_lk_in`. A range has its last byte, which is `OFFSET_MAX` if it has no end.
fn lock(mut f: Fields) -> Result<Lock> {
    const LK_FLOCK: u32 = 1;
    let handle = f.u64()?;
    let owner = f.u64()?;
    let start = f.u64()?.cast_signed();
    let last = f.u64()?.cast_signed();
    if start < 0 || last < start {
        return Err(Errno::INVAL);
    }
    let length = if last == i64::MAX { 0 } else { last - start + 1 };
    let range = RangeLock { kind: f.u32()?.cast_signed(), start, length };
    Ok(Lock { handle, owner, range, is_flock: f.skip(4)?.u32()? & LK_FLOCK != 0 })
}

/// `fuse_setattr_in`, whose first field has a bit for each of the others.
fn wanted(mut f: Fields) -> Result<Wanted> {
    let valid = f.u32()?;
    let has = |bit: u32| valid & 1 << bit != 0;
    let handle = f.skip(4)?.u64()?;
    let size = f.u64()?;
    let accessed = f.skip(8)?.u64()?;
    let modified = f.u64()?;
    let nanoseconds = (f.skip(8)?.u32()?, f.u32()?);
    let mode = f.skip(4)?.u32()?;
    let uid = f.skip(4)?.u32()?;
    let gid = f.u32()?;
    let time = |seconds: u64, nanoseconds: u32, set, now| Timespec {
        tv_sec: seconds.cast_signed(),
        tv_nsec: match (has(set), has(now)) {
            (_, true) => UTIME_NOW,
            (true, _) => nanoseconds.into(),
            _ => UTIME_OMIT,
        },
    };
    let times = [time(accessed, nanoseconds.0, 4, 7), time(modified, nanoseconds.1, 5, 8)];
    Ok(Wanted {
        mode: has(0).then_some(mode),
        uid: has(1).then_some(uid),
        gid: has(2).then_some(gid),
        size: has(3).then_some(size),
        handle: has(6).then_some(handle),
        times: times.iter().any(|time| time.tv_nsec != UTIME_OMIT).then_some(times),
    })
}

struct Fields<'a>(&'a [u8]);

impl<'a> Fields<'a> {
    fn take(&mut self, length: usize) -> Result<&'a [u8]> {
        self.0.split_off(..length).ok_or(Errno::INVAL)
    }

    fn skip(&mut self, length: usize) -> Result<&mut Self> {
        self.take(length).map(|_| self)
    }

    fn u32(&mut self) -> Result<u32> {
        self.take(4)?.try_into().map(u32::from_le_bytes).or(Err(Errno::INVAL))
    }

    fn u64(&mut self) -> Result<u64> {
        self.take(8)?.try_into().map(u64::from_le_bytes).or(Err(Errno::INVAL))
    }

    fn size(&mut self) -> Result<usize> {
        Some(self.u32()? as usize).filter(|size| *size <= TRANSFER_LIMIT).ok_or(Errno::INVAL)
    }

    /// Up to a zero byte, and at most as long as a path.
    fn text(&mut self) -> Result<&'a [u8]> {
        let length = self.0.iter().position(|byte| *byte == 0).ok_or(Errno::INVAL)?;
        if length >= crate::tree::PATH_LIMIT {
            return Err(Errno::NAMETOOLONG);
        }
        Ok(&self.take(length + 1)?[..length])
    }
}
