//! Decides what goes over a connection.

use std::collections::BTreeSet;

use crate::body::{ActionPattern, BodyRule, Content, Reader};
use crate::decide::Denial;
use crate::index::Entry;
use crate::overrides::{self, Form, Syntax};
use crate::pattern::{Readings, RequestPattern};
use crate::query::Parameters;
use crate::rule::Rule;
use crate::wildcard::Strictness::{Loose, Strict};
use crate::{Host, Policy};

/// An HTTP request, as far as rules look at it.
#[derive(Clone, Copy)]
#[expect(missing_docs, reason = "the host and port are those that were connected to")]
pub struct Request<'a> {
    pub host: &'a Host,
    pub port: u16,
    pub method: &'a str,
    /// Its path and query, as they are sent.
    pub target: &'a str,
    /// What its body asks for. That is needed only after [`Denial::Unread`].
    pub content: Option<&'a Content>,
}

/// A request that may be sent.
#[derive(Debug)]
pub struct Grant<'a> {
    narrowest: &'a Rule,
    /// Those that allow it, and whose credentials it may carry.
    with_credential: Vec<&'a Rule>,
}

impl<'a> Grant<'a> {
    fn by(mut rules: Vec<&'a Rule>) -> Option<Self> {
        let narrowest = *rules.first()?;
        rules.retain(|rule| rule.credential.is_some());
        Some(Self { narrowest, with_credential: rules })
    }

    /// The source of the narrowest rule that allows it.
    pub fn rule(&self) -> &'a str {
        &self.narrowest.source
    }

    /// For a request that is also another: keeps only the credentials of both.
    pub fn narrow(&mut self, other: &Self) {
        self.with_credential.retain(|rule| other.has_credential_of(rule));
    }

    /// Whether it may carry every credential that `other` may.
    fn covers(&self, other: &Self) -> bool {
        other.with_credential.iter().all(|rule| self.has_credential_of(rule))
    }

    fn has_credential_of(&self, rule: &Rule) -> bool {
        self.with_credential.iter().any(|own| own.credential == rule.credential)
    }

    /// The source of a rule that allows it and binds this credential to it.
    pub fn binds(&self, credential: &str) -> Option<&'a str> {
        let rule =
            self.with_credential.iter().find(|rule| rule.credential.as_deref() == Some(credential));
        rule.map(|rule| rule.source.as_str())
    }
}

impl Policy {
    /// Whether a connection's bytes pass unread. They never do where a rule could refuse a request.
    pub fn is_opaque(&self, host: &Host, port: u16) -> bool {
        let groups = self.groups(host, port);
        let is_narrowest = |narrowness| narrowness == groups[0].narrowness;
        !groups.is_empty()
            && !groups
                .iter()
                .any(|own| own.can_refuse || (own.has_http && is_narrowest(own.narrowness)))
    }

    /// Whether any request to this endpoint can carry a credential, or could earlier in the run.
    pub fn has_credential(&self, host: &Host, port: u16) -> bool {
        let mut past = self.past_credential_endpoints.iter();
        self.groups(host, port).iter().any(|group| group.has_credential)
            || past.any(|(own, ports)| ports.contains(&port) && own.matches(host))
    }

    /// The files of the private CAs that are trusted for an endpoint.
    pub fn authorities_for(&self, host: &Host, port: u16) -> Vec<&str> {
        let rules = self.trusting(&self.groups(host, port));
        rules.iter().filter_map(|rule| rule.ca.as_deref()).collect()
    }

    /// How a request's body must be read before it can be decided, if it must.
    pub fn reader(&self, request: Request) -> Option<Reader> {
        match self.decide_request(Request { content: None, ..request }) {
            Err(Denial::Unread(_, reader)) => Some(reader),
            _ => None,
        }
    }

