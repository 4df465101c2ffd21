//! The record of a run: its events, the log that holds them, signed checkpoints, and verification.
//!
//! docs/reference/record.md describes the files.
#![forbid(unsafe_code)]

mod assumptions;
mod blob;
mod changes;
mod checkpoint;
mod claim;
mod entry;
#[allow(missing_docs, reason = "a field whose name says it all has no comment")]
mod event;
mod follow;
mod key;
mod locate;
mod log;
mod merkle;
mod read;
mod replica;
#[cfg(test)]
mod schema;
mod secret;
mod verify;
mod witness;

pub use assumptions::{
    ASSUMPTIONS, Assumption, AssumptionInfo, CLAIM, INSIDE, OUTSIDE, Owner, Settled,
};
pub use blob::{StoredPolicyError, blob, stored_policy};
pub use changes::{ChangeTracker, Changed, Changes, changes};
pub use claim::{Assessment, AssumptionState, Claim, ClaimFault, assess, assess_with};
pub use entry::Entry;
pub use event::*;
pub use follow::Follower;
pub use key::{KeyError, PublicKey, SigningKey};
pub use locate::{Fault, FaultKind};
pub use log::Log;
pub use read::{entries, events, export};
pub use replica::{Replica, ReplicaError};
pub use secret::encodings;
pub use verify::{Status, Verification, VerifyError, verify};
pub use witness::{CosignatureError, Witness, Witnessed, store_cosignature};

/// The log.
pub const EVENTS_FILE: &str = "events.jsonl";
const LEAVES_FILE: &str = "leaves";
/// Its newest signed checkpoint.
pub const CHECKPOINT_FILE: &str = "checkpoint";
const CONFLICT_FILE: &str = "conflict";
const WITNESSED_FILE: &str = "witnessed";
/// The key that checks it.
pub const KEY_FILE: &str = "key.pub";
const BLOBS_DIRECTORY: &str = "blobs";

/// The longest line in a log, with its newline.
const LINE_LIMIT: u64 = 1 << 20;

/// The name that records and reports have for a variant with no fields.
pub fn variant_name(variant: &impl serde::Serialize) -> String {
    let value = serde_json::to_value(variant).unwrap_or_default();
    value.as_str().unwrap_or_default().into()
}
