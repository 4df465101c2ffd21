//! A collector's copy of one record. It only ever grows, and has the record's own layout.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter, ErrorKind, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::checkpoint::{Checkpoint, FORMAT, Note};
use crate::merkle::{self, Hash, Tree};
use crate::{BLOBS_DIRECTORY, CHECKPOINT_FILE, EVENTS_FILE, KEY_FILE, LEAVES_FILE, LINE_LIMIT};
use crate::{CONFLICT_FILE, PublicKey, SigningKey, WITNESSED_FILE, blob, read, witness};

const STATE_FILE: &str = "replica.json";
const VERSION: u32 = 1;
/// The most bytes of events, and of blobs, in one run. It is twice what a guest can cause.
const SIZE_LIMIT: u64 = 2 << 30;
/// The most missing blobs that are asked for at once.
const WANT_LIMIT: usize = 256;

/// Only one may be open for a directory at a time.
pub struct Replica {
    directory: PathBuf,
    state: State,
}

/// What has been cosigned. It is stored before the cosignature is given out.
#[derive(Default, Serialize, Deserialize)]
struct State {
    version: u32,
    run: String,
    /// Stands for whoever began the copy. Nobody else may add to it.
    owner: String,
    /// The key of its first checkpoint.
    key: Option<String>,
    tree: Tree,
    /// The length of the events in `tree`.
    bytes: u64,
    blob_bytes: u64,
    sealed: bool,
    expired: bool,
    /// Whether the events after those in `tree` have been dropped once, to be sent again.
    #[serde(default)]
    doubted: bool,
}

/// Why something is not taken.
#[derive(Debug, thiserror::Error)]
pub enum ReplicaError {
    /// Asking again, from what the copy holds now, can fix it.
    #[error("{0}")]
    OutOfSync(&'static str),
    /// These blobs have to come first.
    #[error("it lacks blobs")]
    MissingBlobs(BTreeSet<String>),
    /// It can never be taken.
    #[error("{0}")]
    Rejected(String),
    /// The copy cannot be read or written.
    #[error(transparent)]
    Io(#[from] io::Error),
}

fn reject<T>(reason: &str) -> Result<T, ReplicaError> {
    Err(ReplicaError::Rejected(reason.into()))
}

impl Replica {
    /// Opens the copy of `run`, or begins it for `owner`.
    pub fn open(directory: &Path, run: &str, owner: &str) -> Result<Self, ReplicaError> {
        let replica = match Self::load(directory) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                fs::create_dir_all(directory.join(BLOBS_DIRECTORY))?;
                let run = run.into();
                let owner = owner.into();
                let state = State { version: VERSION, run, owner, ..State::default() };
                let replica = Self { directory: directory.into(), state };
                replica.store().map(|()| replica)?
            }
            replica => replica?,
        };
        match &replica.state {
            state if state.owner != owner => reject("another token began this run"),
            state if state.expired => reject("this run is past the collector's retention"),
            _ => Ok(replica),
        }
    }

    /// Removes a copy whose last checkpoint came before `limit`, and says whether it did. A mark
    /// stays, so that no other history is cosigned under its id.
    pub fn expire(directory: &Path, limit: std::time::SystemTime) -> io::Result<bool> {
        let mut replica = Self::load(directory)?;
        let is_due =
            !replica.state.expired && fs::metadata(directory.join(STATE_FILE))?.modified()? < limit;
        if is_due {
            replica.state.expired = true;
            replica.store()?;
        }
        for entry in fs::read_dir(directory)?.filter(|_| replica.state.expired) {
            match entry?.path() {
                path if path.ends_with(STATE_FILE) => {}
                path if path.is_dir() => fs::remove_dir_all(path)?,
                path => fs::remove_file(path)?,
            }
        }
        Ok(is_due)
    }

    /// How many bytes of the log it has, cosigned or not.
    pub fn length(&self) -> io::Result<u64> {
        Ok(self.file(EVENTS_FILE)?.metadata()?.len())
    }

    /// Takes the bytes of the log that start at `offset`.
    pub fn append(&self, offset: u64, bytes: &[u8]) -> Result<(), ReplicaError> {
        if self.state.sealed {
            return reject("this run is sealed");
        } else if offset != self.length()? {
            return Err(ReplicaError::OutOfSync("the events do not start where the copy ends"));
        } else if offset + bytes.len() as u64 > SIZE_LIMIT {
            return reject("a run has at most 2 GiB of events");
        }
        Ok(self.file(EVENTS_FILE)?.write_all_at(bytes, offset)?)
    }

    /// Takes a blob, under its own digest.
    pub fn add_blob(&mut self, body: &[u8]) -> Result<(), ReplicaError> {
        self.state.blob_bytes += (body.len() as u64).max(4096);
        if self.state.sealed || self.state.blob_bytes > SIZE_LIMIT {
            return reject("this run takes no more blobs");
        }
        let name = hex::encode(Sha256::digest(body));
        read::replace(&self.directory.join(BLOBS_DIRECTORY), &name, body)?;
        Ok(self.store()?)
    }