    /// Decides a request. A deny in any rule for its endpoint beats every allow.
    pub fn decide_request(&self, request: Request) -> Result<Grant<'_>, Denial> {
        self.decide_overridden(request, &[])
    }

    /// Decides a request whose headers or body ask for `methods` in place of its own. It must be
    /// allowed with each of those, and with each that its query asks for.
    pub fn decide_overridden(
        &self,
        request: Request,
        methods: &[String],
    ) -> Result<Grant<'_>, Denial> {
        let mut grant = self.decide_as_written(request)?;
        for method in methods.iter().chain(&overrides::in_target(request.target)) {
            grant.narrow(&self.decide_as_written(Request { method, ..request })?);
        }
        Ok(grant)
    }

    /// What to look through the body of a POST with, if another method would not get what it gets.
    /// `kind` is its `Content-Type`. Few servers heed the field in JSON, and most bodies are JSON,
    /// so that is looked through only where a `deny` is at stake.
    pub fn form(&self, request: Request, kind: &str) -> Option<Form> {
        let kind = kind.split([';', ',']).next()?.trim().to_ascii_lowercase();
        let syntax = match kind {
            _ if !request.method.eq_ignore_ascii_case("POST") => return None,
            _ if kind.is_empty() || kind.contains("urlencoded") => Syntax::UrlEncoded,
            _ if kind.starts_with("multipart/") => Syntax::Multipart,
            _ if kind.contains("json") => Syntax::Json,
            _ => return None,
        };
        let denies = self.rules_for(request.host, request.port).flat_map(|rule| &rule.deny);
        let mut methods = BTreeSet::from_iter(denies.filter_map(|own| own.method.as_deref()));
        if syntax != Syntax::Json {
            // No `allow` but one for any method has this one.
            methods.insert("?");
        }
        let grant = (!methods.is_empty()).then(|| self.decide_request(request).ok())??;
        let differs = |method| match self.decide_as_written(Request { method, ..request }) {
            Err(Denial::Forbidden { .. }) => true,
            _ if syntax == Syntax::Json => false,
            other => !other.is_ok_and(|other| other.covers(&grant)),
        };
        methods.into_iter().any(differs).then(|| Form::new(syntax))
    }

    fn decide_as_written(&self, request: Request) -> Result<Grant<'_>, Denial> {
        let Request { host, port, method, target, .. } = request;
        let groups = self.groups(host, port);
        let nearest =
            self.router(&groups).ok_or_else(|| Denial::NoRule(host.clone(), Some(port)))?;
        let mut allowing =
            Vec::from_iter(groups.iter().flat_map(|group| &group.open).map(|at| &self.egress[*at]));
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        let readings = match Readings::of(path) {
            Ok(readings) => readings,
            Err(why) => {
                let grant =
                    Grant::by(allowing).filter(|_| !groups.iter().any(|own| own.can_refuse));
                return grant.ok_or(Denial::Ambiguous(why));
            }
        };
        let parameters = Parameters::of(query);
        let matches = |own: &RequestPattern, strictness| {
            own.matches(method, &readings, parameters.as_ref(), strictness)
        };
        let mut guards = Vec::new();
        for (rule, entry) in groups.iter().flat_map(|group| group.candidates(&readings)) {
            let rule = &self.egress[rule];
            match entry {
                Entry::Deny(at) if matches(&rule.deny[at], Loose) => {
                    return Err(forbidden(rule, &rule.deny[at]));
                }
                Entry::BodyRule(at) if rule.inside[at].request.matches_path(&readings, Loose) => {
                    let inside = &rule.inside[at];
                    guards.push((rule, inside, matches(&inside.request, Strict)));
                }
                Entry::Allow(at)
                    if rule.allow.as_ref().is_some_and(|all| matches(&all[at], Strict)) =>
                {
                    allowing.push(rule);
                }
                _ => {}
            }
        }
        if !guards.is_empty() {
            return decide_inside(request, &guards);
        }
        allowing.sort_by_key(|rule| std::cmp::Reverse(rule.host.narrowness()));
        Grant::by(allowing).ok_or_else(|| Denial::NoPattern {
            endpoint: host.with_port(port),
            pattern: RequestPattern::suggest(method, path, query),
            nearest: nearest.source.clone(),
        })
    }
}

/// `guards` are all that claim the request's path, each with whether it is for this very request.
fn decide_inside<'a>(
    request: Request,
    guards: &[(&'a Rule, &BodyRule, bool)],
) -> Result<Grant<'a>, Denial> {
    let readers = || guards.iter().filter(|(.., is_for_it)| *is_for_it);
    let guarded = || Denial::Guarded(guards[0].0.source.clone());
    let nearest = || readers().next().map(|(rule, ..)| rule.source.clone()).ok_or_else(guarded);
    let acts = match request.content {
        None if readers().any(|(_, own, _)| own.is_for_model()) => {
            return Err(Denial::Unread(nearest()?, Reader::Prompt));
        }
        None => return Err(Denial::Unread(nearest()?, Reader::Calls)),
        Some(Content(Err(why))) => return Err(Denial::Unreadable(nearest()?, why)),
        Some(Content(Ok(acts))) => acts,
    };
    for (rule, inside, _) in guards {
        let is_met = |own: &&ActionPattern| acts.iter().any(|act| own.matches(act, Loose));
        inside.deny.iter().find(is_met).map_or(Ok(()), |own| Err(forbidden(rule, own)))?;
    }
    let mut whole: Option<Grant> = None;
    for act in acts {
        let allowing =
            readers().filter(|(_, own, _)| own.allow.iter().any(|own| own.matches(act, Strict)));
        let Some(grant) = Grant::by(allowing.map(|(rule, ..)| *rule).collect()) else {
            let endpoint = request.host.with_port(request.port);
            return Err(Denial::NoAct { endpoint, act: act.clone(), nearest: nearest()? });
        };
        match &mut whole {
            Some(whole) => whole.narrow(&grant),
            None => whole = Some(grant),
        }
    }
    whole.ok_or_else(guarded)
}

