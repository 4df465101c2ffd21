//! `casemate report`.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use casemate_evidence::{Change, Changed, Kind, Status};
use casemate_runtime::Home;
use serde_json::json;

use crate::{YES, record, say, say_json};

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  casemate report work\n  casemate report --json ./record")]
pub struct Args {
    /// A run's name or id, or an exported folder [default: the newest run]
    #[arg(value_name = "RUN|DIR")]
    run: Option<PathBuf>,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(home: &Home, args: &Args) -> Result<u8> {
    let (folder, record) = record::check(home, args.run.as_deref(), None)?;
    ensure!(record.status != Status::Broken, "the record is broken: {}", record.message);
    let changes = casemate_evidence::changes(&folder)
        .with_context(|| format!("cannot read the events in {}", folder.display()))?;
    if args.json {
        let report = json!({
            "run": record.run,
            "record": record.status,
            "files": changes.files,
            "files_complete": changes.complete,
        });
        return Ok(say_json(&report.to_string()).map(|()| YES)?);
    }
    say(&format!("run {}: {}", record.run.unwrap_or_default(), record.message))?;
    say(match (changes.complete, changes.files.is_empty()) {
        (true, true) => "It changed no file of the host.",
        (true, false) => "It changed these files of the host:",
        (false, true) => "It is still running or was cut off, and has not asked to change a file.",
        (false, false) => "It is still running or was cut off. It may have changed these files:",
    })?;
    changes.files.iter().try_for_each(|file| say(&row(file)))?;
    Ok(YES)
}

fn row(file: &Changed) -> String {
    let change = match file.change {
        Some(Change::Created) => "created",
        Some(Change::Modified) => "modified",
        Some(Change::Removed) => "removed",
        None => "unknown",
    };
    let mark = match file.kind {
        Some(Kind::Folder) => "/",
        Some(Kind::Symlink) => "@",
        _ => "",
    };
    let digest = file.digest.as_deref().map_or("-", |digest| digest.get(..23).unwrap_or(digest));
    let size = file.size.map_or("-".into(), |size| size.to_string());
    format!("  {change:8} {digest:23} {size:>10}  {}{mark}", file.path)
}
