//! Turns denials into the narrowest rules that would allow them.
//!
//! A guest chose all that is given here. Its text enters a rule only as a host that has been parsed,
//! percent-encoded, or made of plain characters, and each rule is tried on its request first.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::IpAddr;

use crate::body::{CALL, OPERATIONS, PUSH, TOOL_CALL, USE};
use crate::host::Kind;
use crate::pattern::RequestPattern;
use crate::{Content, Denial, FILE_LIMIT, Host, Policy, Request, address, overrides};

/// The most denials that are looked at, and the most text, which leaves room for the rest of a policy.
const DENIAL_LIMIT: usize = 2000;
const TEXT_LIMIT: usize = FILE_LIMIT / 2;

/// Rules to add to a policy. As text they are a policy file.
pub struct Suggestions<'a> {
    policy: &'a Policy,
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

impl<'a> Suggestions<'a> {
    /// What `policy` allows by now gets no rule.
    pub fn new(policy: &'a Policy) -> Self {
        Self {
            policy,
            drafts: Default::default(),
            names: Default::default(),
            left_out: Default::default(),
            seen: Default::default(),
            size: 0,
        }
    }

    /// A DNS query was denied.
    pub fn query(&mut self, host: &Host) {
        if self.policy.decide_query(host).is_err() && self.takes(host, host.to_string()) {
            self.names.insert(host.to_string());
        }
    }

    /// A connection was denied, perhaps for the address that its name had.
    pub fn connection(&mut self, host: &Host, port: u16, address: Option<IpAddr>) {
        let is_denied = match (self.policy.decide_connect(host, port), address) {
            (Ok(crate::Route::Resolve(lookup)), Some(ip)) => lookup.admit(ip).is_err(),
            (route, _) => route.is_err(),
        };
        if is_denied && self.takes(host, format!("{host} {port} {address:?}")) {
            self.draft(host, port).addresses.extend(address.map(|ip| ip.to_canonical()));
        }
    }

