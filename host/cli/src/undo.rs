//! `casemate undo`.

use std::fs::File;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use casemate_state::{Home, is_running, printable};
use casemate_undo::{History, Outcome};
use serde_json::json;

use crate::diff::{no_backup_message, paths_without_backup};
use crate::{CANNOT_TELL, NO, YES, note, say, say_json};

/// The most paths of one kind that are shown. `--json` has them all.
const SHOWN: usize = 20;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  casemate undo work
  casemate undo work src/main.rs docs")]
pub struct Args {
    /// A run's name or id
    run: String,
    /// Only these, and all beneath them: as the host has them, as the guest had them, or as `diff` shows them
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Go back to before the run, even over edits that the host has made since
    #[arg(short, long)]
    force: bool,
    /// Print what was done as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(home: &Home, args: &Args) -> Result<u8> {
    let directory = home.find(Some(&args.run))?;
    ensure!(!is_running(&directory), "{0} is running. Run: casemate stop {0}", args.run);
    let lock = File::open(directory.join(casemate_record::EVENTS_FILE))?;
    lock.try_lock().ok().context("another undo of it is under way")?;
    let history = History::read(&directory)?;
    let no_backup = match args.paths[..] {
        [] => paths_without_backup(&directory, &history)?,
        _ => Vec::new(),
    };
    let find = |path: &PathBuf| {
        history
            .find(path)
            .with_context(|| format!("there is nothing to undo at {}", path.display()))
    };
    let tops = args.paths.iter().map(find).collect::<Result<Vec<_>>>()?;
    let outcome = history.undo(&tops, args.force)?;
    if args.json { say_as_json(&outcome, &no_backup) } else { tell(&outcome, &no_backup) }?;
    let is_whole =
        outcome.conflicts.is_empty() && outcome.partly.is_empty() && no_backup.is_empty();
    Ok(match (outcome.failed.is_empty(), is_whole) {
        (false, _) => CANNOT_TELL,
        (true, false) => NO,
        (true, true) => YES,
    })
}

fn tell(outcome: &Outcome, no_backup: &[String]) -> std::io::Result<()> {
    let Outcome { conflicts, restored, removed, partly, occupied, failed } = outcome;
    let list = |heading: &str, lines: Vec<String>| {
        let more = (lines.len() > SHOWN).then(|| format!("and {} more", lines.len() - SHOWN));
        let shown = lines.into_iter().take(SHOWN).chain(more);
        let lines = String::from_iter(shown.map(|own| format!("\n  {}", printable(&own))));
        if !lines.is_empty() {
            note(&format!("{heading}:{lines}"));
        }
    };
    list(
        "nothing was undone, as the host has changed these since, or has them locked. Name other paths, or close them and pass --force",
        texts(conflicts),
    );
    list(
        "these are back as the host last saved them during the run. --force goes back to before it",
        texts(partly),
    );
    list("these directories stay, as they hold files of the host's", texts(occupied));
    let failure = |(path, error): &(PathBuf, _)| format!("{}: {error}", path.display());
    list("cannot put these back", failed.iter().map(failure).collect());
    no_backup.iter().for_each(|path| note(&no_backup_message(path)));
    if conflicts.is_empty() {
        say(&format!("{} put back, {} removed", restored.len(), removed.len()))?;
    }
    Ok(())
}

fn say_as_json(outcome: &Outcome, no_backup: &[String]) -> std::io::Result<()> {
    let failure = |(path, error): &(PathBuf, std::io::Error)| json!({ "host_path": path.to_string_lossy(), "reason": error.to_string() });
    let answer = json!({
        "restored": texts(&outcome.restored),
        "removed": texts(&outcome.removed),
        "conflicts": texts(&outcome.conflicts),
        "partly_restored": texts(&outcome.partly),
        "occupied": texts(&outcome.occupied),
        "failed": Vec::from_iter(outcome.failed.iter().map(failure)),
        "not_kept": no_backup,
    });
    say_json(&answer.to_string())
}

fn texts(paths: &[PathBuf]) -> Vec<String> {
    paths.iter().map(|path| path.display().to_string()).collect()
}
