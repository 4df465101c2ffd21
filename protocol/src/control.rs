//! The supervisor's conversation with the guest's init.
//!
//! A VM holds any number of containers, and a container any number of processes. Containers have
//! their own root and process ids, and share the VM's loopback interface. The host picks every id.
//! Init serves [`Request`]s in order; its [`Notice`]s name what they are about, so the host need
//! not wait between requests.

use std::ffi::OsString;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::frame::{GUEST_LIMIT, Message};

/// Names a container within one VM.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ContainerId(pub u32);

/// Names a process within one VM.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ProcessId(pub u32);

/// From the host to the guest.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Sets up what all containers share.
    Configure {
        /// The VM's host name.
        hostname: String,
        /// The host's clock.
        now: SystemTime,
    },
    /// Mounts a read-only disk under a writable overlay, as the root of a new container.
    CreateContainer {
        /// The new container.
        container: ContainerId,
        /// The serial number of the disk.
        disk: String,
    },
    /// Kills every process in a container, and drops what it wrote.
    RemoveContainer(ContainerId),
    /// Starts a process. Answered by [`Notice::Started`] or [`Notice::NotStarted`].
    Spawn {
        /// The new process.
        process: ProcessId,
        /// Where it runs.
        container: ContainerId,
        /// What it runs.
        command: Command,
    },
    /// Sends a signal. A process that has ended is passed over.
    Signal {
        /// The process.
        process: ProcessId,
        /// The signal's number.
        signal: i32,
        /// Whether its whole process group gets the signal, as from a terminal.
        group: bool,
    },
    /// Asks for [`Notice::Flushed`] once all that programs sent to the network has left the guest
    /// and the broker. The answer also shows that a stream which ended before it was not cut off.
    Flush,
}

/// A program and its surroundings.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Command {
    /// The program, looked up in the `PATH` of `env`, and its arguments.
    pub args: Vec<OsString>,
    /// The whole environment. The last value of a name wins.
    pub env: Vec<(OsString, OsString)>,
    /// The working folder, made if it is missing.
    pub workdir: OsString,
    /// Whether the host will attach standard input. If not, it is empty.
    pub stdin: bool,
}

/// From the guest to the host. All of it is the guest's own word.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Notice {
    /// The first message.
    Hello {
        /// The guest's [`VERSION`](crate::VERSION).
        version: u32,
    },
    /// The process runs, and its streams can be attached.
    Started(ProcessId),
    /// The process could not be started.
    NotStarted {
        /// The process.
        process: ProcessId,
        /// Whether the program does not exist, as opposed to being unable to run.
        not_found: bool,
        /// Why.
        reason: String,
    },
    /// The process ended. Its output may still be on the way.
    Exited(ProcessId, Exit),
    /// The answer to [`Request::Flush`].
    Flushed,
    /// Init cannot go on, for this reason.
    Failed(String),
}

/// How a process ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Exit {
    /// By itself, with this code.
    Code(u8),
    /// By this signal.
    Signal(u8),
}

impl Exit {
    /// The status that a shell would give.
    pub fn status(self) -> u8 {
        match self {
            Self::Code(code) => code,
            Self::Signal(signal) => signal.saturating_add(128),
        }
    }
}

/// Opens a connection to the [`STREAM_PORT`](crate::STREAM_PORT). Each stream has a connection of
/// its own, so a slow reader of one holds up no other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Attach(pub ProcessId, pub Stream);

/// One of a process's standard streams.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Stream {
    /// Standard input.
    Stdin,
    /// Standard output.
    Stdout,
    /// Standard error.
    Stderr,
}

impl Message for Request {
    /// Room for the 2 MiB of arguments that Linux takes, at four characters for each byte.
    const LIMIT: usize = 16 << 20;
}

impl Message for Notice {
    const LIMIT: usize = GUEST_LIMIT;
}

impl Message for Attach {
    const LIMIT: usize = GUEST_LIMIT;
}
