//! Parses policies, decides requests by them, and compares them. Pure: nothing here does I/O.
#![forbid(unsafe_code)]

mod address;
mod allowance;
mod body;
mod canary;
mod capture;
mod compare;
mod credential;
mod decide;
mod describe;
mod file;
mod fold;
mod host;
mod index;
mod overrides;
mod oversight;
mod pattern;
mod preset;
mod query;
mod quiet;
mod request;
mod rule;
pub mod share;
mod suggest;
mod update;
mod wildcard;

pub use allowance::CeilingError;
pub use body::{BODY_LIMIT, Content, Reader, content_type};
pub use canary::{Canary, CanaryKind, Decoy, Planted, Response};
pub use capture::Capture;
pub use compare::{Comparison, Locate, Warning, Widening, Witness, compare};
pub use credential::{Credential, Limits, SizeError, Source, size};
pub use decide::{Denial, Endpoint, Lookup, Route};
pub use describe::Term;
pub use file::{FILE_LIMIT, ParseError};
pub use host::{Host, HostError};
pub use overrides::Form;
pub use oversight::{Collector, Monitor};
pub use pattern::AMBIGUOUS_PATH;
pub use preset::{PRESETS, UnknownPreset, preset};
pub use quiet::QUIET;
pub use request::{Grant, Request};
pub use suggest::Suggestions;
pub use update::UpdateError;

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use body::ActionPattern;
use host::{Kind, Pattern};
use ipnet::IpNet;
use rule::Rule;
use serde::{Deserialize, Serialize, Serializer};
use share::Share;

/// The JSON Schema of a policy file, for editors.
pub const SCHEMA: &str = include_str!("../schema.json");

/// Everything that a sandbox may do. The default allows nothing.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Policy {
    /// The name of its file, if it has one.
    file: Option<String>,
    /// Where its relative paths start.
    #[serde(rename = "folder", default, serialize_with = "lossy")]
    pub directory: PathBuf,
    egress: Vec<Rule>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    quiet: Vec<quiet::Quiet>,
    #[serde(default)]
    credentials: BTreeMap<String, Credential>,
    #[serde(default)]
    limits: Limits,
    #[serde(default)]
    shares: Vec<Share>,
    #[serde(default)]
    canaries: Vec<Canary>,
    #[serde(default)]
    monitor: Monitor,
    collector: Option<Collector>,
    capture: Option<Capture>,
    /// What it allows as a ceiling, besides policies.
    #[serde(default, skip_serializing_if = "allowance::Allowance::is_nothing")]
    allowance: allowance::Allowance,
    /// What it has been proved to lie within, as any that follows it must.
    ceiling: Option<Box<Policy>>,
    /// The endpoints to which the run's earlier policies let a credential go.
    #[serde(default, rename = "once_lent")]
    past_credential_endpoints: Vec<(Pattern, Vec<u16>)>,
    #[serde(skip)]
    index: OnceLock<index::Index>,
}

fn lossy<S: Serializer>(path: &Path, to: S) -> Result<S::Ok, S::Error> {
    to.serialize_str(&path.to_string_lossy())
}

impl Policy {
    /// Reads a policy file. Its rules remember `name` and their line as their source.
    pub fn parse(name: &str, bytes: &[u8]) -> Result<Self, ParseError> {
        file::parse(name, bytes)
    }

    /// Adds what an `--allow` flag does: `HOST[:PORT][/tcp]` or `preset:NAME[+FEATURE...]`.
    pub fn allow(&mut self, target: &str) -> Result<(), ParseError> {
        self.index.take();
        let added = match target.strip_prefix("preset:") {
            Some(name) => self.include(name),
            None if !target.contains('.')
                && preset(target.split('+').next().unwrap_or(target)).is_ok() =>
            {
                Err(format!(
                    "for the preset, write preset:{target}. For a host of that name, write {target}:443"
                ))
            }
            None => Rule::from_flag(target).map(|rule| self.egress.push(rule)),
        };
        added.map_err(|message| ParseError { place: format!("--allow {target}"), message })
    }

    /// Does what a `--credential NAME[=VARIABLE]` flag does: takes a credential from a variable of
    /// the host, by default the first that the guest finds it in.
    pub fn bind(&mut self, flag: &str) -> Result<(), ParseError> {
        let (name, variable) = flag.split_once('=').map_or((flag, None), |(a, b)| (a, Some(b)));
        let error = |message: String| ParseError { place: "--credential".into(), message };
        let unknown = || error("no policy or preset that is in use has that credential".into());
        let own = self.credentials.get_mut(name).ok_or_else(unknown)?;
        let variable = variable.or(own.guest_env.first().map(String::as_str)).unwrap_or_default();
        own.from = Some(Source::Env(
            credential::variable(variable).map_err(|why| error(format!("it {why}")))?,
        ));
        own.source = format!("--credential {flag}");
        Ok(())
    }

