//! Writes a record.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use crate::checkpoint::Checkpoint;
use crate::entry::NewEntry;
use crate::merkle::{self, Tree};
use crate::{
    BLOBS_DIRECTORY, CHECKPOINT_FILE, EVENTS_FILE, EvidenceItem, KEY_FILE, LEAVES_FILE, LINE_LIMIT,
    Part,
};
use crate::{Event, SigningKey, read};

/// The most bytes of events that a guest can cause in one run.
const SIZE_LIMIT: u64 = 1 << 30;

/// The open record of one run.
pub struct Log {
    directory: PathBuf,
    run: String,
    key: SigningKey,
    events: File,
    /// Only a checkpoint needs them on disk.
    leaves: BufWriter<File>,
    length: u64,
    /// The other files and directories that have yet to be synced.
    unsynced: Vec<PathBuf>,
    tree: Tree,
    room: u64,
    /// How many events the checkpoint on disk covers.
    signed: u64,
    state: State,
    is_durable: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Open,
    /// A write failed, so the files may end in half an event. Nothing may follow it.
    Torn,
    Sealed,
}

impl Log {
    /// Starts the record of `run` in `directory`, which must hold none yet.
    pub fn create(directory: &Path, run: &str, key: SigningKey) -> io::Result<Self> {
        fs::create_dir(directory.join(BLOBS_DIRECTORY))?;
        fs::write(directory.join(KEY_FILE), format!("{}\n", key.public()))?;
        let log = Self {
            directory: directory.into(),
            run: run.into(),
            key,
            events: File::create_new(directory.join(EVENTS_FILE))?,
            leaves: BufWriter::new(File::create_new(directory.join(LEAVES_FILE))?),
            length: 0,
            unsynced: vec![directory.join(KEY_FILE)],
            tree: Tree::default(),
            room: SIZE_LIMIT,
            signed: 0,
            state: State::Open,
            is_durable: false,
        };
        fs::write(directory.join(CHECKPOINT_FILE), log.note(false))?;
        Ok(log)
    }

    /// From here on each event outlives a power cut once it has been added.
    pub fn make_durable(&mut self) -> io::Result<()> {
        self.is_durable = true;
        // A new file's name is on disk only once its directory is, and so on upwards.
        let directories = self.directory.ancestors().take(3).filter(|own| own.is_dir());
        self.unsynced
            .extend(directories.map(PathBuf::from).chain([self.directory.join(CHECKPOINT_FILE)]));
        self.sync()
    }

    /// Adds an event, and gives its length. It then outlives every process.
    pub fn append(&mut self, event: &Event) -> io::Result<u64> {
        if self.state != State::Open {
            return Err(io::Error::other("the record takes no more events"));
        }
        let mut line = Vec::with_capacity(512);
        serde_json::to_writer(&mut line, &NewEntry::now(&self.run, self.tree.size(), event))?;
        let leaf = merkle::leaf(&line);
        line.push(b'\n');
        let length = line.len() as u64;
        if length > LINE_LIMIT {
            return Err(io::Error::other("an event is past the limit of 1 MiB"));
        }
        // The host's own events still fit, so that a full record can say why the run ended.
        if let Event::Broker(_)
        | Event::File { .. }
        | Event::EvidenceKeep(EvidenceItem {
            part: Part::Response { .. } | Part::File { .. },
            ..
        }) = event
        {
            self.room = (self.room.checked_sub(length))
                .ok_or_else(|| io::Error::other("the record has reached its limit of 1 GiB"))?;
        }
        self.state = State::Torn;
        self.events.write_all(&line)?;
        self.leaves.write_all(&leaf)?;
        if self.is_durable {
            self.sync()?;
        }
        self.state = State::Open;
        self.tree.push(leaf);
        self.length += length;
        Ok(length)
    }

    /// How many events the checkpoint on disk covers.
    pub fn signed(&self) -> u64 {
        self.signed
    }

    /// Fails if the directory's log is no longer this one, with just what was written to it.
    pub fn check(&self) -> io::Result<()> {
        let ours = self.events.metadata()?;
        let found = fs::metadata(self.directory.join(EVENTS_FILE))?;
        if (found.dev(), found.ino(), found.len()) != (ours.dev(), ours.ino(), self.length) {
            return Err(io::Error::other("events.jsonl has been replaced or written to"));
        }
        Ok(())
    }

    /// Stores a body, and returns the digest by which an event can name it.
    pub fn add_blob(&mut self, body: &[u8]) -> io::Result<String> {
        let digest = hex::encode(Sha256::digest(body));
        let path = self.directory.join(BLOBS_DIRECTORY).join(&digest);
        // One that is there may be being read, by a collector's uploader or by `verify`.
        if !path.metadata().is_ok_and(|found| found.len() == body.len() as u64) {
            fs::write(&path, body)?;
            self.unsynced.push(path);
            self.unsynced.extend(self.is_durable.then(|| self.directory.join(BLOBS_DIRECTORY)));
        }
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
        self.sync()?;
        self.leaves.flush()?;
        self.leaves.get_ref().sync_data()?;
        read::replace(&self.directory, CHECKPOINT_FILE, self.note(sealed).as_bytes())?;
        if self.is_durable {
            File::open(&self.directory)?.sync_all()?;
        }
        self.signed = self.tree.size();
        Ok(())
    }

    fn sync(&mut self) -> io::Result<()> {
        self.unsynced.iter().try_for_each(|path| File::open(path)?.sync_data())?;
        self.unsynced.clear();
        self.events.sync_data()
    }

    fn note(&self, sealed: bool) -> String {
        let size = self.tree.size();
        let root = self.tree.root();
        Checkpoint { run: self.run.clone(), size, root, sealed }.sign(&self.key)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::BrokerEvent;

    fn log() -> (tempfile::TempDir, Log) {
        let directory = tempfile::tempdir().unwrap();
        let log = Log::create(directory.path(), "run", SigningKey::generate().unwrap()).unwrap();
        (directory, log)
    }

    #[test]
    fn a_durable_event_counts_only_once_the_disk_has_it() {
        for is_durable in [false, true] {
            let (_directory, mut log) = log();
            if is_durable {
                log.make_durable().unwrap();
            }
            // A pipe takes writes, and cannot be synced.
            let (_reader, writer) = io::pipe().unwrap();
            log.events = std::os::fd::OwnedFd::from(writer).into();
            assert_eq!(log.append(&Event::GuestReady).is_err(), is_durable);
        }
    }

    #[test]
    fn a_full_record_refuses_crossings_and_can_still_be_sealed() {
        let (_directory, mut log) = log();
        log.room = 10;
        let close = BrokerEvent::NetClose { connection: 0, bytes_out: 0, bytes_in: 0, error: None };
        assert!(log.append(&Event::Broker(close)).unwrap_err().to_string().contains("limit"));
        log.seal(&Event::GuestReady).unwrap();
        assert!(log.append(&Event::GuestReady).is_err());
    }

    #[test]
    fn after_a_failed_write_the_log_is_never_sealed() {
        let (_directory, mut log) = log();
        let full = File::options().write(true).open("/dev/full").unwrap();
        let events = std::mem::replace(&mut log.events, full);
        assert!(log.append(&Event::GuestReady).is_err());
        log.events = events;
        assert!(log.seal(&Event::GuestReady).is_err());
    }
}
