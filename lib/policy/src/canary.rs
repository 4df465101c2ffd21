//! Canaries: bait that unlocks nothing, and that honest work has no reason to touch.

use serde::{Deserialize, Serialize};

use crate::host::Pattern;
use crate::{Host, Policy};

/// The most canaries in one policy. Each file takes a process on the host.
pub(crate) const CANARY_LIMIT: usize = 16;
/// What stands for the run's token in a canary's text.
pub(crate) const TOKEN: &str = "{token}";

/// One piece of bait.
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
    /// In a variable of the guest.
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
    pub(crate) pattern: Pattern,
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

impl Response {
    /// Its name in policies and records.
    pub fn name(self) -> &'static str {
        match self {
            Self::Record => "record",
            Self::Isolate => "isolate",
            Self::Terminate => "terminate",
        }
    }
}

impl Canary {
    /// Whether it is a decoy that covers `host`.
    pub fn is_host(&self, host: &Host) -> bool {
        matches!(&self.bait, CanaryKind::Host(decoy) if decoy.pattern.matches(host))
    }
}

impl Policy {
    /// The canaries. The record numbers them in this order, from 0.
    pub fn canaries(&self) -> &[Canary] {
        &self.canaries
    }

    pub(crate) fn is_decoy(&self, host: &Host) -> bool {
        self.canaries.iter().any(|canary| canary.is_host(host))
    }
}
