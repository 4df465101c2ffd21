//! Things that a sandbox might try, and what the real decision functions grant to each.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use casemate_policy::share::{Guard, Share};
use casemate_policy::{Content, Host, Policy, Request, Route, Source, content_type};

use super::draft::{Draft, Rng, Theme};
use super::locate;

#[derive(Debug)]
pub enum Probe {
    /// A connection to a name that resolves to this address.
    Connection(Host, u16, IpAddr),
    Request {
        host: Host,
        port: u16,
        method: String,
        target: String,
        body: String,
    },
    File(String),
}

/// One thing that a policy grants to a probe.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Permission {
    Query,
    Connect,
    /// With whether it is by `connect_to`, which passes by a proxy and may carry secrets without TLS.
    Reach(SocketAddr, bool),
    Stream,
    Trust(String),
    Send,
    /// By where the secret comes from.
    Carry(String),
    /// Whether it writes, and on what term.
    File(bool, Option<String>),
}

impl Probe {
    /// Mostly a near miss or a hit of some pattern in `drafts`.
    pub fn new(rng: &mut Rng, theme: Theme, drafts: [&Draft; 2]) -> Self {
        let draft = drafts[rng.below(2)];
        let like = |rng: &mut Rng, keys: &[&str], others: &str| {
            let all = draft.values(keys);
            let is_other = all.is_empty() || rng.one_in(5);
            if is_other { rng.pick(others) } else { all[rng.below(all.len())] }.to_owned()
        };
        let host = like(rng, &["host"], "a.test|*.a.test|**.test|10.0.0.1");
        if theme == Theme::Shares {
            let glob = like(rng, &["hide", "read_only"], "|*|**").replace('?', rng.pick("x|ß|a"));
            let path = format!("/{host}/{}/{glob}/{}", rng.pick("||a|b"), rng.pick("||a|b|x"));
            let path = fill(rng, &path, "|a|x|a/b|x/x", "|a|b|x|A|ss|.b");
            let path = if rng.one_in(5) { path.replacen('a', "A", 1) } else { path };
            return Self::File(locate(Path::new("/"), &path).display().to_string());
        }
        let host = fill(rng, &host, "b|x|y|y.b|y.y.b|b.a|y.x", "b|b|x|y").parse().unwrap();
        let port = if theme == Theme::Routes && rng.one_in(3) { 80 } else { 443 };
        if theme == Theme::Routes && rng.one_in(2) {
            let all = "11.0.0.1|10.0.0.1|10.0.0.2|10.200.0.1|127.0.0.1|fd00::1|fe80::1|::ffff:10.0.0.1|64:ff9b::10.0.0.1";
            return Self::Connection(host, port, rng.pick(all).parse().unwrap());
        }
        let mut pattern = like(rng, &["allow", "deny"], "* /**");
        let mut body = String::new();
        if theme == Theme::Bodies && !rng.one_in(5) {
            let path = like(rng, &["mcp.path", "jsonrpc.path", "graphql.path"], "/a");
            pattern = format!("POST {path}");
            body = json(rng);
            if !draft.values(&["git.repos"]).is_empty() && rng.one_in(2) {
                let rest = "git-receive-pack|git-receive-pack|git-upload-pack";
                let repo = like(rng, &["git.repos"], "/a.git");
                pattern = format!("POST {repo}/{}", rng.pick(rest));
                body = push(rng);
                if rng.one_in(5) {
                    pattern = format!("GET {repo}/info/refs?service={}", rng.pick(rest));
                }
            }
        }
        let (method, target) = pattern.split_once(' ').unwrap();
        let is_any = method == "*" || rng.one_in(10);
        let method = if is_any { rng.pick("GET|POST|HEAD|DELETE|get|LOCK") } else { method };
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        let path = fill(rng, path, "|a|b|x|a/b|b/a|x/x/a", "a|a|b|x||ab|.b|A|ss");
        let mut query = fill(rng, &query.replace("[^.]", ""), "", "a|b|x||ab|.|A|.b");
        while theme == Theme::Queries && rng.one_in(2) || rng.one_in(20) {
            let name = rng.pick("q|q|r|Q|q[]|method|query");
            query += &format!("&{name}={}", rng.pick("a|b|A|ab|a.b|x||;|%ff"));
        }
        let target = format!("{}?{query}", respell(rng, path));
        Self::Request { host, port, method: method.into(), target, body }
    }

