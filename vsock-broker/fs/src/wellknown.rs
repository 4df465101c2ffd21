//! The files that are known by name: those that the host's programs run unasked, and those that
//! hold secrets.
//!
//! A pattern matches at any depth and in any case. A name in it may have one `*`.

/// What editors, shells, agents and hook managers run on opening a project, or at a commit. A
/// pattern covers all that is beneath it.
#[rustfmt::skip]
const AUTORUN: [(&str, &[&str]); 19] = [
    ("VS Code", &[".vscode/tasks.json", ".vscode/settings.json", ".vscode/mcp.json", "*.code-workspace"]),
    ("Dev Containers", &[".devcontainer.json", ".devcontainer/devcontainer.json", ".devcontainer/*/devcontainer.json"]),
    ("a JetBrains IDE", &[".idea/workspace.xml", ".idea/startup.xml", ".idea/watchertasks.xml"]),
    ("Zed", &[".zed/settings.json", ".zed/tasks.json"]),
    ("Vim", &[".exrc", ".nvimrc", ".nvim.lua", ".lazy.lua", ".lvimrc"]),
    ("Emacs", &[".dir-locals*.el"]),
    ("Helix", &[".helix/config.toml", ".helix/languages.toml"]),
    ("direnv", &[".envrc"]),
    ("mise", &["mise.toml", "mise.*.toml", ".mise*.toml", ".mise/config.toml", ".config/mise.toml", ".config/mise/config.toml"]),
    ("Claude Code", &[".claude/settings*.json", ".claude/hooks", ".mcp.json"]),
    ("Codex", &[".codex/config.toml", ".codex/hooks.json"]),
    ("Gemini CLI", &[".gemini/settings.json"]),
    ("Cursor", &[".cursor/mcp.json", ".cursor/hooks.json", ".cursor/hooks"]),
    ("OpenCode", &["opencode.json", "opencode.jsonc", ".opencode/plugin*"]),
    ("Aider", &[".aider.conf.yml"]),
    ("an editor's agent", &[".github/hooks", ".windsurf/hooks.json", ".kiro/hooks", ".kiro/settings/mcp.json", ".roo/mcp.json"]),
    ("git", &[".husky", ".huskyrc*", ".githooks", ".pre-commit-config.yaml", ".simple-git-hooks*",
              "lefthook*.yml", "lefthook*.yaml", "lefthook*.toml", ".lefthook*", ".lintstagedrc*", "lint-staged.config.*"]),
    ("Mercurial", &[".hg/hgrc", ".sl/config"]),
    ("Jujutsu", &[".jj/repo/config.toml"]),
];

/// Those of [`AUTORUN`] that each machine makes for itself, and so the guest has its own copy of.
const LOCAL: [&str; 2] = [".husky/_/*", ".claude/settings.local.json"];

/// Each with what it must hold to be a secret, if its name does not settle that.
#[rustfmt::skip]
const SECRETS: [(&[&str], &[&str]); 5] = [
    (&[], &[
        "*.env", ".env.*", ".env-*", ".env_*", ".env~", "#.env#", ".envrc", ".envrc.local", ".envrc~",
        ".dev.vars", ".netrc", ".git-credentials", ".pypirc", ".pgpass",
        ".vault-token", "id_rsa", "id_dsa", "id_ecdsa", "id_ed25519", "*.p12", "*.pfx", "*.jks",
        "master.key", "*.tfstate", "*.tfstate.backup", "*.tfvars", "kubeconfig", "credentials.json",
        ".credentials.json", "client_secret*.json", "secrets.toml", ".aws/credentials", ".kube/config",
        ".docker/config.json", ".cargo/credentials*", ".codex/auth.json", "gh/hosts.yml",
        "huggingface/token", ".kaggle/kaggle.json",
    ]),
    (&["PRIVATE KEY"], &["*.pem", "*.key", ".ssh/*", "service-account*.json", "service_account*.json"]),
    (&["_auth", "_password"], &[".npmrc"]),
    (&["_KEY\"", "TOKEN\"", "SECRET\"", "PASSWORD\"", "\"Authorization\""], &[".claude/settings.local.json", ".mcp.json", "mcp.json"]),
    (&["npmAuth"], &[".yarnrc.yml"]),
];

