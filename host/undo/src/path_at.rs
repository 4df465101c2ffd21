//! A name in a directory that was reached through no link, since a guest may have left links anywhere.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use casemate_jailer::RangeLock;
use casemate_shares::journal::{Stamp, nanoseconds};
use rustix::fs::{self, AtFlags, CWD, FileType, Gid, Mode, OFlags, ResolveFlags, Statx as Stat};
use rustix::fs::{StatxFlags, StatxTimestamp, Timespec, Timestamps, Uid, XattrFlags};
use rustix::io::Errno;

/// `XATTR_SIZE_MAX` and `XATTR_LIST_MAX`.
const XATTR_LIMIT: usize = 64 << 10;
/// As many of the longest names as fit in `PATH_MAX`.
const NAMES_AT_ONCE: usize = 15;
const SAFE_OPEN: OFlags =
    OFlags::NOFOLLOW.union(OFlags::NONBLOCK).union(OFlags::NOCTTY).union(OFlags::CLOEXEC);

pub struct PathAt {
    directory: OwnedFd,
    name: OsString,
}

/// What is at an absolute path. Nothing is, beneath a link or a file.
pub fn lstat(path: &Path) -> io::Result<Option<Stat>> {
    match PathAt::of(path).and_then(|at| at.stat()) {
        Err(error) if matches!(errno(&error), Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => {
            Ok(None)
        }
        found => found.map(Some),
    }
}

/// The same as a stamp, whose mode is 0 if nothing is there.
pub fn stamp_at(path: &Path) -> io::Result<Stamp> {
    Ok(lstat(path)?.as_ref().map(stamp).unwrap_or_default())
}

pub fn errno(error: &io::Error) -> Errno {
    Errno::from_io_error(error).unwrap_or(Errno::IO)
}

pub fn stamp(stat: &Stat) -> Stamp {
    Stamp {
        mode: stat.stx_mode.into(),
        inode: stat.stx_ino,
        born: time(stat.stx_btime),
        size: stat.stx_size,
        modified: time(stat.stx_mtime),
        fingerprint: 0,
    }
}

/// In nanoseconds since 1970.
pub fn time(time: StatxTimestamp) -> i64 {
    nanoseconds(time.tv_sec, time.tv_nsec)
}

pub fn is_same_file(a: &Stat, b: &Stat) -> bool {
    (a.stx_dev_major, a.stx_dev_minor, a.stx_ino) == (b.stx_dev_major, b.stx_dev_minor, b.stx_ino)
}

/// Of a name in a directory, or with no name, of the descriptor itself.
pub fn stat(at: impl AsFd, name: &OsStr) -> io::Result<Stat> {
    let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::EMPTY_PATH;
    Ok(fs::statx(at, name, flags, StatxFlags::BASIC_STATS | StatxFlags::BTIME)?)
}

impl PathAt {
    pub fn of(path: &Path) -> io::Result<Self> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let exactly = ResolveFlags::NO_SYMLINKS;
        // A share's path and a path within it can together be longer than one call takes.
        let names = Vec::from_iter(path.parent().unwrap_or(path));
        let mut directory = None::<OwnedFd>;
        for part in names.chunks(NAMES_AT_ONCE).map(PathBuf::from_iter) {
            let at = directory.as_ref().map_or(CWD, AsFd::as_fd);
            directory = Some(fs::openat2(at, part, flags, Mode::empty(), exactly)?);
        }
        let directory = directory.ok_or(Errno::NOENT)?;
        Ok(Self { directory, name: path.file_name().unwrap_or(".".as_ref()).into() })
    }

    pub fn sibling(&self, name: impl AsRef<OsStr>) -> io::Result<Self> {
        Ok(Self { directory: self.directory.try_clone()?, name: name.as_ref().into() })
    }

    pub fn stat(&self) -> io::Result<Stat> {
        stat(&self.directory, &self.name)
    }

    pub fn open(&self, flags: OFlags) -> io::Result<File> {
        Ok(fs::openat(&self.directory, &self.name, flags | SAFE_OPEN, Mode::RUSR | Mode::WUSR)?
            .into())
    }

    /// A file's bytes or a link's text. Anything else has none.
    pub fn content(&self) -> io::Result<Box<dyn Read>> {
        Ok(match FileType::from_raw_mode(self.stat()?.stx_mode.into()) {
            FileType::RegularFile => Box::new(self.open(OFlags::RDONLY)?),
            FileType::Symlink => Box::new(io::Cursor::new(self.target()?)),
            _ => Box::new(io::empty()),
        })
    }

    /// Up to `length` bytes of the content.
    pub fn read(&self, length: u64) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.content()?.take(length).read_to_end(&mut bytes).map(|_| bytes)
    }

    /// Whether both are of one type, and have the same content.
    pub fn equals(&self, other: &Self) -> io::Result<bool> {
        let [own, others] = [self.stat()?, other.stat()?].map(|stat| stamp(&stat));
        if own.file_type() != others.file_type() || !own.is_directory() && own.size != others.size {
            return Ok(false);
        }
        let mut readers = [self.content()?, other.content()?];
        loop {
            let mut chunks = [Vec::new(), Vec::new()];
            for (reader, chunk) in readers.iter_mut().zip(&mut chunks) {
                reader.take(1 << 20).read_to_end(chunk)?;
            }
            if chunks[0] != chunks[1] || chunks[0].is_empty() {
                return Ok(chunks[0] == chunks[1]);
            }
        }
    }

    /// Makes `to` as a hard link if that `may` do and the file system allows it, and otherwise as a
    /// copy. Linux makes that a reflink where it can. A directory is copied without its entries.
    pub fn duplicate(&self, to: &Self, may_link: bool) -> io::Result<()> {
        let link =
            || fs::linkat(&self.directory, &self.name, &to.directory, &to.name, AtFlags::empty());
        if may_link && link().is_ok() {
            return Ok(());
        }
        let stat = self.stat()?;
        let Self { directory: at, name } = to;
        let device = fs::makedev(stat.stx_rdev_major, stat.stx_rdev_minor);
        let copy = || {
            match FileType::from_raw_mode(stat.stx_mode.into()) {
                FileType::RegularFile => {
                    let mut new = to.open(OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL)?;
                    // A file that the host keeps adding to must not keep us here.
                    io::copy(&mut self.open(OFlags::RDONLY)?.take(stat.stx_size), &mut new)?;
                }
                FileType::Directory => fs::mkdirat(at, name, Mode::RWXU)?,
                FileType::Symlink => fs::symlinkat(self.target()?, at, name)?,
                other => fs::mknodat(at, name, other, Mode::RUSR | Mode::WUSR, device)?,
            }
            to.take_attributes(self)
        };
        copy().inspect_err(|error| drop((errno(error) != Errno::EXIST).then(|| to.remove())))
    }

    /// Takes another's owner, as far as this user may, and its extended attributes, mode and time.
    pub fn take_attributes(&self, from: &Self) -> io::Result<()> {
        let stat = from.stat()?;
        let uid = Uid::from_raw(stat.stx_uid);
        let gid = Gid::from_raw(stat.stx_gid);
        let flags = AtFlags::SYMLINK_NOFOLLOW;
        let is_owners =
            fs::chownat(&self.directory, &self.name, Some(uid), Some(gid), flags).is_ok();
        let mut stamp = stamp(&stat);
        if (stamp.is_file() || stamp.is_directory())
            && let Ok(old) = from.open(OFlags::RDONLY)
        {
            copy_xattrs(&old, &self.open(OFlags::RDONLY)?);
        }
        stamp.mode &= if is_owners { !0 } else { !0o6000 };
        self.set(&stamp)
    }

    /// Sets the mode and the time of modification.
    pub fn set(&self, stamp: &Stamp) -> io::Result<()> {
        const SECOND: i64 = 1_000_000_000;
        self.chmod(stamp.mode)?;
        let times = Timestamps {
            last_access: Timespec { tv_sec: 0, tv_nsec: fs::UTIME_OMIT },
            last_modification: Timespec {
                tv_sec: stamp.modified.div_euclid(SECOND),
                tv_nsec: stamp.modified.rem_euclid(SECOND),
            },
        };
        Ok(fs::utimensat(&self.directory, &self.name, &times, AtFlags::SYMLINK_NOFOLLOW)?)
    }

    /// A link has no mode. By way of /proc, the file need not be readable, and no link is followed.
    pub fn chmod(&self, mode: u32) -> io::Result<()> {
        let file = self.open(OFlags::PATH)?;
        let now = fs::fstat(&file)?.st_mode;
        if FileType::from_raw_mode(now) == FileType::Symlink || (now ^ mode) & 0o7777 == 0 {
            return Ok(());
        }
        Ok(fs::chmod(format!("/proc/self/fd/{}", file.as_raw_fd()), Mode::from_raw_mode(mode))?)
    }

    /// Whether some process has a lock on part of the file, as one that uses a database has.
    pub fn is_locked(&self) -> bool {
        let whole = RangeLock { kind: RangeLock::WRITE, start: 0, length: 0 };
        self.open(OFlags::RDONLY)
            .is_ok_and(|file| matches!(whole.conflict(file.as_fd()), Ok(Some(_))))
    }

    pub fn rename(&self, to: &Self) -> io::Result<()> {
        Ok(fs::renameat(&self.directory, &self.name, &to.directory, &to.name)?)
    }

    /// A directory must be empty.
    pub fn remove(&self) -> io::Result<()> {
        let flags =
            if stamp(&self.stat()?).is_directory() { AtFlags::REMOVEDIR } else { AtFlags::empty() };
        Ok(fs::unlinkat(&self.directory, &self.name, flags)?)
    }

    pub fn make_directory(&self) -> io::Result<()> {
        Ok(fs::mkdirat(&self.directory, &self.name, Mode::from_raw_mode(0o777))?)
    }

    fn target(&self) -> io::Result<Vec<u8>> {
        Ok(fs::readlinkat(&self.directory, &self.name, Vec::new())?.into_bytes())
    }
}

