//! Things that a sandbox might try, and what the real decision functions grant to each.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use casemate_policy::share::{Guard, Share};
use casemate_policy::{Content, Host, Policy, Request, Route, Source, content_type};

use crate::draft::{Dice, Draft, Theme};
use crate::locate;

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
pub enum Power {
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
    pub fn new(dice: &mut Dice, theme: Theme, drafts: [&Draft; 2]) -> Self {
        let draft = drafts[dice.below(2)];
        let like = |dice: &mut Dice, keys: &[&str], others: &str| {
            let all = draft.values(keys);
            let is_other = all.is_empty() || dice.one_in(5);
            if is_other { dice.pick(others) } else { all[dice.below(all.len())] }.to_owned()
        };
        let host = like(dice, &["host"], "a.test|*.a.test|**.test|10.0.0.1");
        if theme == Theme::Shares {
            let glob = like(dice, &["hide", "read_only"], "|*|**").replace('?', dice.pick("x|ß|a"));
            let path = format!("/{host}/{}/{glob}/{}", dice.pick("||a|b"), dice.pick("||a|b|x"));
            let path = fill(dice, &path, "|a|x|a/b|x/x", "|a|b|x|A|ss|.b");
            let path = if dice.one_in(5) { path.replacen('a', "A", 1) } else { path };
            return Self::File(locate(Path::new("/"), &path).display().to_string());
        }
        let host = fill(dice, &host, "b|x|y|y.b|y.y.b|b.a|y.x", "b|b|x|y").parse().unwrap();
        let port = if theme == Theme::Routes && dice.one_in(3) { 80 } else { 443 };
        if theme == Theme::Routes && dice.one_in(2) {
            let all = "11.0.0.1|10.0.0.1|10.0.0.2|10.200.0.1|127.0.0.1|fd00::1|fe80::1|::ffff:10.0.0.1|64:ff9b::10.0.0.1";
            return Self::Connection(host, port, dice.pick(all).parse().unwrap());
        }
        let mut pattern = like(dice, &["allow", "deny"], "* /**");
        let mut body = String::new();
        if theme == Theme::Bodies && !dice.one_in(5) {
            let path = like(dice, &["mcp.path", "jsonrpc.path", "graphql.path"], "/a");
            (pattern, body) = (format!("POST {path}"), json(dice));
            if !draft.values(&["git.repos"]).is_empty() && dice.one_in(2) {
                let rest = "git-receive-pack|git-receive-pack|git-upload-pack";
                let repo = like(dice, &["git.repos"], "/a.git");
                (pattern, body) = (format!("POST {repo}/{}", dice.pick(rest)), push(dice));
                if dice.one_in(5) {
                    pattern = format!("GET {repo}/info/refs?service={}", dice.pick(rest));
                }
            }
        }
        let (method, target) = pattern.split_once(' ').unwrap();
        let is_any = method == "*" || dice.one_in(10);
        let method = if is_any { dice.pick("GET|POST|HEAD|DELETE|get|LOCK") } else { method };
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        let path = fill(dice, path, "|a|b|x|a/b|b/a|x/x/a", "a|a|b|x||ab|.b|A|ss");
        let mut query = fill(dice, &query.replace("[^.]", ""), "", "a|b|x||ab|.|A|.b");
        while theme == Theme::Queries && dice.one_in(2) || dice.one_in(20) {
            let name = dice.pick("q|q|r|Q|q[]|method|query");
            query += &format!("&{name}={}", dice.pick("a|b|A|ab|a.b|x||;|%ff"));
        }
        let target = format!("{}?{query}", respell(dice, path));
        Self::Request { host, port, method: method.into(), target, body }
    }

    pub fn powers(&self, policy: &Policy) -> BTreeSet<Power> {
        let mut all = BTreeSet::new();
        match self {
            Self::Connection(host, port, ip) => {
                all.extend(policy.decide_query(host).ok().map(|_| Power::Query));
                let Ok(route) = policy.decide_connect(host, *port) else { return all };
                let endpoint = match route {
                    Route::Direct(endpoint) => Some(endpoint),
                    Route::Resolve(lookup) => lookup.admit(*ip).ok(),
                };
                all.insert(Power::Connect);
                all.extend(endpoint.map(|own| Power::Reach(own.address(), own.is_redirected())));
                all.extend(policy.is_opaque(host, *port).then_some(Power::Stream));
                let files = policy.authorities_for(host, *port).into_iter();
                all.extend(files.map(|file| Power::Trust(located(policy, file))));
            }
            // Nothing reads the request, so nothing puts a secret in it.
            Self::Request { host, port, .. } if policy.is_opaque(host, *port) => {
                all.insert(Power::Send);
            }
            Self::Request { host, port, method, target, body } => {
                let content = Content::read(content_type(body.as_bytes()), body.as_bytes(), true);
                let request =
                    Request { host, port: *port, method, target, content: content.as_ref() };
                let Ok(grant) = policy.decide_request(request) else { return all };
                let lent = policy.credentials().keys().filter(|name| grant.binds(name).is_some());
                all.extend(lent.map(|name| secret(policy, name)).chain([Power::Send]));
            }
            Self::File(path) => {
                all.extend(policy.shares().iter().flat_map(|own| uses(policy, own, path)));
            }
        }
        all
    }
}

