//! The policy file: TOML, version 1.

mod allowance;
mod body;
mod credentials;
mod egress;
mod flags;
mod hint;
mod oversight;
mod preset;
mod shares;
mod spelling;

use std::collections::BTreeMap;
use std::fmt::Display;
use std::num::{NonZeroU16, NonZeroU32};
use std::ops::Range;

use serde::Deserialize;
use toml::Spanned;

use self::hint::{listed_table, with_hint};
pub use self::preset::{PRESETS, UnknownPreset, preset};
use crate::share::Share;
use crate::{HostPattern, Limits, Policy};

/// The JSON Schema of a policy file, for editors.
pub const SCHEMA: &str = include_str!("../../schema.json");
/// The largest policy file, in bytes.
pub const FILE_LIMIT: usize = 1 << 20;
const VERSION: i64 = 1;

/// What is wrong with a policy, and where.
#[derive(Debug, thiserror::Error)]
#[error("{place}: {message}")]
pub struct ParseError {
    place: String,
    message: String,
}

type Result<T, E = ParseError> = std::result::Result<T, E>;
type Text = Spanned<String>;

/// Read first, so that a later version is named as such and not by its unknown keys.
#[derive(Deserialize)]
struct Header {
    version: Option<Spanned<i64>>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Document {
    #[serde(rename = "version")]
    _version: i64,
    egress: Vec<Spanned<egress::RuleEntry>>,
    presets: Vec<Spanned<String>>,
    quiet: Vec<Spanned<egress::QuietEntry>>,
    credentials: BTreeMap<Spanned<String>, credentials::CredentialEntry>,
    limits: LimitsEntry,
    ceiling: allowance::CeilingEntry,
    shares: Vec<Spanned<shares::ShareEntry>>,
    canaries: Vec<Spanned<oversight::CanaryEntry>>,
    monitor: oversight::MonitorEntry,
    collector: Option<oversight::CollectorEntry>,
    evidence: oversight::EvidenceEntry,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [limits] table")]
struct LimitsEntry {
    connections: Option<NonZeroU16>,
    requests_per_second: Option<NonZeroU32>,
    bytes_out: Option<Spanned<Size>>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "give a size such as \"500M\"")]
enum Size {
    Bytes(u64),
    Text(String),
}

/// Text that [`size`] cannot read.
#[derive(Debug, thiserror::Error)]
#[error("is not a size such as \"500M\"")]
pub struct SizeError;

/// `500M`, `2GiB` and the like. As on the command line, all units are powers of two.
pub fn size(text: &str) -> Result<u64, SizeError> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit = unit.to_ascii_lowercase();
    let power = ["", "k", "m", "g", "t"]
        .iter()
        .position(|own| *own == unit.trim_end_matches('b').trim_end_matches('i'));
    let bytes = number.trim().parse::<u64>().ok().zip(power);
    bytes.and_then(|(number, power)| number.checked_mul(1 << (10 * power))).ok_or(SizeError)
}

impl Policy {
    /// Reads a policy file. Its rules remember `name` and their line as their source.
    pub fn parse(name: &str, bytes: &[u8]) -> Result<Self> {
        let whole_file = |message: &str| ParseError { place: name.into(), message: message.into() };
        if bytes.len() > FILE_LIMIT {
            return Err(whole_file("a policy file may hold at most 1 MiB"));
        }
        let text = str::from_utf8(bytes)
            .ok()
            .filter(|text| !text.contains('\0'))
            .ok_or_else(|| whole_file("it is not UTF-8 text: save it as UTF-8"))?;
        let parser = Parser::new(name, text.trim_start_matches('\u{feff}'));

        match parser.read::<Header>()?.version {
            Some(version) if *version.get_ref() == VERSION => {}
            Some(version) => {
                let message =
                    format!("this Casemate reads policy version 1, not {}", version.get_ref());
                return Err(parser.error(version.span(), message));
            }
            None => {
                return Err(whole_file("it has no version: put `version = 1` on its first line"));
            }
        }
        let document = parser.read::<Document>()?;
        let limits = parser.limits(document.limits)?;
        let file = Some(name.into());
        let mut policy = Policy { limits, file, ..Policy::default() };
        for (name, entry) in document.credentials {
            let credential = parser.credential(parser.place(name.span()), entry)?;
            policy.credentials.insert(name.into_inner(), credential);
        }
        for name in document.presets {
            policy.include(name.get_ref()).map_err(|message| parser.error(name.span(), message))?;
        }
        parser.egress(document.egress, &mut policy)?;
        for entry in document.quiet {
            policy.quiet.push(parser.quiet(&entry)?);
        }
        for entry in document.shares {
            policy.share(parser.share(&entry)?)?;
        }
        for entry in document.canaries {
            policy.canaries.push(parser.canary(&entry, &policy)?);
        }
        policy.allowance = parser.allowance(&document.ceiling)?;
        policy.monitor = parser.monitor(&document.monitor)?;
        policy.collector = document.collector.map(|entry| parser.collector(entry)).transpose()?;
        policy.capture = parser.capture(&document.evidence)?;
        Ok(policy)
    }

