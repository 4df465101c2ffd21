//! `casemate exec`.

use std::ffi::OsString;

use anyhow::{Context, Result};
use casemate_protocol::control::Output;
use casemate_state::Home;
use casemate_supervisor::Client;

use crate::note;
use crate::process::{Flags, conclude};

#[derive(clap::Args)]
#[command(after_help = "\
The command gets the environment, directory and user of the sandbox's own.

Examples:
  casemate exec work -- git status
  casemate exec -it work -- bash
  casemate exec --timeout 5m -w /src -e CI=1 work -- make test")]
pub struct Args {
    #[command(flatten)]
    flags: Flags,
    /// The sandbox's name or id
    run: String,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    command: Vec<OsString>,
}

pub fn run(home: &Home, args: Args) -> Result<u8> {
    let mut order = args.flags.order(args.command)?;
    if args.flags.detach {
        (order.stdin, order.output) = (false, Output::Discarded);
    }
    Ok(conclude(&connect(home, &args.run)?.exec(order, note)?))
}

/// A sandbox that must be running.
pub fn connect(home: &Home, run: &str) -> Result<Client> {
    let client = Client::connect(&home.find(Some(run))?)?;
    client.with_context(|| format!("the sandbox {run:?} is not running, and its files are gone"))
}
