//! The record through its public interface.
#![allow(clippy::unwrap_used)]

mod assumptions;
mod claim;
mod follow;
mod replica;
mod verify;

use std::fs;
use std::path::Path;

use casemate_record::{Event, Log, PublicKey, SigningKey, Verification};

/// An open record in a directory of its own.
struct Record {
    directory: tempfile::TempDir,
    key: PublicKey,
    log: Log,
}

impl Record {
    fn new(run: &str) -> Self {
        Self::signed_by(run, SigningKey::generate().unwrap())
    }

    fn signed_by(run: &str, key: SigningKey) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let public = key.public().clone();
        Self { log: Log::create(directory.path(), run, key).unwrap(), directory, key: public }
    }

    fn path(&self) -> &Path {
        self.directory.path()
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path().join(name)).unwrap()
    }

    /// The start of a command, whose blob it stores.
    fn process_start(&self) -> Event {
        Event::ProcessStart {
            process: 0,
            container: 0,
            args: self.log.add_blob(b"true\0").unwrap(),
            command: "true".into(),
            user: String::new(),
            workdir: "/".into(),
            terminal: false,
        }
    }

    fn verify(&self) -> Verification {
        casemate_record::verify(self.path(), Some(&self.key), false, None).unwrap()
    }
}
