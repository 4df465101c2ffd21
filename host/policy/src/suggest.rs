//! Turns denials into the narrowest rules that would allow them.
//!
//! A guest chose all that is given here. Its text enters a rule only as a host that has been parsed,
//! percent-encoded, or made of plain characters, and each rule is tried on its request first.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::IpAddr;

use casemate_policy::body::{CALL, OPERATIONS, PUSH, TOOL_CALL, USE};
use casemate_policy::pattern::RequestPattern;
use casemate_policy::{
    Content, Denial, FILE_LIMIT, Host, Policy, Request, Route, address, overrides,
};

/// The most denials that are looked at, and the most text, which leaves room for the rest of a policy.
const DENIAL_LIMIT: usize = 2000;
const TEXT_LIMIT: usize = FILE_LIMIT / 2;
const UNSEEN: &str = "No request was seen. With this rule, the next run records what is asked for.";
const PRIVATE: &str = "This address is not public, so the rule is commented out.";

/// Rules to add to a policy. As text they are a policy file.
#[derive(Default)]
pub struct Suggestions {
    policy: Policy,
    drafts: BTreeMap<(String, u16), Draft>,
    /// Hosts that were only looked up.
    names: BTreeSet<String>,
    left_out: BTreeSet<String>,
    seen: BTreeSet<String>,
    size: usize,
}

/// The rules for one host and port.
#[derive(Default)]
struct Draft {
    is_private: bool,
    has_requests: bool,
    is_tcp: bool,
    allow: BTreeSet<String>,
    /// Each the table of a rule of its own.
    inside: BTreeSet<String>,
    addresses: BTreeSet<IpAddr>,
}

impl Suggestions {
    /// What `policy` allows by now gets no rule.
    pub fn new(policy: Policy) -> Self {
        Self { policy, ..Self::default() }
    }

    /// A DNS query was denied.
    pub fn query(&mut self, host: &Host) {
        if self.policy.decide_query(host).is_err() && self.is_new(host, host.to_string()) {
            self.names.insert(host.to_string());
        }
    }

    /// A connection was denied, perhaps for the address that its name had.
    pub fn connection(&mut self, host: &Host, port: u16, address: Option<IpAddr>) {
        let is_denied = match (self.policy.decide_connect(host, port), address) {
            (Ok(Route::Resolve(lookup)), Some(ip)) => lookup.admit(ip).is_err(),
            (route, _) => route.is_err(),
        };
        if is_denied && self.is_new(host, format!("{host} {port} {address:?}")) {
            self.draft(host, port).addresses.extend(address.map(|ip| ip.to_canonical()));
        }
    }

    /// A client that does not speak HTTP was turned away.
    pub fn stream(&mut self, host: &Host, port: u16) {
        if self.policy.is_opaque(host, port) || !self.is_new(host, format!("{host} {port} tcp")) {
            return;
        }
        match with_rule(&self.policy, host, port, "protocol = \"tcp\"") {
            Some(policy) if policy.is_opaque(host, port) => self.draft(host, port).is_tcp = true,
            _ => self.leave_out(format!(
                "bytes that are not HTTP to {}: protocol = \"tcp\" in its rule would pass them, and end all inspection there",
                host.with_port(port)
            )),
        }
    }

