//! The host's files that a guest is given, and their servers.

mod launch;
mod servers;
mod table;

pub(crate) use launch::{server_channels, taint, text};
pub(crate) use servers::Servers;
pub(crate) use table::Shares;
