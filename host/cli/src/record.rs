//! `casemate verify` and `casemate export`.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use casemate_record::{PublicKey, Status, Verification, Witness, Witnessed};
use casemate_state::Home;
use serde_json::json;

use crate::{CANNOT_TELL, NO, YES, say, say_json};

#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  casemate verify work\n  casemate verify ./record --key runner.pub"
)]
pub struct VerifyArgs {
    /// A run's name or id, or an exported directory [default: the newest run]
    #[arg(value_name = "RUN|DIR")]
    run: Option<PathBuf>,
    #[command(flatten)]
    keys: Keys,
    /// Print the answer as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Default, clap::Args)]
pub struct Keys {
    /// The public key that must have signed it, or a file that holds the key [default: your own]
    #[arg(long)]
    key: Option<String>,
    /// The same for the collector that must have cosigned it [default: the one that the record names]
    #[arg(long, value_name = "KEY")]
    witness: Option<String>,
}

#[derive(clap::Args)]
#[command(after_help = "Example:\n  casemate export work ./record")]
pub struct ExportArgs {
    /// The run's name or id
    run: String,
    /// A directory that is empty or does not exist yet
    dir: PathBuf,
    /// Print the directory and the key as JSON
    #[arg(long)]
    json: bool,
}

/// The directory of a run, or else the directory that was named. `./NAME` is always a directory.
pub fn locate(home: &Home, run: Option<&Path>) -> Result<PathBuf> {
    let name = run.map(Path::to_string_lossy);
    let is_run = name.as_deref().is_some_and(|name| home.find_exactly(name).is_some());
    run.filter(|path| !is_run && path.is_dir())
        .map_or_else(|| Ok(home.find(name.as_deref())?), |path| Ok(path.into()))
}

/// Finds a record and verifies it, by the key given or else by the user's own.
pub fn check(home: &Home, run: Option<&Path>, keys: &Keys) -> Result<(PathBuf, Verification)> {
    let directory = locate(home, run)?;
    examine(home, &directory, run != Some(&directory), keys).map(|result| (directory, result))
}

/// The same for a directory that has been found. That of one of the user's own runs is named by its id.
pub fn examine(
    home: &Home,
    directory: &Path,
    is_own_run: bool,
    keys: &Keys,
) -> Result<Verification> {
    let key = keys.key.as_deref().map(|key| read_key("--key", key, false)).transpose()?;
    let witness =
        keys.witness.as_deref().map(|key| read_key("--witness", key, true)).transpose()?;
    let trusted = if key.is_some() { key } else { home.public_key()? };
    let mut result =
        casemate_record::verify(directory, trusted.as_ref(), keys.key.is_some(), witness.as_ref())
            .with_context(|| format!("cannot verify {}", directory.display()))?;
    // The same key signs all of a user's runs, so one record could be put in another's place.
    if let Some(run) = result.run.as_ref().filter(|run| is_own_run && !directory.ends_with(run)) {
        result.message = format!("it is the record of another run, {run}");
        result.status = Status::Broken;
    }
    Ok(result)
}

/// What a collector vouches for, for people.
pub fn witness_line(Witness { status, key, events, time, .. }: &Witness) -> String {
    let key = key.as_deref().unwrap_or_default();
    let time = time.as_deref().unwrap_or_default();
    match status {
        Witnessed::Witnessed => format!("witnessed: cosigned whole at {time} by {key}"),
        Witnessed::Partly => {
            format!("partly witnessed: its first {events} events were cosigned at {time} by {key}")
        }
        Witnessed::Unwitnessed => {
            "unwitnessed: whoever has the signing key could have rewritten it".into()
        }
    }
}

pub fn verify(home: &Home, args: &VerifyArgs) -> Result<u8> {
    let (_, result) = check(home, args.run.as_deref(), &args.keys)?;
    let lacks_witness =
        args.keys.witness.is_some() && result.witness.status != Witnessed::Witnessed;
    let (word, code) = match result.status {
        Status::Whole if lacks_witness => ("whole", CANNOT_TELL),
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
    if result.status != Status::Broken {
        say(&witness_line(&result.witness))?;
    }
    if result.witness.conflict {
        say(
            "conflict: the same key has signed another history of this run, which the collector refused",
        )?;
    }
    if result.status == Status::UnknownKey {
        say("Get the key from whoever made the run, and pass it with --key.")?;
    }
    Ok(code)
}

pub fn export(home: &Home, args: &ExportArgs) -> Result<u8> {
    let directory = home.find(Some(&args.run))?;
    let dir = args.dir.display();
    casemate_record::export(&directory, &args.dir)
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

fn read_key(flag: &str, argument: &str, is_cosigner: bool) -> Result<PublicKey> {
    let key: PublicKey = argument.parse().or_else(|_| {
        let text = File::open(argument).and_then(|file| io::read_to_string(file.take(4096)));
        let text = text.with_context(|| {
            format!("{flag} is neither a public key nor a file that can be read")
        })?;
        text.parse().with_context(|| format!("cannot use {argument}"))
    })?;
    ensure!(
        key.is_cosigner() == is_cosigner,
        "--key takes a runner's key, and --witness a collector's"
    );
    Ok(key)
}
