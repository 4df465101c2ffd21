//! `casemate events`.

mod ocsf;
pub mod text;

use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use casemate_record::{Entry, Follower};
use casemate_state::{Home, is_running};
use serde::de::IgnoredAny;
use serde_json::Value;

use crate::{YES, record, say, say_json};

const POLL: Duration = Duration::from_millis(50);

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  casemate events work
  casemate events --json | grep deny
  casemate events work --follow --format ocsf --after \"$cursor\"")]
pub struct Args {
    /// A run's name or id, or an exported directory [default: the newest run]
    #[arg(value_name = "RUN|DIR")]
    run: Option<PathBuf>,
    /// Wait for more until the run ends, and exit 2 if it is cut off
    #[arg(short, long)]
    follow: bool,
    /// Show only the events after the one with this cursor
    #[arg(long, value_name = "CURSOR")]
    after: Option<String>,
    /// What each event's line is
    #[arg(long, default_value = "text")]
    format: Format,
    /// The same as --format json
    #[arg(long, conflicts_with = "format")]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    /// For people
    Text,
    /// As the record has it
    Json,
    /// JSON in the Open Cybersecurity Schema Framework, version 1.8.0
    Ocsf,
}

pub fn show(home: &Home, args: &Args) -> Result<u8> {
    let directory = record::locate(home, args.run.as_deref())?;
    let unreadable = || format!("cannot read the events in {}", directory.display());
    let format = if args.json { Format::Json } else { args.format };
    let print = |line: String| {
        // A line that is JSON but no event is shown too, as what it is.
        let json = || serde_json::from_str::<Value>(&line).with_context(unreadable);
        match format {
            Format::Text => match Entry::parse(&line) {
                Ok(entry) => say(&text::row(&entry))?,
                Err(_) => say(&format!("{:>4} {}: {}", "?", text::MALFORMED, json()?))?,
            },
            Format::Json => {
                serde_json::from_str::<IgnoredAny>(&line).with_context(unreadable)?;
                say_json(&line)?;
            }
            Format::Ocsf => {
                let event = Entry::parse(&line).ok().map(|entry| entry.event);
                say_json(&ocsf::convert(json()?, event.as_ref()).to_string())?;
            }
        }
        anyhow::Ok(())
    };
    // With no cursor to keep a promise to, a damaged log is shown as it is.
    if !args.follow && args.after.is_none() {
        for line in casemate_record::events(&directory).with_context(unreadable)? {
            print(line.with_context(unreadable)?)?;
        }
        return Ok(YES);
    }
    let mut follower =
        Follower::open(&directory, args.after.as_deref()).with_context(unreadable)?;
    loop {
        // Asked first, so that all that a dead supervisor wrote is then read.
        let may_grow = is_running(&directory);
        while let Some(line) = follower.poll().with_context(unreadable)? {
            print(line)?;
        }
        if !args.follow || follower.has_ended() {
            return Ok(YES);
        }
        ensure!(may_grow, "the log stops here, with no end: no supervisor is writing it");
        thread::sleep(POLL);
    }
}
