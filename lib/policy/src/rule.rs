//! One egress rule.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::body::BodyRule;
use crate::host::HostPattern;
use crate::pattern::RequestPattern;

/// The port of a rule that names none.
pub(crate) const DEFAULT_PORT: u16 = 443;

/// An `[[egress]]` table, or an `--allow` flag.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[expect(missing_docs, reason = "each field is a key of the table")]
pub struct Rule {
    /// The file and line, or the flag, that it came from.
    pub source: String,
    pub host: HostPattern,
    pub ports: Vec<u16>,
    pub protocol: Protocol,
    /// What the name may resolve to, besides public addresses.
    pub addresses: Vec<IpNet>,
    /// Where to connect instead of resolving the name.
    pub connect_to: Option<SocketAddr>,
    /// The requests that it allows. None is any.
    pub allow: Option<Vec<RequestPattern>>,
    #[serde(default)]
    pub deny: Vec<RequestPattern>,
    #[serde(default)]
    pub inside: Vec<BodyRule>,
    /// The credential that the requests which it allows may carry.
    pub credential: Option<String>,
    /// The file of a private CA.
    pub ca: Option<String>,
}

/// What a rule's connections carry.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Protocol {
    /// Requests, each of which is decided.
    #[default]
    #[serde(alias = "HTTP")]
    Http,
    /// Any bytes, unread.
    #[serde(alias = "TCP")]
    Tcp,
}

impl Rule {
    /// Its ports, as far as it may lead to loopback there.
    pub(crate) fn local_ports(&self) -> Vec<u16> {
        if let Some(address) = self.connect_to {
            return Vec::from_iter(may_be_local(address.ip()).then_some(address.port()));
        }
        let names_it = matches!(&self.host, HostPattern::Exact(host) if host.address().is_some_and(may_be_local));
        // A range can hold loopback without starting there.
        let holds_it = |range: &IpNet| {
            may_be_local(range.network()) || range.contains(&IpAddr::V4(Ipv4Addr::LOCALHOST))
        };
        if names_it || self.addresses.iter().any(holds_it) {
            self.ports.clone()
        } else {
            Vec::new()
        }
    }
}

fn may_be_local(ip: IpAddr) -> bool {
    let ip = ip.to_canonical();
    ip.is_loopback() || ip.is_unspecified()
}
