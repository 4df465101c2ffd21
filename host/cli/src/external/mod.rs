//! Subcommands that are programs of their own: `casemate NAME` runs the `casemate-NAME` beside it.
//!
//! The benchmark's arguments are declared here, so that `casemate` can complete them.

pub mod bench;

use std::env;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use casemate_images::{host_command, is_trusted};
use casemate_state::Home;

use crate::output::{CANNOT_TELL, note, report_error};

/// The environment variable in which `casemate` passes its own path.
const PROGRAM: &str = "CASEMATE_PROGRAM";

/// Arguments that the program parses for itself, `--help` among them.
#[derive(clap::Args)]
#[command(disable_help_flag = true)]
pub struct Forwarded {
    /// Pass --help to list them
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    args: Vec<std::ffi::OsString>,
}

/// Replaces this process with `name`, which gets the arguments after the subcommand.
pub fn exec(name: &str) -> Result<u8> {
    let path = sibling(name)?;
    let mut command = host_command(&path);
    // Flags of `casemate` itself may come before the subcommand.
    let args = env::args_os().skip(1).skip_while(|arg| arg.as_encoded_bytes().starts_with(b"-"));
    command.args(args.skip(1)).env(PROGRAM, env::current_exe()?);
    Err(command.exec()).with_context(|| format!("cannot run {}", path.display()))
}

/// The `main` of such a program. `run` also gets the path of `casemate`.
pub fn main<A: clap::Parser>(run: fn(&Home, PathBuf, &A) -> Result<u8>) -> ExitCode {
    let args = A::parse();
    let result = Home::from_env(note).map_err(Into::into).and_then(|home| {
        home.distrust_shares()?;
        let casemate = env::var_os(PROGRAM).map(std::path::absolute).transpose()?;
        run(&home, casemate.map_or_else(|| sibling("casemate"), Ok)?, &args)
    });
    result.inspect_err(report_error).unwrap_or(CANNOT_TELL).into()
}

/// A program in this one's directory. `PATH` is not searched.
fn sibling(name: &str) -> Result<PathBuf> {
    let path = env::current_exe()?.with_file_name(name);
    ensure!(
        path.is_file(),
        "{} is missing. Copy it there from the package or the build that this program came from, \
         or install them all: cargo install --locked --git URL casemate",
        path.display()
    );
    ensure!(
        is_trusted(&path),
        "cannot run {}: a sandbox has been able to write there. Install Casemate outside your shares",
        path.display()
    );
    Ok(path)
}
