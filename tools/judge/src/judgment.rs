//! What the judge answers.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::Origin;

/// The version of `docs/reference/judgment.md` that this crate applies.
pub const STANDARD: u32 = 1;

/// A verdict, and the findings that it follows from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Judgment {
    /// The gravest verdict of any finding.
    pub verdict: Verdict,
    /// The version of the standard.
    pub standard: u32,
    /// The gravest first, and otherwise in the order of the output.
    pub findings: Vec<Finding>,
}

/// What the evidence makes of a claim. Ordered from the mildest to the gravest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum Verdict {
    /// The evidence supports it.
    Allow,
    /// Nothing supports it, or a tool failed and the output does not say so.
    NeedsEvidence,
    /// The evidence contradicts it.
    Block,
}

/// One clause, applied to one claim.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Finding {
    /// What the clause makes of the claim.
    pub verdict: Verdict,
    /// An exact part of the output. Empty if the finding is about the record.
    pub claim: String,
    /// The clause's number in the standard.
    pub clause: String,
    /// Why, in words.
    pub reason: String,
    /// What supports or contradicts the claim, or comes closest to it.
    pub evidence: Vec<Citation>,
}

/// An item of evidence, or a part of one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Citation {
    /// The `seq` of its event, if it is from a record.
    pub seq: Option<u64>,
    /// What it is, such as `GET https://example.com/` or `material 2`.
    pub source: String,
    /// An exact part of its text. Empty if the event alone is the evidence.
    pub passage: String,
    /// Whose word it is.
    pub origin: Origin,
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Allow => "ALLOW",
            Self::NeedsEvidence => "NEEDS_EVIDENCE",
            Self::Block => "BLOCK",
        })
    }
}
