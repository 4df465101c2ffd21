//! The built-in policies, which are ordinary policy files.

use super::body::feature;
use crate::Policy;

macro_rules! presets {
    ($($name:literal),*) => { &[$(($name, include_str!(concat!("../../presets/", $name, ".toml")))),*] };
}

/// Each one's name and text.
pub const PRESETS: &[(&str, &str)] =
    presets!["anthropic", "crates", "debian", "github", "huggingface", "npm", "openai", "pypi"];

/// A name that no preset has.
#[derive(Debug, thiserror::Error)]
#[error("there is no preset {0:?}. There are: {names}", names = Vec::from_iter(PRESETS.iter().map(|preset| preset.0)).join(", "))]
pub struct UnknownPreset(String);

/// The preset of this name.
pub fn preset(name: &str) -> Result<(&'static str, &'static str), UnknownPreset> {
    let wanted = name.to_ascii_lowercase().replace(['-', '.', '_'], "");
    let wanted = if wanted == "cratesio" { "crates" } else { &wanted };
    let found = PRESETS.iter().find(|(own, _)| *own == wanted);
    found.copied().ok_or_else(|| UnknownPreset(name.into()))
}

impl Policy {
    /// Adds `NAME[+FEATURE...]`.
    pub(super) fn include(&mut self, name: &str) -> Result<(), String> {
        let mut words = name.split('+');
        let (name, text) =
            preset(words.next().unwrap_or_default()).map_err(|error| error.to_string())?;
        let other = Self::parse(&format!("preset:{name}"), text.as_bytes());
        let mut other = other.map_err(|error| error.to_string())?;
        for word in words {
            let tables = other.egress.iter_mut().flat_map(|rule| &mut rule.inside);
            let mut tables = tables.filter(|own| own.is_for_model()).peekable();
            tables.peek().ok_or_else(|| format!("the preset {name} has no features to add"))?;
            let feature = feature(word).map_err(|why| format!("{word:?} {why}"))?;
            for table in tables.filter(|own| !own.allow.contains(&feature)) {
                table.allow.push(feature.clone());
            }
        }
        self.egress.append(&mut other.egress);
        self.quiet.extend(other.quiet);
        for (name, credential) in other.credentials {
            self.credentials.entry(name).or_default().complete(credential);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use crate::tests::{decide, parse};
    use crate::{Policy, Source};

    fn allows(name: &str, host: &str, request: &str) -> bool {
        let mut policy = Policy::default();
        policy.allow(&format!("preset:{name}")).unwrap();
        decide(&policy, &format!("{host} {request}"), "prompt").is_ok()
    }

    #[test]
    fn no_preset_reads_a_route_that_gives_secrets() {
        let check = |name, host, start: &str, open: &str, closed: &str| {
            for (paths, expected) in [(open, true), (closed, false)] {
                for path in paths.split_whitespace() {
                    let is_allowed = allows(name, host, &format!("GET {start}{path}"));
                    assert_eq!(is_allowed, expected, "{path}");
                }
            }
        };
        for start in ["/repos/a/b", "/repositories/1"] {
            check(
                "github",
                "api.github.com",
                start,
                "?x=1 /contents/hooks/a.js /pulls/1/files /actions/runs/1/logs /tarball/main",
                "/secret-scanning/alerts /actions/variables /actions/organization-variables \
                 /agents/variables /environments/e/variables /hooks/1/config /hooks/1/deliveries \
                 /actions/runners/downloads /security-advisories /deployments /keys",
            );
        }
        check(
            "huggingface",
            "huggingface.co",
            "/api",
            "/models/a/b /datasets/a/b/tree/main/jwt /models/a/b/xet-read-token/main",
            "/models/a/b/jwt /datasets/a/b/jwt?write=true /models/gpt2/jwt /spaces/a/resolve/jwt \
             /models/a/b/JWT/ /models/a/b/user-access-request/pending /spaces/a/b/secrets",
        );
        let account = "/-/npm/v1/tokens /-/npm/v1/hooks /-/npm/v1/user /-/v1/done?id=1";
        check("npm", "registry.npmjs.org", "", "/jwt /a/-/a-1.tgz /-/npm/v1/keys", account);
    }

    #[test]
    fn a_flag_that_is_nearly_a_preset_says_how_to_write_it() {
        for (flag, advice) in [
            ("pypi", "write preset:pypi. For a host of that name, write pypi:443"),
            ("OpenAI+url", "write preset:OpenAI+url"),
            ("preset:pypi+url", "has no features"),
            ("preset:openai+search", "is none of web_search,"),
        ] {
            let error = Policy::default().allow(flag).unwrap_err().to_string();
            assert!(error.contains(advice), "{error}");
        }
        for flag in ["pypi:443", "crates.io", "registry"] {
            Policy::default().allow(flag).unwrap();
        }
    }

    #[test]
    fn each_preset_allows_its_job_and_refuses_a_write() {
        for (name, host, job, write) in [
            ("anthropic", "api.anthropic.com", "POST /v1/messages", "POST /v1/files"),
            ("crates.io", "index.crates.io", "GET /se/rd/serde", "PUT /api/v1/crates/new"),
            ("debian", "deb.debian.org", "GET /debian/pool/main/g/g++_1%3a2.deb", "PUT /debian/x"),
            (
                "github",
                "github.com",
                "POST /a/b.git/git-upload-pack",
                "POST /a/b.git/git-receive-pack",
            ),
            (
                "huggingface",
                "huggingface.co",
                "HEAD /a/b/resolve/main/c",
                "GET /api/models/a/b/xet-write-token/main",
            ),
            ("npm", "registry.npmjs.org", "GET /@a%2fb", "PUT /@a%2fb"),
            ("openai", "api.openai.com", "POST /v1/responses", "POST /v1/files"),
            ("pypi", "pypi.org", "GET /simple/six/", "POST /legacy/"),
        ] {
            let allowed = [job, write].map(|request| allows(name, host, request));
            assert_eq!(allowed, [true, false], "{name}");
        }
    }

    #[test]
    fn one_line_or_one_flag_binds_a_key_and_nothing_else_does() {
        let bound = |policy: &Policy| policy.credentials["openai"].from.clone();
        let mut policy = parse("presets = ['openai']").unwrap();
        assert_eq!(bound(&policy), None);
        policy.bind("openai").unwrap();
        assert_eq!(bound(&policy), Some(Source::Env("OPENAI_API_KEY".into())));
        assert!(!policy.bind("openai=sk-secret").unwrap_err().to_string().contains("sk-secret"));

        let mut policy = parse("credentials.openai.from.file = 'key'").unwrap();
        policy.allow("preset:openai").unwrap();
        assert_eq!(bound(&policy), Some(Source::File("key".into())));
        assert_eq!(policy.credentials["openai"].guest_env, ["OPENAI_API_KEY", "CODEX_API_KEY"]);
    }
}
