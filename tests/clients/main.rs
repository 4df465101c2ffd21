//! Unmodified clients in a guest, against real servers on loopback, through the broker. None is
//! told of a CA or holds a secret. `cargo xtask test --all` sets this up.
#![allow(clippy::unwrap_used)]

mod packages;
mod shares;
mod site;
mod streams;
mod web;
