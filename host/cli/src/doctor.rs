//! `casemate doctor`.

use anyhow::Result;
use casemate_cli::engine::Boot;
use casemate_doctor::examine;
use casemate_state::Home;

use crate::{NO, YES, say, say_json};

#[derive(clap::Args)]
#[command(after_help = "Example:\n  casemate doctor --json")]
pub struct Args {
    /// Print the findings as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    boot: Boot,
}

pub fn run(home: &Home, args: &Args) -> Result<u8> {
    let health = examine(home, args.boot.boot_timeout);
    if args.json {
        say_json(&serde_json::to_string(&health)?)?;
    } else {
        for check in &health.checks {
            let mut label = format!("{:4}{}", if check.ok { "ok" } else { "no" }, check.name);
            for line in check.detail.lines() {
                say(&format!("{:21}{line}", std::mem::take(&mut label)))?;
            }
        }
        say(if health.ok { "Sandboxes run here." } else { "Sandboxes cannot run here yet." })?;
    }
    Ok(if health.ok { YES } else { NO })
}