    /// A request was denied.
    pub fn request(&mut self, request: Request) {
        let Request { host, port, method, target, content } = request;
        let Err(denial) = self.policy.decide_request(request) else { return };
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        let pattern = RequestPattern::suggest(method, path, query);
        let acts = content.map_or(&[][..], Content::acts);
        if !self.is_new(host, format!("{host} {port} {pattern} {acts:?}")) {
            return;
        }
        let methods = overrides::in_target(target);
        let others = methods.iter().map(|method| RequestPattern::suggest(method, path, query));
        let patterns = Vec::from_iter(others.chain([pattern.clone()]));
        let lines = match denial {
            Denial::NoAct { .. } => {
                acts.iter().filter_map(|act| self.table(request, path, act)).collect()
            }
            _ => Vec::from_iter(patterns.iter().map(|own| format!("allow = [\"{own}\"]"))),
        };
        let mut trial = with_rule(&self.policy, host, port, "allow = []");
        for line in &lines {
            trial = trial.and_then(|trial| with_rule(&trial, host, port, line));
        }
        let draft = self.draft(host, port);
        draft.has_requests = true;
        match trial.as_ref().map(|trial| trial.decide_request(request)) {
            Some(Ok(_)) if matches!(denial, Denial::NoAct { .. }) => draft.inside.extend(lines),
            Some(Ok(_)) => draft.allow.extend(patterns),
            answer => {
                let why = match answer.and_then(Result::err).unwrap_or(denial) {
                    Denial::NoRule(..) | Denial::NoPattern { .. } | Denial::NoAct { .. } => {
                        "no rule can name just that".into()
                    }
                    other => other.to_string(),
                };
                self.leave_out(format!("{pattern} on {}: {why}", host.with_port(port)));
            }
        }
    }

    /// The denials that get no rule, each with the reason.
    pub fn left_out(&self) -> impl Iterator<Item = &str> {
        self.left_out.iter().map(String::as_str)
    }

    /// Whether a denial is new, has room, and is for no decoy.
    fn is_new(&mut self, host: &Host, key: String) -> bool {
        if self.seen.contains(&key) {
            return false;
        }
        if self.seen.len() == DENIAL_LIMIT || self.size > TEXT_LIMIT {
            self.leave_out(format!("all denials after the first {}", self.seen.len()));
            return false;
        }
        self.size += key.len() + 100;
        self.seen.insert(key);
        if self.policy.is_decoy(host) {
            self.leave_out(format!("{host}: it is a canary"));
        }
        !self.policy.is_decoy(host)
    }

    fn leave_out(&mut self, line: String) {
        self.left_out.insert(line.chars().flat_map(escape).collect());
    }

    fn draft(&mut self, host: &Host, port: u16) -> &mut Draft {
        let is_private = host.address().and_then(address::special).is_some();
        let new = Draft { is_private, ..Draft::default() };
        self.drafts.entry((host.to_string(), port)).or_insert(new)
    }

    /// The lines that give a new rule the credential of the narrowest rules that have one.
    fn credential(&self, host: &str, port: u16) -> String {
        let Ok(host) = host.parse() else { return String::new() };
        let mut rules = Vec::from_iter(self.policy.rules_for(&host, port));
        rules.retain(|rule| rule.credential.is_some());
        let narrowest =
            rules.iter().filter(|own| own.host.narrowness() == rules[0].host.narrowness());
        let names = BTreeSet::from_iter(narrowest.filter_map(|rule| rule.credential.as_deref()));
        // Of several, a person must choose.
        let mark = if names.len() > 1 { "# " } else { "" };
        let quoted = names.iter().map(|name| serde_json::Value::from(*name));
        let lines = String::from_iter(quoted.map(|name| format!("{mark}credential = {name}\n")));
        if lines.is_empty() { lines } else { lines + "external_credential = true\n" }
    }

