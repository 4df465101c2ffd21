//! Checks a record against its signed checkpoint, in bounded memory.

use std::io::{self, ErrorKind};
use std::path::Path;

use serde::Serialize;

use crate::checkpoint::{Checkpoint, FORMAT, Note};
use crate::locate::{self, Fault, FaultKind};
use crate::merkle::{self, Tree};
use crate::{CHECKPOINT_FILE, CONFLICT_FILE, KEY_FILE, WITNESSED_FILE};
use crate::{PublicKey, Witness, blob, read, witness};

/// What can be said about a record.
#[derive(Debug, Default, Serialize)]
pub struct Verification {
    /// The answer.
    pub status: Status,
    /// The answer, for people.
    pub message: String,
    /// The run that the checkpoint names.
    pub run: Option<String>,
    /// The key that signed the checkpoint.
    pub key: Option<String>,
    /// Whether the checkpoint says that the log is complete.
    pub sealed: bool,
    /// How many events the checkpoint covers.
    pub events: u64,
    /// How many lines follow them in an unsealed log.
    pub unsigned_events: u64,
    /// The first event that differs, where one can be named.
    pub fault: Option<Fault>,
    /// How much of it a collector has cosigned.
    pub witness: Witness,
}

/// The answers of [`verify`]. The first that applies wins.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    /// It is not what was signed.
    #[default]
    Broken,
    /// It agrees with the key that it carries, but anyone could have made that key.
    UnknownKey,
    /// What was signed is intact, but the run is still going or was cut off.
    Unsealed,
    /// Sealed, complete and unchanged.
    Whole,
}

/// Why nothing can be said about a record.
#[derive(Debug, thiserror::Error)]
pub enum VerifyError {
    /// Its checkpoint is missing or unreadable.
    #[error("cannot read its checkpoint")]
    Checkpoint(#[source] io::Error),
    /// A later Casemate wrote it.
    #[error("it has format {0}: use a later Casemate")]
    LaterFormat(String),
    /// Another of its files is unreadable.
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// Verifies the record in `directory`. If `trusted` did not sign it, it is broken when `required`,
/// and otherwise checked against the key that it carries. `collector` stands in for the one that the
/// record names.
pub fn verify(
    directory: &Path,
    trusted: Option<&PublicKey>,
    required: bool,
    collector: Option<&PublicKey>,
) -> Result<Verification, VerifyError> {
    let mut result = Verification::default();
    // First, so that in a growing record it is no newer than the checkpoint.
    let cosigned = read::small_text(&directory.join(WITNESSED_FILE)).ok();
    let text =
        read::small_text(&directory.join(CHECKPOINT_FILE)).map_err(VerifyError::Checkpoint)?;
    let Some(note) = Note::parse(&text) else {
        return Ok(result.with(Status::Broken, "the checkpoint is not a signed note"));
    };
    let carried = read::small_text(&directory.join(KEY_FILE)).ok().and_then(|key| key.parse().ok());
    let mut candidates = trusted.into_iter().chain(carried.as_ref().filter(|_| !required));
    let Some(signer) = candidates.find(|key| note.signed_by(key)) else {
        let why = "the checkpoint was changed, or another key signed it";
        return Ok(result.with(Status::Broken, why));
    };
    if let Some(format) = note.format().filter(|format| *format != FORMAT) {
        return Err(VerifyError::LaterFormat(format.to_string()));
    }
    let Some(checkpoint) = note.format().and(note.checkpoint()) else {
        return Ok(result.with(Status::Broken, "the signed note is not a checkpoint"));
    };
    result.run = Some(checkpoint.run.clone());
    result.key = Some(signer.to_string());
    result.sealed = checkpoint.sealed;
    result.events = checkpoint.size;

    if let Some(damage) = compare(directory, &checkpoint, &mut result)? {
        return Ok(result.with(Status::Broken, &damage));
    }
    match witness::check(directory, cosigned.as_deref(), &checkpoint, collector)? {
        Ok(witness) => result.witness = witness,
        Err(mismatch) => return Ok(result.with(Status::Broken, &mismatch.to_string())),
    }
    let other = read::small_text(&directory.join(CONFLICT_FILE)).unwrap_or_default();
    result.witness.conflict = Note::parse(&other).is_some_and(|note| note.signed_by(signer));
    let events = result.events;
    let unsigned = result.unsigned_events;
    let state = if checkpoint.sealed {
        format!("{events} events, sealed and unchanged")
    } else {
        format!(
            "the run is still going or was cut off. Its {events} signed events are unchanged, \
             and {unsigned} unsigned ones follow"
        )
    };
    Ok(if Some(signer) != trusted {
        result.with(Status::UnknownKey, &format!("{state}, but only by the key that it carries"))
    } else if checkpoint.sealed {
        result.with(Status::Whole, &state)
    } else {
        result.with(Status::Unsealed, &state)
    })
}

impl Verification {
    fn with(self, status: Status, message: &str) -> Self {
        Self { status, message: message.into(), ..self }
    }
}

/// Describes the damage to the events and their blobs, if there is any.
fn compare(
    directory: &Path,
    checkpoint: &Checkpoint,
    result: &mut Verification,
) -> io::Result<Option<String>> {
    let mut tree = Tree::default();
    let mut later = 0;
    let mut damage = None;
    let lines = match read::lines(directory) {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            return Ok(Some("events.jsonl is missing".into()));
        }
        lines => lines?,
    };
    for line in lines {
        let line = line?;
        let seq = tree.size();
        if seq == checkpoint.size {
            later += 1;
            continue;
        }
        if !line.complete {
            // The bytes may be right, but readers pass over a line without its newline.
            result.fault.get_or_insert(Fault { kind: FaultKind::Changed, seq });
        }
        tree.push(merkle::leaf(&line.bytes));
        if seq == 0 {
            let start =
                serde_json::from_slice::<serde_json::Value>(&line.bytes).unwrap_or_default();
            let other = start["run"].as_str().filter(|run| *run != checkpoint.run);
            damage = other.map(|run| format!("its events are those of another run, {run}"));
        }
        if damage.is_none() && blob::first_missing(directory, &line.bytes)?.is_some() {
            damage = Some(format!("a blob that event {seq} names is missing or was changed"));
        }
    }
    if tree.size() != checkpoint.size || tree.root() != checkpoint.root {
        result.fault = locate::first_fault(directory, checkpoint)?;
        let unplaced = "the events are not those that were signed, and `leaves`, which would \
            name the first, is missing or was changed too";
        return Ok(Some(result.fault.map_or(unplaced.into(), |fault| fault.to_string())));
    }
    if !checkpoint.sealed {
        result.unsigned_events = later;
    } else if later > 0 {
        result.fault.get_or_insert(Fault { kind: FaultKind::Added, seq: checkpoint.size });
    }
    Ok(result.fault.map(|fault| fault.to_string()).or(damage))
}
