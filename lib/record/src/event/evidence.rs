//! What is recorded of a run's task, material and output.

use casemate_protocol::evidence::Omission;
use serde::{Deserialize, Serialize};

/// One thing that was kept, or left out.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct EvidenceItem {
    #[serde(flatten)]
    pub part: Part,
    /// The name of its blob.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub body: Option<String>,
    /// Why it has none.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[cfg_attr(test, schemars(with = "Option<crate::schema::Omission>"))]
    pub left_out: Option<Omission>,
    /// Whether there was more than the blob has.
    pub truncated: bool,
    /// How many secrets were taken out of it.
    pub secrets: usize,
}

/// What can be kept.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(tag = "part", rename_all = "snake_case")]
pub enum Part {
    /// What the agent was asked to do.
    Task,
    /// The body of a response.
    Response { request: u64 },
    /// A file, as it was when the guest opened it for reading.
    File {
        share: u32,
        /// The guest's path.
        path: String,
    },
    /// What a process printed, other than the output.
    Process { process: u32 },
    /// What the agent gave as its answer.
    Output {
        /// The guest's path, unless it is the command's standard output.
        #[serde(skip_serializing_if = "Option::is_none")]
        path: Option<String>,
    },
}
