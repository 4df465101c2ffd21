//! Writes a record.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use sha2::{Digest, Sha256};

use crate::checkpoint::Checkpoint;
use crate::entry::NewEntry;
use crate::merkle::{self, Tree};
use crate::{BLOBS_DIRECTORY, CHECKPOINT_FILE, EVENTS_FILE, KEY_FILE, LEAVES_FILE, LINE_LIMIT};
use crate::{Event, Part, SigningKey, read};

/// The most bytes of events that a guest can cause in one run.
const SIZE_LIMIT: u64 = 1 << 30;

/// The open record of one run.
///
/// Threads share it by reference. Put no lock round it: it waits for the disk without holding up
/// other writers, and one `fdatasync` serves all who were waiting for it.
pub struct Log {
    directory: PathBuf,
    run: String,
    key: SigningKey,
    events: File,
    leaves: File,
    is_durable: bool,
    // A thread that takes several of these locks takes them in this order.
    /// How many events the checkpoint on disk covers. Held while the next one is made.
    signed: Mutex<u64>,
    /// How many bytes of events are on disk. Held during a sync. `None` once one has failed, since
    /// Linux may then drop the pages and let the next succeed.
    synced: Mutex<Option<u64>>,
    /// The other files and directories that have yet to be synced. Held while a blob is written.
    unsynced: Mutex<Vec<PathBuf>>,
    /// Never held during a sync.
    tail: Mutex<Tail>,
}

/// What each new event changes.
struct Tail {
    /// Only a checkpoint needs them on disk.
    leaves: BufWriter<File>,
    length: u64,
    tree: Tree,
    /// What is left of [`SIZE_LIMIT`].
    room: u64,
    state: State,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Open,
    /// A write or a sync failed, so the files may end in half an event. Nothing may follow it.
    Torn,
    Sealed,
}

impl Log {
    /// Starts the record of `run` in `directory`, which must hold none yet.
    pub fn create(directory: &Path, run: &str, key: SigningKey) -> io::Result<Self> {
        fs::create_dir(directory.join(BLOBS_DIRECTORY))?;
        fs::write(directory.join(KEY_FILE), format!("{}\n", key.public()))?;
        let events = File::create_new(directory.join(EVENTS_FILE))?;
        let leaves = File::create_new(directory.join(LEAVES_FILE))?;
        let tail = Tail {
            leaves: BufWriter::new(leaves.try_clone()?),
            length: 0,
            tree: Tree::default(),
            room: SIZE_LIMIT,
            state: State::Open,
        };
        fs::write(directory.join(CHECKPOINT_FILE), tail.checkpoint(run).sign(&key))?;
        Ok(Self {
            directory: directory.into(),
            run: run.into(),
            key,
            events,
            leaves,
            is_durable: false,
            signed: Mutex::new(0),
            synced: Mutex::new(Some(0)),
            unsynced: Mutex::new(vec![directory.join(KEY_FILE)]),
            tail: Mutex::new(tail),
        })
    }

    /// From here on each event outlives a power cut once it has been committed.
    pub fn make_durable(&mut self) -> io::Result<()> {
        self.is_durable = true;
        // A new file's name is on disk only once its directory is, and so on upwards.
        let directories = self.directory.ancestors().take(3).filter(|path| path.is_dir());
        lock(&self.unsynced)
            .extend(directories.map(PathBuf::from).chain([self.directory.join(CHECKPOINT_FILE)]));
        self.sync_files()
    }

    /// Writes an event and commits it, and gives its length. Its effect may then follow.
    pub fn append(&self, event: &Event) -> io::Result<u64> {
        let length = self.write(event)?;
        self.commit()?;
        Ok(length)
    }

    /// Writes an event, and gives its length. It then outlives every process, but its effect has to
    /// wait for [`commit`](Self::commit).
    pub fn write(&self, event: &Event) -> io::Result<u64> {
        self.write_line(event, State::Open)
    }

    /// In a durable log, waits until all that has been written is on disk.
    pub fn commit(&self) -> io::Result<()> {
        if !self.is_durable {
            return Ok(());
        }
        let length = lock(&self.tail).length;
        self.sync(length)
    }

