//! `casemate stop` and `casemate rm`.

use std::panic::resume_unwind;
use std::path::Path;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use casemate_control::Client;
use casemate_state::Home;
use serde_json::json;

use crate::{CANNOT_TELL, YES, note, say, say_json, units};

#[derive(clap::Args)]
#[command(after_help = "Example:\n  casemate stop --time 30s work")]
pub struct StopArgs {
    /// How long the command has after its stop signal, before the sandbox is ended
    #[arg(short, long, alias = "timeout", default_value = "10s", value_parser = units::duration_or_none)]
    time: Duration,
    #[command(flatten)]
    runs: Runs,
}

#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  casemate rm --force work\n  casemate rm $(casemate ps --all --quiet)"
)]
pub struct RemoveArgs {
    /// End a sandbox that is running, at once, and pass over one that does not exist
    #[arg(short, long)]
    force: bool,
    /// Remove its record too, for good
    #[arg(long)]
    record: bool,
    #[command(flatten)]
    runs: Runs,
}

#[derive(clap::Args)]
struct Runs {
    /// Names or ids
    #[arg(required = true, value_name = "RUN")]
    runs: Vec<String>,
    /// Print the ids of those that it was done to as JSON
    #[arg(long)]
    json: bool,
}

pub fn stop(home: &Home, args: &StopArgs) -> Result<u8> {
    args.runs.each(home, "stop", false, |directory| end(home, directory, args.time))
}

pub fn remove(home: &Home, args: &RemoveArgs) -> Result<u8> {
    args.runs.each(home, "remove", args.force, |directory| {
        if args.force {
            end(home, directory, Duration::ZERO)?;
        }
        Ok(home.remove(directory, args.record)?)
    })
}

fn end(home: &Home, directory: &Path, grace: Duration) -> Result<()> {
    Client::connect(directory)?.map_or(Ok(()), |client| client.stop(grace))?;
    // Its supervisor may have had to be killed.
    home.reconcile();
    Ok(())
}

impl Runs {
    /// Does it to several at a time. One that fails holds up no other.
    fn each(
        &self,
        home: &Home,
        verb: &str,
        may_be_missing: bool,
        act: impl Fn(&Path) -> Result<()> + Sync,
    ) -> Result<u8> {
        const AT_ONCE: usize = 64;
        let one = |run: &String| {
            let directory = match home.find(Some(run)) {
                Err(error) if may_be_missing => {
                    note(&format!("{error:#}"));
                    return Ok(None);
                }
                directory => directory?,
            };
            act(&directory).with_context(|| format!("cannot {verb} {run}"))?;
            Ok(directory.file_name().map(|id| id.to_string_lossy().into_owned()))
        };
        let mut done = Vec::new();
        let mut code = YES;
        for runs in self.runs.chunks(AT_ONCE) {
            let results: Vec<Result<Option<String>>> = thread::scope(|scope| {
                let threads: Vec<_> = runs.iter().map(|run| scope.spawn(|| one(run))).collect();
                threads
                    .into_iter()
                    .map(|own| own.join().unwrap_or_else(|panic| resume_unwind(panic)))
                    .collect()
            });
            for (run, result) in runs.iter().zip(results) {
                match result {
                    Ok(None) => {}
                    Ok(Some(id)) if self.json => done.push(id),
                    Ok(_) => say(run)?,
                    Err(error) => {
                        note(&format!("{error:#}"));
                        code = CANNOT_TELL;
                    }
                }
            }
        }
        if self.json {
            say_json(&json!({ "ids": done }).to_string())?;
        }
        Ok(code)
    }
}