pub fn secret(policy: &Policy, name: &str) -> Power {
    Power::Carry(match policy.credentials()[name].from.as_ref().unwrap() {
        Source::File(file) => located(policy, file),
        other => other.to_string(),
    })
}

fn located(policy: &Policy, file: &str) -> String {
    locate(&policy.directory, file).display().to_string()
}

fn uses(policy: &Policy, share: &Share, path: &str) -> Vec<Power> {
    let Ok(rest) = Path::new(path).strip_prefix(&share.host) else { return Vec::new() };
    let guard = Guard::new(share, policy.shares(), &[]);
    let place =
        rest.iter().fold(guard.root().clone(), |at, name| guard.enter(&at, name.as_bytes()));
    let up_to = |key: &'static str, most: u64| {
        let amounts = [1, 2, 16_000, 500_000, 1 << 40].into_iter();
        amounts.filter(move |own| *own <= most).map(move |own| Some(format!("{key} = {own}")))
    };
    let mut all = Vec::new();
    let quota = share.limits;
    if guard.hidden(&place).is_none() {
        let terms = up_to("open_handles", quota.open_handles.into()).chain([None]);
        all.extend(terms.map(|term| Power::File(false, term)));
    }
    if guard.protected(&place).is_none() {
        let terms = up_to("files", quota.files.into())
            .chain(up_to("bytes_written", quota.bytes_written))
            .chain([None, (!share.protect_git).then(|| "protect_git = false".into())]);
        all.extend(terms.map(|term| Power::File(true, term)));
    }
    all
}

/// Puts one of `many` for each `**`, and one of `one` for each `*`.
fn fill(dice: &mut Dice, pattern: &str, many: &str, one: &str) -> String {
    let mut text = pattern.to_owned();
    while text.contains("**") {
        text = match dice.pick(many) {
            "" if text.contains("/**") && text != "/**" => text.replacen("/**", "", 1),
            names => text.replacen("**", names, 1),
        };
    }
    while text.contains('*') {
        text = text.replacen('*', dice.pick(one), 1);
    }
    text
}

/// In the ways that servers disagree about.
fn respell(dice: &mut Dice, mut path: String) -> String {
    while dice.one_in(3) {
        let change = dice.pick(
            "a>A|b>B|a>%61|a>%2561|a>a.|a>a;x|b>b;b|a>a%3F|b>b%00|a>a%20|/>//|/>/./|/>%2F|/>%252F|/>%5C|/>/../|/>/;/|ss>ß|>/|>.|>;",
        );
        let (from, to) = change.split_once('>').unwrap();
        let found =
            if from.is_empty() || dice.one_in(2) { path.rfind(from) } else { path.find(from) };
        found.into_iter().for_each(|at| path.replace_range(at..at + from.len(), to));
    }
    path
}

fn json(dice: &mut Dice) -> String {
    let kind = dice.below(12);
    let message = |dice: &mut Dice| {
        let name = dice.pick("a|a|b|b|A|ab|x|xb|a.b|a1|x1");
        match kind {
            0..4 => {
                format!(r#"{{"jsonrpc":"2.0","method":"tools/call","params":{{"name":"{name}"}}}}"#)
            }
            4..6 => format!(r#"{{"jsonrpc":"2.0","method":"{name}"}}"#),
            6 => format!(r#"{{"method":"{}"}}"#, dice.pick("ping|tools/list|tools/x|initialize")),
            7..11 => {
                format!(
                    r#"{{"query":"{} {{ {name} }}"}}"#,
                    dice.pick("|query|mutation|subscription")
                )
            }
            _ => dice.pick(r#"{"id":1,"result":1}|{|"#).into(),
        }
    };
    if dice.one_in(3) { format!("[{},{}]", message(dice), message(dice)) } else { message(dice) }
}

fn push(dice: &mut Dice) -> String {
    let command = |dice: &mut Dice| {
        let name = dice.pick("heads/a|heads/b|heads/A|heads/ab|heads/a/b|heads/x|tags/a|notes/a");
        let line = format!("{} {} refs/{name}\n", "1".repeat(40), "2".repeat(40));
        format!("{:04x}{line}", line.len() + 4)
    };
    let count = [0, 1, 1, 1, 2][dice.below(5)];
    String::from_iter((0..count).map(|_| command(dice))) + "0000"
}
