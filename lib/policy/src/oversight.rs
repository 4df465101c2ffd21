//! How closely a run is watched, and where its record goes.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Source;

/// How the supervisor watches the sandbox.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Monitor {
    /// The time between recorded heartbeats.
    pub heartbeat: Duration,
    /// The longest time without one that still counts as watched.
    pub max_gap: Duration,
    /// Whether each event is on disk before its effect.
    #[serde(default)]
    pub durable: bool,
}

impl Default for Monitor {
    fn default() -> Self {
        Self { heartbeat: Duration::from_secs(5), max_gap: Duration::from_secs(60), durable: false }
    }
}

/// The collector that keeps and cosigns the record.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Collector {
    /// Where it is. It starts with `https://`.
    pub url: String,
    /// The public key of its cosignatures.
    pub key: String,
    /// Where the host gets the token that the collector asks for.
    pub token: Source,
    /// The file of its certificate or private CA.
    pub ca: Option<String>,
    /// How long a checkpoint may go without its cosignature before the guest is paused.
    pub max_lag: Duration,
}
