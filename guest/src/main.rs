//! The first process in every guest. It serves the host's requests, and relays DNS, TCP and FUSE.
//!
//! Nothing here is trusted: a guest that replaces all of it gains nothing.

mod boot;
mod bundle;
mod clone;
mod container;
mod control;
mod copy;
mod driver;
mod family;
mod launch;
mod net;
mod output;
mod process;
mod relay;
mod shares;
mod thrashing;
mod trust;
mod user;
mod vsock;

use std::process::ExitCode;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use rustix::system::{RebootCommand, reboot};

fn main() -> ExitCode {
    // It mounts over / and powers off, which must never happen on a host.
    if !rustix::process::getpid().is_init() {
        eprintln!("casemate-init runs only as the first process of a guest");
        return ExitCode::FAILURE;
    }
    if let [_, role, root @ ..] = &std::env::args().collect::<Vec<_>>()[..]
        && role == container::HOLDER
    {
        return container::hold(root);
    }
    if let Err(error) = boot::prepare().and_then(|()| control::serve()) {
        eprintln!("casemate-init: {error:#}");
        // The console is written from an interrupt, and the reason must be out before the end.
        let _ = rustix::termios::tcdrain(std::io::stderr());
    }
    let _ = reboot(RebootCommand::Restart);
    ExitCode::FAILURE
}

/// A panic aborts init, so no lock is ever left poisoned.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs `work` on a thread of its own, and waits for one if need be.
fn background(work: impl FnOnce() + Send + 'static) {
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
