//! `casemate policy`, and reading a policy for `run`.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use casemate_policy::{FILE_LIMIT, ParseError, Policy};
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
}

pub fn run(Command::Check { file, json }: &Command) -> Result<u8> {
    let error = match read(file) {
        Ok(_) => None,
        Err(error) => Some(error.downcast::<ParseError>()?.to_string()),
    };
    if *json {
        say_json(&json!({ "valid": error.is_none(), "error": error }).to_string())?;
    } else {
        say(error.as_deref().unwrap_or("valid"))?;
    }
    Ok(if error.is_none() { YES } else { NO })
}

pub fn read(path: &Path) -> Result<Policy> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(FILE_LIMIT as u64 + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read the policy {}", path.display()))?;
    Ok(Policy::parse(&path.to_string_lossy(), &bytes)?)
}
