//! `casemate share`, and the `--share` of `run`.

use anyhow::{Context, Result, anyhow};
use casemate_policy::share::Share;
use casemate_supervisor::Home;

use crate::{YES, exec, note};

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
    let share = parse("casemate share", &args.share)?;
    exec::connect(home, &args.run)?.share(share, note).map(|()| YES)
}

/// `origin` is what the user typed before `text`.
pub fn parse(origin: &str, text: &str) -> Result<Share> {
    let source = format!("{origin} {text}");
    let share = Share::from_flag(text, source.clone()).map_err(|why| anyhow!("{source}: {why}"))?;
    // A shell leaves the tilde of `--share=~/x` as it is.
    let at_home = share.host.strip_prefix("~").ok().zip(std::env::home_dir());
    let host = at_home
        .map_or_else(|| std::path::absolute(&share.host), |(rest, home)| Ok(home.join(rest)))?;
    host.to_str().with_context(|| format!("{source}: {} is not UTF-8", host.display()))?;
    Ok(Share { host, ..share })
}
