//! `casemate collect`, which keeps and cosigns records on another host. `casemate-uploader` is its
//! client, and docs/reference/record.md has the protocol.
#![forbid(unsafe_code)]

mod identity;
mod server;
mod store;

pub use server::{Collector, Settings};
