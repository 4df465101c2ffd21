//! Denials, as the guest and the record are told of them.

use casemate_policy::{Denial, QUIET};
use casemate_record::Decision;

/// Why a request is denied.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{reason}")]
pub struct Refusal {
    /// A built-in rule's name, or a rule's source.
    pub rule: String,
    pub reason: String,
    pub remedy: Option<String>,
    /// Whether it is of a WebSocket, at a path where plain requests may go.
    pub has_fallback: bool,
}

impl Refusal {
    pub fn new(rule: &str, reason: impl Into<String>) -> Self {
        Self { rule: rule.into(), reason: reason.into(), remedy: None, has_fallback: false }
    }

    pub fn with_remedy(self, remedy: impl Into<String>) -> Self {
        Self { remedy: Some(remedy.into()), ..self }
    }

    pub fn over_budget() -> Self {
        Self::new("limit", "the run would send more than its policy's limits.bytes_out")
    }

    /// Keeps it off the terminal if the policy expects it, unless a rule denies it outright.
    pub fn quiet_if(mut self, is_expected: bool) -> Self {
        if is_expected && (self.rule == "default" || self.has_fallback) {
            self.rule = QUIET.into();
        }
        self
    }

    pub fn decision(&self) -> Decision {
        let Self { rule, reason, remedy, .. } = self.clone();
        Decision::Deny { rule, reason, remedy }
    }
}

impl From<Denial> for Refusal {
    fn from(denial: Denial) -> Self {
        Self { remedy: denial.remedy(), ..Self::new(denial.rule(), denial.to_string()) }
    }
}
