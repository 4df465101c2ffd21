//! What a reviewer does on the host: collecting, following, exporting and assuring. No guest can tell
//! the engines apart by any of it, so it runs on the emulated one. `cargo xtask test` sets that up.
#![allow(clippy::unwrap_used)]

mod assure;
mod capture;
mod collector;
mod drill;
mod follow;
mod interop;
mod judge;
mod other_users;
mod parser;
mod policy;
