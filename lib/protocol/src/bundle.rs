//! A container that an orchestrator describes, in the terms in which the guest builds it.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::control::{Command, ShareId};
use crate::fuse::Owner;

/// The most ports that a guest reports.
pub const PORT_LIMIT: usize = 128;

/// All of a container but the host's files, which it names by their index among its [`Place`]s. The
/// first of those is its root.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Bundle {
    /// Its first process.
    pub command: Command,
    /// Whether its root is read-only.
    pub is_read_only: bool,
    /// The propagation flags of its root, for mount(2).
    pub propagation: Option<u32>,
    /// Its host name.
    pub hostname: String,
    /// Its NIS domain name.
    pub domainname: Option<String>,
    /// Whether it has process ids of its own, and not the pod's.
    pub has_own_pids: bool,
    /// The same for IPC objects.
    pub has_own_ipc: bool,
    /// In order.
    pub mounts: Vec<Mount>,
    /// What is made besides the usual devices.
    pub nodes: Vec<Node>,
    /// Whether it gets the nodes of the VM's PCI devices, and the driver layer.
    pub has_devices: bool,
    /// Paths that are covered.
    pub masked: Vec<PathBuf>,
    /// Paths that are made read-only.
    pub read_only: Vec<PathBuf>,
    /// Each path beneath `/proc/sys`, with its value.
    pub sysctls: Vec<(String, String)>,
    /// Each file of its cgroup (version 2), with its value.
    pub limits: Vec<(String, String)>,
    /// Seccomp programs, in the order in which they are installed. A number is one `sock_filter`.
    pub filters: Vec<Vec<u64>>,
}

/// Where the guest finds a directory or file of the host.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Place {
    /// The share that holds it.
    pub share: ShareId,
    /// Whether that is a directory.
    pub is_directory: bool,
    /// Its path within that.
    pub path: PathBuf,
}

/// One of a container's mounts.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Mount {
    /// What is mounted.
    pub source: Source,
    /// Where, which is made if it is missing.
    pub path: PathBuf,
    /// For mount(2).
    pub flags: u32,
}

/// What a [`Mount`] shows.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Source {
    /// A file system of the guest's kernel.
    Kernel {
        /// Its type.
        kind: String,
        /// The source that the table of mounts shows.
        name: String,
        /// Its own options.
        options: String,
        /// Whether it starts as a copy of what it covers.
        is_copy: bool,
    },
    /// The container's own cgroup.
    Cgroup,
    /// The place with this index.
    Host(usize),
    /// A file with this text.
    Text(String),
    /// A resolver's file that names init.
    Resolver,
    /// The tmpfs that all containers with this key share, with its size in bytes.
    Memory(String, u64),
}

/// A device or a FIFO.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Node {
    /// Its path.
    pub path: PathBuf,
    /// Its type and permissions.
    pub mode: u32,
    /// Its major and minor numbers.
    pub numbers: (u32, u32),
    /// Its owner.
    pub owner: Owner,
}

/// What a process of such a container may do.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Rights {
    /// Its supplementary groups.
    pub groups: Vec<u32>,
    /// Its umask.
    pub umask: u32,
    /// The bounding, effective, permitted, inheritable and ambient sets.
    pub capabilities: [u64; 5],
    /// Each resource, with its soft and hard limit.
    pub rlimits: Vec<(u32, u64, u64)>,
    /// Whether it gets `no_new_privs`.
    pub no_new_privs: bool,
    /// Its `oom_score_adj`.
    pub oom_score: Option<i32>,
}

/// Something to do to a whole container.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ContainerOp {
    /// Stops its processes, or lets them go on.
    Freeze(bool),
    /// As [`Bundle::limits`].
    Limit(Vec<(String, String)>),
    /// Signals each of its processes.
    Signal(i32),
    /// Nothing, for the sake of the answer.
    Measure,
}

/// What a container takes of its guest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    /// Its time on the CPUs so far.
    pub cpu_microseconds: u64,
    /// Its memory.
    pub memory_bytes: u64,
    /// Its threads.
    pub threads: u64,
    /// How many of its processes were killed for lack of memory.
    pub kills: u64,
}

/// A TCP port on which something listens, and whether it does so on loopback alone.
pub type Port = (u16, bool);
