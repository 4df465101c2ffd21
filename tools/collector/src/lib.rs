//! `casemate collect`, which keeps and cosigns records on another host, and the courier that takes
//! them there. docs/collector.md has the protocol.
#![forbid(unsafe_code)]

mod courier;
mod identity;
mod server;
mod store;

pub use courier::{Courier, Setback};
pub use server::{Collector, Settings};

/// The largest body of a request.
const BODY_LIMIT: usize = 16 << 20;
/// The header in which a checkpoint's public key comes.
const KEY_HEADER: &str = "casemate-key";

/// The cryptography that Casemate's own clients and servers use.
pub fn provider() -> rustls::crypto::CryptoProvider {
    #[allow(deprecated, reason = "ring has no post-quantum keys, but builds far sooner")]
    rustls::crypto::ring::default_provider()
}
