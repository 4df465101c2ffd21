//! Waits that end at a deadline, or when the user interrupts, so that what was started is cleaned up.

use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};

static INTERRUPTED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

pub(crate) fn catch_signals() -> Result<()> {
    for signal in [SIGINT, SIGTERM, SIGHUP, SIGQUIT] {
        signal_hook::flag::register(signal, INTERRUPTED.clone())?;
    }
    Ok(())
}

pub(crate) fn check_interrupted() -> Result<()> {
    ensure!(!INTERRUPTED.load(Ordering::Relaxed), "interrupted");
    Ok(())
}

/// Until `source` can be read.
pub(crate) fn readable(source: impl AsFd, timeout: Duration) -> Result<()> {
    check_interrupted()?;
    let deadline = Instant::now() + timeout;
    loop {
        let left = deadline.saturating_duration_since(Instant::now()).try_into()?;
        match poll(&mut [PollFd::new(&source, PollFlags::IN)], Some(&left)) {
            Err(Errno::INTR) => check_interrupted()?,
            ready => {
                ensure!(ready? > 0, "nothing came in {timeout:?}");
                return Ok(());
            }
        }
    }
}
