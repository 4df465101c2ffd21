//! `casemate doctor` and `casemate gpu check`, which try this host with sandboxes of their own.

mod doctor;
mod gpu_check;

pub use doctor::{Finding, Health, examine};
pub use gpu_check::{Stage, check_gpu};
