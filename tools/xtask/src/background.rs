//! A build that runs beside other work.

use std::io;
use std::process::{Child, Command};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process, setpriority_process};

const LOWEST_PRIORITY: i32 = 19;

/// Dropping it interrupts it.
pub struct Background {
    product: &'static str,
    child: Child,
}

impl Background {
    pub fn start(product: &'static str, command: &mut Command) -> Result<Self> {
        let child = command.stdout(io::stderr()).spawn();
        Ok(Self { product, child: child.with_context(|| format!("cannot run {command:?}"))? })
    }

    /// The processes that it starts from now on inherit that.
    pub fn lower_priority(&self) {
        let _ = setpriority_process(Some(Pid::from_child(&self.child)), LOWEST_PRIORITY);
    }

    pub fn finish(mut self) -> Result<()> {
        ensure!(self.child.wait()?.success(), "cannot build {}", self.product);
        Ok(())
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        if let Ok(None) = self.child.try_wait() {
            let _ = kill_process(Pid::from_child(&self.child), Signal::TERM);
            let _ = self.child.wait();
        }
    }
}
