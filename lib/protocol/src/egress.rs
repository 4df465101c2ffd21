//! The guest's conversation with the broker: one [`Request`], one [`Reply`].
//!
//! An allowed connection's bytes then go both ways in chunks: a little-endian `u32` length and that
//! many bytes. An empty chunk is a half-close. A stream that ends without one is a reset, which
//! vsock itself cannot tell from a close.

use serde::{Deserialize, Serialize};

use crate::frame::{GUEST_LIMIT, Message};

/// The size of the length before a chunk.
pub const CHUNK_PREFIX: usize = 4;

/// Fills in the length of a chunk whose bytes follow room for it.
pub fn write_chunk_length(chunk: &mut [u8]) {
    let (prefix, bytes) = chunk.split_at_mut(CHUNK_PREFIX);
    prefix.copy_from_slice(&(bytes.len() as u64).to_le_bytes()[..CHUNK_PREFIX]);
}

/// What the guest asks of the broker. The init in a stored template knows the names on the wire.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// A program sent a DNS query. The broker decides and records it, and asks nobody.
    Query {
        /// The name in the question.
        name: String,
        /// The question's type, by its IANA number.
        record_type: u16,
    },
    /// A program opened a TCP connection. After [`Reply::Allowed`] the stream carries chunks.
    Connect {
        /// The name that it had looked up, or else the bare address.
        host: String,
        /// The port.
        port: u16,
    },
    /// Asks for the next connection to a published port. After [`Reply::Incoming`] the stream
    /// carries chunks.
    Accept,
    /// Asks for [`Reply::CaCert`].
    #[serde(rename = "Trust")]
    GetCaCert,
    /// Asks for [`Reply::Allowed`] once no connection has more to send to its server.
    Flush,
}

/// The broker's answer.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reply {
    /// The policy allows the query, or the connection has someone at its other end: a server, or
    /// the broker itself, which may yet refuse what is sent.
    Allowed,
    /// A client on the host wants this port of the guest.
    Incoming(u16),
    /// The certificate of the run's CA, as PEM.
    #[serde(rename = "Authority")]
    CaCert(String),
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
