//! The entries of git's index, by gitformat-index(5).
//!
//! A guest writes this file. Its extensions are never read, since one of them nests without limit.

use gix_hash::Kind;
use sha2::{Digest, Sha256};

use crate::tree::PATH_LIMIT;

/// The longest file that is read, in bytes.
pub const SIZE_LIMIT: usize = 128 << 20;
/// The times, device, inode, mode, owner and size that start an entry, and where its mode is.
const STAT_LENGTH: usize = 40;
const MODE: std::ops::Range<usize> = 24..28;
const EXTENDED: u16 = 0x4000;
const NAME_LENGTH: u16 = 0x0fff;

/// What a repository tracks.
pub struct Index {
    bytes: Vec<u8>,
    hash: Kind,
}

struct Entry<'a> {
    mode: &'a [u8],
    id: &'a [u8],
    /// Those of 16 bits, and the extended ones.
    flags: [u16; 2],
    path: &'a [u8],
}

impl Index {
    /// The file does not say how its objects are named, so each way is tried.
    pub fn parse(bytes: Vec<u8>) -> Option<Self> {
        let fits = |hash: &Kind| entries(&bytes, *hash, |_| ()).is_some();
        [Kind::Sha1, Kind::Sha256].into_iter().find(fits).map(|hash| Self { bytes, hash })
    }

    /// `None` unless it has a path, from the top of the work tree. Otherwise, whether that has this content.
    pub fn holds(&self, path: &[u8], content: &[u8]) -> Option<bool> {
        let mut hasher = gix_hash::hasher(self.hash);
        hasher.update(format!("blob {}\0", content.len()).as_bytes());
        hasher.update(content);
        let id = hasher.try_finalize().ok();
        let mut holds = None;
        entries(&self.bytes, self.hash, |entry| {
            if entry.path == path {
                holds = Some(id.is_some_and(|own| own.as_bytes() == entry.id));
            }
        })?;
        holds
    }

    /// A digest of what is staged. `git status` rewrites the file, and leaves this as it is.
    pub fn fingerprint(&self) -> u64 {
        let mut hash = Sha256::new();
        entries(&self.bytes, self.hash, |Entry { mode, id, flags, path }| {
            let flags = [flags[0] & !EXTENDED, flags[1]].map(u16::to_le_bytes);
            [mode, id, flags.as_flattened(), path, &[0]].iter().for_each(|own| hash.update(own));
        });
        hash.finalize().first_chunk().map_or(0, |start| u64::from_le_bytes(*start))
    }
}

/// `None` if it is no index.
fn entries(bytes: &[u8], hash: Kind, mut visit: impl FnMut(Entry)) -> Option<()> {
    let mut rest = bytes.strip_prefix(b"DIRC")?;
    let word = |rest: &mut &[u8]| Some(u32::from_be_bytes(rest.split_off(..4)?.try_into().ok()?));
    let half = |rest: &mut &[u8]| Some(u16::from_be_bytes(rest.split_off(..2)?.try_into().ok()?));
    let version = word(&mut rest).filter(|own| (2..=4).contains(own))?;
    let mut path = Vec::new();
    for _ in 0..word(&mut rest)? {
        let start = rest.len();
        let stat = rest.split_off(..STAT_LENGTH)?;
        let id = rest.split_off(..hash.len_in_bytes())?;
        let flags = half(&mut rest)?;
        let extended = if flags & EXTENDED == 0 { 0 } else { half(&mut rest)? };
        // In version 4 a path takes over the last one, less this many bytes.
        let mut dropped = if version == 4 { 0 } else { path.len() };
        while version == 4 && dropped <= PATH_LIMIT {
            let byte = rest.split_off_first()?;
            dropped = dropped << 7 | usize::from(byte & 0x7f);
            if byte & 0x80 == 0 {
                break;
            }
            dropped += 1;
        }
        path.truncate(path.len().checked_sub(dropped)?);
        path.extend(rest.split_off(..rest.iter().take(PATH_LIMIT).position(|byte| *byte == 0)?)?);
        rest.split_off(..if version == 4 { 1 } else { 8 - (start - rest.len()) % 8 })?;
        if path.len() > PATH_LIMIT
            || path.len().min(NAME_LENGTH.into()) != usize::from(flags & NAME_LENGTH)
        {
            return None;
        }
        visit(Entry { mode: &stat[MODE], id, flags: [flags, extended], path: &path });
    }
    Some(())
}
