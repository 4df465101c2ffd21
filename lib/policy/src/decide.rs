//! The decision function. Only it can make an [`Endpoint`] or a [`Lookup`].

use std::net::{IpAddr, SocketAddr};

use crate::body::{Reader, USE};
use crate::host::Kind;
use crate::{Group, Host, Policy, Rule, address};

/// How an allowed connection goes on.
#[derive(Debug)]
pub enum Route<'a> {
    /// The policy itself gave the address.
    Direct(Endpoint<'a>),
    /// The name may be resolved, and what it resolves to must then be checked.
    Resolve(Lookup<'a>),
}

/// An address that may be connected to.
#[derive(Debug)]
pub struct Endpoint<'a> {
    address: SocketAddr,
    rule: &'a Rule,
}

/// A name that may be resolved.
#[derive(Debug)]
pub struct Lookup<'a> {
    name: &'a str,
    port: u16,
    narrowest: &'a Rule,
    rules: Vec<&'a Rule>,
}

/// Why a request is not allowed.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "each has its message")]
pub enum Denial {
    #[error("no rule allows {}", .1.map_or(.0.to_string(), |port| .0.with_port(port)))]
    NoRule(Host, Option<u16>),
    #[error("{name} resolves to {kind} address, which its rule does not list in `addresses`")]
    Address { name: String, kind: &'static str },
    /// `pattern` is the narrowest that would, and `nearest` the narrowest rule for the endpoint.
    #[error("no rule allows {pattern} on {endpoint}")]
    NoPattern { endpoint: String, pattern: String, nearest: String },
    #[error("{rule} denies \"{pattern}\"")]
    Forbidden { rule: String, pattern: String },
    /// Servers could take the path for another.
    #[error("the path is ambiguous: {0}")]
    Ambiguous(&'static str),
    /// The request must be decided again, with its content.
    #[error("{0} must read the request's body")]
    Unread(String, Reader),
    #[error("{0} cannot read the request's body: {1}")]
    Unreadable(String, &'static str),
    /// `act` is something that the body asks for, and `nearest` a rule that reads it.
    #[error("no rule allows \"{act}\" on {endpoint}")]
    NoAct { endpoint: String, act: String, nearest: String },
    #[error("only the requests that {0} can read may go to this path")]
    Guarded(String),
}

impl Denial {
    /// The rule that decided: a built-in one's name, or a source.
    pub fn rule(&self) -> &str {
        match self {
            Self::NoRule(..) | Self::NoPattern { .. } | Self::NoAct { .. } => "default",
            Self::Unread(..) | Self::Unreadable(..) => "unreadable",
            Self::Address { .. } => "address",
            Self::Forbidden { rule, .. } | Self::Guarded(rule) => rule,
            Self::Ambiguous(_) => "ambiguous",
        }
    }

    /// What would allow it.
    pub fn remedy(&self) -> Option<String> {
        match self {
            Self::NoRule(host, Some(port)) => {
                Some(format!("pass --allow {}", host.with_port(*port)))
            }
            Self::NoPattern { endpoint, pattern, nearest } if nearest.starts_with("preset:") => {
                Some(format!("add a rule for {endpoint} with allow = [\"{pattern}\"]"))
            }
            Self::NoPattern { pattern, nearest, .. } => {
                Some(format!("add \"{pattern}\" to `allow` in the rule at {nearest}"))
            }
            Self::NoAct { act, nearest, .. } => {
                let preset = nearest.strip_prefix("preset:").and_then(|own| own.split(':').next());
                Some(match (&act.split(' ').collect::<Vec<_>>()[..], preset) {
                    ([USE, feature, ..], Some(name)) => {
                        format!("pass --allow preset:{name}+{feature}")
                    }
                    ([USE, feature, ..], None) => {
                        format!("add \"{feature}\" to `model.allow` in the rule at {nearest}")
                    }
                    _ => format!("name it in the rule at {nearest}"),
                })
            }
            _ => None,
        }
    }
}

impl Policy {
    /// Decides a DNS query: the source of the narrowest rule for `host`, on any port.
    pub fn decide_query(&self, host: &Host) -> Result<&str, Denial> {
        let rule = self.egress.narrowest(host).filter(|_| !self.is_decoy(host));
        rule.map(|rule| rule.source.as_str()).ok_or_else(|| Denial::NoRule(host.clone(), None))
    }

    /// Decides a connection. Where several rules cover it, the narrowest sets the route.
    pub fn decide_connect<'a>(&'a self, host: &'a Host, port: u16) -> Result<Route<'a>, Denial> {
        let groups = self.groups(host, port);
        let rule = self.router(&groups).ok_or_else(|| Denial::NoRule(host.clone(), Some(port)))?;
        Ok(match (rule.connect_to, &host.0) {
            (Some(address), _) => Route::Direct(Endpoint { address, rule }),
            (None, Kind::Address(ip)) => {
                Route::Direct(Endpoint { address: SocketAddr::new(*ip, port), rule })
            }
            (None, Kind::Name(name)) => Route::Resolve(Lookup {
                name,
                port,
                narrowest: rule,
                rules: self.trusting(&groups),
            }),
        })
    }

    /// The rules for an endpoint, the narrowest first. A decoy has none, and so looks like any
    /// other host that is refused.
    pub fn groups(&self, host: &Host, port: u16) -> Vec<&Group> {
        if self.is_decoy(host) { Vec::new() } else { self.egress.groups(host, port) }
    }

    /// The same rules, one by one.
    pub fn rules_for(&self, host: &Host, port: u16) -> impl Iterator<Item = &Rule> {
        self.groups(host, port)
            .into_iter()
            .flat_map(|group| &group.rules)
            .map(|at| &self.egress[*at])
    }

    /// The rule that sets the route: the narrowest, and among equals one with `connect_to`.
    pub(crate) fn router(&self, groups: &[&Group]) -> Option<&Rule> {
        let equals = groups.iter().take_while(|group| group.narrowness == groups[0].narrowness);
        equals.map(|group| &self.egress[group.route]).min_by_key(|rule| rule.connect_to.is_none())
    }

    /// Those with `addresses` or `ca`.
    pub fn trusting(&self, groups: &[&Group]) -> Vec<&Rule> {
        groups.iter().flat_map(|group| &group.trusting).map(|at| &self.egress[*at]).collect()
    }
}

impl<'a> Endpoint<'a> {
    /// The address.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// The source of the rule that allows it.
    pub fn rule(&self) -> &'a str {
        &self.rule.source
    }

    /// Whether the policy gave the address with `connect_to`.
    pub fn is_redirected(&self) -> bool {
        self.rule.connect_to.is_some()
    }
}

impl<'a> Lookup<'a> {
    /// The name.
    pub fn name(&self) -> &'a str {
        self.name
    }

    /// The source of the rule that allows it.
    pub fn rule(&self) -> &'a str {
        &self.narrowest.source
    }

