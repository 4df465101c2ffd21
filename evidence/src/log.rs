//! Writes a record.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use serde::Serialize;
use sha2::{Digest, Sha256};

use crate::checkpoint::Checkpoint;
use crate::merkle::{self, Tree};
use crate::{BLOBS_FOLDER, CHECKPOINT_FILE, EVENTS_FILE, KEY_FILE, LEAVES_FILE, LINE_LIMIT};
use crate::{Event, SigningKey};

/// The most bytes of events that a guest can cause in one run.
const SIZE_LIMIT: u64 = 1 << 30;

/// The open record of one run.
pub struct Log {
    folder: PathBuf,
    run: String,
    key: SigningKey,
    events: File,
    leaves: File,
    tree: Tree,
    room: u64,
    /// How many events the checkpoint on disk covers.
    signed: u64,
    state: State,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Open,
    /// A write failed, so the files may end in half an event. Nothing may follow it.
    Torn,
    Sealed,
}

#[derive(Serialize)]
struct Line<'a> {
    seq: u64,
    time: String,
    origin: &'static str,
    #[serde(flatten)]
    event: &'a Event,
    cursor: String,
}

impl Log {
    /// Starts the record of `run` in `folder`, which must hold none yet.
    pub fn create(folder: &Path, run: &str, key: SigningKey) -> io::Result<Self> {
        fs::create_dir(folder.join(BLOBS_FOLDER))?;
        fs::write(folder.join(KEY_FILE), format!("{}\n", key.public()))?;
        let log = Self {
            folder: folder.into(),
            run: run.into(),
            key,
            events: File::create_new(folder.join(EVENTS_FILE))?,
            leaves: File::create_new(folder.join(LEAVES_FILE))?,
            tree: Tree::default(),
            room: SIZE_LIMIT,
            signed: 0,
            state: State::Open,
        };
        fs::write(folder.join(CHECKPOINT_FILE), log.note(false))?;
        Ok(log)
    }

    /// Adds an event. Once this returns it outlives every process, though not yet a power cut.
    pub fn append(&mut self, event: &Event) -> io::Result<()> {
        if self.state != State::Open {
            return Err(io::Error::other("the record takes no more events"));
        }
        let seq = self.tree.size();
        let time = format!("{:.6}", jiff::Timestamp::now());
        let cursor = format!("{}.{seq}", self.run);
        let mut line =
            serde_json::to_vec(&Line { seq, time, origin: event.origin(), event, cursor })?;
        let leaf = merkle::leaf(&line);
        line.push(b'\n');
        let length = line.len() as u64;
        if length > LINE_LIMIT {
            return Err(io::Error::other("an event is past the limit of 1 MiB"));
        }
        // The host's own events still fit, so that a full record can say why the run ended.
        if let Event::Crossing(_) | Event::File { .. } = event {
            self.room = (self.room.checked_sub(length))
                .ok_or_else(|| io::Error::other("the record has reached its limit of 1 GiB"))?;
        }
        self.state = State::Torn;
        self.events.write_all(&line)?;
        self.leaves.write_all(&leaf)?;
        self.state = State::Open;
        self.tree.push(leaf);
        Ok(())
    }

    /// Stores a body, and returns the digest by which an event can name it.
    pub fn add_blob(&mut self, body: &[u8]) -> io::Result<String> {
        let digest = hex::encode(Sha256::digest(body));
        fs::write(self.folder.join(BLOBS_FOLDER).join(&digest), body)?;
        Ok(format!("sha256:{digest}"))
    }

    /// Signs the events so far, if there are new ones.
    pub fn checkpoint(&mut self) -> io::Result<()> {
        if self.signed == self.tree.size() {
            return Ok(());
        }
        self.publish(false)
    }

    /// Adds the last event, and signs the log as complete.
    pub fn seal(&mut self, last: &Event) -> io::Result<()> {
        self.append(last)?;
        self.state = State::Sealed;
        self.publish(true)
    }

    /// What a checkpoint covers reaches the disk first. Otherwise a power cut could leave a
    /// checkpoint without its events, which would read as tampering.
    fn publish(&mut self, sealed: bool) -> io::Result<()> {
        self.events.sync_data()?;
        self.leaves.sync_data()?;
        for blob in fs::read_dir(self.folder.join(BLOBS_FOLDER))? {
            File::open(blob?.path())?.sync_data()?;
        }
        let next = self.folder.join("checkpoint.next");
        let mut file = File::create(&next)?;
        file.write_all(self.note(sealed).as_bytes())?;
        file.sync_data()?;
        fs::rename(next, self.folder.join(CHECKPOINT_FILE))?;
        self.signed = self.tree.size();
        Ok(())
    }

    fn note(&self, sealed: bool) -> String {
        let (size, root) = (self.tree.size(), self.tree.root());
        Checkpoint { run: self.run.clone(), size, root, sealed }.sign(&self.key)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Crossing;

    fn log() -> (tempfile::TempDir, Log) {
        let folder = tempfile::tempdir().unwrap();
        let log = Log::create(folder.path(), "run", SigningKey::generate().unwrap()).unwrap();
        (folder, log)
    }

    #[test]
    fn a_full_record_refuses_crossings_and_can_still_be_sealed() {
        let (_folder, mut log) = log();
        log.room = 10;
        let close = Crossing::Close { connection: 0, bytes_out: 0, bytes_in: 0, error: None };
        assert!(log.append(&Event::Crossing(close)).unwrap_err().to_string().contains("limit"));
        log.seal(&Event::GuestReady).unwrap();
        assert!(log.append(&Event::GuestReady).is_err());
    }

    #[test]
    fn after_a_failed_write_the_log_is_never_sealed() {
        let (_folder, mut log) = log();
        let full = File::options().write(true).open("/dev/full").unwrap();
        let events = std::mem::replace(&mut log.events, full);
        assert!(log.append(&Event::GuestReady).is_err());
        log.events = events;
        assert!(log.seal(&Event::GuestReady).is_err());
    }
}
