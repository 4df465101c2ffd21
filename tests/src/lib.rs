//! What the suites share: a user who runs the built `casemate`, and servers for its guests to reach.
//!
//! Everything here panics where it fails, which fails the test. Without the feature `vm` the crate is
//! empty, so that the unit tests do not wait for it.
#![cfg(feature = "vm")]
#![forbid(unsafe_code)]
#![allow(clippy::unwrap_used)]

mod host;
mod process;
mod servers;
mod tls;
mod user;

pub use host::{
    busybox, cache, cgroups, distribution_kernel, has_dedicated_users, is_emulated, is_root,
    isolated, kernel_entry, setting,
};
pub use process::{Finished, PATIENCE, Run, Running, eventually, is_alive, send};
pub use servers::{Server, name_server};
pub use tls::TlsServer;
pub use user::User;

/// Bytes in which any loss, repeat or reordering shows.
pub fn noise(mib: usize) -> Vec<u8> {
    let words =
        (0..(mib as u64) << 17).map(|n| n.wrapping_mul(0x9e37_79b9_7f4a_7c15).to_le_bytes());
    words.collect::<Vec<_>>().into_flattened()
}

/// The arguments in a line that has no quotes.
pub fn words(line: &str) -> Vec<&str> {
    line.split_whitespace().collect()
}

/// The host's clock, as `date +%s` gives it.
pub fn now() -> u64 {
    std::time::UNIX_EPOCH.elapsed().unwrap().as_secs()
}
