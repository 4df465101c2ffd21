//! A rule's tables `mcp`, `jsonrpc`, `graphql`, `git` and `model`, and the patterns that they stand for.

use serde::Deserialize;
use toml::Spanned;

use super::{Parser, Result, Text, spelling};
use crate::body::{
    ActionPattern, BodyRule, CALL, EMPTY, FEATURES, OPERATIONS, PROBE, PROMPT, PUSH, REPLY,
    TOOL_CALL, USE,
};
use crate::pattern::RequestPattern;
use crate::rule::Rule;
use crate::wildcard::Strictness;

/// What a client of MCP sends to keep a session going.
const SESSION: [&str; 6] = [
    "call initialize",
    "call server/discover",
    "call ping",
    "call notifications/*",
    "call tools/list",
    REPLY,
];
/// Servers take these from the URL too, and may then prefer them to the body.
const GRAPHQL_PARAMETERS: [&str; 4] = ["query", "extensions", "documentId", "doc_id"];
const RPC_PARAMETERS: [&str; 2] = ["method", "params"];

/// The most bytes of `push` in a file, counted for each of `repos`, as each gets a copy.
pub(super) const PUSH_LIMIT: usize = 1 << 20;

#[derive(Deserialize)]
#[serde(
    deny_unknown_fields,
    expecting = "a table such as { path = \"/mcp\", tools = [\"search\"] }"
)]
pub(super) struct RpcEntry {
    path: Text,
    #[serde(default)]
    methods: Vec<Text>,
    #[serde(default)]
    tools: Vec<Text>,
    #[serde(default)]
    deny_methods: Vec<Text>,
    #[serde(default)]
    deny_tools: Vec<Text>,
}

#[derive(Deserialize)]
#[serde(
    deny_unknown_fields,
    expecting = "a table such as { path = \"/graphql\", allow = [\"query\"] }"
)]
pub(super) struct GraphqlEntry {
    path: Text,
    #[serde(default)]
    allow: Vec<Text>,
    #[serde(default)]
    deny: Vec<Text>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table such as { repos = [\"/acme/site\"] }")]
pub(super) struct GitEntry {
    repos: Vec<Text>,
    #[serde(default)]
    push: Vec<Text>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table such as { paths = [\"/v1/messages\"] }")]
pub(super) struct ModelEntry {
    paths: Vec<Text>,
    #[serde(default)]
    allow: Vec<Text>,
}

impl GitEntry {
    /// What it counts towards [`PUSH_LIMIT`].
    pub(super) fn size(&self) -> usize {
        let branch = |name: &Text| "push refs/heads/".len() + name.get_ref().len();
        self.repos.len() * self.push.iter().map(branch).sum::<usize>()
    }
}

impl Parser<'_> {
    pub(super) fn rpc(&self, rule: &mut Rule, entry: &RpcEntry, is_mcp: bool) -> Result<()> {
        let any_tool = format!("{CALL} {TOOL_CALL}");
        let calls = |methods, tools| {
            let tools = self.values(tools, |tool| word(&any_tool, tool))?;
            Ok([self.values(methods, |method| word(CALL, method))?, tools].concat())
        };
        let mut allow = calls(&entry.methods, &entry.tools)?;
        let mut methods = entry.methods.iter().zip(&allow).filter(|_| !entry.tools.is_empty());
        if let Some((text, _)) = methods.find(|(_, own)| own.matches(&any_tool, Strictness::Strict))
        {
            let name = text.get_ref();
            let message = format!(
                "{name:?} in `methods` allows every tool, whatever `tools` says: remove one"
            );
            return Err(self.error(text.span(), message));
        }
        let deny = calls(&entry.deny_methods, &entry.deny_tools)?;
        allow.extend(fixed(if is_mcp { &SESSION } else { &[] }));
        rule.inside.push(BodyRule { request: self.guarded("POST", &entry.path, "")?, allow, deny });
        // The server's own stream, and the end of a session.
        for method in ["GET", "DELETE"].into_iter().filter(|_| is_mcp) {
            let request = self.guarded(method, &entry.path, "")?;
            rule.inside.push(BodyRule { request, allow: fixed(&[EMPTY]), deny: Vec::new() });
        }
        self.deny_parameters(rule, &entry.path, &RPC_PARAMETERS)
    }

