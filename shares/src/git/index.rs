//! Git's index.

use filetime::FileTime;
use gix_hash::Kind;
use gix_index::entry::Flags;
use gix_index::{State, decode};
use sha2::{Digest, Sha256};

/// The longest file that is read, in bytes.
pub const SIZE_LIMIT: usize = 128 << 20;

/// What a repository tracks.
pub struct Index(State);

impl Index {
    /// The file does not say how its objects are named, so each way is tried.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let options = decode::Options {
            thread_limit: Some(1),
            alloc_limit_bytes: Some(2 * SIZE_LIMIT),
            ..Default::default()
        };
        let read = |hash| State::from_bytes(bytes, FileTime::zero(), hash, options).ok();
        [Kind::Sha1, Kind::Sha256].into_iter().find_map(read).map(|(state, _)| Self(state))
    }

    /// Whether it has a path, from the top of the work tree.
    pub fn tracks(&self, path: &[u8]) -> bool {
        self.0.entry_by_path(path.into()).is_some()
    }

    /// Whether it has the path with this very content.
    pub fn holds(&self, path: &[u8], content: &[u8]) -> bool {
        let mut hasher = gix_hash::hasher(self.0.object_hash());
        hasher.update(format!("blob {}\0", content.len()).as_bytes());
        hasher.update(content);
        let entry = self.0.entry_by_path(path.into());
        entry.zip(hasher.try_finalize().ok()).is_some_and(|(entry, id)| entry.id == id)
    }

    /// A digest of what is staged. `git status` rewrites the file, and leaves this as it is.
    pub fn fingerprint(&self) -> u64 {
        let meaningful =
            Flags::STAGE_MASK | Flags::ASSUME_VALID | Flags::INTENT_TO_ADD | Flags::SKIP_WORKTREE;
        let mut hash = Sha256::new();
        for entry in self.0.entries() {
            hash.update((entry.flags & meaningful).bits().to_le_bytes());
            hash.update(entry.mode.bits().to_le_bytes());
            hash.update(entry.id.as_bytes());
            hash.update(entry.path(&self.0));
            hash.update([0]);
        }
        hash.finalize().first_chunk().map_or(0, |start| u64::from_le_bytes(*start))
    }
}
