//! Turns a supervisor into a background process, for `run -d`.

use std::io::{self, Write};

use anyhow::Result;
use rustix::process::{Signal, set_parent_process_death_signal};

use crate::jails::null;

/// Until it detaches, this process is told to end if the one that waits for it does.
pub(super) fn follow_parent() -> Result<()> {
    Ok(set_parent_process_death_signal(Some(Signal::TERM))?)
}

/// Prints the run's id, and lets go of everything that whoever started us could be waiting on.
pub(super) fn detach(id: &str) -> Result<()> {
    set_parent_process_death_signal(None)?;
    rustix::process::setsid()?;
    std::env::set_current_dir("/")?;
    casemate_jailer::close_inherited()?;
    writeln!(io::stdout(), "{id}")?;
    let null = null()?;
    rustix::stdio::dup2_stdin(&null)?;
    rustix::stdio::dup2_stderr(&null)?;
    Ok(rustix::stdio::dup2_stdout(&null)?)
}
