//! Decides what goes over a connection.

use crate::decide::Denial;
use crate::path::{Readings, RequestPattern};
use crate::rule::{Protocol, Rule};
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
    /// Its path as it is sent, without the query.
    pub path: &'a str,
}

/// A request that may be sent.
#[derive(Debug)]
pub struct Grant<'a> {
    narrowest: &'a Rule,
    rules: Vec<&'a Rule>,
}

impl<'a> Grant<'a> {
    /// The source of the narrowest rule that allows it.
    pub fn rule(&self) -> &'a str {
        &self.narrowest.source
    }

    /// For a request that a server may take for another: keeps only the credentials of both.
    pub fn narrow(&mut self, other: &Self) {
        self.rules.retain(|rule| {
            rule.credential.as_ref().is_some_and(|name| other.binds(name).is_some())
        });
    }

    /// The source of a rule that allows it and binds this credential to it.
    pub fn binds(&self, credential: &str) -> Option<&'a str> {
        let rule = self.rules.iter().find(|rule| rule.credential.as_deref() == Some(credential));
        rule.map(|rule| rule.source.as_str())
    }
}

impl Policy {
    /// Whether a connection's bytes pass unread. They never do where a rule could deny a request.
    pub fn is_opaque(&self, host: &Host, port: u16) -> bool {
        let rules = self.covering(host, port);
        let narrowest = rules.first().map(|rule| rule.host.narrowness());
        let mut equals = rules.iter().filter(|rule| Some(rule.host.narrowness()) == narrowest);
        narrowest.is_some()
            && equals.all(|rule| rule.protocol == Protocol::Tcp)
            && rules.iter().all(|rule| rule.deny.is_empty())
    }

    /// Whether any rule tells one request to this endpoint from another.
    pub fn looks_at_paths(&self, host: &Host, port: u16) -> bool {
        self.covering(host, port).iter().any(|rule| rule.allow.is_some() || !rule.deny.is_empty())
    }

    /// Whether any request to this endpoint can carry a credential.
    pub fn has_credential(&self, host: &Host, port: u16) -> bool {
        self.covering(host, port).iter().any(|rule| rule.credential.is_some())
    }

    /// The files of the private CAs that are trusted for an endpoint.
    pub fn authorities_for(&self, host: &Host, port: u16) -> Vec<&str> {
        self.covering(host, port).iter().filter_map(|rule| rule.ca.as_deref()).collect()
    }

    /// Decides a request. A deny in any rule for its endpoint beats every allow.
    pub fn decide_request(&self, request: Request) -> Result<Grant<'_>, Denial> {
        let Request { host, port, method, path } = request;
        let mut rules = self.covering(host, port);
        let narrowest = *rules.first().ok_or_else(|| Denial::NoRule(host.clone(), Some(port)))?;
        let readings = Readings::of(path);
        for rule in rules.iter().filter(|rule| !rule.deny.is_empty()) {
            let readings = readings.as_ref().map_err(|why| Denial::Ambiguous(why))?;
            if let Some(pattern) = rule.deny.iter().find(|pattern| pattern.denies(method, readings))
            {
                return Err(Denial::Forbidden {
                    rule: rule.source.clone(),
                    pattern: pattern.to_string(),
                });
            }
        }
        rules.retain(|rule| match (&rule.allow, &readings) {
            (None, _) => true,
            (Some(patterns), Ok(path)) => {
                patterns.iter().any(|pattern| pattern.allows(method, path))
            }
            (Some(_), Err(_)) => false,
        });
        if let Some(&narrowest) = rules.first() {
            return Ok(Grant { narrowest, rules });
        }
        readings.map_err(Denial::Ambiguous)?;
        Err(Denial::NoPattern {
            endpoint: host.with_port(port),
            pattern: RequestPattern::suggest(method, path),
            nearest: narrowest.source.clone(),
        })
    }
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
            let decide = |method, path| {
                let grant = policy.decide_request(Request { host, port: 443, method, path });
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
        let decide = |host: &str, path| {
            let request = Request { host: &host.parse().unwrap(), port: 443, method: "GET", path };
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
                .decide_request(Request { host, port: 443, method: "GET", path: "/../%ff" })
                .is_ok()
        );
    }
}
