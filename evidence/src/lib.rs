//! The record of a run: its events, the log that holds them, signed checkpoints, and verification.
//!
//! docs/record.md describes the files.
#![forbid(unsafe_code)]

mod changes;
mod checkpoint;
mod event;
mod file;
mod key;
mod locate;
mod log;
mod merkle;
mod read;
mod verify;

pub use changes::{Changed, Changes, changes};
pub use event::{Crossing, Decision, Event, JailCheck, Outcome, Published, Reset, ResetResult};
pub use file::{Action, Change, FileEvent, Kind};
pub use key::{KeyError, PublicKey, SigningKey};
pub use locate::{Fault, FaultKind};
pub use log::Log;
pub use read::{events, export};
pub use verify::{Status, Verification, verify};

const EVENTS_FILE: &str = "events.jsonl";
const LEAVES_FILE: &str = "leaves";
const CHECKPOINT_FILE: &str = "checkpoint";
const KEY_FILE: &str = "key.pub";
const BLOBS_FOLDER: &str = "blobs";

/// The longest line in a log, with its newline.
const LINE_LIMIT: u64 = 1 << 20;
