//! `casemate policy diff`, and `set`, which makes the same proof.

use std::path::{self, PathBuf};

use anyhow::Result;
use casemate_control::{Error, PolicyChange, Request, Response};
use casemate_policy_analysis::{Comparison, compare};
use casemate_state::{Home, PolicyFile, locate};
use serde_json::{Value, json};

use super::grants::policy_of;
use crate::{CANNOT_TELL, NO, YES, exec, note, say, say_json};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  casemate policy diff old.toml new.toml
  git show main:policy.toml | casemate policy diff --folder . /dev/stdin policy.toml")]
pub struct Args {
    /// A policy file, or a run
    old: PathBuf,
    /// A policy file, or a run
    new: PathBuf,
    /// Where the relative paths of both start [default: each one's own directory]
    #[arg(long = "folder", value_name = "DIR")]
    directory: Option<PathBuf>,
    /// Print the answer as JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
#[command(after_help = "Example:\n  casemate policy set work policy.toml --accept-wider")]
pub struct SetArgs {
    /// The id or name of a sandbox that is running
    run: String,
    /// Its rules and limits take the place of all that the sandbox has, also from flags
    file: PathBuf,
    /// Set it even if it allows something new, or if that cannot be decided
    #[arg(long)]
    accept_wider: bool,
    /// Print the answer as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(home: &Home, args: &Args) -> Result<u8> {
    let mut old = policy_of(home, &args.old)?;
    let mut new = policy_of(home, &args.new)?;
    if let Some(directory) = &args.directory {
        old.directory = path::absolute(directory)?;
        new.directory.clone_from(&old.directory);
    }
    let comparison = compare(&old, &new, &locate);
    if args.json {
        say_json(&as_json(&comparison).to_string())?
    } else {
        tell(&comparison)?
    }
    Ok(verdict(&comparison).1)
}

pub fn set(home: &Home, args: &SetArgs) -> Result<u8> {
    let file = PolicyFile::read(&args.file)?;
    let request = Request::SetPolicy { file, accept_wider: args.accept_wider };
    let Response::Policy(PolicyChange { is_set, comparison }) =
        exec::connect(home, &args.run)?.call(request)?
    else {
        return Err(Error::Unexpected.into());
    };
    if args.json {
        let mut answer = as_json(&comparison);
        answer["set"] = is_set.into();
        say_json(&answer.to_string())?;
    } else {
        tell(&comparison)?;
        match is_set {
            true => say(&format!("{} now has this policy", args.run))?,
            false => note("nothing has changed. To set it all the same, pass --accept-wider"),
        }
    }
    Ok(if is_set { YES } else { NO })
}

/// One witness settles it, whatever else is undecided.
fn verdict(comparison: &Comparison) -> (&'static str, u8) {
    match (comparison.widenings.is_empty(), comparison.undecided.is_empty()) {
        (true, true) => ("no_wider", YES),
        (true, false) => ("undecided", CANNOT_TELL),
        (false, _) => ("wider", NO),
    }
}

fn as_json(comparison: &Comparison) -> Value {
    let Comparison { widenings, undecided } = comparison;
    json!({ "verdict": verdict(comparison).0, "widenings": widenings, "undecided": undecided })
}

fn tell(comparison: &Comparison) -> Result<()> {
    say(&verdict(comparison).0.replace('_', " "))?;
    for own in &comparison.widenings {
        say(&format!("  {} allows {}", own.rule, own.witness))?;
        let reach = |name| say(&format!("    NEW REACH of the credential {name}"));
        own.credentials.iter().try_for_each(reach)?;
        say(&format!("    before: {}", own.before))?;
    }
    Ok(comparison.undecided.iter().try_for_each(|why| say(&format!("  undecided: {why}")))?)
}
