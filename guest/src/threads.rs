//! Init's threads, and their namespaces.

use std::fs::File;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{io, thread};

use rustix::thread::{UnshareFlags, move_into_link_name_space};

/// A panic aborts init, so no lock is ever left poisoned.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs `work` on a thread of its own, and waits for one if need be.
pub fn spawn_thread(work: impl FnOnce() + Send + 'static) {
    let work = Arc::new(Mutex::new(Some(work)));
    loop {
        let work = work.clone();
        let run = move || lock(&work).take().map(|work| work());
        if thread::Builder::new().stack_size(256 << 10).spawn(run).is_ok() {
            return;
        }
        thread::sleep(Duration::from_millis(10));
    }
}

/// Namespaces belong to threads, so one that is thrown away can enter them and leave no trace.
pub fn on_own_thread<T: Send>(work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
    thread::scope(|scope| {
        let thread = thread::Builder::new().spawn_scoped(scope, work)?;
        thread.join().map_err(|_| io::Error::other("a thread panicked"))?
    })
}

pub fn enter_namespaces<'a>(all: impl IntoIterator<Item = &'a File>) -> io::Result<()> {
    // A thread that shares its root and working directory cannot enter a mount namespace.
    unshare(UnshareFlags::FS)?;
    Ok(all.into_iter().try_for_each(|one| move_into_link_name_space(one.as_fd(), None))?)
}

pub fn unshare(flags: UnshareFlags) -> io::Result<()> {
    debug_assert!(!flags.contains(UnshareFlags::FILES));
    // SAFETY: only unsharing the descriptor table is unsafe, and no caller does.
    Ok(unsafe { rustix::thread::unshare_unsafe(flags) }?)
}