    /// Whether the policy lets the name lead to any address at all.
    pub fn admits_all(&self) -> bool {
        let everywhere = self.rules.iter().flat_map(|rule| &rule.addresses);
        let everywhere = everywhere.filter(|range| range.prefix_len() == 0);
        [true, false].iter().all(|v4| everywhere.clone().any(|own| own.addr().is_ipv4() == *v4))
    }

    /// Decides one address that the name resolved to.
    pub fn admit(&self, ip: IpAddr) -> Result<Endpoint<'a>, Denial> {
        let ip = ip.to_canonical();
        let lists_it = |rule: &&Rule| rule.addresses.iter().any(|net| net.contains(&ip));
        let rule = match address::special(ip) {
            None => self.narrowest,
            Some(kind) => (self.rules.iter().copied().find(lists_it))
                .ok_or_else(|| Denial::Address { name: self.name.into(), kind })?,
        };
        Ok(Endpoint { address: SocketAddr::new(ip, self.port), rule })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const VERSION_1: &[u8] = include_bytes!("../fixtures/v1.toml");

    /// Where a connection ends up if every name resolves to `resolved`.
    fn reach(policy: &Policy, host: &str, port: u16, resolved: &str) -> Option<String> {
        let host = host.parse().unwrap();
        let endpoint = match policy.decide_connect(&host, port).ok()? {
            Route::Direct(endpoint) => endpoint,
            Route::Resolve(lookup) => lookup.admit(resolved.parse().unwrap()).ok()?,
        };
        Some(endpoint.address().to_string())
    }

    #[test]
    fn no_policy_allows_nothing() {
        assert_eq!(reach(&Policy::default(), "a.test", 443, "11.0.0.1"), None);
        assert!(Policy::default().decide_query(&"a.test".parse().unwrap()).is_err());
    }

    #[test]
    fn the_version_1_fixture_keeps_its_meaning() {
        let policy = Policy::parse("v1.toml", VERSION_1).unwrap();
        for (host, port, resolved, expected) in [
            ("api.example.com", 443, "11.0.0.1", Some("11.0.0.1:443")),
            ("api.example.com", 80, "11.0.0.1", None),
            ("api.example.com", 443, "127.0.0.1", None),
            ("api.example.com", 443, "::ffff:169.254.169.254", None),
            ("11.0.0.1", 443, "11.0.0.1", None),
            ("db.internal", 5432, "10.0.8.7", Some("10.0.8.7:5432")),
            ("db.internal", 5432, "10.0.9.7", None),
            ("model.internal", 80, "11.0.0.1", Some("127.0.0.1:8000")),
            ("a.b.internal", 80, "11.0.0.1", Some("11.0.0.1:80")),
            ("10.1.2.3", 22, "11.0.0.1", Some("10.1.2.3:22")),
        ] {
            assert_eq!(reach(&policy, host, port, resolved).as_deref(), expected, "{host}:{port}");
        }
    }

    #[test]
    fn a_flag_allows_one_port_of_one_host() {
        let mut policy = Policy::default();
        for flag in ["a.test", "*.b.test:80", "[::1]:22", "2001:db8::1"] {
            policy.allow(flag).unwrap();
        }
        for (host, port) in [("a.test", 443), ("x.b.test", 80), ("::1", 22), ("2001:db8::1", 443)] {
            assert!(reach(&policy, host, port, "11.0.0.1").is_some(), "{host}");
            assert!(reach(&policy, host, port + 1, "11.0.0.1").is_none(), "{host}");
        }
        for flag in ["a.test:0", "a.test:", "a.test:http", "https://a.test", ":80"] {
            assert!(policy.allow(flag).is_err(), "{flag}");
        }
    }

    proptest! {
        #[test]
        fn order_never_matters(
            rules in Just(Policy::parse("v1.toml", VERSION_1).unwrap().egress.to_vec()).prop_shuffle(),
            host in "(api\\.example\\.com|(db|model|x|x\\.y)\\.internal|10\\.1\\.2\\.3)",
            port in prop::sample::select(vec![22, 80, 443, 5432]),
            resolved in "(11\\.0\\.0\\.1|10\\.0\\.8\\.1|127\\.0\\.0\\.1)",
        ) {
            let written = Policy::parse("v1.toml", VERSION_1).unwrap();
            let mut shuffled = Policy::default();
            shuffled.egress.extend(rules);
            prop_assert_eq!(
                reach(&written, &host, port, &resolved),
                reach(&shuffled, &host, port, &resolved)
            );
        }
    }
}
