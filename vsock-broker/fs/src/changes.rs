//! The paths that the guest has changed, and what is at each when it has gone.

use std::collections::{BTreeMap, HashSet};
use std::fs::File;
use std::io::{self, Read};
use std::time::{Duration, Instant};

use casemate_record::{Change, FileEvent, Kind};
use rustix::io::Errno;
use sha2::{Digest, Sha256};

use crate::backup::Request;
use crate::denial::{Verdict, refuse};
use crate::server::Server;
use crate::tree::{Dentry, Identity, Stat};

/// How long the server reads changed files for their digests, the smallest first.
pub const DIGEST_TIME: Duration = Duration::from_secs(10);
/// The most memory for the list, in bytes.
const ROOM: usize = 128 << 20;
/// What a path takes beside its own bytes.
const OVERHEAD: usize = 64;
/// The most events that are sent before their answers are read.
const BATCH: usize = 64;

/// From where, to where, and what follows those in each path that moved.
type Move<'a> = (&'a [u8], &'a [u8], &'a [(Vec<u8>, Stat)]);

#[derive(Default)]
pub struct Changes {
    /// Whether each existed before the guest first touched it.
    paths: BTreeMap<Box<[u8]>, bool>,
    /// Changed files that may have other names than those. They are searched for at the end.
    multiply_linked: HashSet<Identity>,
    size: usize,
    files_made: u32,
}

impl Changes {
    pub fn files_made(&self) -> u32 {
        self.files_made
    }

    /// Whether the guest has changed the path.
    pub fn has(&self, path: &[u8]) -> bool {
        self.paths.contains_key(path)
    }

    /// Whether nothing was there before the guest put something.
    pub fn is_new(&self, path: &[u8]) -> bool {
        self.paths.get(path) == Some(&false)
    }

    /// Whether `count` more paths fit, which have `bytes` in all.
    pub fn has_room(&self, bytes: usize, count: usize) -> Verdict {
        if self.size + bytes + count * OVERHEAD <= ROOM {
            return Ok(());
        }
        refuse(Errno::DQUOT, "limit", "does not fit in the list of changed files, of 128 MiB")
    }

    pub fn made(&mut self, path: &[u8]) {
        self.files_made += 1;
        self.note(path, false);
    }

    /// `path` is one of the file's names, if any is known.
    pub fn modified(&mut self, path: Option<&[u8]>, stat: &Stat) {
        if let Some(path) = path {
            self.note(path, true);
        }
        if stat.links > u32::from(path.is_some()) && !stat.is(Kind::Directory) {
            self.multiply_linked.insert(stat.identity());
        }
    }

    /// Takes note that a file has lost its last name.
    pub fn gone(&mut self, stat: &Stat) {
        self.multiply_linked.remove(&stat.identity());
    }

    pub fn removed(&mut self, path: &[u8]) {
        self.files_made = self.files_made.saturating_sub(1);
        self.vacate(path);
    }

    pub fn moved(&mut self, moves: &[Move]) {
        for (from, _, rests) in moves {
            rests.iter().for_each(|(rest, _)| self.vacate(&[from, &rest[..]].concat()));
        }
        for (_, to, rests) in moves {
            rests.iter().for_each(|(rest, _)| self.note(&[to, &rest[..]].concat(), false));
        }
    }

    fn note(&mut self, path: &[u8], existed: bool) {
        if !self.paths.contains_key(path) {
            self.paths.insert(path.into(), existed);
            self.size += path.len() + OVERHEAD;
        }
    }

    /// What the guest made and then removed is no change.
    fn vacate(&mut self, path: &[u8]) {
        self.note(path, true);
        if self.paths.get(path) == Some(&false) {
            self.paths.remove(path);
            self.size -= path.len() + OVERHEAD;
        }
    }
}

impl Server {
    /// Records each change, and then that there are no more.
    pub fn record_changes(mut self) -> io::Result<()> {
        self.publish_all();
        drop((std::mem::take(&mut self.handles), std::mem::take(&mut self.locks)));
        // A share that cannot be found keeps the path that the record has.
        let _ = self.tree.backup.request(&Request::Locate);
        let deadline = Instant::now() + DIGEST_TIME;
        self.find_other_names();
        let mut paths = Vec::from_iter(std::mem::take(&mut self.changes.paths));
        paths.sort_by_cached_key(|(path, _)| {
            Some(self.tree.unguarded_dentry(path).ok()?.stat?.size)
        });
        for batch in paths.chunks(BATCH) {
            let describe =
                |(path, existed): &(Box<[u8]>, bool)| self.describe(path, *existed, deadline);
            self.recorder.record(&Vec::from_iter(batch.iter().filter_map(describe)))?;
        }
        let Self { bytes_read, bytes_written, .. } = self;
        self.recorder.record(&[FileEvent::End { bytes_read, bytes_written }])
    }

    fn find_other_names(&mut self) {
        let Self { tree, changes, .. } = self;
        if changes.multiply_linked.is_empty() {
            return;
        }
        let Ok(_) = tree.walk(&tree.root, (), |(), path, stat| {
            if changes.multiply_linked.contains(&stat.identity()) {
                changes.note(path, true);
            }
            Ok::<_, std::convert::Infallible>(())
        });
    }

    fn describe(&self, path: &[u8], existed: bool, deadline: Instant) -> Option<FileEvent> {
        let dentry = self.tree.unguarded_dentry(path);
        // One that cannot be reached, as in a directory that the guest has closed, is still listed.
        let exists = match &dentry {
            Ok(dentry) => dentry.stat.is_some(),
            Err(errno) => !matches!(*errno, Errno::STALE | Errno::NOENT),
        };
        let change = match (existed, exists) {
            (false, false) => return None,
            (false, true) => Change::Created,
            (true, true) => Change::Modified,
            (true, false) => Change::Removed,
        };
        let stat = dentry.as_ref().ok().and_then(|dentry| dentry.stat);
        let content = stat.filter(|stat| stat.is(Kind::File) || stat.is(Kind::Symlink));
        let digest = content.and_then(|_| self.digest(&dentry.ok()?, deadline));
        let kind = stat.map(|stat| stat.key.kind);
        let size = content.map(|stat| stat.size);
        Some(FileEvent::Changed { path: self.guest_path(path), change, kind, size, digest })
    }

    fn digest(&self, dentry: &Dentry, deadline: Instant) -> Option<String> {
        let stat = dentry.stat?;
        let mut hash = Sha256::new();
        if stat.is(Kind::Symlink) {
            hash.update(dentry.read_link().ok()?);
        } else {
            let mut file = File::from(self.open_same(dentry, &stat).ok()?);
            let mut buffer = [0; 32 << 10];
            loop {
                match file.read(&mut buffer).ok().filter(|_| Instant::now() < deadline)? {
                    0 => break,
                    length => hash.update(&buffer[..length]),
                }
            }
        }
        Some(format!("sha256:{}", hex::encode(hash.finalize())))
    }
}
