//! `casemate policy`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use casemate_policy::{PRESETS, ParseError, preset};
use casemate_runtime::read_policy;
use serde_json::json;

use crate::{NO, YES, say, say_json};

#[derive(clap::Subcommand)]
pub enum Command {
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
}

pub fn run(command: &Command) -> Result<u8> {
    match command {
        Command::Check { file, json } => check(file, *json),
        Command::Preset { name, json } => show_presets(name.as_deref(), *json),
    }
}

fn show_presets(name: Option<&str>, json: bool) -> Result<u8> {
    let one = name.map(preset).transpose().map_err(anyhow::Error::msg)?;
    match (one, json) {
        (_, true) => {
            let all: BTreeMap<_, _> =
                one.map_or(PRESETS.into(), |one| vec![one]).into_iter().collect();
            say_json(&serde_json::to_string(&all)?)?;
        }
        (Some((_, text)), _) => text.lines().try_for_each(say)?,
        (None, _) => PRESETS.iter().try_for_each(|(name, text)| {
            say(&format!(
                "{name:12}{}",
                text.split(['#', '\n'])
                    .nth(1)
                    .unwrap_or_default()
                    .split(". ")
                    .next()
                    .unwrap_or_default()
            ))
        })?,
    }
    Ok(YES)
}

fn check(file: &Path, json: bool) -> Result<u8> {
    let error = match read_policy(file) {
        Ok(_) => None,
        Err(error) => Some(error.downcast::<ParseError>()?.to_string()),
    };
    if json {
        say_json(&json!({ "valid": error.is_none(), "error": error }).to_string())?;
    } else {
        say(error.as_deref().unwrap_or("valid"))?;
    }
    Ok(if error.is_none() { YES } else { NO })
}