fn forbidden(rule: &Rule, pattern: &impl ToString) -> Denial {
    Denial::Forbidden { rule: rule.source.clone(), pattern: pattern.to_string() }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tests::{decide, parse};

    const RULES: [&str; 4] = [
        "host = 'api.a.test'\nallow = ['GET /repos/**']\ncredential = 'key'",
        "host = 'api.a.test'\nallow = ['* /open/**']",
        "host = '*.a.test'\nallow = []\ndeny = ['* /repos/payroll/**']",
        "host = 'db.a.test'\nports = [443, 5432]\nprotocol = 'tcp'",
    ];

    /// In both orders, which must not matter.
    fn policies() -> [Policy; 2] {
        let mut reversed = RULES;
        reversed.reverse();
        [RULES, reversed].map(|rules| {
            let rules = rules.map(|rule| format!("[[egress]]\n{rule}\n")).concat();
            parse(&format!("credentials.key.guest_env = 'K'\n{rules}")).unwrap()
        })
    }

    #[test]
    fn a_deny_beats_any_allow_and_a_credential_goes_only_with_its_own_rule() {
        for policy in policies() {
            let decide = |method, target| {
                let grant = decide(&policy, &format!("API.a.test. {method} {target}"), "");
                grant.map(|grant| grant.binds("key").is_some())
            };
            assert_eq!(decide("GET", "/repos/x"), Ok(true));
            assert_eq!(decide("GET", "/open/x"), Ok(false));
            assert!(matches!(decide("GET", "/repos/Payroll"), Err(Denial::Forbidden { .. })));
            assert!(matches!(decide("GET", "/open/../repos/x"), Err(Denial::Ambiguous(_))));
            let missing = decide("POST", "/repos/x").unwrap_err();
            assert!(missing.remedy().unwrap().contains("\"POST /repos/x\""), "{missing:?}");
        }
    }

    #[test]
    fn the_version_1_fixture_still_means_the_same() {
        let policy = Policy::parse("p", include_bytes!("../fixtures/v1-requests.toml")).unwrap();
        let decide = |request| decide(&policy, request, "").ok().map(|grant| grant.binds("github"));
        assert_eq!(decide("api.github.com GET /repos/acme/site"), Some(Some("p:4")));
        assert_eq!(decide("api.github.com GET /repos/acme/payroll"), None);
        assert_eq!(decide("pypi.org GET /simple/"), Some(None));
        assert_eq!(policy.credentials["github"].lifetime.unwrap().as_secs(), 3000);
        assert_eq!(policy.limits.bytes_out, Some(100 << 20));
        assert!(policy.authorities().contains("ca.pem"));
    }

    #[test]
    fn the_version_1_rules_inside_still_mean_the_same() {
        let policy = Policy::parse("p", include_bytes!("../fixtures/v1-inside.toml")).unwrap();
        for (request, acts, expected) in [
            ("GET /search?q=rust-x&page=2", "", Ok(false)),
            ("GET /search?q=go", "", Err("default")),
            ("GET /search?q=rust&Admin=1", "", Err("p:3")),
            ("POST /mcp", "call initialize,call tools/call read_file", Ok(true)),
            ("GET /mcp", "empty", Ok(true)),
            ("POST /mcp", "call tools/call read_file,call tools/call rm", Err("default")),
            ("POST /mcp", "call tools/call read_SECRET", Err("p:8")),
            ("POST /mcp", "call tools/call ask,call tools/call read_file", Ok(false)),
            ("POST /mcp", "", Err("unreadable")),
            ("POST /MCP/", "call ping", Err("p:8")),
            ("POST /mcp?method=x", "call ping", Err("p:8")),
            ("POST /graphql", "query viewer,mutation addComment", Ok(false)),
            ("POST /graphql", "mutation deleteRepo", Err("default")),
            ("POST /graphql", "query secrets", Err("p:13")),
            ("POST /graphql?query=x", "query viewer", Err("p:13")),
            ("POST /acme/site.git/git-upload-pack", "", Ok(false)),
            ("POST /acme/site/git-receive-pack", "push refs/heads/agent/x", Ok(false)),
            ("POST /acme/site.git/git-receive-pack", "push refs/heads/main", Err("default")),
            // The broad rule for POST counts only where no rule looks inside.
            ("POST /elsewhere", "", Ok(false)),
        ] {
            let grant = decide(&policy, &format!("a.test {request}"), acts);
            let answer = grant.as_ref().map(|grant| grant.binds("key").is_some());
            assert_eq!(answer.map_err(Denial::rule), expected, "{request} {acts}");
        }
    }

    #[test]
    fn a_tcp_rule_does_not_get_round_a_deny() {
        for policy in policies() {
            let host = &"db.a.test".parse().unwrap();
            assert_eq!(
                [5432, 443, 1].map(|port| policy.is_opaque(host, port)),
                [true, false, false]
            );
        }
    }

    #[test]
    fn where_no_rule_looks_at_paths_any_path_passes() {
        let mut policy = Policy::default();
        policy.allow("a.test").unwrap();
        assert!(decide(&policy, "a.test GET /../%ff", "").is_ok());
    }
}
