//! The supervisor: one for each sandbox. It starts and watches the jails, holds the record and the
//! signing key, and talks to the guest's init.
#![forbid(unsafe_code)]

mod assure;
mod authority;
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
mod home;
mod jails;
mod job;
mod listing;
mod monitor;
mod output;
mod pod;
mod policy;
mod programs;
mod recorder;
mod refusals;
mod sandbox;
mod scratch;
mod secrets;
mod shares;
mod signals;
mod source;
mod spec;
mod stream;
mod supervisor;
mod taint;
mod template;
mod tenure;
mod terminal;
mod text;
mod trial;

pub use assure::{Assurance, Level, assure, was_contained};
pub use authority::new_signer;
pub use capture::Assignment;
pub use control::{Change, Client, StandIn};
pub use delivery::uploader;
pub use doctor::{Finding, Health, examine};
pub use engine::{CMDLINE, Engine};
pub use gpus::{GpuRequest, Stage, check_gpu};
pub use home::{Home, is_name, is_running};
pub use job::{Caught, Ending, Job, Order};
pub use listing::{State, Summary};
pub use output::{OutputReader, Piece};
pub use pod::{Bind, Container, Ingress, Pod, run_pod};
pub use policy::{PolicyFile, bound_by, locate, read_policy, writable_roots};
pub use programs::{probe_program, vmm_program, workload_program};
pub use sandbox::{Happening, Sandbox};
pub use shares::{Safeguards, check_links};
pub use signals::{relayed_signals, signal_number};
pub use spec::{Estate, Network, Spec};
pub use supervisor::run;
pub use template::{Manifest, Template};
pub use terminal::{Raw, line_end, terminal_size};
pub use text::printable;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// What our locks guard stays usable after a panic: the log marks its own torn writes.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
