//! Reads the arguments of a request: structures of linux/fuse.h, and the strings after them.

use casemate_jailer::RangeLock;
use casemate_protocol::fuse::TRANSFER_LIMIT;
use fuse_abi::linux::*;
use linux_raw_sys::general::PATH_MAX;
use rustix::fs::{OFlags, Timespec, UTIME_NOW, UTIME_OMIT};
use rustix::io::{Errno, Result};
use zerocopy::{FromBytes, IntoBytes};

/// What is left of a message. Running out of it is `EINVAL`.
pub struct Args<'a>(pub &'a [u8]);

/// A `FUSE_SETATTR`: the attributes that are to change.
pub struct SetAttr {
    pub handle: Option<u64>,
    pub size: Option<u64>,
    pub mode: Option<u32>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    /// Of access and of modification, as `utimensat` takes them.
    pub times: Option<[Timespec; 2]>,
}

/// A `FUSE_GETLK`, `FUSE_SETLK` or `FUSE_SETLKW`.
#[derive(Clone, Copy)]
pub struct Lock {
    pub handle: u64,
    /// The guest's process, or its open file.
    pub owner: u64,
    pub range: RangeLock,
    pub is_flock: bool,
}

impl<'a> Args<'a> {
    pub fn read<T: FromBytes + IntoBytes>(&mut self) -> Result<T> {
        self.read_prefix(size_of::<T>())
    }

    /// A structure that has grown since 7.31, when it had this length. The rest of it is zero.
    pub fn read_prefix<T: FromBytes + IntoBytes>(&mut self, length: usize) -> Result<T> {
        let mut value = T::new_zeroed();
        value.as_mut_bytes()[..length].copy_from_slice(self.bytes(length)?);
        Ok(value)
    }

    pub fn bytes(&mut self, length: usize) -> Result<&'a [u8]> {
        self.0.split_off(..length).ok_or(Errno::INVAL)
    }

    /// Up to a zero byte, and at most as long as a path. A name is as the guest sent it, so that a
    /// bad one can be refused on the record.
    pub fn string(&mut self) -> Result<&'a [u8]> {
        let length = self.0.iter().position(|byte| *byte == 0).ok_or(Errno::INVAL)?;
        if length >= PATH_MAX as usize {
            return Err(Errno::NAMETOOLONG);
        }
        Ok(&self.bytes(length + 1)?[..length])
    }

    /// A range has its last byte, which is `OFFSET_MAX` if it has no end.
    pub fn lock(&mut self) -> Result<Lock> {
        let fuse_lk_in { fh, owner, lk, lk_flags, .. } = self.read()?;
        let start = lk.start.cast_signed();
        let last = lk.end.cast_signed();
        if start < 0 || last < start {
            return Err(Errno::INVAL);
        }
        let length = if last == i64::MAX { 0 } else { last - start + 1 };
        let range = RangeLock { kind: lk.type_.cast_signed(), start, length };
        Ok(Lock { handle: fh, owner, range, is_flock: lk_flags & FUSE_LK_FLOCK != 0 })
    }

    pub fn setattr(&mut self) -> Result<SetAttr> {
        let arg: fuse_setattr_in = self.read()?;
        let has = |flag: u32| arg.valid & flag != 0;
        let time = |seconds: u64, nanoseconds: u32, set, now| Timespec {
            tv_sec: seconds.cast_signed(),
            tv_nsec: match (has(set), has(now)) {
                (_, true) => UTIME_NOW,
                (true, _) => nanoseconds.into(),
                _ => UTIME_OMIT,
            },
        };
        let times = [
            time(arg.atime, arg.atimensec, FATTR_ATIME, FATTR_ATIME_NOW),
            time(arg.mtime, arg.mtimensec, FATTR_MTIME, FATTR_MTIME_NOW),
        ];
        Ok(SetAttr {
            mode: has(FATTR_MODE).then_some(arg.mode),
            uid: has(FATTR_UID).then_some(arg.uid),
            gid: has(FATTR_GID).then_some(arg.gid),
            size: has(FATTR_SIZE).then_some(arg.size),
            handle: has(FATTR_FH).then_some(arg.fh),
            times: times.iter().any(|time| time.tv_nsec != UTIME_OMIT).then_some(times),
        })
    }
}

/// The size of a read or a write, if it is within what `FUSE_INIT` agreed on.
pub fn transfer_size(size: u32) -> Result<usize> {
    Some(size as usize).filter(|size| *size <= TRANSFER_LIMIT).ok_or(Errno::INVAL)
}

/// A page that is written back has its own offset, however its file was opened.
pub fn is_append(write: &fuse_write_in) -> bool {
    write.flags & OFlags::APPEND.bits() != 0 && write.write_flags & FUSE_WRITE_CACHE == 0
}
