//! What a ceiling lets a sandbox be given besides its policy: published ports, and devices.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

/// A `[ceiling]` table, or what flags ask for. The default is nothing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Allowance {
    /// For `--publish`.
    pub publish: Vec<Ports>,
    /// For `--gpu N`.
    pub gpus: usize,
    /// PCI addresses, with their domains and in lower case.
    pub devices: Vec<String>,
}

/// The ports from `first` to `last` at one address of the host. Port 0 is any that is free.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[expect(missing_docs, reason = "the first line covers its fields")]
pub struct Ports {
    pub address: IpAddr,
    pub first: u16,
    pub last: u16,
}

impl Allowance {
    pub(crate) fn is_nothing(&self) -> bool {
        *self == Self::default()
    }
}
