//! Host names and addresses, each with exactly one spelling.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// The longest name and the longest label in DNS (RFC 1035, 2.3.4), as text.
const NAME_LIMIT: usize = 253;
const LABEL_LIMIT: usize = 63;

/// What a request is aimed at.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Host(pub(crate) Kind);

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Kind {
    /// In lower case, with no trailing dot.
    Name(String),
    /// Never IPv4-mapped.
    Address(IpAddr),
}

/// Why some text is not a host.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "each has its message")]
pub enum HostError {
    #[error("it is a URL: give the host alone, such as api.example.com")]
    Url,
    #[error("it holds a port or is a malformed IPv6 address: give the host alone")]
    Port,
    #[error("it is not ASCII: write an international name in its xn-- form")]
    NotAscii,
    /// Resolvers would read it as an address, though it is not written as one.
    #[error("it ends in a number but is not an address in the form 192.0.2.1")]
    Numeric,
    #[error("a wildcard must be the first label, before a name: *.example.com or **.example.com")]
    Wildcard,
    #[error("a name is up to 253 characters, in labels of 1 to 63 letters, digits, - and _")]
    Syntax,
}

impl FromStr for Host {
    type Err = HostError;

    fn from_str(text: &str) -> Result<Self, HostError> {
        let bracketed = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
        let address = match bracketed {
            Some(inner) => inner.parse::<Ipv6Addr>().map(IpAddr::V6),
            None => text.parse(),
        };
        match address {
            Ok(address) => Ok(Self(Kind::Address(address.to_canonical()))),
            Err(_) => name(text).map(|name| Self(Kind::Name(name))),
        }
    }
}

impl Host {
    /// Unless it is a name.
    pub fn address(&self) -> Option<IpAddr> {
        if let Kind::Address(ip) = self.0 { Some(ip) } else { None }
    }

    /// `host:port`, with an IPv6 address in brackets.
    pub fn with_port(&self, port: u16) -> String {
        match self.0 {
            Kind::Address(IpAddr::V6(_)) => format!("[{self}]:{port}"),
            _ => format!("{self}:{port}"),
        }
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Kind::Name(name) => name.fmt(f),
            Kind::Address(address) => address.fmt(f),
        }
    }
}

/// The hosts that a rule covers.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum HostPattern {
    /// Just that host.
    Exact(Host),
    /// `*.name`: exactly one more label.
    Children(String),
    /// `**.name`: one or more.
    Descendants(String),
}

impl FromStr for HostPattern {
    type Err = HostError;

    fn from_str(text: &str) -> Result<Self, HostError> {
        if let Some(parent) = text.strip_prefix("**.") {
            name(parent).map(Self::Descendants)
        } else if let Some(parent) = text.strip_prefix("*.") {
            name(parent).map(Self::Children)
        } else {
            text.parse().map(Self::Exact)
        }
    }
}

impl fmt::Display for HostPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exact(host) => host.fmt(f),
            Self::Children(parent) => write!(f, "*.{parent}"),
            Self::Descendants(parent) => write!(f, "**.{parent}"),
        }
    }
}

impl HostPattern {
    /// Whether it covers `host`.
    pub fn matches(&self, host: &Host) -> bool {
        let labels_under = |parent: &str| match &host.0 {
            Kind::Name(name) => name.strip_suffix(parent)?.strip_suffix('.'),
            Kind::Address(_) => None,
        };
        match self {
            Self::Exact(exact) => exact == host,
            Self::Children(parent) => labels_under(parent).is_some_and(|own| !own.contains('.')),
            Self::Descendants(parent) => labels_under(parent).is_some(),
        }
    }

    /// Among patterns that match one host, a greater value is a narrower pattern.
    pub fn narrowness(&self) -> usize {
        match self {
            Self::Exact(_) => NAME_LIMIT + 2,
            Self::Children(_) => NAME_LIMIT + 1,
            Self::Descendants(parent) => parent.len(),
        }
    }
}

fn name(text: &str) -> Result<String, HostError> {
    let name = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
    let is_label = |label: &str| {
        (1..=LABEL_LIMIT).contains(&label.len())
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
    };
    if name.contains('/') {
        Err(HostError::Url)
    } else if name.contains(':') {
        Err(HostError::Port)
    } else if name.contains('*') {
        Err(HostError::Wildcard)
    } else if !name.is_ascii() {
        Err(HostError::NotAscii)
    } else if name.len() > NAME_LIMIT || !name.split('.').all(is_label) {
        Err(HostError::Syntax)
    } else if name.rsplit('.').next().is_some_and(is_number) {
        Err(HostError::Numeric)
    } else {
        Ok(name)
    }
}

/// As `inet_aton` sees it, to which `0x7f.1` and `2130706433` both mean 127.0.0.1.
fn is_number(label: &str) -> bool {
    match label.strip_prefix("0x") {
        Some(digits) => digits.bytes().all(|byte| byte.is_ascii_hexdigit()),
        None => label.bytes().all(|byte| byte.is_ascii_digit()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn matches(pattern: &str, host: &str) -> bool {
        pattern.parse::<HostPattern>().unwrap().matches(&host.parse().unwrap())
    }

    #[test]
    fn spellings_of_one_host_are_equal() {
        assert!(matches("API.Example.com.", "api.example.COM"));
        assert!(matches("192.0.2.1", "::ffff:192.0.2.1"));
        assert!(matches("[2001:db8::1]", "2001:DB8:0::1"));
    }

    #[test]
    fn wildcards_stop_at_label_borders() {
        assert!(matches("*.example.com", "a.example.com"));
        assert!(!matches("*.example.com", "a.b.example.com"));
        assert!(matches("**.example.com", "a.b.example.com"));
        for host in ["example.com", "badexample.com", "a.example.com.evil.test"] {
            assert!(!matches("*.example.com", host) && !matches("**.example.com", host), "{host}");
        }
    }

    #[test]
    fn what_is_not_a_host_says_why() {
        let long = format!("{}.test", "a".repeat(64));
        for (text, why) in [
            ("https://example.com", HostError::Url),
            ("example.com:443", HostError::Port),
            ("bücher.test", HostError::NotAscii),
            ("2130706433", HostError::Numeric),
            ("0x7f.0x1", HostError::Numeric),
            ("127.1", HostError::Numeric),
            ("010.0.0.1", HostError::Numeric),
            ("*", HostError::Wildcard),
            ("a.*.test", HostError::Wildcard),
            ("", HostError::Syntax),
            ("a..test", HostError::Syntax),
            ("a\0.test", HostError::Syntax),
            (&long, HostError::Syntax),
        ] {
            assert_eq!(text.parse::<HostPattern>(), Err(why), "{text:?}");
        }
    }
}
