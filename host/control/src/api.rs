//! The messages. A connection makes one [`Call`], may follow it with [`Update`]s, and gets
//! [`Response`]s. The guest's streams are handed over as descriptors.

use std::path::PathBuf;

use casemate_jailer::IdMappings;
use casemate_policy::share::{Guard, Share};
use casemate_policy_analysis::Comparison;
use casemate_protocol::bundle::{Bundle, ContainerOp, Usage};
use casemate_protocol::control::{self, Size};
use casemate_protocol::frame::Message;
use casemate_protocol::tree::Totals;
use casemate_record::Containment;
use casemate_state::PolicyFile;
use serde::{Deserialize, Serialize};

use crate::process::{ExitStatus, ProcessSpec, Seconds, Text};

/// A connection's first message.
#[derive(Debug, Serialize, Deserialize)]
pub struct Call {
    /// Must be 1.
    pub version: Version,
    /// The container that it is about, by its id or the start of that. By default, the only one.
    pub container: Option<String>,
    /// What is asked.
    #[serde(flatten)]
    pub request: Request,
}

/// The version of this API. No other can be parsed.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(try_from = "u32", into = "u32")]
pub struct Version;

impl From<Version> for u32 {
    fn from(_: Version) -> Self {
        1
    }
}

impl TryFrom<u32> for Version {
    type Error = String;

    fn try_from(theirs: u32) -> Result<Self, String> {
        let ours = u32::from(Self);
        let refusal = || format!("it speaks version {ours} of the control API, not {theirs}");
        (theirs == ours).then_some(Self).ok_or_else(refusal)
    }
}

/// What a client can ask.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "method", rename_all = "snake_case", deny_unknown_fields)]
#[expect(missing_docs, reason = "each variant describes its fields")]
pub enum Request {
    /// Makes a container from a bundle, or else an idle one from the sandbox's image. The connection is
    /// attached to it.
    Create { id: String, bundle: Option<Box<BundleSpec>> },
    /// Starts the container's own process, and attaches the connection to it if that is asked.
    Start {
        #[serde(default)]
        attach: bool,
    },
    /// Runs one more process in the container. Closing the connection kills it.
    Exec { process: Box<ProcessSpec> },
    /// Signals the container's own process, or all of its processes.
    Kill {
        signal: i32,
        #[serde(default)]
        all: bool,
    },
    /// Freezes, limits or measures the container.
    Cgroup { op: ContainerOp },
    /// Copies files into or out of the container.
    Copy { copy: CopySpec },
    /// Mounts one more share in the container. Its host path is absolute.
    Share { share: Box<Share> },
    /// Puts a policy in force, unless it is wider and that is not accepted.
    SetPolicy { file: PolicyFile, accept_wider: bool },
    /// Makes a template of the sandbox.
    Template { name: String },
    /// Restricts, isolates or terminates the sandbox.
    Contain { action: Containment },
    /// Sends each container its stop signal, and ends the sandbox after this long at the latest.
    Stop { grace: Seconds },
    /// Ends the sandbox if it has no container.
    StopIfEmpty {},
    /// Waits until the sandbox has ended and its record is sealed.
    Wait {},
}

/// What a client may send after its call.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
#[expect(missing_docs, reason = "each variant describes its fields")]
pub enum Update {
    /// A signal for its process, or for the whole process group.
    Signal {
        signal: i32,
        #[serde(default)]
        group: bool,
    },
    /// The new size of its terminal.
    Resize(Size),
    /// It has read its process's output to the end.
    Drained,
    /// This signal has made it give up on its process.
    Interrupted { signal: i32 },
    /// It cannot read or write its own streams, and gives up on its process.
    Failed { reason: String },
    /// Its copy has ended.
    Copied { totals: Totals, complete: bool },
}

/// From the supervisor.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
#[expect(missing_docs, reason = "each variant describes its fields")]
pub enum Response {
    /// The request has been carried out.
    Done,
    /// It has not.
    Error { message: String },
    /// A line for the user. Another response follows.
    Note { text: String },
    /// This many descriptors follow.
    Streams { count: usize },
    /// For a copy out, before its streams.
    CopyRules(Box<CopyRules>),
    /// The process has ended.
    Exited { status: ExitStatus },
    /// The container is gone, or the sandbox is, and the record says so.
    Removed { status: ExitStatus },
    /// What the guest says that the container uses.
    Usage(Usage),
    /// What came of setting a policy.
    Policy(PolicyChange),
}

impl Response {
    /// With the causes of an error.
    pub fn error(reason: impl std::fmt::Display) -> Self {
        Self::Error { message: format!("{reason:#}") }
    }
}

/// A container that an orchestrator describes.
#[derive(Debug, Serialize, Deserialize)]
pub struct BundleSpec {
    /// The directory of its bundle.
    pub directory: PathBuf,
    /// What the guest builds.
    pub bundle: Bundle,
    /// The host's files that it gets, its root first.
    pub binds: Vec<Bind>,
    /// The files that decide what the host runs for it, and for the next from its bundle.
    pub protected: Vec<PathBuf>,
    /// Whom its files belong to. With none, they are all its user's.
    pub owners: Option<IdMappings>,
    /// The settings of its bundle that mean nothing in a VM.
    pub not_applied: Vec<String>,
}

/// A directory or file of the host in a container.
#[derive(Debug, Serialize, Deserialize)]
pub struct Bind {
    /// It is absolute.
    pub host: PathBuf,
    /// Its path in the container.
    pub guest: String,
    /// Whether the container may change it.
    pub is_writable: bool,
    /// Whether what the host's git would run is kept from change.
    pub protect_git: bool,
}

/// One `cp`.
#[derive(Debug, Serialize, Deserialize)]
pub struct CopySpec {
    /// `None` for a copy into the guest.
    pub out: Option<CopyOut>,
    /// For the record.
    pub host_path: String,
    /// It may be relative to the container's working directory.
    pub guest_path: Text,
    /// The source's own name.
    pub name: Option<Text>,
}

/// Where a copy out goes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CopyOut {
    /// What the guest's path is to become.
    pub destination: Text,
    /// Whether what the host would run by itself is left out.
    pub protect: bool,
    /// Whether what it replaces is kept for `undo`.
    pub undo: bool,
}

/// What a copy out must keep to. Its streams are the guest's, the record's, that which saves old files,
/// and the journal if there is one.
#[derive(Debug, Serialize, Deserialize)]
pub struct CopyRules {
    /// What is hidden or read-only.
    pub guard: Guard,
    /// The source, as an absolute path.
    pub guest_path: String,
}

/// What came of setting a policy.
#[derive(Debug, Serialize, Deserialize)]
pub struct PolicyChange {
    /// False if it would have needed `accept_wider`.
    pub is_set: bool,
    /// What it allows that the policy before it did not.
    pub comparison: Comparison,
}

impl Message for Call {
    const LIMIT: usize = control::Request::LIMIT;
}

impl Message for Update {
    const LIMIT: usize = 4096;
}

impl Message for Response {
    const LIMIT: usize = control::Request::LIMIT;
}
