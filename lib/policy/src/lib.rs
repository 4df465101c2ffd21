//! A policy, and the decisions that it makes. Pure: nothing here does I/O.
//!
//! The hidden modules are public for `host/policy/`, whose proofs mirror their matchers.
#![forbid(unsafe_code)]

/// For a pattern that keeps the `text` that it was parsed from, and is shown and stored as that.
macro_rules! impl_text {
    ($pattern:ty) => {
        impl TryFrom<String> for $pattern {
            type Error = <Self as std::str::FromStr>::Err;

            fn try_from(text: String) -> Result<Self, Self::Error> {
                text.parse()
            }
        }

        impl From<$pattern> for String {
            fn from(pattern: $pattern) -> Self {
                pattern.text
            }
        }

        impl std::fmt::Display for $pattern {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                self.text.fmt(f)
            }
        }
    };
}

pub mod address;
mod allowance;
#[doc(hidden)]
pub mod body;
mod canary;
mod capture;
mod credential;
mod decide;
#[cfg(feature = "parse")]
mod file;
pub mod fold;
mod host;
mod index;
pub mod overrides;
mod oversight;
#[doc(hidden)]
pub mod pattern;
#[doc(hidden)]
pub mod query;
mod quiet;
mod request;
mod rule;
pub mod share;
#[doc(hidden)]
pub mod wildcard;

pub use allowance::{Allowance, Ports};
pub use body::{BODY_LIMIT, Content, Reader, content_type};
pub use canary::{Canary, CanaryKind, Decoy, Planted, Response};
pub use capture::Capture;
pub use credential::{Credential, Limits, Source};
pub use decide::{Denial, Endpoint, Lookup, Route};
#[cfg(feature = "parse")]
pub use file::{FILE_LIMIT, PRESETS, ParseError, SCHEMA, SizeError, UnknownPreset, preset, size};
pub use host::{Host, HostError, HostPattern};
pub use index::{Group, Rules};
pub use overrides::Form;
pub use oversight::{Collector, Monitor};
pub use pattern::AMBIGUOUS_PATH;
pub use quiet::{QUIET, Quiet};
pub use request::{Grant, Request};
pub use rule::{Protocol, Rule};

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize, Serializer};
use share::Share;

/// Everything that a sandbox may do. The default allows nothing.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[expect(missing_docs, reason = "each field is a table of the policy file")]
pub struct Policy {
    /// The name of its file, if it has one.
    pub file: Option<String>,
    /// Where its relative paths start.
    #[serde(rename = "folder", default, serialize_with = "lossy")]
    pub directory: PathBuf,
    pub egress: Rules,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub quiet: Vec<Quiet>,
    #[serde(default)]
    pub credentials: BTreeMap<String, Credential>,
    #[serde(default)]
    pub limits: Limits,
    #[serde(default)]
    pub shares: Vec<Share>,
    /// The record numbers them in this order, from 0.
    #[serde(default)]
    pub canaries: Vec<Canary>,
    #[serde(default)]
    pub monitor: Monitor,
    pub collector: Option<Collector>,
    pub capture: Option<Capture>,
    /// What it allows as a ceiling, besides policies.
    #[serde(default, skip_serializing_if = "Allowance::is_nothing")]
    pub allowance: Allowance,
    /// What it has been proved to lie within, as any that follows it must.
    pub ceiling: Option<Box<Policy>>,
    /// The endpoints to which the run's earlier policies let a credential go.
    #[serde(default, rename = "once_lent")]
    pub past_credential_endpoints: Vec<(HostPattern, Vec<u16>)>,
}

fn lossy<S: Serializer>(path: &Path, to: S) -> Result<S::Ok, S::Error> {
    to.serialize_str(&path.to_string_lossy())
}

impl Policy {
    /// The file of every private CA, as the rules name it.
    pub fn authorities(&self) -> BTreeSet<&str> {
        self.egress.iter().filter_map(|rule| rule.ca.as_deref()).collect()
    }

    /// The ports at which a rule may lead to loopback.
    pub fn local_ports(&self) -> impl Iterator<Item = u16> {
        self.egress.iter().flat_map(Rule::local_ports)
    }

    /// Whether a rule names this credential.
    pub fn uses(&self, credential: &str) -> bool {
        self.egress.iter().any(|rule| rule.credential.as_deref() == Some(credential))
    }

    /// Whether the host has a source for this credential.
    pub fn is_bound(&self, credential: &str) -> bool {
        self.credentials.get(credential).is_some_and(|own| own.from.is_some())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The first line of `text` is line 2.
    pub(crate) fn parse(text: &str) -> Result<Policy, ParseError> {
        Policy::parse("p", format!("version = 1\n{text}").as_bytes())
    }

    /// `request` is `HOST METHOD TARGET`, to port 443. Commas divide what its body asks for.
    pub(crate) fn decide<'a>(
        policy: &'a Policy,
        request: &str,
        acts: &str,
    ) -> Result<Grant<'a>, Denial> {
        let [host, method, target] = Vec::from_iter(request.split(' '))[..] else { panic!() };
        let host = &host.parse().unwrap();
        let content = Content::from_acts(acts.split_terminator(',').map(String::from).collect());
        policy.decide_request(Request { host, port: 443, method, target, content: Some(&content) })
    }

    #[test]
    fn each_way_for_a_rule_to_lead_to_loopback_gives_its_port() {
        for (route, expected) in [
            ("addresses = ['127.0.0.2']", Some(443)),
            ("addresses = ['::/0']", Some(443)),
            ("addresses = ['64.0.0.0/2']", Some(443)),
            ("addresses = ['10.0.0.0/8']", None),
            ("connect_to = '127.0.0.1:80'", Some(80)),
            ("connect_to = '[::ffff:0.0.0.0]:80'", Some(80)),
            ("connect_to = '10.0.0.1:80'", None),
        ] {
            let policy = parse(&format!("[[egress]]\nhost = 'a.test'\n{route}")).unwrap();
            assert_eq!(policy.local_ports().next(), expected, "{route}");
        }
    }

    /// A record's blob `policy` is a [`Policy`] as JSON.
    #[test]
    fn the_policies_in_version_1_records_can_still_be_read() {
        let lines = include_str!("../fixtures/v1-recorded.jsonl").lines();
        let all: Vec<Policy> = lines.map(|line| serde_json::from_str(line).unwrap()).collect();
        assert_eq!(all[0].decide_query(&"crm.test".parse().unwrap()), Ok("agent.toml:2"));
        assert!(all[0].shares[0].guest == "/work" && all[0].capture.is_some());
        assert!(all[1].is_decoy(&"vault.test".parse().unwrap()) && all[1].collector.is_some());
    }
}
