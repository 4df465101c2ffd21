//! Runs the release `casemate` as a user would, with real guests, on the engine that
//! `CASEMATE_ENGINE` names. `cargo xtask test` sets that up.
#![allow(clippy::unwrap_used)]

mod bad_input;
mod containers;
mod egress;
mod faults;
mod jails;
mod machine;
mod process;
mod servers;
mod user;
