//! What follows from the VMM ending as a whole, whichever thread fails.

use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::Result;

/// Ends the whole VMM, from any thread. It exits 0 if the guest powered off or reset.
pub fn exit(result: Result<()>) -> ! {
    if let Err(error) = &result {
        eprintln!("{error:#}");
    }
    std::process::exit(result.is_err().into())
}

/// A panic aborts the VMM, so no lock is ever left poisoned.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
