//! Writes a tree that may come from a hostile sender. Every step is one name beneath an open
//! directory, and follows no link.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{self, BufReader, ErrorKind, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, Gid, Mode, OFlags, Timespec, Timestamps, Uid};
use rustix::io::Errno;

use super::{Admission, DEPTH_LIMIT, ENTRY_LIMIT, Entry, Gate, Header, Incoming, Totals};
use super::{at, cut_off, malformed, next, too_deep};

const DIRECTORY: OFlags = OFlags::DIRECTORY.union(OFlags::CLOEXEC);
/// The modification time that marks a guest's links on the host: 2 January 1970.
const PLANTED: i64 = 24 * 3600;
/// What an entry is taken to cost on disk, apart from its contents.
const ENTRY_SIZE: u64 = 4096;

/// Where a tree goes, by the rules of `cp -r`.
pub struct Destination<'a> {
    /// What the user named.
    pub path: &'a Path,
    /// The tree's name if `path` is a directory. With none, the tree's entries go straight in.
    pub name: Option<&'a OsStr>,
    /// Who sends it.
    pub trust: Trust,
}

/// How far the sender is believed.
#[derive(Clone, Copy)]
pub enum Trust {
    /// It is the host, and this user and group are to own what it sends.
    Host(u32, u32),
    /// It is the guest, which may fill this many bytes of disk, and set no set-id bit.
    Guest(u64),
}

/// Takes one tree. A file is replaced only once all of the new one is there.
pub fn receive(
    from: impl Read,
    to: &Destination,
    gate: &mut dyn Gate,
    totals: &mut Totals,
) -> io::Result<()> {
    let mut from = BufReader::with_capacity(64 << 10, from);
    let top = next(&mut from)?;
    let is_directory = match top {
        Entry::File(..) => false,
        Entry::Directory(_) => true,
        _ => return Err(malformed()),
    };
    let (directory, name) = to.place(is_directory)?;
    let parent = rustix::fs::open(&directory, DIRECTORY, Mode::empty());
    let parent = parent.map_err(|error| at(&directory, error.into()))?;
    let path = directory.join(&name).components().collect();
    let mut writer = Writer { from, trust: to.trust, gate, totals, path };
    writer.write(parent.as_fd(), &name, top, 0).map_err(|error| at(&writer.path, error))
}

impl Destination<'_> {
    /// The absolute path that the top entry gets.
    pub fn top(&self) -> io::Result<PathBuf> {
        self.place(true).map(|(directory, name)| directory.join(name).components().collect())
    }

    /// The directory in which the top entry goes, with no link in its path, and its name there.
    fn place(&self, is_directory: bool) -> io::Result<(PathBuf, OsString)> {
        let path = self.resolve()?;
        let (directory, name) =
            self.split(&path, is_directory).map_err(|error| at(self.path, error))?;
        Ok((fs::canonicalize(directory).map_err(|error| at(directory, error))?, name.into()))
    }

    /// Follows links, but none that an earlier copy out of a guest has made.
    fn resolve(&self) -> io::Result<PathBuf> {
        let is_planted = |path: &&Path| {
            let link = path.components().as_path().symlink_metadata();
            link.is_ok_and(|link| link.is_symlink() && link.mtime() == PLANTED)
        };
        if let Some(link) = self.path.ancestors().find(is_planted) {
            return Err(at(
                link,
                io::Error::other("a guest made this symbolic link, so it is not followed"),
            ));
        }
        Ok(fs::canonicalize(self.path).unwrap_or_else(|_| self.path.into()))
    }

    fn split<'a>(
        &'a self,
        path: &'a Path,
        is_directory: bool,
    ) -> io::Result<(&'a Path, &'a OsStr)> {
        let refuse = |reason| Err(io::Error::other(reason));
        match fs::metadata(path) {
            Ok(found) if found.is_dir() => {
                return Ok((path, self.name.unwrap_or(".".as_ref())));
            }
            Ok(found) if !found.is_file() => return refuse("it is neither a file nor a directory"),
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
            Err(_) if !is_directory && path.as_os_str().as_bytes().ends_with(b"/") => {
                return refuse("there is no such directory");
            }
            _ => {}
        }
        let parent = path.parent().filter(|parent| !parent.as_os_str().is_empty());
        Ok((parent.unwrap_or(Path::new(".")), path.file_name().ok_or(ErrorKind::NotFound)?))
    }
}