    /// Adds a share, unless its place is taken.
    pub fn share(&mut self, share: Share) -> Result<()> {
        if let Some(message) = share.clash(self.shares.iter()) {
            return Err(ParseError { place: share.source, message });
        }
        self.shares.push(share);
        Ok(())
    }
}

struct Parser<'a> {
    name: &'a str,
    text: &'a str,
    newlines: Vec<usize>,
}

impl<'a> Parser<'a> {
    fn new(name: &'a str, text: &'a str) -> Self {
        Self { name, text, newlines: text.match_indices('\n').map(|(at, _)| at).collect() }
    }

    fn read<T: Deserialize<'a>>(&self) -> Result<T> {
        toml::from_str(self.text).map_err(|error| {
            let span = error.span().unwrap_or_default();
            let before = self.newlines.iter().rfind(|&&end| end < span.start);
            let line = before.map_or(0, |end| end + 1);
            let message = listed_table(&self.text[line..]);
            self.error(span, message.unwrap_or_else(|| with_hint(error.message())))
        })
    }

    fn limits(&self, entry: LimitsEntry) -> Result<Limits> {
        Ok(Limits {
            connections: entry.connections.map(Into::into),
            requests_per_second: entry.requests_per_second.map(Into::into),
            bytes_out: self.size(&entry.bytes_out)?,
        })
    }

    fn size(&self, size: &Option<Spanned<Size>>) -> Result<Option<u64>> {
        let Some(given) = size else { return Ok(None) };
        Ok(Some(match given.get_ref() {
            Size::Bytes(bytes) => *bytes,
            Size::Text(text) => {
                self.value(&Spanned::new(given.span(), text.clone()), self::size)?
            }
        }))
    }

    /// The error of `parse` is the rest of a sentence that starts with the text.
    fn value<T, E: Display>(&self, text: &Text, parse: impl Fn(&str) -> Result<T, E>) -> Result<T> {
        parse(text.get_ref())
            .map_err(|why| self.error(text.span(), format!("{:?} {why}", text.get_ref())))
    }

    fn values<T, E: Display>(
        &self,
        list: &[Text],
        parse: impl Fn(&str) -> Result<T, E>,
    ) -> Result<Vec<T>> {
        list.iter().map(|text| self.value(text, &parse)).collect()
    }

    fn place(&self, span: Range<usize>) -> String {
        format!("{}:{}", self.name, self.newlines.partition_point(|at| *at < span.start) + 1)
    }

    fn error(&self, span: Range<usize>, message: impl Into<String>) -> ParseError {
        ParseError { place: self.place(span), message: message.into() }
    }
}

