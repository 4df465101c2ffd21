//! What `run` and `exec` share: the flags of a command, and the message for how it ended.

use std::env;
use std::ffi::{OsStr, OsString};
use std::io::{self, IsTerminal};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use casemate_control::terminal::terminal_size;
use casemate_control::{ExitStatus, ProcessSpec, Seconds, Text, Timeout};

use crate::{note, units};

#[derive(clap::Args)]
pub struct Flags {
    /// Return once the command has started, and leave it running
    #[arg(short, long)]
    pub detach: bool,
    /// Pass stdin to the command
    #[arg(short, long)]
    interactive: bool,
    /// Give the command a terminal
    #[arg(short, long)]
    tty: bool,
    /// Set an environment variable. A name alone passes the host's value, if it has one
    #[arg(short, long, value_name = "NAME[=VALUE]")]
    env: Vec<OsString>,
    /// The command's working directory, made if it is missing
    #[arg(short, long, value_name = "DIR")]
    workdir: Option<PathBuf>,
    /// Who runs the command, by name or number
    #[arg(short, long, value_name = "USER[:GROUP]")]
    user: Option<String>,
    /// Kill the command and all that it started, with exit code 124, if it takes longer
    #[arg(long, value_name = "TIME", value_parser = units::duration)]
    timeout: Option<Duration>,
}

impl Flags {
    pub fn process(&self, args: Vec<OsString>) -> Result<ProcessSpec> {
        if let Some(workdir) = &self.workdir {
            ensure!(workdir.is_absolute(), "--workdir {} must start with /", workdir.display());
        }
        ensure!(
            !(self.interactive && self.tty) || self.detach || io::stdin().is_terminal(),
            "-i and -t together need a terminal on stdin: leave out -t"
        );
        Ok(ProcessSpec {
            args: args.into_iter().map(Text).collect(),
            env: environment(&self.env)?,
            workdir: self.workdir.clone().map(|path| Text(path.into())),
            user: self.user.clone(),
            stdin: self.interactive,
            terminal: self.tty.then(terminal_size),
            detach: self.detach,
            timeout: self.timeout.map(Seconds),
            rights: None,
        })
    }
}

/// Says what the exit code does not, and returns that.
pub fn conclude(status: &ExitStatus) -> u8 {
    match status {
        ExitStatus::Exited(exit) if exit.out_of_memory => {
            note(
                "the guest ran out of memory, and reports that it killed a process (see --memory)",
            );
        }
        ExitStatus::NotStarted { reason, .. } => note(reason),
        ExitStatus::TimedOut { process: Timeout::Killed } => {
            note("the time ran out, and the command was killed")
        }
        ExitStatus::TimedOut { process: Timeout::Exited } => note(
            "the time ran out after the command had ended, and the rest of its output was cut off",
        ),
        ExitStatus::TimedOut { process: Timeout::Unknown } => note(
            "the time ran out, and the guest has not reported the command's end. \
             `casemate stop` ends the sandbox without its help",
        ),
        ExitStatus::Killed => note("the sandbox was ended before the command"),
        ExitStatus::Interrupted { .. } => note("interrupted: the command was not waited for"),
        ExitStatus::Exited(_) | ExitStatus::Detached => {}
    }
    status.code()
}

fn environment(flags: &[OsString]) -> Result<Vec<(Text, Text)>> {
    let mut variables = Vec::new();
    for flag in flags {
        let mut parts = flag.as_bytes().splitn(2, |byte| *byte == b'=').map(OsStr::from_bytes);
        let name = parts.next().unwrap_or_default();
        ensure!(!name.is_empty(), "--env {flag:?} has no name");
        let value = parts.next().map(OsString::from).or_else(|| env::var_os(name));
        variables.extend(value.map(|value| (Text(name.into()), Text(value))));
    }
    Ok(variables)
}
