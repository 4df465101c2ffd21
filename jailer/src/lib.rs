//! Starts a program in a jail, and checks the jail from outside before the program runs.
//!
//! A jail has its own namespaces, a read-only root holding only what was listed, no capabilities,
//! a Landlock domain, a seccomp allow-list, and no descriptor but those passed in. Only the server
//! of a share with [`Owners`] keeps any capabilities.

mod cgroup;
mod child;
mod identity;
mod inherit;
mod inspect;
mod mask;
mod namespaces;
mod owners;
mod plan;
mod process;
mod procfs;
mod range_lock;
mod syscalls;
mod watch;

use std::ffi::{CStr, OsString};
use std::os::fd::{OwnedFd, RawFd};
use std::path::PathBuf;

use rustix::thread::CpuSet;

pub use cgroup::{Cgroup, Limits, join_cgroup};
pub use identity::Identity;
pub use inherit::{close_inherited, inherited, reserve_descriptors};
pub use inspect::{Check, landlock_abi};
pub use mask::Mask;
pub use namespaces::{leave_files, raise_loopback, unshare, within_network};
pub use owners::{Ids, Owners};
pub use process::{Jailed, Ready};
pub use procfs::{Descriptor, Stat};
pub use range_lock::RangeLock;

/// The name of a [share](Jail::share) in its jail's root.
pub const SHARE: &CStr = c"share";

/// What a jail is for. It decides the system calls and the network.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Our VMM.
    Vmm,
    /// QEMU, for the emulated engine.
    Qemu,
    /// The broker: the one role that stays in the host's network namespace.
    Broker,
    /// The server of one share.
    Files,
    /// Runs regular expressions over a guest's text, for redaction and the judge.
    Parser,
}

impl Role {
    /// Its name in records and messages.
    pub fn name(self) -> &'static str {
        match self {
            Self::Vmm => "vmm",
            Self::Qemu => "qemu",
            Self::Broker => "broker",
            Self::Files => "files",
            Self::Parser => "parser",
        }
    }

    /// Whether it can reach the host's network.
    pub fn has_network(self) -> bool {
        self == Self::Broker
    }
}

/// A jail that is being described.
pub struct Jail {
    role: Role,
    program: PathBuf,
    args: Vec<OsString>,
    env: Vec<OsString>,
    files: Vec<(PathBuf, Content)>,
    share: Option<Share>,
    /// If it may use VFIO, how many bytes it may pin.
    pinned: Option<u64>,
    node: Option<Node>,
    cradle: Option<OwnedFd>,
    /// The descriptor at index `n` gets the number `n`.
    descriptors: Vec<OwnedFd>,
}

/// A NUMA node, as the masks that the kernel takes.
#[derive(Clone, Copy)]
struct Node {
    cpus: CpuSet,
    memory: [u64; 16],
}

struct Share {
    path: PathBuf,
    /// What `path` must still lead to.
    file: OwnedFd,
    writable: bool,
}

enum Content {
    HostFile(PathBuf),
    Bytes(Vec<u8>),
}

impl Jail {
    /// A jail with an empty root and environment. `program` need not be visible in it.
    pub fn new(role: Role, program: PathBuf, stdio: [OwnedFd; 3]) -> Self {
        let args = vec![program.clone().into()];
        let descriptors = stdio.into();
        Self {
            role,
            program,
            args,
            env: Vec::new(),
            files: Vec::new(),
            share: None,
            pinned: None,
            node: None,
            cradle: None,
            descriptors,
        }
    }

    /// Adds arguments.
    pub fn args(&mut self, args: impl IntoIterator<Item = impl Into<OsString>>) {
        self.args.extend(args.into_iter().map(Into::into));
    }

    /// Adds a `NAME=value` to the environment.
    pub fn env(&mut self, assignment: impl Into<OsString>) {
        self.env.push(assignment.into());
    }

    /// Shows one of the host's files at `path`, read-only.
    pub fn bind(&mut self, path: impl Into<PathBuf>, host_file: impl Into<PathBuf>) {
        self.files.push((path.into(), Content::HostFile(host_file.into())));
    }

    /// Shows a directory or file of the host as [`SHARE`], with what is mounted beneath it. Nothing in
    /// it can be run, opened as a device or followed as a link. `file` is `path`, already open.
    pub fn share(&mut self, path: PathBuf, file: OwnedFd, writable: bool) {
        self.share = Some(Share { path, file, writable });
    }

    /// Lets a VMM use the VFIO descriptors that it is passed, and pin this many bytes for them.
    pub fn allow_vfio(&mut self, pinned: u64) {
        self.pinned = Some(pinned);
    }

    /// Has it born in a [`Cgroup`], and not in that of this process.
    pub fn place_in(&mut self, cradle: OwnedFd) {
        self.cradle = Some(cradle);
    }

    /// Keeps it to those of a NUMA node's `cpus` that we may use ourselves, and has it take memory from
    /// that node first. Returns false, and does nothing, if there are none.
    pub fn keep_to_node(&mut self, node: u32, cpus: &[usize]) -> bool {
        let ours = rustix::thread::sched_getaffinity(None);
        let mut own = Node { cpus: CpuSet::new(), memory: [0; 16] };
        let is_ours = |cpu: &&usize| {
            **cpu < CpuSet::MAX_CPU && ours.as_ref().is_ok_and(|ours| ours.is_set(**cpu))
        };
        cpus.iter().filter(is_ours).for_each(|cpu| own.cpus.set(*cpu));
        let Some(word) = own.memory.get_mut(node as usize / 64).filter(|_| own.cpus.count() > 0)
        else {
            return false;
        };
        *word = 1 << (node % 64);
        self.node = Some(own);
        true
    }

    /// Puts a read-only file at `path`.
    pub fn file(&mut self, path: impl Into<PathBuf>, bytes: impl Into<Vec<u8>>) {
        self.files.push((path.into(), Content::Bytes(bytes.into())));
    }

    /// Passes a descriptor in, and returns the number that it has inside.
    pub fn pass(&mut self, descriptor: impl Into<OwnedFd>) -> RawFd {
        let number = self.next_number();
        self.descriptors.push(descriptor.into());
        number
    }

    /// Builds the jail and checks it. The program has not run yet.
    ///
    /// The kernel kills the jail when the thread that called this ends.
    pub fn build(self, identity: &Identity) -> anyhow::Result<Ready> {
        let role = self.role.name();
        process::build(self, identity)
            .map_err(|error| error.context(format!("cannot jail the {role}")))
    }

    fn next_number(&self) -> RawFd {
        RawFd::try_from(self.descriptors.len()).unwrap_or(RawFd::MAX)
    }
}
