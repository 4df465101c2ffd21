//! TLS: towards the guest under the run's own CA, and towards servers with verification.

mod authority;
mod hello;
mod trust;

use std::sync::Arc;

pub use authority::Authority;
pub use hello::{check_start, mismatch};
pub use trust::Trust;

/// What is offered by ALPN, the preferred first.
pub const PROTOCOLS: [&[u8]; 2] = [b"h2", b"http/1.1"];

pub fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    #[allow(deprecated, reason = "ring has no post-quantum keys, but builds far sooner")]
    Arc::new(rustls::crypto::ring::default_provider())
}
