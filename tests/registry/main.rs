//! Pulls and imports with the release `casemate`, against Debian's docker-registry on loopback and
//! what skopeo, umoci and GNU tar write. `cargo xtask test` sets that up.
#![allow(clippy::unwrap_used)]

mod auth;
mod concurrency;
mod faults;
mod guest;
mod layout;
mod network;
mod proxy;
mod pull;
mod registry;
mod tree;
mod user;
