//! A collector's cosignature, as a record keeps it.

use std::io;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::checkpoint::{Checkpoint, Note};
use crate::merkle::{self, Tree};
use crate::{PublicKey, WITNESSED_FILE, read};

/// How much of a record a collector vouches for.
#[derive(Debug, Default, Serialize)]
pub struct Witness {
    /// The answer.
    pub status: Witnessed,
    /// The collector's key: the reader's choice, or else the one that the record names.
    pub key: Option<String>,
    /// How many events it has cosigned.
    pub events: u64,
    /// When it last did, by its own clock.
    pub time: Option<String>,
    /// In a collector's copy: whether it has been offered a signed checkpoint that contradicts this.
    pub conflict: bool,
}

/// Whether a collector has cosigned a record.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Witnessed {
    /// Not at all.
    #[default]
    Unwitnessed,
    /// An earlier checkpoint, or one with no seal.
    Partly,
    /// The sealed checkpoint.
    Witnessed,
}

/// Why a collector's answer was not stored.
#[derive(Debug, thiserror::Error)]
pub enum CosignatureError {
    /// It is not a cosignature on the checkpoint that was sent.
    #[error("it did not cosign with the policy's key")]
    Invalid,
    /// It cannot be written.
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// How a record differs from what its collector cosigned.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Mismatch {
    #[error("its first {0} events are not those that the collector saw")]
    Events(u64),
    #[error("the collector saw it sealed after {0} events")]
    SealedEarlier(u64),
}

/// Stores a collector's answer to the checkpoint `sent`, and gives the number of events in that.
pub fn store_cosignature(
    directory: &Path,
    sent: &str,
    answer: &str,
    key: &PublicKey,
) -> Result<u64, CosignatureError> {
    let cosigned = Note::parse(answer).filter(|note| note.cosigned_by(key).is_some());
    let cosigned = cosigned.and_then(|note| note.checkpoint());
    let cosigned = cosigned
        .filter(|own| Note::parse(sent).and_then(|sent| sent.checkpoint()).as_ref() == Some(own));
    let size = cosigned.ok_or(CosignatureError::Invalid)?.size;
    read::replace(directory, WITNESSED_FILE, answer.as_bytes())?;
    Ok(size)
}

/// `note` is the text of the file `witnessed`, and the events are those of `checkpoint`.
pub(crate) fn check(
    directory: &Path,
    note: Option<&str>,
    checkpoint: &Checkpoint,
    key: Option<&PublicKey>,
) -> io::Result<Result<Witness, Mismatch>> {
    let Some(key) = key.cloned().or_else(|| named_key(directory)) else {
        return Ok(Ok(Witness::default()));
    };
    let unwitnessed = Witness { key: Some(key.to_string()), ..Witness::default() };
    let cosigned =
        note.and_then(Note::parse).and_then(|note| note.checkpoint().zip(note.cosigned_by(&key)));
    let Some((seen, time)) = cosigned else { return Ok(Ok(unwitnessed)) };
    if seen != *checkpoint && (seen.run != checkpoint.run || !starts_with(directory, &seen)?) {
        return Ok(Err(Mismatch::Events(seen.size)));
    }
    if seen.sealed && seen.size < checkpoint.size {
        return Ok(Err(Mismatch::SealedEarlier(seen.size)));
    }
    let time = i64::try_from(time).ok().and_then(|time| jiff::Timestamp::from_second(time).ok());
    Ok(Ok(Witness {
        status: if seen.sealed { Witnessed::Witnessed } else { Witnessed::Partly },
        events: seen.size,
        time: time.map(|time| time.to_string()),
        ..unwitnessed
    }))
}

/// Whether the log's first events are those of a checkpoint.
pub(crate) fn starts_with(directory: &Path, checkpoint: &Checkpoint) -> io::Result<bool> {
    let mut tree = Tree::default();
    for line in read::lines(directory)?.take(checkpoint.size.try_into().unwrap_or(usize::MAX)) {
        tree.push(merkle::leaf(&line?.bytes));
    }
    Ok((tree.size(), tree.root()) == (checkpoint.size, checkpoint.root))
}

/// By field and not by `Event`, so that damage to the rest of `run.start` does not lift the check.
fn named_key(directory: &Path) -> Option<PublicKey> {
    #[derive(Deserialize)]
    struct Start {
        witness: String,
    }
    let first = read::events(directory).ok()?.next()?.ok()?;
    serde_json::from_str::<Start>(&first).ok()?.witness.parse().ok()
}
