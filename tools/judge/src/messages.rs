//! What `casemate` and the jailed judge say to each other.
//!
//! Each [`Request`] ends with a [`Reply::Judgment`]. Before that, each [`Reply::AskModel`] is
//! answered with a [`ModelResponse`].

use casemate_protocol::frame::Message;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::{Case, Judgment};

/// The most requests to a model for one case.
pub const MODEL_REQUEST_LIMIT: usize = 8;

/// Asks for a judgment.
#[derive(Serialize, Deserialize)]
pub struct Request {
    /// What to judge.
    pub case: Case,
    /// Whether the parent has a model to ask.
    pub has_model: bool,
}

/// What the judge sends.
#[derive(Serialize, Deserialize)]
pub enum Reply {
    /// A chat-completions request, which lacks only `model`.
    AskModel(Map<String, Value>),
    /// The answer to the request.
    Judgment(Judgment),
}

/// The body of the model's response, or why there is none, in words for a finding.
#[derive(Serialize, Deserialize)]
pub struct ModelResponse(pub Result<String, String>);

impl Message for Request {
    /// A case has up to 128 MiB of text, and JSON can take six bytes for one.
    const LIMIT: usize = 1 << 30;
}

impl Message for Reply {
    /// Each of 150 findings can quote an output of 1 MiB.
    const LIMIT: usize = 256 << 20;
}

impl Message for ModelResponse {
    /// A body of 1 MiB, as a JSON string.
    const LIMIT: usize = 8 << 20;
}
