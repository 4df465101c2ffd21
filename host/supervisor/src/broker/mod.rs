//! The network broker, as the supervisor has it.

mod channel;
mod launch;
mod policy;

pub(crate) use channel::{Attestation, Channel};
pub(crate) use launch::{BUNDLES, Inputs, local_proxy_ports, read_cas};
pub(crate) use policy::PolicyUpdater;
