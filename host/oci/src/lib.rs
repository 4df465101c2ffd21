//! The OCI runtime's life cycle, as `casemate-oci` offers it.
//!
//! Each container has a proxy process on the host, whose process id the orchestrator is given. The first
//! container of a pod, or a container on its own, owns a VM. That lives in the container's network
//! namespace and cgroup, and ends with its proxy process.
#![forbid(unsafe_code)]

mod bundle;
mod create;
mod exec;
mod features;
mod hooks;
mod lifecycle;
mod proxy;
mod settings;
mod state;
mod vm;

use std::path::PathBuf;

pub use bundle::read_limits;
pub use exec::ExecOverrides;
pub use features::features;
pub use proxy::{Child, ProcessOptions, proxy};
pub use state::{State, Status};
pub use vm::supervise;

/// What every command starts from.
pub struct Runtime {
    /// The directory of the containers' state.
    pub root: PathBuf,
    /// The operator's settings, unless they are in the usual place.
    pub settings: Option<PathBuf>,
    /// The name of the policy to use in place of the default.
    pub policy: Option<String>,
    /// Whether a bundle's cgroup is named as `SLICE:PREFIX:NAME`.
    pub has_systemd_cgroups: bool,
    /// Gets each warning.
    pub warn: fn(&str),
}

/// Whether this process is the host's root, and not just that of a user namespace.
pub fn is_host_root() -> bool {
    let all = casemate_jailer::IdMappings::all().ok().flatten();
    all.is_some_and(|all| all.users.iter().any(|ids| ids.count == u32::MAX))
}