    /// Adds a share, unless its place is taken.
    pub fn share(&mut self, share: Share) -> Result<(), ParseError> {
        if let Some(message) = share.clash(self.shares.iter()) {
            return Err(ParseError { place: share.source, message });
        }
        self.shares.push(share);
        Ok(())
    }

    /// The name of its file, if it has one.
    pub fn file(&self) -> Option<&str> {
        self.file.as_deref()
    }

    /// The shares.
    pub fn shares(&self) -> &[Share] {
        &self.shares
    }

    /// The credentials, by name.
    pub fn credentials(&self) -> &BTreeMap<String, Credential> {
        &self.credentials
    }

    /// The limits.
    pub fn limits(&self) -> Limits {
        self.limits
    }

    /// The file of every private CA, as the rules name it.
    pub fn authorities(&self) -> BTreeSet<&str> {
        self.egress.iter().filter_map(|rule| rule.ca.as_deref()).collect()
    }

    /// The ports at which a rule may lead to loopback.
    pub fn local_ports(&self) -> impl Iterator<Item = u16> {
        self.egress.iter().flat_map(|rule| match (rule.connect_to, &rule.host) {
            (Some(address), _) => {
                Vec::from_iter(may_be_local(address.ip()).then_some(address.port()))
            }
            (None, Pattern::Exact(Host(Kind::Address(ip)))) if may_be_local(*ip) => {
                rule.ports.clone()
            }
            _ if rule.addresses.iter().any(has_local) => rule.ports.clone(),
            _ => Vec::new(),
        })
    }

    /// Whether a rule names this credential.
    pub fn uses(&self, credential: &str) -> bool {
        self.egress.iter().any(|rule| rule.credential.as_deref() == Some(credential))
    }

    fn include(&mut self, name: &str) -> Result<(), String> {
        let mut words = name.split('+');
        let (name, text) =
            preset(words.next().unwrap_or_default()).map_err(|error| error.to_string())?;
        let other = Self::parse(&format!("preset:{name}"), text.as_bytes());
        let mut other = other.map_err(|error| error.to_string())?;
        for word in words {
            let tables = other.egress.iter_mut().flat_map(|rule| &mut rule.inside);
            let mut tables = tables.filter(|own| own.is_for_model()).peekable();
            tables.peek().ok_or_else(|| format!("the preset {name} has no features to add"))?;
            let feature = ActionPattern::feature(word).map_err(|why| format!("{word:?} {why}"))?;
            for table in tables.filter(|own| !own.allow.contains(&feature)) {
                table.allow.push(feature.clone());
            }
        }
        self.egress.extend(other.egress);
        self.quiet.extend(other.quiet);
        for (name, credential) in other.credentials {
            self.credentials.entry(name).or_default().complete(credential);
        }
        Ok(())
    }
}

fn may_be_local(ip: IpAddr) -> bool {
    let ip = ip.to_canonical();
    ip.is_loopback() || ip.is_unspecified()
}

/// A range can hold loopback without starting there.
fn has_local(range: &IpNet) -> bool {
    may_be_local(range.network()) || range.contains(&IpAddr::V4(Ipv4Addr::LOCALHOST))
}

#[cfg(test)]
mod tests {
    use super::*;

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
            let text = format!("version = 1\n[[egress]]\nhost = 'a.test'\n{route}");
            let policy = Policy::parse("p", text.as_bytes()).unwrap();
            assert_eq!(policy.local_ports().next(), expected, "{route}");
        }
    }

    /// A record's blob `policy` is a [`Policy`] as JSON.
    #[test]
    fn the_policies_in_version_1_records_can_still_be_read() {
        let lines = include_str!("../fixtures/v1-recorded.jsonl").lines();
        let all: Vec<Policy> = lines.map(|line| serde_json::from_str(line).unwrap()).collect();
        assert_eq!(all[0].decide_query(&"crm.test".parse().unwrap()), Ok("agent.toml:2"));
        assert!(all[0].shares()[0].guest == "/work" && all[0].capture().is_some());
        assert!(all[1].is_decoy(&"vault.test".parse().unwrap()) && all[1].collector().is_some());
    }
}