struct Writer<'a, R> {
    from: BufReader<R>,
    trust: Trust,
    gate: &'a mut dyn Gate,
    totals: &'a mut Totals,
    /// What is being written.
    path: PathBuf,
}

impl<R: Read> Writer<'_, R> {
    fn write(
        &mut self,
        parent: BorrowedFd,
        name: &OsStr,
        entry: Entry,
        depth: usize,
    ) -> io::Result<()> {
        let size = self.count(&entry)?;
        let incoming = match entry {
            Entry::File(_, size) => Incoming::File(size),
            Entry::Directory(_) => Incoming::Directory,
            Entry::Link(..) => Incoming::Link,
            _ => return Err(malformed()),
        };
        match (self.gate.admit(&self.path, incoming)?, &entry) {
            (Admission::Allow, _) => {}
            (Admission::Inspect, Entry::Link(_, target)) => {
                return self
                    .gate
                    .inspect(&self.path, incoming, target.as_bytes())
                    .and(self.pass_over(entry));
            }
            (Admission::Inspect, Entry::File(..)) => {
                let mut content = Vec::new();
                self.content(size, &mut content)?;
                self.totals.entries += 1;
                return self.gate.inspect(&self.path, incoming, &content);
            }
            _ => return self.pass_over(entry),
        }
        match entry {
            Entry::File(header, size) => self.file(parent, name, &header, size)?,
            Entry::Directory(_) if depth == DEPTH_LIMIT => return Err(too_deep()),
            Entry::Directory(header) => self.directory(parent, name, &header, depth)?,
            Entry::Link(_, target) => {
                let make = |draft: &OsStr| rustix::fs::symlinkat(&target, parent, draft);
                let (draft, ()) = Draft::new(parent, make)?;
                self.own(parent, &draft.name)?;
                if let Trust::Guest(_) = self.trust {
                    let times = times((PLANTED, 0));
                    rustix::fs::utimensat(parent, &draft.name, &times, AtFlags::SYMLINK_NOFOLLOW)?;
                }
                self.publish(draft, name, incoming)?;
            }
            _ => return Err(malformed()),
        }
        self.totals.entries += 1;
        Ok(())
    }

    fn file(
        &mut self,
        parent: BorrowedFd,
        name: &OsStr,
        header: &Header,
        size: u64,
    ) -> io::Result<()> {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let make = |draft: &OsStr| rustix::fs::openat(parent, draft, flags, permissions(header));
        let (draft, file) = Draft::new(parent, make)?;
        let mut file = File::from(file);
        self.content(size, &mut file)?;
        self.own(parent, &draft.name)?;
        self.finish(&file.into(), header)?;
        self.publish(draft, name, Incoming::File(size))
    }

    fn content(&mut self, size: u64, to: &mut impl io::Write) -> io::Result<()> {
        if io::copy(&mut (&mut self.from).take(size), to)? < size {
            return Err(cut_off());
        }
        self.totals.bytes += size;
        Ok(())
    }

    fn publish(&mut self, mut draft: Draft, name: &OsStr, incoming: Incoming) -> io::Result<()> {
        self.gate.place(&self.path, incoming, &mut || draft.publish(name))
    }

    /// Reads an entry and all that is beneath it, and writes nothing. The limits count it still.
    fn pass_over(&mut self, mut entry: Entry) -> io::Result<()> {
        let mut depth = 0_u64;
        loop {
            self.count(&entry)?;
            match entry {
                Entry::File(_, size) => self.content(size, &mut io::sink())?,
                Entry::Directory(_) => depth += 1,
                Entry::End => depth -= 1,
                _ => {}
            }
            self.totals.entries += u64::from(!matches!(entry, Entry::End));
            if depth == 0 {
                return Ok(());
            }
            entry = next(&mut self.from)?;
        }
    }

    /// Refuses an entry that would pass a limit. Gives the length of its content.
    fn count(&self, entry: &Entry) -> io::Result<u64> {
        let size = if let Entry::File(_, size) = entry { *size } else { 0 };
        let used = (self.totals.bytes + self.totals.entries * ENTRY_SIZE).saturating_add(size);
        match self.trust {
            Trust::Guest(limit) if used > limit => Err(io::Error::other(format!(
                "the copy would be past its limit of {limit} bytes (see --max-size)"
            ))),
            _ => Ok(size),
        }
    }

    /// One that exists is added to, and keeps its own mode and owner.
    fn directory(
        &mut self,
        parent: BorrowedFd,
        name: &OsStr,
        header: &Header,
        depth: usize,
    ) -> io::Result<()> {
        let mut is_new = false;
        self.gate.place(&self.path, Incoming::Directory, &mut || match rustix::fs::mkdirat(
            parent,
            name,
            permissions(header) | Mode::RWXU,
        ) {
            Err(Errno::EXIST) => Ok(()),
            made => Ok(made.map(|()| is_new = true)?),
        })?;
        let directory =
            match rustix::fs::openat(parent, name, DIRECTORY | OFlags::NOFOLLOW, Mode::empty()) {
                Err(Errno::NOTDIR | Errno::LOOP) => {
                    return Err(io::Error::other("a directory cannot replace a file or a link"));
                }
                directory => directory?,
            };
        loop {
            let entry = next(&mut self.from)?;
            if self.totals.entries + self.totals.skipped >= ENTRY_LIMIT {
                return Err(io::Error::other(format!("a copy has at most {ENTRY_LIMIT} entries")));
            }
            let name = match &entry {
                Entry::File(Header { name, .. }, _)
                | Entry::Directory(Header { name, .. })
                | Entry::Link(name, _) => single_name(name)?,
                Entry::Skipped => {
                    self.totals.skipped += 1;
                    continue;
                }
                Entry::End | Entry::Failed(_) => break,
            };
            self.path.push(&name);
            self.write(directory.as_fd(), &name, entry, depth + 1)?;
            self.path.pop();
        }
        if is_new {
            self.own(parent, name)?;
            self.finish(&directory, header)?;
        }
        Ok(())
    }

    fn own(&self, parent: BorrowedFd, name: &OsStr) -> io::Result<()> {
        let Trust::Host(uid, gid) = self.trust else { return Ok(()) };
        let uid = Some(Uid::from_raw(uid));
        let gid = Some(Gid::from_raw(gid));
        Ok(rustix::fs::chownat(parent, name, uid, gid, AtFlags::SYMLINK_NOFOLLOW)?)
    }

    fn finish(&self, file: &OwnedFd, header: &Header) -> io::Result<()> {
        let allowed = match self.trust {
            Trust::Host(..) => 0o7777,
            // What it was made with, which the user's umask has narrowed.
            Trust::Guest(_) => rustix::fs::fstat(file)?.st_mode & 0o777,
        };
        rustix::fs::fchmod(file, Mode::from_raw_mode(header.mode & allowed))?;
        Ok(rustix::fs::futimens(file, &times(header.modified))?)
    }
}

