//! `casemate contain` and `casemate assure`.

use anyhow::{Context, Result};
use casemate_assure::Level;
use casemate_control::Client;
use casemate_record::{Containment, Status, variant_name};
use casemate_state::Home;
use serde_json::json;

use crate::record::{self, Keys};
use crate::{CANNOT_TELL, NO, YES, say, say_json, say_result};

#[derive(clap::Args)]
#[command(after_help = "Example:\n  casemate contain work isolate && casemate assure work")]
pub struct ContainArgs {
    /// The run's name or id
    run: String,
    /// How far. Each includes those before it, and none can be undone
    action: Action,
    /// Print what was done as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Action {
    /// Revoke its credentials, and make its shares read-only
    Restrict,
    /// Cut its network and its shares, open connections too, and freeze its VM
    Isolate,
    /// End it, with no signal to its command
    Terminate,
}

#[derive(clap::Args)]
#[command(after_help = "Example:\n  casemate assure work")]
pub struct AssureArgs {
    /// The run's name or id [default: the newest run]
    run: Option<String>,
    /// Print the answer as JSON
    #[arg(long)]
    json: bool,
}

pub fn contain(home: &Home, args: &ContainArgs) -> Result<u8> {
    let (action, done) = match args.action {
        Action::Restrict => (Containment::Restrict, "restricted"),
        Action::Isolate => (Containment::Isolate, "isolated"),
        Action::Terminate => (Containment::Terminate, "terminated"),
    };
    let directory = home.find(Some(&args.run))?;
    let run = &args.run;
    let told = Client::connect(&directory)
        .and_then(|client| client.map(|own| own.contain(action)).transpose());
    let was_running = told.with_context(|| format!("cannot contain {run}"))?.is_some();
    // Its supervisor may have had to be killed.
    home.reconcile();
    let id = directory.file_name().unwrap_or_default().to_string_lossy();
    let answer = json!({ "run": id, "action": action, "was_running": was_running });
    let state = if was_running { done } else { "not running" };
    let text = format!("{run} is {state}. To check that, run: casemate assure {run}");
    say_result(args.json, &answer, &text)?;
    Ok(YES)
}

pub fn assure(home: &Home, args: &AssureArgs) -> Result<u8> {
    let directory = home.find(args.run.as_deref())?;
    let distrust = match record::examine(home, &directory, true, &Keys::default()) {
        Ok(record) if matches!(record.status, Status::Whole | Status::Unsealed) => None,
        Ok(record) => Some(record.message),
        Err(error) => Some(format!("{error:#}")),
    };
    let answer = casemate_assure::assure(home, &directory, distrust.as_deref())?;
    if args.json {
        say_json(&serde_json::to_string(&answer)?)?;
    } else {
        let level = variant_name(&answer.assurance);
        let run = &answer.run;
        say(&format!("{level}: run {run}, at {}. Ask again by {}", answer.time, answer.expires))?;
        for surface in &answer.surfaces {
            let result = variant_name(&surface.result);
            let mut label = format!("{result:10} {}", surface.surface.replace('_', " "));
            for evidence in &surface.evidence {
                say(&format!("  {:29} {evidence}", std::mem::take(&mut label)))?;
            }
        }
        say("Beyond this host's sight:")?;
        answer.beyond_sight.iter().try_for_each(|text| say(&format!("  {text}")))?;
    }
    Ok(match answer.assurance {
        Level::Confirmed => YES,
        Level::Partial | Level::Failed => NO,
        Level::Unverified => CANNOT_TELL,
    })
}
