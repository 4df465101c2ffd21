//! `casemate policy`.

mod diff;
mod grants;
mod import;
mod show;
mod suggest;
mod test;
mod url;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use casemate_policy::{PRESETS, SCHEMA, preset};
use casemate_state::{Home, read_policy};
use serde_json::json;

use crate::record::Keys;
use crate::{NO, YES, note, say, say_json};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print all that a run or a policy file allows, where each grant came from, and who can change it
    #[command(
        after_help = "Examples:\n  casemate policy show work\n  casemate policy show policy.toml"
    )]
    Show(RunArgs),
    /// Decide one request: exit 0 if it is allowed, 1 if not
    Test(test::Args),
    /// Prove whether NEW allows anything that OLD does not: exit 0 if not, 1 if so, 2 if undecided
    Diff(diff::Args),
    /// Change a live sandbox's policy: exit 0 if it is set, 1 if it needs --accept-wider
    Set(diff::SetArgs),
    /// Print the narrowest rules that would allow what a run was denied
    #[command(after_help = "Example:\n  casemate policy suggest work > more.toml")]
    Suggest(RunArgs),
    /// Convert an NVIDIA OpenShell policy
    Import(import::Args),
    /// Check a policy file: exit 0 if it is valid, 1 if not, 2 if it cannot be read
    #[command(after_help = "Example:\n  casemate policy check policy.toml")]
    Check {
        file: PathBuf,
        /// Print the answer as JSON
        #[arg(long)]
        json: bool,
    },
    /// Print a built-in policy, or list them all
    #[command(after_help = "Example:\n  casemate policy preset github > policy.toml")]
    Preset {
        name: Option<String>,
        /// Print each one's name and text as JSON
        #[arg(long)]
        json: bool,
    },
    /// Print the JSON Schema of a policy file, for editors
    #[command(after_help = "Example:\n  casemate policy schema > policy.schema.json")]
    Schema,
}

#[derive(clap::Args)]
pub struct RunArgs {
    /// A run's id or name, or the directory of its record. `show` also takes a policy file
    run: String,
    #[command(flatten)]
    keys: Keys,
    /// Print the answer as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(home: &Home, command: &Command) -> Result<u8> {
    match command {
        Command::Show(args) => show::run(home, args),
        Command::Test(args) => test::run(home, args),
        Command::Diff(args) => diff::run(home, args),
        Command::Set(args) => diff::set(home, args),
        Command::Suggest(args) => suggest::run(home, args),
        Command::Import(args) => import::run(args),
        Command::Check { file, json } => check(file, *json),
        Command::Preset { name, json } => show_presets(name.as_deref(), *json),
        Command::Schema => Ok(SCHEMA.lines().try_for_each(say).map(|()| YES)?),
    }
}

fn show_presets(name: Option<&str>, json: bool) -> Result<u8> {
    let one = name.map(preset).transpose()?;
    if json {
        let all = BTreeMap::from_iter(one.map_or(PRESETS.into(), |one| vec![one]));
        say_json(&serde_json::to_string(&all)?)?;
    } else if let Some((_, text)) = one {
        text.lines().try_for_each(say)?;
    } else {
        for (name, text) in PRESETS {
            let comment = text.split(['#', '\n']).nth(1).unwrap_or_default();
            say(&format!("{name:12}{}", comment.split(". ").next().unwrap_or_default()))?;
        }
    }
    Ok(YES)
}

fn check(file: &Path, json: bool) -> Result<u8> {
    let (warnings, error) = match read_policy(file) {
        Ok(policy) => (casemate_policy_analysis::warnings(&policy), None),
        Err(casemate_state::Error::Policy(error)) => (Vec::new(), Some(error.to_string())),
        Err(error) => return Err(error.into()),
    };
    if json {
        let answer = json!({ "valid": error.is_none(), "error": error, "warnings": warnings });
        say_json(&answer.to_string())?;
    } else {
        warnings.iter().for_each(|own| note(&format!("{}: warning: {}", own.source, own.message)));
        say(error.as_deref().unwrap_or("valid"))?;
    }
    Ok(if error.is_none() { YES } else { NO })
}
