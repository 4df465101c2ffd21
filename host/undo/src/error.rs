//! Why a run's changes cannot be read, or undone.

use std::io;
use std::path::PathBuf;

/// A failure that stops all of `diff` or `undo`.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A store, or a file of the host.
    #[error("cannot read {}", .0.display())]
    Read(PathBuf, #[source] io::Error),
    /// A journal.
    #[error("cannot write {}", .0.display())]
    Write(PathBuf, #[source] io::Error),
    /// A file that the guest moved.
    #[error("cannot back up {}", .0.display())]
    BackUp(PathBuf, #[source] io::Error),
    /// Any other system call.
    #[error(transparent)]
    Io(#[from] io::Error),
}

pub(crate) type Result<T> = std::result::Result<T, Error>;
