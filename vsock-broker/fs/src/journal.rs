//! The list of the paths that a guest has changed, from which `diff` and `undo` work.
//!
//! It is [`HEADER`] and then entries. An entry is [`WORDS`] little-endian 64-bit words and a path,
//! padded to a multiple of 64 bytes. It is written before its path changes, and again in place after
//! each change, so the file is of use whenever its writer is killed.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, IoSlice};

use rustix::fs::FileType;
use rustix::io::{Errno, ReadWriteFlags, pwritev2};

/// The start of the file, with the version of its format.
pub const HEADER: &[u8] = b"casemate-undo 1\n";
/// The longest file, in bytes.
pub const SIZE_LIMIT: u64 = 512 << 20;
const WORDS: usize = 17;

/// An inode's number, and its time of birth.
pub type Identity = (u64, i64);

/// Enough of a file's attributes to tell that someone has changed it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Stamp {
    /// With the bits of its type. 0 if nothing is there.
    pub mode: u32,
    /// Its inode number.
    pub inode: u64,
    /// When that inode was made, since its number can be used again. 0 if the file system cannot say.
    pub born: i64,
    /// Its length.
    pub size: u64,
    /// In nanoseconds since 1970.
    pub modified: i64,
    /// For git's index, its [fingerprint](crate::Index::fingerprint). Otherwise 0.
    pub fingerprint: u64,
}

/// What was at a path before the guest changed it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Old {
    /// Nothing.
    #[default]
    Absent,
    /// A file whose content the guest has left alone. It is where an entry's `left` has its inode.
    Live,
    /// What the backup server holds under this number.
    Backup(u64),
}

/// One path. If the host changes it and the guest does so again, it gets one more entry.
#[derive(Clone, Debug, Default)]
pub struct Entry {
    /// Within the share: empty, or starting with a slash.
    pub path: Vec<u8>,
    /// Where the old content is.
    pub old: Old,
    /// How the guest found it.
    pub before: Stamp,
    /// How the guest left it.
    pub after: Stamp,
    /// When the guest first began to change it, in nanoseconds since 1970.
    pub first: i64,
    /// When it last did.
    pub last: i64,
    /// Whether a change was under way, so that `left` may be behind.
    pub is_busy: bool,
    /// Whether the host wrote to it between the guest's own writes.
    pub is_mixed: bool,
    /// Whether it has been put back.
    pub is_undone: bool,
}

/// Nanoseconds since 1970. Times that are centuries away wrap, and still tell files apart.
pub fn nanoseconds(seconds: i64, nanoseconds: u32) -> i64 {
    seconds.wrapping_mul(1_000_000_000).wrapping_add(nanoseconds.into())
}

impl Stamp {
    /// `None` if nothing is there.
    pub fn file_type(&self) -> Option<FileType> {
        (self.mode != 0).then(|| FileType::from_raw_mode(self.mode))
    }

    /// Whether it is a directory.
    pub fn is_directory(&self) -> bool {
        self.file_type() == Some(FileType::Directory)
    }

    /// Whether it is a regular file.
    pub fn is_file(&self) -> bool {
        self.file_type() == Some(FileType::RegularFile)
    }

    /// Whether nobody has edited the file between the two. A directory's entries have stamps of their
    /// own. The inode does not count, since an `undo` of a later run may have changed it.
    pub fn matches(&self, other: &Self) -> bool {
        self.is_directory() && other.is_directory()
            || self.fingerprint != 0 && self.fingerprint == other.fingerprint
            || (self.mode, self.size, self.modified) == (other.mode, other.size, other.modified)
    }

    /// What tells it from every other file of its file system.
    pub fn identity(&self) -> Identity {
        (self.inode, self.born)
    }

    fn words(&self) -> [u64; 6] {
        let [born, modified] = [self.born, self.modified].map(i64::cast_unsigned);
        [self.mode.into(), self.inode, born, self.size, modified, self.fingerprint]
    }

