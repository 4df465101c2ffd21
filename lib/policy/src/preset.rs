//! The built-in policies, which are ordinary policy files.

macro_rules! presets {
    ($($name:literal),*) => { &[$(($name, include_str!(concat!("../presets/", $name, ".toml")))),*] };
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
    PRESETS
        .iter()
        .copied()
        .find(|(own, _)| *own == wanted)
        .ok_or_else(|| UnknownPreset(name.into()))
}

#[cfg(test)]
mod tests {
    use crate::{Content, Policy, Request, Source, compare};

    fn with(presets: &[&str]) -> Policy {
        let mut policy = Policy::default();
        presets.iter().for_each(|name| policy.allow(&format!("preset:{name}")).unwrap());
        policy
    }

    fn allows(name: &str, host: &str, request: &str) -> bool {
        let host = &host.parse().unwrap();
        let (method, target) = request.split_once(' ').unwrap();
        let content = Some(&Content::from_acts(vec!["prompt".into()]));
        with(&[name]).decide_request(Request { host, port: 443, method, target, content }).is_ok()
    }

    #[test]
    fn no_preset_reads_a_route_that_gives_secrets() {
        let check = |name, host, start: &str, open: &str, closed: &str| {
            for (paths, expected) in [(open, true), (closed, false)] {
                for path in paths.split_whitespace() {
                    assert_eq!(
                        allows(name, host, &format!("GET {start}{path}")),
                        expected,
                        "{path}"
                    );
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
    fn the_presets_are_proved_to_lie_within_themselves_and_a_feature_is_wider() {
        let names = Vec::from_iter(super::PRESETS.iter().map(|(name, _)| *name));
        let diff =
            |old: &[&str], new: &[&str]| compare(&with(old), &with(new), &|_, path| path.into());
        assert!(diff(&names, &names).is_no_wider());
        for feature in crate::body::FEATURES {
            let wider = format!("openai+{feature}");
            assert!(diff(&[&wider], &["openai"]).is_no_wider());
            let found = diff(&["openai"], &[&wider]);
            assert!(found.undecided.is_empty() && found.widenings[0].before.contains(feature));
        }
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
        let bound = |policy: &Policy| policy.credentials()["openai"].from.clone();
        let mut policy = Policy::parse("p", b"version = 1\npresets = ['openai']").unwrap();
        assert_eq!(bound(&policy), None);
        policy.bind("openai").unwrap();
        assert_eq!(bound(&policy), Some(Source::Env("OPENAI_API_KEY".into())));
        assert!(!policy.bind("openai=sk-secret").unwrap_err().to_string().contains("sk-secret"));

        let mut policy =
            Policy::parse("p", b"version = 1\ncredentials.openai.from.file = 'key'").unwrap();
        policy.allow("preset:openai").unwrap();
        assert_eq!(bound(&policy), Some(Source::File("key".into())));
        assert_eq!(policy.credentials()["openai"].guest_env, ["OPENAI_API_KEY", "CODEX_API_KEY"]);
    }
}
