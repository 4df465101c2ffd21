//! `casemate share`.

use anyhow::Result;
use casemate_control::Request;
use casemate_state::{Home, parse_share};

use crate::{YES, exec};

#[derive(clap::Args)]
#[command(after_help = "Example:\n  casemate share work ./data:/data:ro")]
pub struct Args {
    /// The sandbox's name or id
    run: String,
    /// A directory or file of the host, and its path in the guest. Options: ro, no-undo, reveal[=PATTERN], writable=PATTERN
    #[arg(value_name = "HOST:GUEST[:OPTION,...]")]
    share: String,
}

pub fn run(home: &Home, args: &Args) -> Result<u8> {
    let share = parse_share("casemate share", &args.share)?;
    exec::connect(home, &args.run)?.perform(Request::Share { share: share.into() })?;
    Ok(YES)
}
