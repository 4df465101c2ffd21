//! The supervisor: one for each sandbox. It starts and watches the jails, holds the record and the
//! signing key, and talks to the guest's init.
#![forbid(unsafe_code)]

mod broker;
mod canaries;
mod capture;
mod clock;
mod contain;
mod control;
mod delivery;
mod doctor;
mod engine;
mod execs;
mod failure;
mod fences;
mod gpus;
mod guest;
mod jails;
mod job;
mod monitor;
mod parser;
mod pod;
mod policy;
mod recorder;
mod refusals;
mod sandbox;
mod secrets;
mod shares;
mod signals;
mod source;
mod spec;
mod stream;
mod supervisor;
mod tenure;
mod terminal;
mod trial;

pub use capture::Assignment;
use casemate_state::{Home, PolicyFile, Template, new_signer, printable};
pub use control::{Change, Client, StandIn};
pub use delivery::uploader;
pub use doctor::{Finding, Health, examine};
pub use engine::{CMDLINE, Engine};
pub use gpus::{GpuRequest, Stage, check_gpu};
pub use job::{Caught, Ending, Job, Order};
pub use parser::Parser;
pub use pod::{Bind, Container, Ingress, Pod, run_pod};
pub use sandbox::{Happening, Sandbox};
pub use shares::Safeguards;
pub use signals::{relayed_signals, signal_number};
pub use spec::{Estate, Network, Spec};
pub use supervisor::run;
pub use terminal::{Raw, line_end, terminal_size};

use std::sync::{Mutex, MutexGuard, PoisonError};

use casemate_programs as programs;

/// What our locks guard stays usable after a panic: the log marks its own torn writes.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
