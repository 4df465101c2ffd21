//! The network broker, as the supervisor has it.

mod channel;
mod launch;
mod policy;

pub(crate) use channel::{Channel, PolicyReport};
pub(crate) use launch::{Inputs, local_proxy_ports};
pub(crate) use policy::PolicyUpdater;
