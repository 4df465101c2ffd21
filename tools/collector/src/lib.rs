//! `casemate collect`, which keeps and cosigns records on another host, and the uploader that takes
//! them there. docs/reference/record.md has the protocol.
#![forbid(unsafe_code)]

mod identity;
mod server;
mod store;
mod uploader;

pub use server::{Collector, Settings};
pub use uploader::{UploadError, Uploader};

/// The largest body of a request.
const BODY_LIMIT: usize = 16 << 20;
/// The header in which a checkpoint's public key comes.
const KEY_HEADER: &str = "casemate-key";

/// The cryptography that Casemate's own clients and servers use.
pub fn provider() -> rustls::crypto::CryptoProvider {
    #[allow(deprecated, reason = "ring has no post-quantum keys, but builds far sooner")]
    rustls::crypto::ring::default_provider()
}
