//! `casemate ps`.

use std::time::{Duration, SystemTime};

use anyhow::Result;
use casemate_record::Outcome;
use casemate_state::{Home, State, Summary, printable};

use crate::{YES, say, say_json};

/// The most characters of a command line that are shown.
const COMMAND_WIDTH: usize = 30;

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  casemate ps --all\n  casemate stop $(casemate ps --quiet)")]
pub struct Args {
    /// Show those that have ended too
    #[arg(short, long)]
    all: bool,
    /// Print only their ids
    #[arg(short, long, conflicts_with = "json")]
    quiet: bool,
    /// Print them as a JSON array
    #[arg(long)]
    json: bool,
}

pub fn run(home: &Home, args: &Args) -> Result<u8> {
    let sandboxes = home.sandboxes(args.all)?;
    if args.json {
        say_json(&serde_json::to_string(&sandboxes)?)?;
    } else if args.quiet {
        sandboxes.iter().try_for_each(|sandbox| say(&sandbox.id))?;
    } else {
        let head =
            ["ID", "NAME", "IMAGE", "COMMAND", "CREATED", "STATE", "PORTS"].map(String::from);
        let rows: Vec<_> = [head].into_iter().chain(sandboxes.iter().map(row)).collect();
        let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
        let widths: Vec<_> = (0..rows[0].len()).flat_map(width).collect();
        for row in &rows {
            let cells = row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}  "));
            say(cells.collect::<String>().trim_end())?;
        }
    }
    Ok(YES)
}

fn row(sandbox: &Summary) -> [String; 7] {
    let image = sandbox.image.as_deref().unwrap_or("(built-in)");
    let mut command = printable(&sandbox.command);
    if command.chars().count() > COMMAND_WIDTH {
        command = command.chars().take(COMMAND_WIDTH - 3).chain("...".chars()).collect();
    }
    let ports = sandbox.published.iter().filter(|_| sandbox.state == State::Running);
    let ports: Vec<_> = ports.map(|way| format!("{}->{}", way.address, way.port)).collect();
    [
        sandbox.id.clone(),
        sandbox.name.clone().unwrap_or_default(),
        image.trim_start_matches("docker.io/library/").into(),
        command,
        age(&sandbox.created).unwrap_or_default(),
        state(sandbox),
        ports.join(", "),
    ]
}

fn age(created: &str) -> Option<String> {
    let age = SystemTime::now().duration_since(humantime::parse_rfc3339(created).ok()?).ok()?;
    let whole = humantime::format_duration(Duration::from_secs(age.as_secs())).to_string();
    Some(format!("{} ago", whole.split(' ').next()?))
}

fn state(sandbox: &Summary) -> String {
    let why = match sandbox.outcome {
        _ if sandbox.out_of_memory => ", out of memory",
        Some(Outcome::Timeout) => ", timed out",
        Some(Outcome::Stopped) => ", stopped",
        Some(Outcome::Terminated) => ", terminated",
        Some(Outcome::Interrupted) => ", interrupted",
        Some(Outcome::Failed) => ", failed",
        Some(Outcome::Finished) | None => "",
    };
    match (sandbox.state, sandbox.exit_code) {
        (State::Running, _) => "running".into(),
        (State::Exited, Some(code)) => format!("exited ({code}{why})"),
        _ => "dead".into(),
    }
}
