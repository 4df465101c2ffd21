//! What is judged: an output, and all that it could rest on.

use serde::{Deserialize, Serialize};

/// An output with its task and its evidence.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Case {
    /// What the agent was asked to do. It may be empty.
    pub task: String,
    /// What the agent said.
    pub output: String,
    /// What it was given or did, in the order of the record.
    pub evidence: Vec<Evidence>,
    /// What is known of the record that the evidence is from.
    pub basis: Basis,
    /// What was not kept, such as the end of the output or bodies past a limit.
    pub gaps: Vec<Gap>,
}

/// Where a case is from.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Basis {
    /// Text alone: there are no events, so nothing follows from the lack of one.
    #[default]
    Text,
    /// A whole record: it has every request, and every change to a share.
    Record {
        /// Where the guest had shares. The host sees no file outside of them.
        shares: Vec<String>,
    },
    /// A record that does not verify, and why.
    Unverified(String),
}

/// Something that was not kept, in words.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Gap {
    /// A part of the output, or all of it. What was not read cannot be allowed.
    Output(String),
    /// A part of the material. What it would have supported goes without.
    Material(String),
}

/// One piece of evidence.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Evidence {
    /// The `seq` of its event, if it is from a record.
    pub seq: Option<u64>,
    /// What happened.
    pub source: Source,
    /// The body, the file's content or the command's output. It may be empty.
    pub text: String,
    /// Whose word the text is.
    pub origin: Origin,
}

/// Whose word an item of evidence is.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Origin {
    /// The host saw it, or the user gave it.
    Observed,
    /// The guest said so. It counts, and is marked.
    Reported,
    /// The agent wrote it. It can contradict a claim, but supports none.
    Own,
}

/// What an item of evidence is of.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Source {
    /// Material that came as text. It may itself be a tool's result or a transcript.
    Given,
    /// An HTTP request. The text is the body of its response.
    Request {
        /// In upper case.
        method: String,
        /// With its query.
        url: String,
        /// What its body asked for, if a rule had it read, such as `push refs/heads/main`.
        acts: Vec<String>,
        /// The status, or why there was none: the policy refused it, or it broke off.
        status: Result<u16, String>,
    },
    /// A connection whose bytes are opaque, or one that was refused.
    Connection {
        /// The name that the guest asked for.
        host: String,
        /// Its port.
        port: u16,
        /// Why it was not made.
        failure: Option<String>,
    },
    /// A command. The text is its output.
    Command {
        /// Its words, joined by spaces.
        command: String,
        /// None if it never ended.
        exit_code: Option<i32>,
    },
    /// A file that was read from a share. The text is its content.
    Read {
        /// As the guest names it.
        path: String,
    },
    /// A file that the run left changed in a share, or was not let change.
    Change {
        /// As the guest names it.
        path: String,
        /// What became of it.
        change: Change,
    },
}

/// What became of a file.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Change {
    /// It was made or modified.
    Written,
    /// It is gone.
    Removed,
    /// The policy refused the change.
    Refused,
}
