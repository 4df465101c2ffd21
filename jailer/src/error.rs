//! Why a jail or a cgroup could not be made, and why a jail failed a check.

use std::io;
use std::path::PathBuf;

/// The result of this crate's operations.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a jail, its user or its cgroup could not be set up.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "each message describes its variant")]
pub enum Error {
    #[error("cannot {action}")]
    Io { action: String, source: io::Error },
    #[error("cannot jail the {role}")]
    Build { role: &'static str, source: Box<Error> },
    #[error("it exited while it was being set up")]
    ExitedEarly,
    #[error(transparent)]
    Check(#[from] CheckError),
    #[error("this kernel has no Landlock: use Linux 5.13 or later, with landlock in lsm=")]
    NoLandlock,
    #[error("cannot make a Landlock ruleset")]
    Landlock(#[from] landlock::RulesetError),
    #[error("cannot compile a seccomp filter")]
    Seccomp(#[from] seccompiler::BackendError),
    #[error(
        "devices need {mib} MiB of locked memory, which is past your limit: raise `memlock` in \
        /etc/security/limits.conf"
    )]
    MemlockLimit { mib: u64, source: io::Error },
    #[error("all {0} sandbox user ids are in use")]
    NoFreeUid(usize),
    #[error("the container's id mappings have no root")]
    RootNotMapped,
    #[error("no cgroups are mounted")]
    NoCgroups,
    #[error("{} has limits of its own, which a new cgroup would escape", .0.display())]
    CgroupHasLimits(PathBuf),
    #[error("no cgroup above {} is delegated to this user", .0.display())]
    CgroupNotDelegated(PathBuf),
}

/// Why a check of a jail did not pass.
#[derive(Debug, thiserror::Error)]
pub enum CheckError {
    /// What `/proc` shows of the jail is wrong, in this way.
    #[error("{0}")]
    Violation(String),
    /// `/proc` could not be read.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// One of the above, for a named control.
    #[error("its {control} control is not in force")]
    Control {
        /// As in [`Check`](crate::Check).
        control: &'static str,
        /// What was found.
        source: Box<CheckError>,
    },
}

impl CheckError {
    /// Whether the check could not be made, which is no proof of a breach.
    pub fn is_inconclusive(&self) -> bool {
        match self {
            Self::Violation(_) => false,
            Self::Io(_) => true,
            Self::Control { source, .. } => source.is_inconclusive(),
        }
    }
}

/// Returns a [`CheckError::Violation`] with this message unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::error::CheckError::Violation(format!($($message)+)));
        }
    };
}
pub(crate) use require;

/// Names the action that an I/O error prevented.
pub(crate) trait IoContext<T> {
    fn action(self, action: impl Into<String>) -> Result<T>;
}

impl<T, E: Into<io::Error>> IoContext<T> for Result<T, E> {
    fn action(self, action: impl Into<String>) -> Result<T> {
        self.map_err(|error| Error::Io { action: action.into(), source: error.into() })
    }
}

/// The error of the C library's last call.
pub(crate) fn last_errno() -> rustix::io::Errno {
    let errno = rustix::io::Errno::from_io_error(&io::Error::last_os_error());
    errno.unwrap_or(rustix::io::Errno::INVAL)
}