fn times((tv_sec, tv_nsec): (i64, i64)) -> Timestamps {
    let time = Timespec { tv_sec, tv_nsec };
    Timestamps { last_access: time, last_modification: time }
}

fn permissions(header: &Header) -> Mode {
    Mode::from_raw_mode(header.mode & 0o777)
}

fn single_name(name: &OsStr) -> io::Result<OsString> {
    let bytes = name.as_bytes();
    if matches!(bytes, b"" | b"." | b"..") || bytes.contains(&b'/') {
        return Err(io::Error::other(format!("{name:?} cannot be the name of a file")));
    }
    Ok(name.into())
}

/// A new entry under a passing name. Renaming it replaces a link, soft or hard, and never writes
/// through one. Dropping it removes it.
struct Draft<'a> {
    parent: BorrowedFd<'a>,
    name: OsString,
}

impl<'a> Draft<'a> {
    fn new<T>(
        parent: BorrowedFd<'a>,
        make: impl Fn(&OsStr) -> Result<T, Errno>,
    ) -> io::Result<(Self, T)> {
        for attempt in 0..100 {
            let name = OsString::from(format!(".casemate-{}-{attempt}", std::process::id()));
            match make(&name) {
                Err(Errno::EXIST) => {}
                made => return Ok(made.map(|made| (Self { parent, name }, made))?),
            }
        }
        Err(ErrorKind::AlreadyExists.into())
    }

    fn publish(&mut self, name: &OsStr) -> io::Result<()> {
        rustix::fs::renameat(self.parent, &self.name, self.parent, name)?;
        self.name.clear();
        Ok(())
    }
}

impl Drop for Draft<'_> {
    fn drop(&mut self) {
        if !self.name.is_empty() {
            let _ = rustix::fs::unlinkat(self.parent, &self.name, AtFlags::empty());
        }
    }
}
