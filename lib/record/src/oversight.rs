//! What the supervisor records of its own watching and stopping.

use serde::{Deserialize, Serialize};

use crate::{Assumption, Claim};

/// An event about the claim, about containing the sandbox, or about its canaries.
#[derive(Debug, Serialize)]
#[serde(tag = "kind")]
pub enum Oversight {
    /// Where the run's processes can be looked for.
    #[serde(rename = "run.host")]
    Host(Whereabouts),
    /// These assumptions have held at each check since the last heartbeat.
    #[serde(rename = "monitor.heartbeat")]
    Heartbeat {
        /// Which.
        checked: Vec<Assumption>,
        /// The time since the last heartbeat, or since the launch.
        since_ms: u64,
        /// The most that counts as no gap.
        limit_ms: u64,
        /// Whether the sandbox's processes have been ended.
        last: bool,
    },
    /// An assumption does not hold, or cannot be checked.
    #[serde(rename = "assumption.fail")]
    Failure {
        /// Which.
        assumption: Assumption,
        /// What that makes of the claim.
        effect: Claim,
        /// What was seen.
        detail: String,
    },
    /// The sandbox is about to be contained.
    #[serde(rename = "run.contain")]
    Contain {
        /// How far.
        action: Containment,
        /// `operator`, or the source of a canary.
        by: String,
    },
    /// The broker is about to be given another policy.
    #[serde(rename = "policy.set")]
    Policy {
        /// The digest of the blob that holds it.
        policy: String,
        /// The name of its file.
        file: String,
        /// The host's user who set it.
        uid: u32,
        /// False if it is proved to allow nothing that the one before did not.
        wider: bool,
        /// The digest of the blob that holds that comparison.
        comparison: String,
    },
    /// The guest is about to be paused.
    #[serde(rename = "run.pause")]
    Pause {
        /// `collector` or `terminal`.
        reason: &'static str,
    },
    /// That reason for a pause is over.
    #[serde(rename = "run.resume")]
    Resume {
        /// The same.
        reason: &'static str,
    },
    /// The guest has used up its allowance of events, and each further one has to wait.
    #[serde(rename = "record.slow")]
    Slow,
    /// A canary is about to be laid.
    #[serde(rename = "canary.plant")]
    Plant {
        /// Its number within the run.
        canary: usize,
        /// `env`, `file` or `host`.
        #[serde(rename = "type")]
        kind: &'static str,
        /// The variable, path or host.
        name: String,
        /// What is looked for. It unlocks nothing.
        token: Option<String>,
        /// `record`, `isolate` or `terminate`.
        response: &'static str,
        /// Its place in the policy.
        rule: String,
    },
}

/// How far a sandbox is stopped. Each includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Containment {
    /// Its credentials are revoked, and its shares are read-only.
    Restrict,
    /// Nothing crosses any more, and its VM is frozen.
    Isolate,
    /// It is ended.
    Terminate,
}

/// Where a canary was seen.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Sighting {
    /// In a name that the guest looked up or connected to.
    Host,
    /// In a request's target or headers.
    Head,
    /// In a request's body.
    Body,
    /// The guest opened its file.
    File,
}

/// A supervisor, and the kernel and namespaces in which the record's process ids mean something.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Whereabouts {
    /// The host's name.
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
    #[serde(default)]
    pub uid: Option<u32>,
}
