//! What the host works out about a policy before it is used: proofs, warnings, descriptions and
//! suggestions. No jailed program has this code. Pure: nothing here does I/O.
#![forbid(unsafe_code)]

mod allowance;
mod ceiling;
mod compare;
mod credential;
mod describe;
mod suggest;
#[cfg(test)]
mod tests;
mod update;

use std::path::{Path, PathBuf};

use casemate_policy::Policy;
use casemate_policy::share::Share;

pub use ceiling::{CeilingError, bound_by, check_allowance, check_shares};
pub use compare::{Comparison, Warning, Widening, Witness, compare, warnings};
pub use describe::{Term, terms};
pub use suggest::Suggestions;
pub use update::{UpdateError, update};

/// Gives the absolute path, free of links, that a policy in a directory means by a path.
pub type Locate<'a> = &'a dyn Fn(&Path, &str) -> PathBuf;

/// Each with the path that it leads to.
fn located_shares(policy: &Policy, locate: Locate) -> Vec<Share> {
    let host = |own: &Share| locate(&policy.directory, &own.host.to_string_lossy());
    policy.shares.iter().map(|own| Share { host: host(own), ..own.clone() }).collect()
}

/// Each of `[limits]`, with its key.
fn limits(Policy { limits, .. }: &Policy) -> [(&'static str, Option<u64>); 3] {
    [
        ("connections", limits.connections.map(u64::from)),
        ("requests_per_second", limits.requests_per_second.map(u64::from)),
        ("bytes_out", limits.bytes_out),
    ]
}
