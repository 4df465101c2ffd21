//! What can be recorded of the broker.

use std::net::SocketAddr;

use casemate_protocol::frame::Message;
use serde::{Deserialize, Serialize};

use super::decision::Decision;

/// The only events that the broker can have recorded.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(tag = "kind")]
pub enum BrokerEvent {
    /// The guest looked a name up. Nothing left the host.
    #[serde(rename = "dns.query")]
    DnsQuery {
        host: String,
        /// The question's type, by its IANA number.
        record_type: u16,
        /// Whether any rule covers the name.
        #[serde(flatten)]
        decision: Decision,
    },
    /// The broker is about to resolve an allowed name on the host.
    #[serde(rename = "net.resolve")]
    NetResolve {
        /// The connection's number within the run.
        connection: u64,
        host: String,
        /// The rule that allows it.
        #[serde(flatten)]
        decision: Decision,
    },
    /// The guest asked for a connection. If it is allowed, the broker is about to make it.
    #[serde(rename = "net.connect")]
    NetConnect {
        /// The connection's number within the run.
        connection: u64,
        /// The name or address that the guest asked for.
        host: String,
        /// The port that the guest asked for.
        port: u16,
        /// The address that was decided on, if it came to one.
        #[serde(skip_serializing_if = "Option::is_none")]
        address: Option<SocketAddr>,
        /// The host's proxy, if the connection goes through one.
        #[serde(skip_serializing_if = "Option::is_none")]
        proxy: Option<String>,
        /// Whether the name went to the proxy with none of its addresses checked.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        address_unchecked: bool,
        #[serde(flatten)]
        decision: Decision,
    },
    /// A client connected to a published port, and is about to be passed to the guest.
    #[serde(rename = "net.accept")]
    NetAccept {
        /// The connection's number within the run.
        connection: u64,
        peer: SocketAddr,
        /// The host's address that it connected to.
        address: SocketAddr,
        /// The guest's port.
        port: u16,
        /// The flag that allows it.
        #[serde(flatten)]
        decision: Decision,
    },
    /// An allowed connection is over, or could not be made.
    #[serde(rename = "net.close")]
    NetClose {
        /// The connection's number within the run.
        connection: u64,
        /// Bytes to the other side.
        bytes_out: u64,
        /// Bytes from the other side.
        bytes_in: u64,
        /// What broke it, if anything did.
        #[serde(skip_serializing_if = "Option::is_none")]
        error: Option<String>,
    },
    /// The guest made an HTTP request. If it is allowed, the broker is about to send it.
    #[serde(rename = "http.request")]
    HttpRequest {
        /// Its number within the run.
        request: u64,
        method: String,
        url: String,
        /// The names of the credentials that it is to carry.
        credentials: Vec<String>,
        /// What its body asks for, where a rule has read that.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        acts: Vec<String>,
        #[serde(flatten)]
        decision: Decision,
    },
    /// A request has a credential's placeholder in a header. If that is allowed, the secret is
    /// about to take its place.
    #[serde(rename = "credential.use")]
    CredentialUse {
        request: u64,
        credential: String,
        #[serde(flatten)]
        decision: Decision,
    },
    /// An allowed request is over.
    #[serde(rename = "http.response")]
    HttpResponse {
        request: u64,
        /// The server's status, if it gave one.
        status: Option<u16>,
        /// The size of the request's body.
        bytes_out: u64,
        /// Its digest.
        digest_out: String,
        /// The size of the response's body, as the guest got it.
        bytes_in: u64,
        /// Its digest.
        digest_in: String,
        /// What broke it, if anything did.
        #[serde(skip_serializing_if = "Option::is_none")]
        error: Option<String>,
    },
    /// The guest has touched a canary.
    #[serde(rename = "canary.touch")]
    CanaryTouch {
        /// Its number within the run.
        canary: usize,
        seen_in: CanaryLocation,
        /// The name, the request or the path.
        place: String,
    },
    /// The broker decides by the policy of a `policy.set` from here on.
    #[serde(rename = "policy.apply")]
    PolicyApply {
        /// The digest of that policy.
        policy: String,
    },
    /// The guest sent something that is no request, or went past a limit.
    #[serde(rename = "broker.refuse")]
    Refuse {
        #[serde(flatten)]
        decision: Decision,
    },
}

impl BrokerEvent {
    pub(crate) const KINDS: &[&str] = &[
        "dns.query",
        "net.resolve",
        "net.connect",
        "net.accept",
        "net.close",
        "http.request",
        "credential.use",
        "http.response",
        "canary.touch",
        "policy.apply",
        "broker.refuse",
    ];

    /// The decision, if the event has one.
    pub fn decision(&self) -> Option<&Decision> {
        match self {
            Self::DnsQuery { decision, .. }
            | Self::NetResolve { decision, .. }
            | Self::NetConnect { decision, .. }
            | Self::NetAccept { decision, .. }
            | Self::HttpRequest { decision, .. }
            | Self::CredentialUse { decision, .. }
            | Self::Refuse { decision } => Some(decision),
            Self::NetClose { .. }
            | Self::HttpResponse { .. }
            | Self::CanaryTouch { .. }
            | Self::PolicyApply { .. } => None,
        }
    }
}

impl Message for BrokerEvent {
    const LIMIT: usize = 256 << 10;
}

/// Where a canary was seen.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum CanaryLocation {
    /// In a name that the guest looked up or connected to.
    Host,
    /// In a request's target or headers.
    Head,
    /// In a request's body.
    Body,
    /// The guest opened its file.
    File,
}
