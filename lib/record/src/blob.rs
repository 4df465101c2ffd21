//! Reads the bodies that events name by their SHA-256 digests.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::path::Path;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};

use crate::{BLOBS_DIRECTORY, read};

/// The longest policy that is read back from a record.
const POLICY_LIMIT: u64 = 64 << 20;

/// Why a record's policy cannot be read.
#[derive(Debug, thiserror::Error)]
pub enum StoredPolicyError {
    /// Its blob is missing or unreadable.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// Its blob is too long to hold in memory.
    #[error("it is past the limit of 64 MiB")]
    TooLong,
    /// Its blob does not have the digest that names it.
    #[error("its record is broken: the stored policy was changed")]
    Changed,
    /// Its blob holds something else.
    #[error(transparent)]
    Json(#[from] serde_json::Error),
}

/// Opens the blob that an event names, not verified.
pub fn blob(directory: &Path, name: &str) -> io::Result<File> {
    let digest = name.strip_prefix("sha256:").and_then(|text| hex::decode(text).ok());
    let digest = digest.filter(|digest| digest.len() == 32).ok_or(ErrorKind::NotFound)?;
    read::open(&directory.join(BLOBS_DIRECTORY).join(hex::encode(digest)))
}

/// The policy that an event names. It is checked against its digest here, since [`crate::verify`] does
/// that only once a checkpoint covers the event.
pub fn stored_policy<T: DeserializeOwned>(
    directory: &Path,
    name: &str,
) -> Result<T, StoredPolicyError> {
    let file = blob(directory, name)?;
    if file.metadata()?.len() > POLICY_LIMIT {
        return Err(StoredPolicyError::TooLong);
    }
    let mut bytes = Vec::new();
    if copy_and_name(file.take(POLICY_LIMIT), &mut bytes)? != name {
        return Err(StoredPolicyError::Changed);
    }
    Ok(serde_json::from_slice(&bytes)?)
}

/// The first blob that a line of the log names, and that is missing or was changed.
pub(crate) fn first_missing(directory: &Path, line: &[u8]) -> io::Result<Option<String>> {
    // By field and not by `Event`, so that the blobs of unknown and malformed events count too.
    #[derive(Default, Deserialize)]
    struct Names {
        policy: Option<String>,
        args: Option<String>,
        comparison: Option<String>,
        body: Option<String>,
    }
    let Names { policy, args, comparison, body } = serde_json::from_slice(line).unwrap_or_default();
    for name in [policy, args, comparison, body].into_iter().flatten() {
        let file = match blob(directory, &name) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Some(name)),
            file => file?,
        };
        if copy_and_name(file, io::sink())? != name {
            return Ok(Some(name));
        }
    }
    Ok(None)
}

/// Copies a body, and gives the name that a blob of it has.
fn copy_and_name(mut from: impl Read, mut to: impl Write) -> io::Result<String> {
    let mut hash = Sha256::new();
    let mut buffer = [0; 16 << 10];
    while let length @ 1.. = from.read(&mut buffer)? {
        hash.update(&buffer[..length]);
        to.write_all(&buffer[..length])?;
    }
    Ok(format!("sha256:{}", hex::encode(hash.finalize())))
}
