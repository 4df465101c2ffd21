//! The built-in policies, which are ordinary policy files.

macro_rules! presets {
    ($($name:literal),*) => { &[$(($name, include_str!(concat!("../presets/", $name, ".toml")))),*] };
}

/// Each one's name and text.
pub const PRESETS: &[(&str, &str)] =
    presets!["anthropic", "crates", "debian", "github", "huggingface", "npm", "openai", "pypi"];

/// The preset of this name. The error lists those that there are.
pub fn preset(name: &str) -> Result<(&'static str, &'static str), String> {
    let wanted = name.to_ascii_lowercase().replace(['-', '.', '_'], "");
    let wanted = if wanted == "cratesio" { "crates" } else { &wanted };
    PRESETS.iter().copied().find(|(own, _)| *own == wanted).ok_or_else(|| {
        let names: Vec<_> = PRESETS.iter().map(|(name, _)| *name).collect();
        format!("there is no preset {name:?}. There are: {}", names.join(", "))
    })
}

#[cfg(test)]
mod tests {
    use crate::{Policy, Request, Source};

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
            let (mut policy, host) = (Policy::default(), &host.parse().unwrap());
            policy.allow(&format!("preset:{name}")).unwrap();
            let allowed = [job, write].map(|request| {
                let (method, target) = request.split_once(' ').unwrap();
                policy
                    .decide_request(Request { host, port: 443, method, target, content: None })
                    .is_ok()
            });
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
