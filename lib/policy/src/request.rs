//! Decides what goes over a connection.

use crate::body::{BodyRule, Content, Reader};
use crate::decide::Denial;
use crate::index::Entry;
use crate::overrides;
use crate::pattern::{Readings, RequestPattern};
use crate::query::Parameters;
use crate::rule::Rule;
use crate::wildcard::Strictness::{Loose, Strict};
use crate::{Host, Policy};

/// An HTTP request, as far as rules look at it.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    /// The host that was connected to.
    pub host: &'a Host,
    /// The port.
    pub port: u16,
    /// Its method.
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
    lenders: Vec<&'a Rule>,
}

impl<'a> Grant<'a> {
    fn by(mut rules: Vec<&'a Rule>) -> Option<Self> {
        let narrowest = *rules.first()?;
        rules.retain(|rule| rule.credential.is_some());
        Some(Self { narrowest, lenders: rules })
    }

    /// The source of the narrowest rule that allows it.
    pub fn rule(&self) -> &'a str {
        &self.narrowest.source
    }

    /// For a request that is also another: keeps only the credentials of both.
    pub fn narrow(&mut self, other: &Self) {
        self.lenders.retain(|rule| {
            rule.credential.as_ref().is_some_and(|name| other.binds(name).is_some())
        });
    }

    /// Whether it may carry every credential that `other` may.
    pub(crate) fn covers(&self, other: &Self) -> bool {
        other
            .lenders
            .iter()
            .flat_map(|rule| &rule.credential)
            .all(|name| self.binds(name).is_some())
    }

    /// The source of a rule that allows it and binds this credential to it.
    pub fn binds(&self, credential: &str) -> Option<&'a str> {
        let rule = self.lenders.iter().find(|rule| rule.credential.as_deref() == Some(credential));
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
        self.groups(host, port).iter().any(|group| group.has_credential)
            || self
                .past_credential_endpoints
                .iter()
                .any(|(own, ports)| ports.contains(&port) && own.matches(host))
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

    pub(crate) fn decide_as_written(&self, request: Request) -> Result<Grant<'_>, Denial> {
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
                    guards.push((
                        rule,
                        &rule.inside[at],
                        matches(&rule.inside[at].request, Strict),
                    ));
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
        let is_met =
            |own: &&crate::body::ActionPattern| acts.iter().any(|act| own.matches(act, Loose));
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
            let text = format!("version = 1\ncredentials.key.guest_env = 'K'\n{rules}");
            Policy::parse("p", text.as_bytes()).unwrap()
        })
    }

    #[test]
    fn a_deny_beats_any_allow_and_a_credential_goes_only_with_its_own_rule() {
        for policy in policies() {
            let host = &"API.a.test.".parse().unwrap();
            let decide = |method, target| {
                let grant = policy.decide_request(Request {
                    host,
                    port: 443,
                    method,
                    target,
                    content: None,
                });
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
        let decide = |host: &str, target| {
            let request = Request {
                host: &host.parse().unwrap(),
                port: 443,
                method: "GET",
                target,
                content: None,
            };
            policy.decide_request(request).ok().map(|grant| grant.binds("github"))
        };
        assert_eq!(decide("api.github.com", "/repos/acme/site"), Some(Some("p:4")));
        assert_eq!(decide("api.github.com", "/repos/acme/payroll"), None);
        assert_eq!(decide("pypi.org", "/simple/"), Some(None));
        assert_eq!(policy.credentials()["github"].lifetime.unwrap().as_secs(), 3000);
        assert_eq!(policy.limits().bytes_out, Some(100 << 20));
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
            let host = &"a.test".parse().unwrap();
            let (method, target) = request.split_once(' ').unwrap();
            let content =
                Content::from_acts(acts.split_terminator(',').map(String::from).collect());
            let grant = policy.decide_request(Request {
                host,
                port: 443,
                method,
                target,
                content: Some(&content),
            });
            let answer = grant.as_ref().map(|grant| grant.binds("key").is_some());
            assert_eq!(answer.map_err(Denial::rule), expected, "{request} {acts}");
        }
    }

    #[test]
    fn a_tcp_rule_does_not_get_round_a_deny() {
        for policy in policies() {
            let host = &"db.a.test".parse().unwrap();
            assert!(
                policy.is_opaque(host, 5432)
                    && !policy.is_opaque(host, 443)
                    && !policy.is_opaque(host, 1)
            );
        }
    }

    #[test]
    fn where_no_rule_looks_at_paths_any_path_passes() {
        let mut policy = Policy::default();
        policy.allow("a.test").unwrap();
        let host = &"a.test".parse().unwrap();
        assert!(
            policy
                .decide_request(Request {
                    host,
                    port: 443,
                    method: "GET",
                    target: "/../%ff",
                    content: None
                })
                .is_ok()
        );
    }
}
