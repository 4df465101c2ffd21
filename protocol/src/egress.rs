//! The guest's conversation with the broker: one [`Request`], one [`Reply`].

use serde::{Deserialize, Serialize};

use crate::frame::{GUEST_LIMIT, Message};

/// What a program in the guest tried to do.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// It sent a DNS query. The broker decides and records it, and asks nobody.
    Query {
        /// The name in the question.
        name: String,
        /// The question's type, by its IANA number.
        record_type: u16,
    },
    /// It opened a TCP connection. After [`Reply::Allowed`] the stream carries its bytes.
    Connect {
        /// The name that it had looked up, or else the bare address.
        host: String,
        /// The port.
        port: u16,
    },
}

/// The broker's answer.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reply {
    /// The policy allows it, and for a connection the server has accepted.
    Allowed,
    /// The policy does not allow it, for this reason.
    Denied(String),
    /// The policy allows it, but it did not work, for this reason.
    Failed(String),
}

impl Message for Request {
    const LIMIT: usize = GUEST_LIMIT;
}

impl Message for Reply {
    const LIMIT: usize = 4 * GUEST_LIMIT;
}