    /// Fails if the directory's log is no longer this one, with just what was written to it.
    pub fn check(&self) -> io::Result<()> {
        let tail = lock(&self.tail);
        let ours = self.events.metadata()?;
        let found = fs::metadata(self.directory.join(EVENTS_FILE))?;
        if (found.dev(), found.ino(), found.len()) != (ours.dev(), ours.ino(), tail.length) {
            return Err(io::Error::other("events.jsonl has been replaced or written to"));
        }
        Ok(())
    }

    /// Stores a body, and returns the digest by which an event can name it.
    pub fn add_blob(&self, body: &[u8]) -> io::Result<String> {
        let digest = hex::encode(Sha256::digest(body));
        let path = self.directory.join(BLOBS_DIRECTORY).join(&digest);
        let mut unsynced = lock(&self.unsynced);
        // One that is there may be being read, by a collector's uploader or by `verify`.
        if !path.metadata().is_ok_and(|found| found.len() == body.len() as u64) {
            fs::write(&path, body)?;
            unsynced.push(path);
            unsynced.extend(self.is_durable.then(|| self.directory.join(BLOBS_DIRECTORY)));
        }
        Ok(format!("sha256:{digest}"))
    }

    /// Signs the events so far, if there are new ones, and gives their number.
    pub fn checkpoint(&self) -> io::Result<u64> {
        let mut signed = lock(&self.signed);
        let mut tail = lock(&self.tail);
        if *signed == tail.tree.size() {
            return Ok(*signed);
        }
        tail.leaves.flush()?;
        let checkpoint = tail.checkpoint(&self.run);
        let length = tail.length;
        drop(tail);

        // What a checkpoint covers reaches the disk first. Otherwise a power cut could leave a
        // checkpoint without its events, which would read as tampering.
        self.sync(length)?;
        self.leaves.sync_data()?;
        read::replace(&self.directory, CHECKPOINT_FILE, checkpoint.sign(&self.key).as_bytes())?;
        if self.is_durable {
            File::open(&self.directory)?.sync_all()?;
        }
        *signed = checkpoint.size;
        Ok(*signed)
    }

    /// Adds the last event, signs the log as complete, and gives the number of its events.
    pub fn seal(&self, last: &Event) -> io::Result<u64> {
        self.write_line(last, State::Sealed)?;
        self.checkpoint()
    }

    fn write_line(&self, event: &Event, next: State) -> io::Result<u64> {
        let tail = &mut *lock(&self.tail);
        if tail.state != State::Open {
            return Err(io::Error::other("the record takes no more events"));
        }
        let mut line = Vec::with_capacity(512);
        serde_json::to_writer(&mut line, &NewEntry::now(&self.run, tail.tree.size(), event))?;
        let leaf = merkle::leaf(&line);
        line.push(b'\n');
        let length = line.len() as u64;
        if length > LINE_LIMIT {
            return Err(io::Error::other("an event is past the limit of 1 MiB"));
        }
        // The host's own events still fit, so that a full record can say why the run ended.
        if is_caused_by_guest(event) {
            tail.room = (tail.room.checked_sub(length))
                .ok_or_else(|| io::Error::other("the record has reached its limit of 1 GiB"))?;
        }
        tail.state = State::Torn;
        (&self.events).write_all(&line)?;
        tail.leaves.write_all(&leaf)?;
        tail.state = next;
        tail.tree.push(leaf);
        tail.length += length;
        Ok(length)
    }

    /// Waits until the first `length` bytes of events are on disk, with the blobs that they name.
    fn sync(&self, length: u64) -> io::Result<()> {
        let mut synced = lock(&self.synced);
        if synced.ok_or_else(|| io::Error::other("an earlier sync of it failed"))? >= length {
            return Ok(());
        }
        // Group commit: this covers what others wrote while this thread waited for the lock.
        let written = lock(&self.tail).length;
        let result = self.sync_files();
        *synced = result.is_ok().then_some(written);
        result.inspect_err(|_| lock(&self.tail).state = State::Torn)
    }

