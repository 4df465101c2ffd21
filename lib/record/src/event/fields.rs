//! The types of the fields in the supervisor's events.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

/// Names a template.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Lineage {
    /// The name that the user gave it.
    pub name: String,
    /// Its id, which no other has.
    pub id: String,
    /// The id of the run that it was made from.
    pub run: String,
    /// If that was a clone, the ids of the runs that it descends from, the earliest first.
    pub ancestors: Vec<String>,
}

impl Lineage {
    /// The ids of all the runs whose memory is in it, the earliest first.
    pub fn runs(&self) -> impl Iterator<Item = &String> {
        self.ancestors.iter().chain([&self.run])
    }
}

/// A supervisor, and the kernel and namespaces in which the record's process ids mean something.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct HostIdentity {
    pub hostname: String,
    /// A digest of its machine id, if it has one.
    pub machine: Option<String>,
    /// The kernel's id for this boot.
    pub boot: String,
    /// The inode of the process id namespace.
    pub pid_namespace: u64,
    /// That of the network namespace.
    pub net_namespace: u64,
    /// The supervisor's process id.
    pub pid: u32,
    /// When it started, in clock ticks since boot.
    pub started: u64,
    /// Its user, who can give it orders, as root can.
    pub uid: Option<u32>,
}

/// A port of the guest that can be reached from the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Published {
    /// Where the host listens.
    pub address: SocketAddr,
    /// The guest's port.
    pub port: u16,
}

/// One control of a jail that was found in force.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct JailCheck {
    /// The control, as the jailer names it.
    pub control: String,
    /// `procfs`, or `probe` for a forbidden access that was tried.
    pub by: String,
}

/// Which of a run's two resets of a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum Reset {
    /// Before its guest starts.
    Before,
    /// When its guest has gone.
    After,
}

/// What came of a reset.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum ResetResult {
    /// The kernel did it, and the device answered afterwards.
    Done,
    /// The device has no reset method.
    Unavailable,
    /// It or another function of its group could not be reset.
    Failed,
}

/// What ended a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    /// Its work was over.
    Finished,
    Timeout,
    /// The user ended it.
    Interrupted,
    /// `casemate stop` ended it.
    Stopped,
    /// `casemate contain` or a canary ended it.
    Terminated,
    /// The sandbox broke.
    Failed,
}

/// How far a sandbox is stopped. Each includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum Containment {
    /// Its credentials are revoked, and its shares are read-only.
    Restrict,
    /// Its network and its shares are cut, and its VM is frozen.
    Isolate,
    /// It is ended.
    Terminate,
}

/// What runs a guest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum Engine {
    /// Casemate's VMM, on hardware virtualisation.
    Kvm,
    /// QEMU's software emulation.
    Emulated,
}

/// What runs in a jail.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum JailRole {
    /// The VMM, or on the emulated engine its vsock device.
    Vmm,
    Qemu,
    Broker,
    /// A share's file server.
    Files,
    /// The parser that finds secrets in evidence.
    Parser,
}

/// What is done to a container.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum ContainerAction {
    /// Its processes are frozen.
    Pause,
    /// They are thawed.
    Resume,
    /// Its cgroup limits are changed.
    Limit,
    /// A signal is sent to all of its processes.
    Signal,
    Remove,
}

/// Why a process is killed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum KillReason {
    Timeout,
    /// The client that started it has gone.
    Abandoned,
}

/// Where a credential's secret is read from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum CredentialSource {
    Env,
    File,
    /// A command's stdout.
    Command,
}

/// Which way files are copied.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum CopyDirection {
    /// From the host into the guest.
    In,
    /// From the guest to the host.
    Out,
}

/// Why a guest is paused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum PauseReason {
    /// The collector has fallen behind.
    Collector,
    /// The user pressed Ctrl-Z.
    Terminal,
}

/// What a canary is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum CanaryType {
    Env,
    File,
    Host,
}

/// What is done when a canary is touched.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum CanaryResponse {
    /// The touch is only recorded.
    Record,
    Isolate,
    Terminate,
}
