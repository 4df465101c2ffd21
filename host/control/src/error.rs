//! Why a call failed.

use std::io;

/// Why a call failed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The supervisor answered with an error.
    #[error("{0}")]
    Refused(String),
    /// The connection closed with no answer.
    #[error("the sandbox has ended (`casemate ps --all` says how)")]
    Ended,
    /// The answer makes no sense for the request.
    #[error(
        "its supervisor gave an unexpected answer: another version of Casemate may have started it"
    )]
    Unexpected,
    /// The supervisor has not done in time what it was asked.
    #[error("{0}")]
    Unresponsive(&'static str),
    /// A call on the host failed.
    #[error("{what}")]
    Io {
        /// What could not be done.
        what: String,
        /// Why.
        source: io::Error,
    },
    /// The same, where the reason says it all.
    #[error(transparent)]
    Other(#[from] io::Error),
}

impl Error {
    /// For `map_err`.
    pub(crate) fn io(what: impl Into<String>) -> impl FnOnce(io::Error) -> Self {
        |source| Self::Io { what: what.into(), source }
    }
}

pub(crate) type Result<T> = std::result::Result<T, Error>;