/// As far as the file system and this user allow. Those of the `user` namespace that `from` lacks go.
fn copy_xattrs(from: &File, to: &File) {
    let names = |file| {
        let mut list = vec![0; XATTR_LIMIT];
        let length = fs::flistxattr(file, &mut list).unwrap_or(0);
        let names = list[..length].split(|byte| *byte == 0).filter(|name| !name.is_empty());
        Vec::from_iter(names.map(<[u8]>::to_vec))
    };
    let wanted = names(from);
    for name in names(to).iter().filter(|own| own.starts_with(b"user.") && !wanted.contains(own)) {
        let _ = fs::fremovexattr(to, &name[..]);
    }
    for name in wanted {
        let mut value = vec![0; XATTR_LIMIT];
        let length = fs::fgetxattr(from, &name[..], &mut value);
        let _ = length
            .and_then(|length| fs::fsetxattr(to, &name[..], &value[..length], XattrFlags::empty()));
    }
}

/// A path beneath `top`, given as the journal has it. `None` if it would lead elsewhere.
pub fn beneath(top: &Path, rest: &[u8]) -> Option<PathBuf> {
    let mut names = rest.split(|byte| *byte == b'/');
    names.next().filter(|first| first.is_empty())?;
    names.try_fold(top.to_owned(), |path, name| {
        (!matches!(name, b"" | b"." | b"..")).then(|| path.join(OsStr::from_bytes(name)))
    })
}
