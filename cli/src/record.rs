//! `casemate verify` and `casemate export`.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use casemate_evidence::{PublicKey, Status, Verification};
use casemate_runtime::Home;
use serde_json::json;

use crate::{CANNOT_TELL, NO, YES, say, say_json};

#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  casemate verify work\n  casemate verify ./record --key runner.pub"
)]
pub struct VerifyArgs {
    /// A run's name or id, or an exported folder [default: the newest run]
    #[arg(value_name = "RUN|DIR")]
    run: Option<PathBuf>,
    /// The public key that must have signed it, or a file that holds the key [default: your own]
    #[arg(long)]
    key: Option<String>,
    /// Print the answer as JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
#[command(after_help = "Example:\n  casemate export work ./record")]
pub struct ExportArgs {
    /// The run's name or id
    run: String,
    /// A folder that is empty or does not exist yet
    dir: PathBuf,
    /// Print the folder and the key as JSON
    #[arg(long)]
    json: bool,
}

/// The folder of a run, or else the folder that was named. `./NAME` is always a folder.
pub fn locate(home: &Home, run: Option<&Path>) -> Result<PathBuf> {
    let name = run.map(Path::to_string_lossy);
    let is_run = name.as_deref().is_some_and(|name| home.find_exactly(name).is_some());
    run.filter(|path| !is_run && path.is_dir())
        .map_or_else(|| home.find(name.as_deref()), |path| Ok(path.into()))
}

/// Finds a record and verifies it, by `key` or else by the user's own.
pub fn check(
    home: &Home,
    run: Option<&Path>,
    key: Option<&str>,
) -> Result<(PathBuf, Verification)> {
    let folder = locate(home, run)?;
    let trusted = key.map_or_else(|| home.public_key(), |key| read_key(key).map(Some))?;
    let mut result = casemate_evidence::verify(&folder, trusted.as_ref(), key.is_some())
        .with_context(|| format!("cannot verify {}", folder.display()))?;
    // The same key signs all of a user's runs, so one record could be put in another's place.
    let is_own_run = run != Some(&folder);
    if let Some(run) = result.run.as_ref().filter(|run| is_own_run && !folder.ends_with(run)) {
        (result.status, result.message) =
            (Status::Broken, format!("it is the record of another run, {run}"));
    }
    Ok((folder, result))
}

pub fn verify(home: &Home, args: &VerifyArgs) -> Result<u8> {
    let (_, result) = check(home, args.run.as_deref(), args.key.as_deref())?;
    let (word, code) = match result.status {
        Status::Whole => ("whole", YES),
        Status::Broken => ("BROKEN", NO),
        Status::Unsealed => ("unsealed", CANNOT_TELL),
        Status::UnknownKey => ("unknown key", CANNOT_TELL),
    };
    if args.json {
        say_json(&serde_json::to_string(&result)?)?;
        return Ok(code);
    }
    say(&format!("{word}: {}", result.message))?;
    if let (Some(run), Some(key)) = (&result.run, &result.key) {
        say(&format!("run {run}, signed by {key}"))?;
    }
    if result.status == Status::UnknownKey {
        say("Get the key from whoever made the run, and pass it with --key.")?;
    }
    Ok(code)
}

pub fn export(home: &Home, args: &ExportArgs) -> Result<u8> {
    let (folder, dir) = (home.find(Some(&args.run))?, args.dir.display());
    casemate_evidence::export(&folder, &args.dir)
        .with_context(|| format!("cannot export to {dir}"))?;
    let key = home.public_key()?.map(|key| key.to_string());
    if args.json {
        say_json(&json!({ "folder": dir.to_string(), "key": key }).to_string())?;
    } else {
        say(&format!("exported to {dir}"))?;
        key.map_or(Ok(()), |key| say(&format!("To verify it elsewhere, pass --key {key}")))?;
    }
    Ok(YES)
}

fn read_key(argument: &str) -> Result<PublicKey> {
    argument.parse().or_else(|_| {
        let text = File::open(argument).and_then(|file| io::read_to_string(file.take(4096)));
        let text = text.context("--key is neither a public key nor a file that can be read")?;
        text.parse().with_context(|| format!("cannot use {argument}"))
    })
}