    /// The table that allows an act, unless that is allowed, or has no safe spelling.
    fn table(&self, request: Request, path: &str, act: &str) -> Option<String> {
        let alone = Content::from_acts(vec![act.into()]);
        self.policy.decide_request(Request { content: Some(&alone), ..request }).err()?;
        let is_plain = |c: char| c.is_ascii_alphanumeric() || " -_./:@$~+".contains(c);
        // A segment that starts with a colon would be a wildcard.
        if !act.chars().chain(path.chars()).all(is_plain) || path.contains("/:") {
            return None;
        }
        Some(match act.split(' ').collect::<Vec<_>>()[..] {
            [CALL, TOOL_CALL, tool] => {
                format!(r#"jsonrpc = {{ path = "{path}", tools = ["{tool}"] }}"#)
            }
            [CALL, method] => format!(r#"jsonrpc = {{ path = "{path}", methods = ["{method}"] }}"#),
            [USE, feature, ..] => {
                format!(r#"model = {{ paths = ["{path}"], allow = ["{feature}"] }}"#)
            }
            [PUSH, name] => {
                let repo = path.strip_suffix("/git-receive-pack")?;
                format!(r#"git = {{ repos = ["{repo}"], push = ["{name}"] }}"#)
            }
            [kind, _] if OPERATIONS.contains(&kind) => {
                format!(r#"graphql = {{ path = "{path}", allow = ["{act}"] }}"#)
            }
            _ => return None,
        })
    }
}

/// The rules of `policy` for a host, and one more.
fn with_rule(policy: &Policy, host: &Host, port: u16, line: &str) -> Option<Policy> {
    let text = format!("version = 1\n{}{line}", header(&host.to_string(), port));
    let mut trial = Policy::parse("the suggestion", text.as_bytes()).ok()?;
    trial.egress.extend(policy.egress.iter().filter(|rule| rule.host.matches(host)).cloned());
    Some(trial)
}

fn header(host: &str, port: u16) -> String {
    format!("[[egress]]\nhost = \"{host}\"\nports = [{port}]\n")
}

/// No line of a comment may end early.
fn escape(c: char) -> Vec<char> {
    if c == ' ' || c.is_ascii_graphic() { vec![c] } else { c.escape_default().collect() }
}

impl fmt::Display for Suggestions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "# The guest chose these hosts and paths. Read each rule before you copy it.")?;
        writeln!(f, "version = 1")?;
        let mut rule = |note: &str, is_held_back: bool, text: String| {
            let mark = if is_held_back { "# " } else { "" };
            note.lines().try_for_each(|line| write!(f, "\n# {line}"))?;
            text.lines().try_for_each(|line| write!(f, "\n{mark}{line}")).and_then(|()| writeln!(f))
        };
        for ((host, port), draft) in &self.drafts {
            let head = header(host, *port);
            let is_private = draft.is_private;
            let note = if is_private { PRIVATE } else { "" };
            let is_bare = !draft.has_requests && draft.addresses.is_empty();
            if draft.is_tcp || (is_bare && ![80, 443].contains(port)) {
                let note =
                    format!("No HTTP was seen. This lets any bytes through, unread.\n{note}");
                rule(&note, is_private, format!("{head}protocol = \"tcp\""))?;
            } else if is_bare {
                rule(&format!("{UNSEEN}\n{note}"), is_private, format!("{head}allow = []"))?;
            }
            let with_credential = format!("{head}{}", self.credential(host, *port));
            if !draft.allow.is_empty() {
                let list =
                    String::from_iter(draft.allow.iter().map(|own| format!("    \"{own}\",\n")));
                rule(note, is_private, format!("{with_credential}allow = [\n{list}]"))?;
            }
            draft.inside.iter().try_for_each(|table| {
                rule(note, is_private, format!("{with_credential}{table}"))
            })?;
            for ip in &draft.addresses {
                let note =
                    "The name led to an address that is not public, so the rule is commented out.";
                let is_tcp = host.parse().is_ok_and(|host| self.policy.is_opaque(&host, *port));
                let rest = if is_tcp { "protocol = \"tcp\"" } else { "allow = []" };
                rule(note, true, format!("{head}addresses = [\"{ip}\"]\n{rest}"))?;
            }
        }
        let has_draft = |name: &String| self.drafts.keys().any(|(host, _)| host == name);
        for host in self.names.iter().filter(|name| !has_draft(name)) {
            let is_address = host.parse::<IpAddr>().is_ok();
            rule(UNSEEN, is_address, format!("{}allow = []", header(host, 443)))?;
        }
        self.left_out.iter().try_for_each(|line| write!(f, "\n# No rule for {line}\n"))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::tests::parse;

    const POLICY: &str = r#"
        canaries = [{ host = "bait.test" }]
        egress = [
            { host = "a.test", allow = ["GET /open"], deny = ["* /admin/**"] },
            { host = "a.test", mcp = { path = "/mcp", tools = ["read"] } },
        ]"#;

    /// `request` is `HOST METHOD TARGET`, and after a `|` each thing that its body asks for.
    fn ask<T>(request: &str, with: impl FnOnce(Request) -> T) -> T {
        let mut parts = request.split('|');
        let [host, method, target] = Vec::from_iter(parts.next().unwrap().splitn(3, ' '))[..]
        else {
            panic!()
        };
        let host = &host.parse().unwrap();
        let content = Content::from_acts(parts.map(String::from).collect());
        with(Request { host, port: 443, method, target, content: Some(&content) })
    }

    fn suggest(policy: &str, denied: &[&str]) -> Suggestions {
        let mut all = Suggestions::new(parse(policy));
        denied.iter().for_each(|request| ask(request, |it| all.request(it)));
        all
    }

    /// The text, and the policy with its rules added.
    fn applied(all: Suggestions) -> (String, Policy) {
        let text = all.to_string();
        let mut more = Policy::parse("s", text.as_bytes()).unwrap();
        more.egress.extend_from_slice(&all.policy.egress);
        (text, more)
    }

    #[test]
    fn the_rules_allow_what_was_denied_and_not_its_neighbours() {
        let calls = "a.test POST /mcp|call tools/call read|call tools/call rm|call x/y";
        let denied = ["a.test POST /x?y=1", "b.test GET /*", calls];
        let (text, policy) = applied(suggest(POLICY, &denied));
        let allows = |request| ask(request, |it| policy.decide_request(it).is_ok());
        assert!(denied.into_iter().all(allows), "{text}");
        let call = "a.test POST /mcp|call tools/call write";
        let others = ["a.test POST /x?y=2", "a.test PUT /x?y=1", "b.test GET /b", call];
        assert!(!others.into_iter().any(allows), "{text}");
    }

    #[test]
    fn a_rule_keeps_the_credential_of_those_for_its_host() {
        let rules =
            "[credentials.key]\n[[egress]]\nhost = 'a.test'\nallow = []\ncredential = 'key'";
        let denied = ["a.test POST /x?_method=PUT", "b.test POST /x?_method=PUT"];
        let all = suggest(rules, &denied);
        for text in [all.to_string(), format!("{all}\n{rules}")] {
            let more = Policy::parse("p", text.as_bytes()).unwrap();
            let binds =
                |own| ask(own, |it| more.decide_request(it).unwrap().binds("key").is_some());
            assert_eq!(denied.map(binds), [true, false], "{all}");
        }
    }

    #[test]
    fn what_a_person_must_weigh_is_only_a_comment() {
        let (denied, comments): (Vec<_>, Vec<_>) = [
            ("a.test GET /admin/x", "denies \"* /admin/**\""),
            ("a.test POST /mcp|call tools/call *", "name just that"),
            ("bait.test GET /", "a canary"),
            ("169.254.169.254 GET /", "# host = \"169."),
        ]
        .into_iter()
        .unzip();
        let mut all = suggest(POLICY, &denied);
        all.connection(&"a.test".parse().unwrap(), 443, "127.0.0.1".parse().ok());
        let (text, policy) = applied(all);
        assert_eq!(policy.egress.len(), 2, "{text}");
        for part in comments.into_iter().chain(["# addresses = [\"127."]) {
            assert!(text.contains(part), "{part} in {text}");
        }
    }

    proptest! {
        #[test]
        fn a_guests_text_adds_no_rule_and_no_wildcard(
            method in "GET|\\*|G\"T",
            path in r#"(/|\*|\*\*|"|\]|\n|\\|%2A|%|\?|=|&|a|\[\^\.\]|#|\[\[egress\]\]| ){0,8}"#,
            tool in r#"(a|\*|"|\\|\[\^\.\]|\])+"#,
        ) {
            let call = format!("a.test POST /mcp|call tools/call {tool}");
            let (text, policy) = applied(suggest(POLICY, &[&format!("b.test {method} /{path}"), &call]));
            prop_assert!(policy.egress.len() <= 4, "{text}");
            prop_assert!(!text.lines().any(|line| !line.starts_with('#') && line.contains('*')), "{text}");
        }
    }
}
