//! Keeps what a guest changes in the host's files, shows the difference, and puts it back.
//!
//! A run's directory has `undo/N` for each writable share and each copy out. That holds the paths of
//! its top in `host` and `guest`, the [journal](casemate_shares::journal), and each old file under its
//! number, with its own owner and extended attributes. Only the journal is open to a jail.
#![forbid(unsafe_code)]

mod backup;
mod diff;
mod error;
mod history;
mod path_at;
mod restore;

pub use backup::BackupServer;
pub use diff::Difference;
pub use error::Error;
pub use history::History;
pub use restore::Outcome;

const DIRECTORY: &str = "undo";
const HOST: &str = "host";
const GUEST: &str = "guest";
const JOURNAL: &str = "journal";
