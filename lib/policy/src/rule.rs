//! One egress rule.

use std::net::SocketAddr;
use std::num::NonZeroU16;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::body::BodyRule;
use crate::host::{HostError, Pattern};
use crate::pattern::RequestPattern;

/// The port of a rule that names none.
pub(crate) const DEFAULT_PORT: u16 = 443;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Rule {
    /// The file and line, or the flag, that it came from.
    pub(crate) source: String,
    pub(crate) host: Pattern,
    pub(crate) ports: Vec<u16>,
    pub(crate) protocol: Protocol,
    /// What the name may resolve to, besides public addresses.
    pub(crate) addresses: Vec<IpNet>,
    /// Where to connect instead of resolving the name.
    pub(crate) connect_to: Option<SocketAddr>,
    /// The requests that it allows. None is any.
    pub(crate) allow: Option<Vec<RequestPattern>>,
    #[serde(default)]
    pub(crate) deny: Vec<RequestPattern>,
    #[serde(default)]
    pub(crate) inside: Vec<BodyRule>,
    /// The credential that the requests which it allows may carry.
    pub(crate) credential: Option<String>,
    /// The file of a private CA.
    pub(crate) ca: Option<String>,
}

/// What a rule's connections carry.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Protocol {
    #[default]
    #[serde(alias = "HTTP")]
    Http,
    #[serde(alias = "TCP")]
    Tcp,
}

impl Rule {
    pub(crate) fn from_flag(flag: &str) -> Result<Self, String> {
        let (target, protocol) =
            flag.strip_suffix("/tcp").map_or((flag, Protocol::Http), |rest| (rest, Protocol::Tcp));
        let (host, port) = match (target.parse::<Pattern>(), target.rsplit_once(':')) {
            (Err(HostError::Port), Some((host, port))) => {
                let port = port.parse::<NonZeroU16>();
                (host.parse(), port.map_err(|_| "a port is a number from 1 to 65535")?.get())
            }
            (host, _) => (host, DEFAULT_PORT),
        };
        Ok(Self {
            source: format!("--allow {flag}"),
            host: host.map_err(|error| format!("not a host: {error}"))?,
            ports: vec![port],
            protocol,
            addresses: Vec::new(),
            connect_to: None,
            allow: None,
            deny: Vec::new(),
            inside: Vec::new(),
            credential: None,
            ca: None,
        })
    }
}
