//! The policy's answer to a request.

use serde::{Deserialize, Serialize};

/// What was decided about a request, and by which rule.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(tag = "decision", rename_all = "snake_case")]
pub enum Decision {
    Allow {
        /// The file and line, or the flag, of the rule.
        rule: String,
    },
    Deny {
        /// The built-in rule that stopped it, or the file and line of a rule that denies it.
        rule: String,
        /// Why, for people.
        reason: String,
        /// What would allow it, for people.
        #[serde(skip_serializing_if = "Option::is_none")]
        remedy: Option<String>,
    },
}

impl Decision {
    pub fn rule(&self) -> &str {
        let (Self::Allow { rule } | Self::Deny { rule, .. }) = self;
        rule
    }

    /// For a denial, its reason.
    pub fn denial(&self) -> Option<&str> {
        match self {
            Self::Allow { .. } => None,
            Self::Deny { reason, .. } => Some(reason),
        }
    }
}
