//! Does for a share's server what would reach past its jail.
//!
//! The server names paths within its share, and nothing else. It never gets at what has been kept.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use casemate_protocol::{frame, handoff};
use casemate_shares::backup::{Request, Response};
use casemate_shares::journal::{HEADER, Stamp};
use rustix::fs::{Mode, OFlags, Statx as Stat};
use rustix::io::Errno;

use crate::path_at::{PathAt, beneath, errno, is_same_file, lstat, stamp, stat};
use crate::{DIRECTORY, GUEST, HOST, JOURNAL};

/// What a kept file is taken to cost on disk, apart from its content.
const ENTRY_SIZE: u64 = 4096;

/// The backup server of one share, or of one copy out.
pub struct BackupServer {
    /// The top if it is a directory, and otherwise the directory that holds it, with its name there.
    /// It stays the same directory wherever the host moves it.
    base: (OwnedFd, Option<OsString>),
    /// Where the top was last seen.
    host: PathBuf,
    /// The run's directory.
    run: PathBuf,
    store: Option<Store>,
    /// For a single file, what the jail has, and whether it may write.
    single: Option<(Stat, bool)>,
    /// For one that it may not, a copy of what the host has put in its place, and the stamp of that.
    snapshot: Option<(Stamp, File)>,
}

struct Store {
    directory: PathBuf,
    /// The bytes that are left of the limit.
    room: u64,
    /// The cost of each file that has been kept, by its number.
    costs: Vec<u64>,
}

impl BackupServer {
    /// `host` is absolute and free of links. It need not exist yet.
    pub fn new(run: &Path, host: &Path, is_writable: bool) -> io::Result<Self> {
        let top = lstat(host)?;
        let (directory, name) = match top.is_some_and(|stat| stamp(&stat).is_directory()) {
            true => (host, None),
            false => (host.parent().unwrap_or(host), host.file_name().map(Into::into)),
        };
        let directory = rustix::fs::open(directory, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        let single = top.filter(|stat| stamp(stat).is_file()).map(|stat| (stat, is_writable));
        let host = host.into();
        let run = run.canonicalize()?;
        Ok(Self { base: (directory, name), host, run, store: None, single, snapshot: None })
    }

    /// Has it keep up to `limit` bytes. Gives the journal, which is for the server to write.
    pub fn start_journal(&mut self, number: u32, guest_path: &str, limit: u64) -> io::Result<File> {
        let directory = self.run.join(DIRECTORY).join(number.to_string());
        fs::create_dir_all(&directory)?;
        fs::write(directory.join(HOST), self.host.as_os_str().as_bytes())?;
        fs::write(directory.join(GUEST), guest_path)?;
        let mut journal = File::create_new(directory.join(JOURNAL))?;
        journal.write_all(HEADER)?;
        self.store = Some(Store { directory, room: limit, costs: Vec::new() });
        Ok(journal)
    }

    /// Answers until the server has gone. `on_move` is told of each new path of the top.
    pub fn serve(mut self, server: &UnixStream, on_move: impl Fn(&Path)) -> io::Result<()> {
        while let Some(request) = frame::read(server)? {
            let mut file = None;
            let answer = self.locate(&on_move).and_then(|()| match request {
                Request::BackUp { path, may_link } => self.save(&path, may_link),
                Request::Discard(number) => self.discard(number).map(|()| 0),
                Request::Reopen { write } => {
                    file = self.reopen(write)?;
                    Ok(file.is_some().into())
                }
                Request::Locate => Ok(0),
            });
            frame::write(server, &Response(answer.map_err(|error| errno(&error).raw_os_error())))?;
            file.map_or(Ok(()), |file| handoff::send(server, 0, &file))?;
        }
        Ok(())
    }

    fn locate(&mut self, on_move: impl Fn(&Path)) -> io::Result<()> {
        let (directory, name) = &self.base;
        let mut host = fs::read_link(format!("/proc/self/fd/{}", directory.as_raw_fd()))?;
        host.extend(name);
        if host == self.host || rustix::fs::fstat(directory)?.st_nlink == 0 {
            return Ok(());
        }
        if let Some(Store { directory, .. }) = &self.store {
            let mut temporary = tempfile::NamedTempFile::new_in(directory)?;
            temporary.write_all(host.as_os_str().as_bytes())?;
            temporary.persist(directory.join(HOST))?;
        }
        on_move(&host);
        self.host = host;
        Ok(())
    }

    fn save(&mut self, path: &[u8], may_link: bool) -> io::Result<u64> {
        let store = self.store.as_mut().ok_or(Errno::INVAL)?;
        let at = PathAt::of(&beneath(&self.host, path).ok_or(Errno::INVAL)?)?;
        let found = stamp(&at.stat()?);
        let cost = ENTRY_SIZE + if found.is_file() { found.size } else { 0 };
        let number = store.costs.len();
        let room = store.room.checked_sub(cost).ok_or(Errno::DQUOT)?;
        at.duplicate(&PathAt::of(&store.directory.join(number.to_string()))?, may_link)?;
        store.costs.push(cost);
        store.room = room;
        Ok(number as u64)
    }

    /// Only a hard link to a file that still has its own name, so that this can lose nothing.
    fn discard(&mut self, number: u64) -> io::Result<()> {
        let store = self.store.as_mut().ok_or(Errno::INVAL)?;
        let cost = usize::try_from(number).ok().and_then(|at| store.costs.get_mut(at));
        let cost = cost.ok_or(Errno::INVAL)?;
        let kept = store.directory.join(number.to_string());
        if kept.symlink_metadata()?.nlink() > 1 {
            fs::remove_file(kept)?;
            store.room += std::mem::take(cost);
        }
        Ok(())
    }

    /// `None` while the file at the path is the one that the jail has.
    fn reopen(&mut self, write: bool) -> io::Result<Option<File>> {
        let (first, is_writable) = self.single.ok_or(Errno::INVAL)?;
        let at = PathAt::of(&self.host)?;
        let found = at.stat()?;
        if is_same_file(&found, &first) && stamp(&found).born == stamp(&first).born {
            return Ok(None);
        }
        // Root must give the server no more than the file's owner has, and no other owner's file.
        let needed = if write { 0o600 } else { 0o400 };
        let is_fit =
            stamp(&found).is_file() && found.stx_uid == first.stx_uid && found.stx_nlink == 1;
        if !is_fit || found.stx_mode & needed != needed || write && !is_writable {
            return Err(Errno::ACCESS.into());
        }
        let mut file = at.open(if write { OFlags::RDWR } else { OFlags::RDONLY })?;
        if !is_same_file(&stat(&file, "".as_ref())?, &found) {
            return Err(Errno::STALE.into());
        }
        if is_writable {
            return Ok(Some(file));
        }
        // Outside the jail's read-only mount, even a descriptor for reading could set a mode.
        let (_, copy) = match self.snapshot.take().filter(|(own, _)| *own == stamp(&found)) {
            Some(snapshot) => self.snapshot.insert(snapshot),
            None => {
                let mut copy = tempfile::tempfile_in(&self.run)?;
                let metadata = file.metadata()?;
                io::copy(&mut file, &mut copy)?;
                copy.set_modified(metadata.modified()?)?;
                rustix::fs::fchmod(&copy, Mode::from_raw_mode(metadata.mode() & 0o777))?;
                self.snapshot.insert((stamp(&found), copy))
            }
        };
        File::open(format!("/proc/self/fd/{}", copy.as_raw_fd())).map(Some)
    }
}