    pub(super) fn graphql(&self, rule: &mut Rule, entry: &GraphqlEntry) -> Result<()> {
        let field = |text: &str| {
            let (operation, field) = text.split_once(' ').unwrap_or((text, "*"));
            let operation = operation.to_ascii_lowercase();
            let field = field.trim();
            let is_field = field.chars().all(|c| c.is_ascii_alphanumeric() || "_*".contains(c));
            if !OPERATIONS.contains(&operation.as_str()) || !is_field {
                return Err(
                    "is not query, mutation or subscription, with a root field or none".into()
                );
            }
            word(&operation, field)
        };
        let allow = self.values(&entry.allow, field)?;
        let deny = self.values(&entry.deny, field)?;
        rule.inside.push(BodyRule { request: self.guarded("POST", &entry.path, "")?, allow, deny });
        self.deny_parameters(rule, &entry.path, &GRAPHQL_PARAMETERS)
    }

    /// The four requests of gitprotocol-http(5). Only that of a push has to be read.
    pub(super) fn git(&self, rule: &mut Rule, entry: &GitEntry) -> Result<()> {
        let reference = |name: &str| {
            let directory = if name.starts_with("refs/") { "" } else { "refs/heads/" };
            word(PUSH, &format!("{directory}{name}"))
        };
        let mut allow = self.values(&entry.push, reference)?;
        let mut unread =
            vec![("GET", "/info/refs?service=git-upload-pack"), ("POST", "/git-upload-pack")];
        if !allow.is_empty() {
            allow.extend(fixed(&[PROBE]));
            unread.push(("GET", "/info/refs?service=git-receive-pack"));
        }
        for repo in &entry.repos {
            let path = repo.get_ref().trim_end_matches('/');
            let path = path.strip_suffix(".git").unwrap_or(path);
            // Servers take a repository's name with `.git` or without.
            let suffixes: &[_] =
                if path.ends_with('*') || path.is_empty() { &[""] } else { &["", ".git"] };
            for suffix in suffixes {
                let repo = Spanned::new(repo.span(), format!("{path}{suffix}"));
                let request = self.guarded("POST", &repo, "/git-receive-pack")?;
                rule.inside.push(BodyRule { request, allow: allow.clone(), deny: Vec::new() });
                for (method, rest) in &unread {
                    let pattern = |repo: &str| spelling::pattern(&format!("{method} {repo}{rest}"));
                    rule.allow.get_or_insert_default().push(self.value(&repo, pattern)?);
                }
            }
        }
        Ok(())
    }

    pub(super) fn model(&self, rule: &mut Rule, entry: &ModelEntry) -> Result<()> {
        let features = self.values(&entry.allow, feature)?;
        let mut allow = fixed(&[PROMPT, EMPTY]);
        for feature in features {
            allow.extend((!allow.contains(&feature)).then_some(feature));
        }
        for path in &entry.paths {
            let request = self.guarded("POST", path, "")?;
            rule.inside.push(BodyRule { request, allow: allow.clone(), deny: Vec::new() });
        }
        Ok(())
    }

    /// It must match loosely whatever it matches strictly, and `a.*` would not match `a.` loosely.
    fn guarded(&self, method: &str, path: &Text, rest: &str) -> Result<RequestPattern> {
        self.value(path, |path| {
            let is_odd = |segment: &str| segment.trim_end_matches('.').ends_with(".*");
            let path = format!("{path}{rest}");
            if !path.starts_with('/')
                || path.contains(['?', '%', ' '])
                || path.split('/').any(is_odd)
            {
                return Err("is not a path such as /api/*/rpc, without ?, % or a last .*".into());
            }
            spelling::pattern(&format!("{method} {path}"))
        })
    }

    fn deny_parameters(&self, rule: &mut Rule, path: &Text, names: &[&str]) -> Result<()> {
        for name in names {
            rule.deny
                .push(self.value(path, |path| spelling::pattern(&format!("* {path}?{name}=*")))?);
        }
        Ok(())
    }
}

pub(super) fn feature(name: &str) -> Result<ActionPattern, String> {
    if !FEATURES.contains(&name) {
        return Err(format!("is none of {}", FEATURES.join(", ")));
    }
    word(USE, name)
}

fn word(start: &str, name: &str) -> Result<ActionPattern, String> {
    if name.contains(' ') {
        return Err("is not a name: it has a space".into());
    }
    if name.contains(['{', '}', '|']) {
        return Err("is not a name: write * for any text, and list the alternatives".into());
    }
    format!("{start} {name}").parse()
}

fn fixed(acts: &[&str]) -> Vec<ActionPattern> {
    acts.iter().flat_map(|act| act.parse()).collect()
}