fn hosts(text: &str) -> Result<HostPattern, String> {
    text.parse().map_err(|error| format!("is not a host: {error}"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::share::Access;

    fn error(text: &str) -> String {
        Policy::parse("p", text.as_bytes()).unwrap_err().to_string()
    }

    #[test]
    fn a_mistake_in_a_rule_is_named_with_its_line() {
        for (line, expected) in [
            ("port = [80]", "p:4: unknown field `port`: did you mean `ports`?"),
            ("Connect-To = ''", "p:4: unknown field `Connect-To`: did you mean `connect_to`?"),
            ("xyz = 1", "p:4: unknown field `xyz`, expected one of `host`"),
            ("mcp = { path = '/', tool = [] }", "p:4: unknown field `tool`: did you mean `tools`?"),
            (
                "mcp = { path = '/', methods = ['tools/*'], tools = ['a'] }",
                "p:4: \"tools/*\" in `methods`",
            ),
            ("mcp = [{ path = '/' }]", "p:4: `mcp` is one table, not a list"),
            ("[[egress.git]]\nrepos = ['/a']", "p:4: `git` is one table, not a list"),
            ("mcp = { path = 'https://a.test/' }", "p:4: \"https://a.test/\" is not a path"),
            ("mcp = { path = '/', tools = ['a b'] }", "p:4: \"a b\" is not a name"),
            ("graphql = { path = '/', allow = ['viewer'] }", "p:4: \"viewer\" is not query"),
            ("git = { repos = ['/a'] }\nprotocol = 'tcp'", "p:2: a \"tcp\" rule sees no"),
            ("deny = ['/x']", "p:4: \"/x\" is not a method and a path"),
            ("allow = ['GET /x?y']", "p:4: \"GET /x?y\" must give each parameter as"),
            ("allow = ['GET x']", "p:4: \"GET x\" has a path that cannot match"),
            ("deny = ['* /x']\nprotocol = 'tcp'", "p:2: a \"tcp\" rule sees no requests"),
            ("credential = 'key'", "p:2: there is no [credentials.key]"),
            ("[limits]\nbytes_out = 'lots'", "p:5: \"lots\" is not a size"),
            ("[credentials.key]\nlifetime = '5'", "p:5: \"5\" is not a time"),
            ("ports = [0]", "p:4: `ports` takes"),
            ("ports = [65536]", "p:4: `ports` takes"),
            ("ports = []", "p:4: `ports` takes"),
            ("protocol = \"udp\"", "p:4: unknown variant `udp`"),
            ("addresses = [\"10.0.0.1/8\"]", "p:4: \"10.0.0.1/8\" could mean"),
            ("addresses = [\"lan\"]", "p:4: \"lan\" is not an address"),
            ("connect_to = \"127.0.0.1\"", "p:4: \"127.0.0.1\" is not an address and port"),
            ("connect_to = \"[::1]:1\"\naddresses = [\"::1\"]", "p:4: with connect_to"),
        ] {
            let error = error(&format!("version = 1\n[[egress]]\nhost = \"a.test\"\n{line}"));
            assert!(error.starts_with(expected), "{error}");
        }
    }

    #[test]
    fn a_mistake_in_a_share_is_named_with_its_line() {
        for (line, expected) in [
            ("access = 'rw'", "p:5: unknown variant `rw`"),
            ("hidden = []", "p:5: unknown field `hidden`"),
            ("hide = ['*.{a,b}']", "p:5: \"*.{a,b}\" has `{`"),
            ("limits.open_handles = 16001", "p:5: `open_handles` is at most"),
            ("[[shares]]\nhost = 'b'\nguest = 'w'", "p:7: \"w\" must be absolute"),
            ("[[shares]]\nhost = 'b'\nguest = '/w/'", "p:5: /w is taken by p:2"),
        ] {
            let error =
                error(&format!("version = 1\n[[shares]]\nhost = 'a'\nguest = '/w'\n{line}"));
            assert!(error.starts_with(expected), "{error}");
        }
    }

    #[test]
    fn the_version_1_shares_still_mean_the_same() {
        let shares =
            Policy::parse("p", include_bytes!("../../fixtures/v1-shares.toml")).unwrap().shares;
        let terms = |Share { access, hide, read_only, protect_git, limits, .. }: &Share| {
            let limits = (limits.bytes_written, limits.files, limits.open_handles);
            (*access, hide.len(), read_only.len(), *protect_git, limits)
        };
        assert_eq!(terms(&shares[0]), (Access::ReadWrite, 1, 2, false, (1 << 30, 10, 20)));
        assert_eq!(terms(&shares[1]), (Access::ReadOnly, 0, 0, true, (1 << 40, 500_000, 16000)));
    }

    /// The parser names the keys that it knows when it meets one that it does not.
    #[test]
    fn the_schema_has_the_keys_that_the_parser_has() {
        use serde_json::Value;
        fn walk(schema: &Value, own: &Value, wrap: &dyn Fn(&str) -> String) -> usize {
            let own = own["$ref"].as_str().map_or(own, |to| schema.pointer(&to[1..]).unwrap());
            if own["items"].is_object() {
                return walk(schema, &own["items"], &|inner| wrap(&format!("[{inner}]")));
            }
            if own["additionalProperties"].is_object() {
                return walk(schema, &own["additionalProperties"], &|inner| {
                    wrap(&format!("{{ k = {inner} }}"))
                });
            }
            let Some(keys) = own["properties"].as_object() else { return 0 };
            let table = wrap("{ 0 = 0 }");
            let error = error(&format!("version = 1\n{}", &table[1..table.len() - 1]));
            let mut known = Vec::from_iter(error.split('`').skip(3).step_by(2));
            let mut listed = Vec::from_iter(keys.keys());
            known.sort_unstable();
            listed.sort();
            assert_eq!(listed, known, "{error}");
            let inner =
                |(key, own)| walk(schema, own, &|inner| wrap(&format!("{{ {key} = {inner} }}")));
            1 + keys.iter().map(inner).sum::<usize>()
        }
        let schema = serde_json::from_str(crate::SCHEMA).unwrap();
        assert_eq!(walk(&schema, &schema, &|inner| inner.into()), 19);
    }

    #[test]
    fn the_version_is_checked_before_the_keys() {
        assert!(error("version = 2\nnovel = 1").contains("version 1, not 2"));
        assert!(error("").contains("no version"));
    }

    #[test]
    fn rules_that_only_order_could_settle_are_refused() {
        let rule = |port| format!("[[egress]]\nhost = \"a.test\"\nconnect_to = \"[::1]:{port}\"\n");
        let error = error(&format!("version = 1\n{}{}", rule(1), rule(2)));
        assert_eq!(error, "p:5: p:2 gives this host and port another connect_to");
    }

    #[test]
    fn a_file_saved_on_windows_means_the_same() {
        let text = "\u{feff}version = 1\r\n\r\n[[egress]]\r\nhost = \"A.Test\"\r\n";
        let policy = Policy::parse("p", text.as_bytes()).unwrap();
        assert_eq!(policy.decide_query(&"a.test".parse().unwrap()), Ok("p:3"));
    }

    #[test]
    fn other_encodings_and_huge_files_are_refused() {
        assert!(Policy::parse("p", b"\xff\xfev\0").unwrap_err().to_string().contains("UTF-8"));
        assert!(error(&"#".repeat(FILE_LIMIT + 1)).contains("at most 1 MiB"));
    }
}
