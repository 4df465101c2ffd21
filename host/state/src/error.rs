//! Why something could not be found, stored or trusted.

use std::fmt;

pub(crate) type Source = Box<dyn std::error::Error + Send + Sync>;

/// Each message says what failed, and what to do.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// There is no such run, template or environment variable.
    #[error("{0}")]
    NotFound(String),
    /// The name is taken, or the sandbox is running.
    #[error("{0}")]
    Conflict(String),
    /// A name, a secret or a stored file cannot be used.
    #[error("{0}")]
    Invalid(String),
    /// A guest has written the file, or could have.
    #[error("{0}")]
    Untrusted(String),
    /// A policy file is not valid.
    #[error(transparent)]
    Policy(#[from] casemate_policy::ParseError),
    /// This step failed, for that reason. `{:#}` shows both.
    #[error(fmt = step_and_causes)]
    Failed(String, #[source] Source),
    /// A system call failed.
    #[error(transparent)]
    Io(#[from] std::io::Error),
    /// A library did.
    #[error(transparent)]
    Other(#[from] Source),
}

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

pub(crate) trait Context<T> {
    /// Names the step that an error is from.
    fn context(self, step: impl Into<String>) -> Result<T>;
}

impl<T, E: Into<Source>> Context<T> for Result<T, E> {
    fn context(self, step: impl Into<String>) -> Result<T> {
        self.map_err(|source| Error::Failed(step.into(), source.into()))
    }
}

impl From<rcgen::Error> for Error {
    fn from(error: rcgen::Error) -> Self {
        Self::Other(error.into())
    }
}

fn step_and_causes(step: &str, source: &Source, to: &mut fmt::Formatter) -> fmt::Result {
    let first: Option<&dyn std::error::Error> = to.alternate().then_some(&**source as _);
    write!(to, "{step}")?;
    std::iter::successors(first, |own| own.source()).try_for_each(|cause| write!(to, ": {cause}"))
}
