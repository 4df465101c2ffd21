//! `casemate exec`.

use std::ffi::OsString;

use anyhow::{Context, Result};
use casemate_control::Client;
use casemate_state::{Home, Listing, Summary};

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
    let process = args.flags.process(args.command)?;
    Ok(conclude(&connect(home, &args.run)?.exec(process)?))
}

/// A sandbox that must be running. A pod goes by the id of each of its containers too, and that then
/// picks the container.
pub fn connect(home: &Home, run: &str) -> Result<Client> {
    let directory = home.find(Some(run))?;
    let client = Client::connect(&directory)?;
    let mut client = client
        .with_context(|| format!("the sandbox {run:?} is not running, and its files are gone"))?;
    let Summary { id, name, .. } =
        Listing::read(&directory).map(|own| own.summary).unwrap_or_default();
    let is_own_name =
        [Some(id), name].iter().flatten().any(|own| own.is_empty() || own.starts_with(run));
    client.container = (!is_own_name).then(|| run.into());
    client.note = note;
    Ok(client)
}