    fn from_words([mode, inode, born, size, modified, fingerprint]: [u64; 6]) -> Option<Self> {
        let [born, modified] = [born, modified].map(u64::cast_signed);
        Some(Self { mode: mode.try_into().ok()?, inode, born, size, modified, fingerprint })
    }
}

impl Entry {
    /// Whether nothing was there, and nothing is.
    pub fn is_void(&self) -> bool {
        self.old == Old::Absent && self.after.mode == 0 && !self.is_busy
    }

    /// Writes it at an offset of the journal.
    pub fn write(&self, journal: &File, offset: u64) -> io::Result<()> {
        let flags = [self.is_busy, self.is_mixed, self.is_undone].map(u64::from);
        let old = match self.old {
            Old::Absent => 0,
            Old::Live => 1,
            Old::Backup(number) => number + 2,
        };
        let head = [self.path.len() as u64, flags[0] | flags[1] << 1 | flags[2] << 2, old];
        let times = [self.first, self.last].map(i64::cast_unsigned);
        let words =
            head.into_iter().chain(times).chain(self.before.words()).chain(self.after.words());
        let mut bytes = Vec::with_capacity(room(self.path.len()));
        bytes.extend(words.flat_map(u64::to_le_bytes).chain(self.path.iter().copied()));
        bytes.resize(room(self.path.len()), 0);
        // The call that the server's jail allows.
        let written = pwritev2(journal, &[IoSlice::new(&bytes)], offset, ReadWriteFlags::empty())?;
        if written == bytes.len() { Ok(()) } else { Err(Errno::NOSPC.into()) }
    }

    fn read(bytes: &[u8]) -> Option<Self> {
        let (words, rest) = bytes.split_first_chunk::<{ 8 * WORDS }>()?;
        let words = Vec::from_iter(words.as_chunks().0.iter().copied().map(u64::from_le_bytes));
        let (&[length, flags, old, first, last], stamps) = words.split_first_chunk()?;
        Some(Self {
            path: rest.get(..length.try_into().ok()?)?.into(),
            old: match old {
                0 => Old::Absent,
                1 => Old::Live,
                number => Old::Backup(number - 2),
            },
            before: Stamp::from_words(*stamps.first_chunk()?)?,
            after: Stamp::from_words(*stamps.last_chunk()?)?,
            first: first.cast_signed(),
            last: last.cast_signed(),
            is_busy: flags & 1 != 0,
            is_mixed: flags & 2 != 0,
            is_undone: flags & 4 != 0,
        })
    }
}

/// Each entry with its offset. One that was cut short is left out: its change never began.
pub fn read(journal: &[u8]) -> Option<Vec<(u64, Entry)>> {
    let mut rest = journal.strip_prefix(HEADER)?;
    let mut entries = Vec::new();
    while let Some(entry) = Entry::read(rest) {
        let offset = (journal.len() - rest.len()) as u64;
        rest = rest.get(room(entry.path.len())..).unwrap_or_default();
        entries.push((offset, entry));
    }
    Some(entries)
}

/// Hands out the journal's offsets.
#[derive(Default)]
pub(crate) struct Space {
    used: u64,
    /// Those of void entries, by their size.
    free: HashMap<usize, Vec<u64>>,
}

impl Space {
    pub(crate) fn take(&mut self, path: &[u8]) -> Option<u64> {
        let size = room(path.len());
        self.free.get_mut(&size).and_then(Vec::pop).or_else(|| {
            let offset = HEADER.len() as u64 + self.used;
            (offset + size as u64 <= SIZE_LIMIT).then(|| self.used += size as u64).map(|()| offset)
        })
    }

    pub(crate) fn give_back(&mut self, path: &[u8], offset: u64) {
        self.free.entry(room(path.len())).or_default().push(offset);
    }
}

fn room(path: usize) -> usize {
    (8 * WORDS + path).next_multiple_of(64)
}