/// Words by which a file's name says that it shows only the form of a secret.
const EXAMPLES: [&str; 4] = ["example", "sample", "template", "dist"];

/// Where other people's packages are unpacked. Nobody opens those as a project.
const DEPENDENCIES: [&str; 4] = ["node_modules", "site-packages", "dist-packages", "__pycache__"];

/// What the table of files that run unasked says of a path.
#[derive(Clone, Copy)]
pub enum Listed {
    /// This program runs it.
    RunBy(&'static str),
    /// The same, and each machine has its own.
    Local,
    /// This program runs something beneath it.
    Above(&'static str),
}

/// Takes a name with its case folded.
pub fn is_dependency_directory(name: &str) -> bool {
    DEPENDENCIES.contains(&name)
}

/// Takes the names of a path, with their case folded.
pub fn autorun(names: &[&str]) -> Option<Listed> {
    if LOCAL.iter().any(|pattern| ends_with(names, pattern)) {
        return Some(Listed::Local);
    }
    let mut above = None;
    for (runner, patterns) in AUTORUN {
        for pattern in patterns {
            let first = pattern.as_bytes()[0];
            let may_start =
                |at: &usize| first == b'*' || names[*at].as_bytes().first() == Some(&first);
            for at in (0..names.len()).filter(may_start) {
                let mut parts = pattern.split('/');
                if !names[at..].iter().zip(&mut parts).all(|(name, part)| matches(part, name)) {
                    continue;
                }
                match parts.next() {
                    None => return Some(Listed::RunBy(runner)),
                    Some(_) => above = Some(Listed::Above(runner)),
                }
            }
        }
    }
    above
}

/// Whether a regular file is a well-known secret. Takes the names of its path, with their case
/// folded, and a way to read its start. One that cannot be read is taken for a secret.
pub fn is_secret(names: &[&str], read: impl FnOnce() -> Option<Vec<u8>>) -> bool {
    let is_listed = |patterns: &[&str]| patterns.iter().any(|pattern| ends_with(names, pattern));
    let Some((marks, _)) = SECRETS.iter().find(|(_, patterns)| is_listed(patterns)) else {
        return false;
    };
    let mut words = names.last().into_iter().flat_map(|name| name.split(['.', '-', '_']));
    let holds = |text: Vec<u8>| {
        let text = String::from_utf8_lossy(&text);
        marks.iter().any(|mark| text.contains(mark))
    };
    !words.any(|word| EXAMPLES.contains(&word)) && (marks.is_empty() || read().is_none_or(holds))
}

fn ends_with(names: &[&str], pattern: &str) -> bool {
    let mut names = names.iter().rev();
    pattern.rsplit('/').all(|part| names.next().is_some_and(|name| matches(part, name)))
}

fn matches(part: &str, name: &str) -> bool {
    match part.split_once('*') {
        Some((start, end)) => name.strip_prefix(start).is_some_and(|rest| rest.ends_with(end)),
        None => part == name,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_pattern_is_in_lower_case() {
        let autorun = AUTORUN.iter().flat_map(|own| own.1);
        for pattern in autorun.chain(&LOCAL).chain(SECRETS.iter().flat_map(|own| own.1)) {
            assert!(**pattern == pattern.to_lowercase(), "{pattern}");
        }
    }

    #[test]
    fn a_secret_is_told_by_its_name_and_where_need_be_by_its_content() {
        let is = |path: &str, content: &str| {
            is_secret(&Vec::from_iter(path.split('/')), || Some(content.into()))
        };
        assert!(is("a/.env", "") && is(".env.local", "") && is("u/.aws/credentials", ""));
        assert!(
            is("tls.pem", "-----BEGIN EC PRIVATE KEY-----") && is(".npmrc", "//r/:_authToken=a")
        );
        assert!(!is(".env.example", "") && !is("credentials", "") && !is("env", ""));
        assert!(!is("ca.pem", "-----BEGIN CERTIFICATE-----") && !is(".npmrc", "fund=false"));
    }
}