    fn sync_files(&self) -> io::Result<()> {
        let unsynced = std::mem::take(&mut *lock(&self.unsynced));
        unsynced.iter().try_for_each(|path| File::open(path)?.sync_data())?;
        self.events.sync_data()
    }
}

impl Tail {
    fn checkpoint(&self, run: &str) -> Checkpoint {
        let sealed = self.state == State::Sealed;
        Checkpoint { run: run.into(), size: self.tree.size(), root: self.tree.root(), sealed }
    }
}

fn is_caused_by_guest(event: &Event) -> bool {
    match event {
        Event::EvidenceKeep(item) => matches!(item.part, Part::Response { .. } | Part::File { .. }),
        _ => matches!(event, Event::Broker(_) | Event::File { .. }),
    }
}

/// A panic in the middle of a write leaves [`State::Torn`], so poisoning adds nothing.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use std::thread;
    use std::time::{Duration, Instant};

    use super::*;
    use crate::BrokerEvent;

    fn log(is_durable: bool) -> (tempfile::TempDir, Log) {
        let directory = tempfile::tempdir().unwrap();
        let key = SigningKey::generate().unwrap();
        let mut log = Log::create(directory.path(), "run", key).unwrap();
        if is_durable {
            log.make_durable().unwrap();
        }
        (directory, log)
    }

    /// It takes writes, and cannot be synced.
    fn unsyncable() -> File {
        File::options().write(true).open("/dev/null").unwrap()
    }

    #[test]
    fn a_durable_event_counts_only_once_the_disk_has_it() {
        for is_durable in [false, true] {
            let (_directory, mut log) = log(is_durable);
            log.events = unsyncable();
            assert_eq!(log.append(&Event::GuestReady).is_err(), is_durable);
        }
    }

    #[test]
    fn events_are_written_during_a_sync_and_answered_after_the_next() {
        let (directory, log) = log(true);
        let written = || crate::events(directory.path()).unwrap().count();
        thread::scope(|scope| {
            let slow_sync = lock(&log.synced);
            let writers = [(); 3].map(|()| scope.spawn(|| log.append(&Event::GuestReady)));
            let deadline = Instant::now() + Duration::from_secs(30);
            while written() < writers.len() {
                assert!(Instant::now() < deadline, "a sync holds up the writers");
                thread::yield_now();
            }
            assert!(!writers.iter().any(|writer| writer.is_finished()));
            drop(slow_sync);
            assert!(writers.into_iter().all(|writer| writer.join().unwrap().is_ok()));
        });
    }

    #[test]
    fn one_sync_serves_all_that_was_written_before_it() {
        let (_directory, mut log) = log(true);
        let first = log.write(&Event::GuestReady).unwrap();
        log.write(&Event::GuestReady).unwrap();
        log.sync(first).unwrap();
        log.events = unsyncable();
        log.commit().unwrap();
    }

    #[test]
    fn after_a_failed_sync_nothing_is_committed_or_signed() {
        let (_directory, mut log) = log(true);
        log.write(&Event::GuestReady).unwrap();
        let events = std::mem::replace(&mut log.events, unsyncable());
        assert!(log.commit().is_err());
        log.events = events;
        assert!(log.commit().is_err());
        assert!(log.checkpoint().is_err());
        assert!(log.write(&Event::GuestReady).is_err());
    }

    #[test]
    fn a_full_record_refuses_the_guests_events_and_can_still_be_sealed() {
        let (_directory, log) = log(false);
        lock(&log.tail).room = 10;
        let close = BrokerEvent::NetClose { connection: 0, bytes_out: 0, bytes_in: 0, error: None };
        assert!(log.append(&Event::Broker(close)).unwrap_err().to_string().contains("limit"));
        log.seal(&Event::GuestReady).unwrap();
        assert!(log.append(&Event::GuestReady).is_err());
    }

    #[test]
    fn after_a_failed_write_the_log_is_never_sealed() {
        let (_directory, mut log) = log(false);
        let full = File::options().write(true).open("/dev/full").unwrap();
        let events = std::mem::replace(&mut log.events, full);
        assert!(log.append(&Event::GuestReady).is_err());
        log.events = events;
        assert!(log.seal(&Event::GuestReady).is_err());
    }
}
