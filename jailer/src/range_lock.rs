//! Open file description locks (fcntl(2)), which rustix lacks.

use std::ffi::c_int;
use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::io::{Errno, Result};

/// A lock on some of a file's bytes. It conflicts with other processes' `fcntl` locks too.
#[derive(Clone, Copy)]
pub struct RangeLock {
    /// One of the three constants.
    pub kind: c_int,
    /// The first byte.
    pub start: i64,
    /// With 0, it has no end.
    pub length: i64,
}

impl RangeLock {
    /// `F_RDLCK`.
    pub const READ: c_int = libc::F_RDLCK;
    /// `F_WRLCK`.
    pub const WRITE: c_int = libc::F_WRLCK;
    /// `F_UNLCK`.
    pub const UNLOCK: c_int = libc::F_UNLCK;

    /// Takes or drops it, and does not wait.
    pub fn set(self, file: BorrowedFd) -> Result<()> {
        self.call(file, libc::F_OFD_SETLK).map(drop)
    }

    /// A lock that stands in its way, if any does.
    pub fn conflict(self, file: BorrowedFd) -> Result<Option<Self>> {
        Ok(Some(self.call(file, libc::F_OFD_GETLK)?).filter(|other| other.kind != Self::UNLOCK))
    }

    fn call(self, file: BorrowedFd, command: c_int) -> Result<Self> {
        let l_type = self.kind.try_into().or(Err(Errno::INVAL))?;
        let mut lock =
            libc::flock { l_type, l_whence: 0, l_start: self.start, l_len: self.length, l_pid: 0 };
        // SAFETY: the descriptor is open, and the call reads and writes only `lock`.
        if unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) } < 0 {
            return Err(crate::error::last_errno());
        }
        Ok(Self { kind: lock.l_type.into(), start: lock.l_start, length: lock.l_len })
    }
}
