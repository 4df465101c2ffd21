//! The supervisor: one for each sandbox. It starts and watches the jails, holds the record and the
//! signing key, and talks to the guest's init.
#![forbid(unsafe_code)]

mod broker;
mod doctor;
mod engine;
mod failure;
mod foreground;
mod guest;
mod home;
mod jails;
mod programs;
mod recorder;
mod sandbox;
mod stream;
mod text;

pub use doctor::{Finding, Health, examine};
pub use engine::Engine;
pub use foreground::{Ending, Job, run};
pub use home::Home;
pub use sandbox::{Happening, Sandbox, Spec};
pub use text::printable;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// What our locks guard stays usable after a panic: the log marks its own torn writes.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