    /// Cosigns a checkpoint if it is that of the events held, and so extends each earlier one.
    pub fn cosign(
        &mut self,
        text: &str,
        runner: &PublicKey,
        witness: &SigningKey,
    ) -> Result<String, ReplicaError> {
        let note = Note::parse(text).filter(|note| note.signed_by(runner));
        let note = note.filter(|note| note.format() == Some(FORMAT));
        let checkpoint =
            note.as_ref().and_then(Note::checkpoint).filter(|own| own.run == self.state.run);
        let Some((note, checkpoint)) = note.zip(checkpoint) else {
            return reject("that is not a signed checkpoint of this run, in format 1");
        };
        if self.state.key.as_ref().is_some_and(|key| *key != runner.to_string()) {
            return self.conflict(text, "another key signed this run's earlier checkpoints");
        }
        let cosigned_size = self.state.tree.size();
        let is_behind = checkpoint.size < cosigned_size || self.state.sealed;
        if is_behind && !checkpoint.sealed && witness::starts_with(&self.directory, &checkpoint)? {
            return Err(ReplicaError::OutOfSync("a later checkpoint has been cosigned"));
        }
        let extended = match is_behind {
            true => Some((self.state.tree.clone(), self.state.bytes)),
            false => self.extend(&checkpoint)?,
        };
        let matches =
            |tree: &Tree| (tree.size(), tree.root()) == (checkpoint.size, checkpoint.root);
        let Some((tree, bytes)) = extended.filter(|(tree, _)| matches(tree)) else {
            self.file(EVENTS_FILE)?.set_len(self.state.bytes)?;
            // They were not synced, so a power cut here may have damaged them.
            if !is_behind && !std::mem::replace(&mut self.state.doubted, true) {
                self.store()?;
                return Err(ReplicaError::OutOfSync("the latest events have to be sent again"));
            }
            let reason =
                format!("the checkpoint does not extend the {cosigned_size} events cosigned");
            return self.conflict(text, &reason);
        };
        // A cosignature keeps the time at which the checkpoint was first seen.
        let earlier = read::small_text(&self.directory.join(WITNESSED_FILE)).unwrap_or_default();
        if Note::parse(&earlier).and_then(|note| note.checkpoint()).as_ref() == Some(&checkpoint) {
            return Ok(earlier);
        }
        let events = self.file(EVENTS_FILE)?;
        if checkpoint.sealed {
            events.set_len(bytes)?;
        }
        events.sync_data()?;
        self.state.tree = tree;
        self.state.bytes = bytes;
        self.state.doubted = false;
        self.state.sealed = checkpoint.sealed;
        self.state.key = Some(runner.to_string());
        self.store()?;
        let cosigned =
            note.cosign(runner, witness, jiff::Timestamp::now().as_second().unsigned_abs());
        read::replace(&self.directory, KEY_FILE, format!("{runner}\n").as_bytes())?;
        read::replace(&self.directory, CHECKPOINT_FILE, cosigned.as_bytes())?;
        read::replace(&self.directory, WITNESSED_FILE, cosigned.as_bytes())?;
        Ok(cosigned)
    }

    /// The tree and length with the events that follow, up to the checkpoint's size, if they are there.
    fn extend(&self, checkpoint: &Checkpoint) -> Result<Option<(Tree, u64)>, ReplicaError> {
        let mut tree = self.state.tree.clone();
        let mut bytes = self.state.bytes;
        let mut events = self.file(EVENTS_FILE)?;
        let mut leaves = self.file(LEAVES_FILE)?;
        events.seek(SeekFrom::Start(bytes))?;
        leaves.set_len(tree.size() * size_of::<Hash>() as u64)?;
        leaves.seek(SeekFrom::End(0))?;
        let mut events = BufReader::new(events);
        let mut leaves = BufWriter::new(leaves);
        let mut wanted = BTreeSet::new();
        let mut line = Vec::new();
        while tree.size() < checkpoint.size && wanted.len() < WANT_LIMIT {
            line.clear();
            bytes += (&mut events).take(LINE_LIMIT).read_until(b'\n', &mut line)? as u64;
            if line.pop() != Some(b'\n') {
                return Ok(None);
            }
            wanted.extend(blob::first_missing(&self.directory, &line)?);
            let leaf = merkle::leaf(&line);
            leaves.write_all(&leaf)?;
            tree.push(leaf);
        }
        leaves.flush()?;
        wanted.is_empty().then_some(Some((tree, bytes))).ok_or(ReplicaError::MissingBlobs(wanted))
    }

    /// Keeps the first signed checkpoint that contradicts the copy, as proof.
    fn conflict<T>(&self, note: &str, reason: &str) -> Result<T, ReplicaError> {
        if !self.directory.join(CONFLICT_FILE).exists() {
            read::replace(&self.directory, CONFLICT_FILE, note.as_bytes())?;
        }
        reject(reason)
    }

    fn file(&self, name: &str) -> io::Result<File> {
        let path = self.directory.join(name);
        File::options().read(true).write(true).create(true).truncate(false).open(path)
    }

    fn load(directory: &Path) -> io::Result<Self> {
        let state: State = serde_json::from_slice(&fs::read(directory.join(STATE_FILE))?)?;
        if state.version != VERSION {
            let why = format!("its copy has format {}: use a later Casemate", state.version);
            return Err(io::Error::other(why));
        }
        if !state.tree.is_sound() {
            return Err(io::Error::other(format!("its copy's {STATE_FILE} is damaged")));
        }
        Ok(Self { directory: directory.into(), state })
    }

    /// The directory is synced too: a collector that forgot a cosignature could give another.
    fn store(&self) -> io::Result<()> {
        read::replace(&self.directory, STATE_FILE, &serde_json::to_vec(&self.state)?)?;
        File::open(&self.directory)?.sync_all()
    }
}