    pub fn permissions(&self, policy: &Policy) -> BTreeSet<Permission> {
        let mut all = BTreeSet::new();
        match self {
            Self::Connection(host, port, ip) => {
                all.extend(policy.decide_query(host).ok().map(|_| Permission::Query));
                let Ok(route) = policy.decide_connect(host, *port) else { return all };
                let endpoint = match route {
                    Route::Direct(endpoint) => Some(endpoint),
                    Route::Resolve(lookup) => lookup.admit(*ip).ok(),
                };
                all.insert(Permission::Connect);
                all.extend(
                    endpoint.map(|own| Permission::Reach(own.address(), own.is_redirected())),
                );
                all.extend(policy.is_opaque(host, *port).then_some(Permission::Stream));
                let files = policy.authorities_for(host, *port).into_iter();
                all.extend(files.map(|file| Permission::Trust(located(policy, file))));
            }
            // Nothing reads the request, so nothing puts a secret in it.
            Self::Request { host, port, .. } if policy.is_opaque(host, *port) => {
                all.insert(Permission::Send);
            }
            Self::Request { host, port, method, target, body } => {
                let content = Content::read(content_type(body.as_bytes()), body.as_bytes(), true);
                let request =
                    Request { host, port: *port, method, target, content: content.as_ref() };
                let Ok(grant) = policy.decide_request(request) else { return all };
                let bound = policy.credentials.keys().filter(|name| grant.binds(name).is_some());
                all.extend(bound.map(|name| secret(policy, name)).chain([Permission::Send]));
            }
            Self::File(path) => {
                all.extend(policy.shares.iter().flat_map(|own| uses(policy, own, path)));
            }
        }
        all
    }
}

pub fn secret(policy: &Policy, name: &str) -> Permission {
    Permission::Carry(match policy.credentials[name].from.as_ref().unwrap() {
        Source::File(file) => located(policy, file),
        other => other.to_string(),
    })
}

fn located(policy: &Policy, file: &str) -> String {
    locate(&policy.directory, file).display().to_string()
}

fn uses(policy: &Policy, share: &Share, path: &str) -> Vec<Permission> {
    let Ok(rest) = Path::new(path).strip_prefix(&share.host) else { return Vec::new() };
    let guard = Guard::new(share, &policy.shares, &[]);
    let place = guard.descend(guard.root(), rest.as_os_str().as_bytes());
    let up_to = |key: &'static str, most: u64| {
        let amounts = [1, 2, 16_000, 500_000, 1 << 40].into_iter();
        amounts.filter(move |own| *own <= most).map(move |own| Some(format!("{key} = {own}")))
    };
    let mut all = Vec::new();
    let quota = share.limits;
    if guard.hidden(&place).is_none() {
        let terms = up_to("open_handles", quota.open_handles.into()).chain([None]);
        all.extend(terms.map(|term| Permission::File(false, term)));
    }
    if guard.protected(&place).is_none() {
        let terms = up_to("files", quota.files.into())
            .chain(up_to("bytes_written", quota.bytes_written))
            .chain([None, (!share.protect_git).then(|| "protect_git = false".into())]);
        all.extend(terms.map(|term| Permission::File(true, term)));
    }
    all
}

/// Puts one of `many` for each `**`, and one of `one` for each `*`.
fn fill(rng: &mut Rng, pattern: &str, many: &str, one: &str) -> String {
    let mut text = pattern.to_owned();
    while text.contains("**") {
        text = match rng.pick(many) {
            "" if text.contains("/**") && text != "/**" => text.replacen("/**", "", 1),
            names => text.replacen("**", names, 1),
        };
    }
    while text.contains('*') {
        text = text.replacen('*', rng.pick(one), 1);
    }
    text
}

/// In the ways that servers disagree about.
fn respell(rng: &mut Rng, mut path: String) -> String {
    while rng.one_in(3) {
        let change = rng.pick(
            "a>A|b>B|a>%61|a>%2561|a>a.|a>a;x|b>b;b|a>a%3F|b>b%00|a>a%20|/>//|/>/./|/>%2F|/>%252F|/>%5C|/>/../|/>/;/|ss>ß|>/|>.|>;",
        );
        let (from, to) = change.split_once('>').unwrap();
        let found =
            if from.is_empty() || rng.one_in(2) { path.rfind(from) } else { path.find(from) };
        found.into_iter().for_each(|at| path.replace_range(at..at + from.len(), to));
    }
    path
}

fn json(rng: &mut Rng) -> String {
    let kind = rng.below(12);
    let message = |rng: &mut Rng| {
        let name = rng.pick("a|a|b|b|A|ab|x|xb|a.b|a1|x1");
        match kind {
            0..4 => {
                format!(r#"{{"jsonrpc":"2.0","method":"tools/call","params":{{"name":"{name}"}}}}"#)
            }
            4..6 => format!(r#"{{"jsonrpc":"2.0","method":"{name}"}}"#),
            6 => format!(r#"{{"method":"{}"}}"#, rng.pick("ping|tools/list|tools/x|initialize")),
            7..11 => {
                let operation = rng.pick("|query|mutation|subscription");
                format!(r#"{{"query":"{operation} {{ {name} }}"}}"#)
            }
            _ => rng.pick(r#"{"id":1,"result":1}|{|"#).into(),
        }
    };
    if rng.one_in(3) { format!("[{},{}]", message(rng), message(rng)) } else { message(rng) }
}

fn push(rng: &mut Rng) -> String {
    let command = |rng: &mut Rng| {
        let name = rng.pick("heads/a|heads/b|heads/A|heads/ab|heads/a/b|heads/x|tags/a|notes/a");
        let line = format!("{} {} refs/{name}\n", "1".repeat(40), "2".repeat(40));
        format!("{:04x}{line}", line.len() + 4)
    };
    let count = [0, 1, 1, 1, 2][rng.below(5)];
    String::from_iter((0..count).map(|_| command(rng))) + "0000"
}
