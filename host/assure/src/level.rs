//! The results of a check.

use serde::Serialize;

/// Whether something has stopped. The greatest that applies wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Level {
    /// It was looked for, and nothing is left.
    Confirmed,
    /// It could not be looked for.
    Unverified,
    /// It is not active, but something is left that could be.
    Partial,
    /// It is active.
    Failed,
}
