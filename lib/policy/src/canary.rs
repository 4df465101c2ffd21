//! Canaries: tokens and hosts that unlock nothing, and that honest work has no reason to touch.

use serde::{Deserialize, Serialize};

use crate::host::HostPattern;
use crate::{Host, Policy};

/// What stands for the run's token in a canary's text.
pub(crate) const TOKEN: &str = "{token}";

/// One `[[canaries]]` table.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Canary {
    /// The file and line that it came from.
    pub source: String,
    /// What it is.
    pub bait: CanaryKind,
    /// What follows a touch.
    pub response: Response,
}

/// Where a canary lies.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CanaryKind {
    /// In an environment variable of the guest.
    Env(Planted),
    /// In a read-only file of the guest.
    File(Planted),
    /// It is a host, which no rule can allow.
    Host(Decoy),
}

/// Text with a token in it, and its place.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Planted {
    /// The variable or the path.
    pub name: String,
    pub(crate) text: String,
}

/// The hosts that count as a decoy.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Decoy {
    /// As the policy has it.
    pub name: String,
    /// What that means.
    pub pattern: HostPattern,
}

/// What follows the touch of a canary, from the mildest up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Response {
    /// Only the finding.
    #[default]
    Record,
    /// The sandbox is cut off and frozen.
    Isolate,
    /// The sandbox is ended.
    Terminate,
}

impl Planted {
    /// What the guest gets.
    pub fn text(&self, token: &str) -> String {
        self.text.replace(TOKEN, token)
    }
}

impl Canary {
    /// Whether it is a decoy that covers `host`.
    pub fn is_host(&self, host: &Host) -> bool {
        matches!(&self.bait, CanaryKind::Host(decoy) if decoy.pattern.matches(host))
    }
}

impl Policy {
    /// Whether a canary covers `host`.
    pub fn is_decoy(&self, host: &Host) -> bool {
        self.canaries.iter().any(|canary| canary.is_host(host))
    }
}
