//! The runs that a collector keeps, and what each request does to them.

use std::fs;
use std::hash::{BuildHasher, RandomState};
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime};

use casemate_record::{PublicKey, Replica, ReplicaError, SigningKey};

pub(crate) struct Store {
    runs: PathBuf,
    pub(crate) key: SigningKey,
    /// Each run belongs to one of these, so that a long check holds up few others.
    locks: [Mutex<()>; 32],
    hasher: RandomState,
    note: fn(&str),
}

/// What is asked about a run. The request's body goes with it.
pub(crate) enum Operation {
    Length,
    Events { offset: u64 },
    Blob,
    Checkpoint(Box<PublicKey>),
}

impl Store {
    pub(crate) fn new(runs: PathBuf, key: SigningKey, note: fn(&str)) -> Self {
        Self { runs, key, locks: Default::default(), hasher: RandomState::new(), note }
    }

    /// `run` must be fit to name a directory.
    pub(crate) fn serve(
        &self,
        run: &str,
        owner: &str,
        operation: Operation,
        body: &[u8],
    ) -> Result<String, ReplicaError> {
        let _guard = self.lock(run);
        let served =
            Replica::open(&self.runs.join(run), run, owner).and_then(|mut copy| match operation {
                Operation::Length => Ok(copy.length()?.to_string()),
                Operation::Events { offset } => copy.append(offset, body).map(|()| String::new()),
                Operation::Blob => copy.add_blob(body).map(|()| String::new()),
                Operation::Checkpoint(key) => {
                    copy.cosign(&String::from_utf8_lossy(body), &key, &self.key)
                }
            });
        if let Err(error @ (ReplicaError::Rejected(_) | ReplicaError::Io(_))) = &served {
            (self.note)(&format!("run {run}: {error}"));
        }
        served
    }

    /// Removes each run that nothing has been added to for this long.
    pub(crate) fn expire(&self, retention: Duration) {
        let Some(limit) = SystemTime::now().checked_sub(retention) else { return };
        for entry in fs::read_dir(&self.runs).into_iter().flatten().flatten() {
            let run = entry.file_name().to_string_lossy().into_owned();
            let _guard = self.lock(&run);
            match Replica::expire(&entry.path(), limit) {
                Ok(false) => {}
                Ok(true) => (self.note)(&format!("run {run}: removed, as its retention is over")),
                Err(error) => (self.note)(&format!("run {run}: cannot apply retention: {error}")),
            }
        }
    }

    fn lock(&self, run: &str) -> MutexGuard<'_, ()> {
        let number = usize::from(self.hasher.hash_one(run).to_le_bytes()[0]) % self.locks.len();
        self.locks[number].lock().unwrap_or_else(PoisonError::into_inner)
    }
}
