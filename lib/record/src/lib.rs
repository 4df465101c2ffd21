//! The record of a run: its events, the log that holds them, signed checkpoints, and verification.
//!
//! docs/record.md describes the files.
#![forbid(unsafe_code)]

mod capture;
mod changes;
mod checkpoint;
mod claim;
mod crossing;
mod event;
mod file;
mod follow;
mod key;
mod locate;
mod log;
mod merkle;
mod oversight;
mod read;
mod register;
mod replica;
mod secret;
mod verify;
mod witness;

pub use capture::{Kept, Part};
pub use changes::{Changed, Changes, changes};
pub use claim::{Assessment, Claim, Shortfall, Standing, assess};
pub use crossing::{Crossing, Decision};
pub use event::{Event, JailCheck, Lineage, Outcome, Published, Reset, ResetResult};
pub use file::{Action, Change, FileEvent, Kind};
pub use follow::Follower;
pub use key::{KeyError, PublicKey, SigningKey};
pub use locate::{Fault, FaultKind};
pub use log::Log;
pub use oversight::{Containment, Oversight, Sighting, Whereabouts};
pub use read::{blob, entries, events, export, stored_policy};
pub use register::{Assumption, CLAIM, Entry, INSIDE, OUTSIDE, Owner, REGISTER, Settled};
pub use replica::{Refusal, Replica};
pub use secret::encodings;
pub use verify::{Status, Verification, verify};
pub use witness::{Witness, Witnessed, keep_cosigned};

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

/// The word by which records and reports name a variant of one of this crate's enums.
pub fn word(variant: &impl serde::Serialize) -> String {
    let value = serde_json::to_value(variant).unwrap_or_default();
    value.as_str().unwrap_or_default().into()
}