    /// A client that does not speak HTTP was turned away.
    pub fn stream(&mut self, host: &Host, port: u16) {
        if self.policy.is_opaque(host, port) || !self.takes(host, format!("{host} {port} tcp")) {
            return;
        }
        match self.with(host, port, "protocol = \"tcp\"") {
            Some(policy) if policy.is_opaque(host, port) => self.draft(host, port).is_tcp = true,
            _ => self.leave(format!(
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
        if !self.takes(host, format!("{host} {port} {pattern} {acts:?}")) {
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
        let mut trial = self.with(host, port, "allow = []");
        for line in &lines {
            trial = trial.and_then(|trial| Suggestions::new(&trial).with(host, port, line));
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
                self.leave(format!("{pattern} on {}: {why}", host.with_port(port)));
            }
        }
    }

    /// The denials that get no rule, each with the reason.
    pub fn left_out(&self) -> impl Iterator<Item = &str> {
        self.left_out.iter().map(String::as_str)
    }

    /// Whether a denial is new, has room, and is for no decoy.
    fn takes(&mut self, host: &Host, key: String) -> bool {
        if self.seen.contains(&key) {
            return false;
        }
        if self.seen.len() == DENIAL_LIMIT || self.size > TEXT_LIMIT {
            self.leave(format!("all denials after the first {}", self.seen.len()));
            return false;
        }
        self.size += key.len() + 100;
        self.seen.insert(key);
        if self.policy.is_decoy(host) {
            self.leave(format!("{host}: it is a canary"));
        }
        !self.policy.is_decoy(host)
    }

    fn leave(&mut self, line: String) {
        self.left_out.insert(line.chars().flat_map(escape).collect());
    }

    fn draft(&mut self, host: &Host, port: u16) -> &mut Draft {
        let is_private = matches!(host.0, Kind::Address(ip) if address::special(ip).is_some());
        self.drafts
            .entry((host.to_string(), port))
            .or_insert(Draft { is_private, ..Draft::default() })
    }

    /// The rules for a host, and one more.
    fn with(&self, host: &Host, port: u16, line: &str) -> Option<Policy> {
        let text = format!("version = 1\n{}{line}", header(&host.to_string(), port));
        let mut policy = Policy::parse("the suggestion", text.as_bytes()).ok()?;
        policy
            .egress
            .extend(self.policy.egress.iter().filter(|rule| rule.host.matches(host)).cloned());
        Some(policy)
    }

    /// The lines that give a new rule the credential of the narrowest rules that have one.
    fn credential(&self, host: &str, port: u16) -> String {
        let groups = host.parse().map(|host| self.policy.groups(&host, port)).unwrap_or_default();
        let with_credential = Vec::from_iter(groups.iter().filter(|group| group.has_credential));
        let narrowest = with_credential
            .iter()
            .filter(|group| group.narrowness == with_credential[0].narrowness);
        let rules = narrowest.flat_map(|group| &group.rules).map(|at| &self.policy.egress[*at]);
        let names = BTreeSet::from_iter(rules.filter_map(|rule| rule.credential.as_deref()));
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

fn header(host: &str, port: u16) -> String {
    format!("[[egress]]\nhost = \"{host}\"\nports = [{port}]\n")
}

/// No line of a comment may end early.
fn escape(c: char) -> Vec<char> {
    if c == ' ' || c.is_ascii_graphic() { vec![c] } else { c.escape_default().collect() }
}

impl fmt::Display for Suggestions<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "# The guest chose these hosts and paths. Read each rule before you copy it.\nversion = 1"
        )?;
        let mut rule = |note: &str, is_held_back: bool, text: String| {
            let mark = if is_held_back { "# " } else { "" };
            note.lines().try_for_each(|line| write!(f, "\n# {line}"))?;
            text.lines().try_for_each(|line| write!(f, "\n{mark}{line}")).and_then(|()| writeln!(f))
        };
        for ((host, port), draft) in &self.drafts {
            let head = header(host, *port);
            let is_private = draft.is_private;
            let note = if is_private {
                "This address is not public, so the rule is commented out."
            } else {
                ""
            };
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
        for host in
            self.names.iter().filter(|name| !self.drafts.keys().any(|(host, _)| host == *name))
        {
            let is_address = host.parse::<IpAddr>().is_ok();
            rule(UNSEEN, is_address, format!("{}allow = []", header(host, 443)))?;
        }
        self.left_out.iter().try_for_each(|line| write!(f, "\n# No rule for {line}\n"))
    }
}

const UNSEEN: &str = "No request was seen. With this rule, the next run records what is asked for.";

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const POLICY: &str = r#"version = 1
        canaries = [{ host = "bait.test" }]
        egress = [
            { host = "a.test", allow = ["GET /open"], deny = ["* /admin/**"] },
            { host = "a.test", mcp = { path = "/mcp", tools = ["read"] } },
        ]"#;

    /// The text, and the policy with its rules added.
    fn suggested(denials: impl FnOnce(&mut Suggestions)) -> (String, Policy) {
        let policy = Policy::parse("p", POLICY.as_bytes()).unwrap();
        let mut suggestions = Suggestions::new(&policy);
        denials(&mut suggestions);
        let text = suggestions.to_string();
        let mut more = Policy::parse("s", text.as_bytes()).unwrap();
        more.egress.extend(policy.egress.clone());
        (text, more)
    }

    fn ask<T>(host: &str, line: &str, acts: &[&str], with: impl FnOnce(Request) -> T) -> T {
        let (method, target) = line.split_once(' ').unwrap();
        let content = Content::from_acts(acts.iter().map(|act| (*act).into()).collect());
        with(Request {
            host: &host.parse().unwrap(),
            port: 443,
            method,
            target,
            content: Some(&content),
        })
    }

    #[test]
    fn the_rules_allow_what_was_denied_and_not_its_neighbours() {
        let denied: [(_, _, &[_]); 3] = [
            ("a.test", "POST /x?y=1", &[]),
            ("b.test", "GET /*", &[]),
            ("a.test", "POST /mcp", &["call tools/call read", "call tools/call rm", "call x/y"]),
        ];
        let (text, policy) =
            suggested(|all| denied.iter().for_each(|(a, b, c)| ask(a, b, c, |it| all.request(it))));
        let allows =
            |(host, line, acts)| ask(host, line, acts, |it| policy.decide_request(it).is_ok());
        assert!(denied.into_iter().all(allows), "{text}");
        let others: [(_, _, &[_]); 4] = [
            ("a.test", "POST /x?y=2", &[]),
            ("a.test", "PUT /x?y=1", &[]),
            ("b.test", "GET /b", &[]),
            ("a.test", "POST /mcp", &["call tools/call write"]),
        ];
        assert!(!others.into_iter().any(allows), "{text}");
    }

    #[test]
    fn a_rule_keeps_the_credential_of_those_for_its_host() {
        let rules =
            "[credentials.key]\n[[egress]]\nhost = 'a.test'\nallow = []\ncredential = 'key'";
        let parse = |text: String| Policy::parse("p", text.as_bytes()).unwrap();
        let policy = parse(format!("version = 1\n{rules}"));
        let mut all = Suggestions::new(&policy);
        let line = "POST /x?_method=PUT";
        ["a.test", "b.test"].iter().for_each(|host| ask(host, line, &[], |it| all.request(it)));
        for more in [parse(all.to_string()), parse(format!("{all}\n{rules}"))] {
            let binds = |host| {
                ask(host, line, &[], |it| more.decide_request(it).unwrap().binds("key").is_some())
            };
            assert_eq!(["a.test", "b.test"].map(binds), [true, false], "{all}");
        }
    }

    #[test]
    fn what_a_person_must_weigh_is_only_a_comment() {
        let (text, policy) = suggested(|all| {
            ask("a.test", "GET /admin/x", &[], |it| all.request(it));
            ask("a.test", "POST /mcp", &["call tools/call *"], |it| all.request(it));
            ask("bait.test", "GET /", &[], |it| all.request(it));
            ask("169.254.169.254", "GET /", &[], |it| all.request(it));
            all.connection(&"a.test".parse().unwrap(), 443, "127.0.0.1".parse().ok());
        });
        assert_eq!(policy.egress.len(), 2, "{text}");
        for part in [
            "denies \"* /admin/**\"",
            "name just that",
            "a canary",
            "# host = \"169.",
            "# addresses = [\"127.",
        ] {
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
            let (text, policy) = suggested(|all| {
                ask("b.test", &format!("{method} /{path}"), &[], |it| all.request(it));
                ask("a.test", "POST /mcp", &[&format!("call tools/call {tool}")], |it| all.request(it));
            });
            prop_assert!(policy.egress.len() <= 4, "{text}");
            prop_assert!(!text.lines().any(|line| !line.starts_with('#') && line.contains('*')), "{text}");
        }
    }
}
