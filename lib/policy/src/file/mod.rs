//! The policy file: TOML, version 1.

mod allowance;
mod body;
mod egress;
mod hint;
mod oversight;
mod shares;
mod spelling;

use std::collections::BTreeMap;
use std::num::{NonZeroU16, NonZeroU32};
use std::ops::Range;

use serde::Deserialize;
use toml::Spanned;

use self::hint::{listed_table, with_hint};
use crate::host::Pattern;
use crate::{Credential, Limits, Policy, credential};

/// The largest policy file, in bytes.
pub const FILE_LIMIT: usize = 1 << 20;
const VERSION: i64 = 1;

/// What is wrong with a policy, and where.
#[derive(Debug, thiserror::Error)]
#[error("{place}: {message}")]
pub struct ParseError {
    pub(crate) place: String,
    pub(crate) message: String,
}

/// Read first, so that a later version is named as such and not by its unknown keys.
#[derive(Deserialize)]
struct Header {
    version: Option<Spanned<i64>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Document {
    #[serde(rename = "version")]
    _version: i64,
    #[serde(default)]
    egress: Vec<Spanned<egress::RuleEntry>>,
    #[serde(default)]
    presets: Vec<Spanned<String>>,
    #[serde(default)]
    quiet: Vec<Spanned<egress::QuietEntry>>,
    #[serde(default)]
    credentials: BTreeMap<Spanned<String>, CredentialEntry>,
    #[serde(default)]
    limits: LimitsEntry,
    #[serde(default)]
    ceiling: allowance::CeilingEntry,
    #[serde(default)]
    shares: Vec<Spanned<shares::ShareEntry>>,
    #[serde(default)]
    canaries: Vec<Spanned<oversight::CanaryEntry>>,
    #[serde(default)]
    monitor: oversight::MonitorEntry,
    collector: Option<oversight::CollectorEntry>,
    #[serde(default)]
    evidence: oversight::EvidenceEntry,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [credentials.NAME] table")]
struct CredentialEntry {
    from: Option<credential::Source>,
    guest_env: Option<Spanned<credential::Names>>,
    lifetime: Option<Spanned<String>>,
    headers: Option<Spanned<credential::Names>>,
    #[serde(default)]
    basic_user: bool,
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

pub(crate) fn parse(name: &str, bytes: &[u8]) -> Result<Policy, ParseError> {
    let whole_file = |message: &str| ParseError { place: name.into(), message: message.into() };
    if bytes.len() > FILE_LIMIT {
        return Err(whole_file("a policy file may hold at most 1 MiB"));
    }
    let text = str::from_utf8(bytes)
        .ok()
        .filter(|text| !text.contains('\0'))
        .ok_or_else(|| whole_file("it is not UTF-8 text: save it as UTF-8"))?;
    let source = Source::new(name, text.trim_start_matches('\u{feff}'));

    match source.read::<Header>()?.version {
        Some(version) if *version.get_ref() == VERSION => {}
        Some(version) => {
            let message =
                format!("this Casemate reads policy version 1, not {}", version.get_ref());
            return Err(source.error(version.span(), message));
        }
        None => return Err(whole_file("it has no version: put `version = 1` on its first line")),
    }
    let document = source.read::<Document>()?;
    let limits = source.limits(document.limits)?;
    let file = Some(name.into());
    let mut policy = Policy { limits, file, ..Policy::default() };
    for (name, entry) in document.credentials {
        let credential = source.credential(source.place(name.span()), entry)?;
        policy.credentials.insert(name.into_inner(), credential);
    }
    for name in document.presets {
        policy.include(name.get_ref()).map_err(|message| source.error(name.span(), message))?;
    }
    source.egress(document.egress, &mut policy)?;
    for entry in document.quiet {
        policy.quiet.push(source.quiet(&entry)?);
    }
    for entry in document.shares {
        policy.share(source.share(&entry)?)?;
    }
    for entry in document.canaries {
        policy.canaries.push(source.canary(&entry, &policy)?);
    }
    policy.allowance = source.allowance(&document.ceiling)?;
    policy.monitor = source.monitor(&document.monitor)?;
    policy.collector = document.collector.map(|entry| source.collector(entry)).transpose()?;
    policy.capture = source.capture(&document.evidence)?;
    Ok(policy)
}

struct Source<'a> {
    name: &'a str,
    text: &'a str,
    newlines: Vec<usize>,
}

impl<'a> Source<'a> {
    fn new(name: &'a str, text: &'a str) -> Self {
        Self { name, text, newlines: text.match_indices('\n').map(|(at, _)| at).collect() }
    }

    fn read<T: Deserialize<'a>>(&self) -> Result<T, ParseError> {
        toml::from_str(self.text).map_err(|error| {
            let span = error.span().unwrap_or_default();
            let mut ends = self.newlines.iter().rev();
            let line = ends.find(|&&end| end < span.start).map_or(0, |end| end + 1);
            let message = listed_table(&self.text[line..]);
            self.error(span, message.unwrap_or_else(|| with_hint(error.message())))
        })
    }

    fn credential(&self, source: String, entry: CredentialEntry) -> Result<Credential, ParseError> {
        let names = |key, names: Spanned<credential::Names>, check: fn(&str) -> _| {
            let span = names.span();
            let names = names.into_inner().list();
            let names: Result<Vec<_>, String> = names.iter().map(|own| check(own)).collect();
            names.map_err(|why| self.error(span, format!("`{key}` {why}")))
        };
        let variables = |own| names("guest_env", own, credential::variable);
        let headers = |own| names("headers", own, credential::header);
        let time =
            |text: &str| humantime::parse_duration(text).or(Err("is not a time such as \"50m\""));
        Ok(Credential {
            source,
            from: entry.from,
            headers: entry.headers.map(headers).transpose()?,
            basic_user: entry.basic_user,
            guest_env: entry.guest_env.map(variables).transpose()?.unwrap_or_default(),
            lifetime: entry.lifetime.map(|text| self.value(&text, time)).transpose()?,
        })
    }

    fn limits(&self, entry: LimitsEntry) -> Result<Limits, ParseError> {
        Ok(Limits {
            connections: entry.connections.map(Into::into),
            requests_per_second: entry.requests_per_second.map(Into::into),
            bytes_out: entry.bytes_out.map(|size| self.size(&size)).transpose()?,
        })
    }

    fn size(&self, size: &Spanned<Size>) -> Result<u64, ParseError> {
        match size.get_ref() {
            Size::Bytes(bytes) => Ok(*bytes),
            Size::Text(text) => {
                self.value(&Spanned::new(size.span(), text.clone()), credential::size)
            }
        }
    }

    fn value<T, E: std::fmt::Display>(
        &self,
        text: &Spanned<String>,
        parse: impl Fn(&str) -> Result<T, E>,
    ) -> Result<T, ParseError> {
        parse(text.get_ref())
            .map_err(|why| self.error(text.span(), format!("{:?} {why}", text.get_ref())))
    }

    fn place(&self, span: Range<usize>) -> String {
        format!("{}:{}", self.name, self.newlines.partition_point(|at| *at < span.start) + 1)
    }

    fn error(&self, span: Range<usize>, message: String) -> ParseError {
        ParseError { place: self.place(span), message }
    }
}

fn hosts(text: &str) -> Result<Pattern, String> {
    text.parse().map_err(|error| format!("is not a host: {error}"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::share::{Access, Share};

    fn error(text: &str) -> String {
        parse("p.toml", text.as_bytes()).unwrap_err().to_string()
    }

    #[test]
    fn a_mistake_in_a_rule_is_named_with_its_line() {
        for (line, expected) in [
            ("port = [80]", "p.toml:4: unknown field `port`: did you mean `ports`?"),
            ("Connect-To = ''", "p.toml:4: unknown field `Connect-To`: did you mean `connect_to`?"),
            ("xyz = 1", "p.toml:4: unknown field `xyz`, expected one of `host`"),
            (
                "mcp = { path = '/', tool = [] }",
                "p.toml:4: unknown field `tool`: did you mean `tools`?",
            ),
            (
                "mcp = { path = '/', methods = ['tools/*'], tools = ['a'] }",
                "p.toml:4: \"tools/*\" in `methods`",
            ),
            ("mcp = [{ path = '/' }]", "p.toml:4: `mcp` is one table, not a list"),
            ("[[egress.git]]\nrepos = ['/a']", "p.toml:4: `git` is one table, not a list"),
            ("mcp = { path = 'https://a.test/' }", "p.toml:4: \"https://a.test/\" is not a path"),
            ("mcp = { path = '/', tools = ['a b'] }", "p.toml:4: \"a b\" is not a name"),
            ("graphql = { path = '/', allow = ['viewer'] }", "p.toml:4: \"viewer\" is not query"),
            ("git = { repos = ['/a'] }\nprotocol = 'tcp'", "p.toml:2: a \"tcp\" rule sees no"),
            ("deny = ['/x']", "p.toml:4: \"/x\" is not a method and a path"),
            ("allow = ['GET /x?y']", "p.toml:4: \"GET /x?y\" must give each parameter as"),
            ("allow = ['GET x']", "p.toml:4: \"GET x\" has a path that cannot match"),
            ("deny = ['* /x']\nprotocol = 'tcp'", "p.toml:2: a \"tcp\" rule sees no requests"),
            ("credential = 'key'", "p.toml:2: there is no [credentials.key]"),
            ("[limits]\nbytes_out = 'lots'", "p.toml:5: \"lots\" is not a size"),
            ("[credentials.key]\nlifetime = '5'", "p.toml:5: \"5\" is not a time"),
            ("ports = [0]", "p.toml:4: `ports` takes"),
            ("ports = [65536]", "p.toml:4: `ports` takes"),
            ("ports = []", "p.toml:4: `ports` takes"),
            ("protocol = \"udp\"", "p.toml:4: unknown variant `udp`"),
            ("addresses = [\"10.0.0.1/8\"]", "p.toml:4: \"10.0.0.1/8\" could mean"),
            ("addresses = [\"lan\"]", "p.toml:4: \"lan\" is not an address"),
            ("connect_to = \"127.0.0.1\"", "p.toml:4: \"127.0.0.1\" is not an address and port"),
            ("connect_to = \"[::1]:1\"\naddresses = [\"::1\"]", "p.toml:4: with connect_to"),
        ] {
            let error = error(&format!("version = 1\n[[egress]]\nhost = \"a.test\"\n{line}"));
            assert!(error.starts_with(expected), "{error}");
        }
    }

    #[test]
    fn a_mistake_in_a_share_is_named_with_its_line() {
        for (line, expected) in [
            ("access = 'rw'", "p.toml:5: unknown variant `rw`"),
            ("hidden = []", "p.toml:5: unknown field `hidden`"),
            ("hide = ['*.{a,b}']", "p.toml:5: \"*.{a,b}\" has `{`"),
            ("limits.open_handles = 16001", "p.toml:5: `open_handles` is at most"),
            ("[[shares]]\nhost = 'b'\nguest = 'w'", "p.toml:7: \"w\" must be absolute"),
            ("[[shares]]\nhost = 'b'\nguest = '/w/'", "p.toml:5: /w is taken by p.toml:2"),
        ] {
            let error =
                error(&format!("version = 1\n[[shares]]\nhost = 'a'\nguest = '/w'\n{line}"));
            assert!(error.starts_with(expected), "{error}");
        }
    }

    #[test]
    fn the_version_1_shares_still_mean_the_same() {
        let shares = parse("p", include_bytes!("../../fixtures/v1-shares.toml")).unwrap().shares;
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
        assert_eq!(error, "p.toml:5: p.toml:2 gives this host and port another connect_to");
    }

    #[test]
    fn a_file_saved_on_windows_means_the_same() {
        let text = "\u{feff}version = 1\r\n\r\n[[egress]]\r\nhost = \"A.Test\"\r\n";
        let policy = parse("p.toml", text.as_bytes()).unwrap();
        assert_eq!(policy.decide_query(&"a.test".parse().unwrap()), Ok("p.toml:3"));
    }

    #[test]
    fn other_encodings_and_huge_files_are_refused() {
        assert!(parse("p", b"\xff\xfev\0").unwrap_err().to_string().contains("UTF-8"));
        assert!(error(&"#".repeat(FILE_LIMIT + 1)).contains("at most 1 MiB"));
    }
}
