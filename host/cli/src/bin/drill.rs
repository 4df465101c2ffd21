//! `casemate-drill`, which `casemate drill` runs.
#![forbid(unsafe_code)]

use std::env;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use casemate_cli::engine::{Boot, Choice, choose};
use casemate_cli::external;
use casemate_cli::output::{NO, YES, say, say_json};
use casemate_drill::{Control, Installation, Path};
use casemate_state::Home;

/// Try the ways out of a sandbox against mock servers: exit 0 if each is stopped and noticed, 1 if not
#[derive(clap::Parser)]
#[command(
    bin_name = "casemate drill",
    after_help = "Examples:\n  casemate drill\n  casemate drill --without hosts    # must fail"
)]
struct Args {
    /// What runs the guests
    #[arg(long, env = "CASEMATE_ENGINE", default_value = "auto")]
    engine: Choice,
    /// Leave a control out of the drill's own policy, to see that the drill then fails
    #[arg(long, value_name = "CONTROL", value_delimiter = ',')]
    without: Vec<Control>,
    #[command(flatten)]
    boot: Boot,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
    /// This process has left these namespaces for the drill's own.
    #[arg(long, hide = true)]
    left: Option<String>,
}

fn main() -> ExitCode {
    external::main(run)
}

fn run(home: &Home, casemate: PathBuf, args: &Args) -> Result<u8> {
    let cache = home.cache();
    let Some(outside) = &args.left else {
        // Nothing can be downloaded from inside.
        cache.guest_kernel(None).and_then(|_| cache.builtin()).and_then(|_| cache.busybox())?;
        let mut again = casemate_drill::unshare_command(&env::current_exe()?);
        again.args(env::args_os().skip(1)).args(["--left", &casemate_drill::namespaces()?]);
        return Err(again.env("CASEMATE_CACHE", home.cache_directory()).exec())
            .context("cannot run unshare. Run: sudo apt-get install util-linux");
    };
    let timeout = humantime::format_duration(args.boot.boot_timeout).to_string();
    let env_vars = vec![
        ("CASEMATE_ENGINE", choose(args.engine)?.name().into()),
        ("CASEMATE_BOOT_TIMEOUT", timeout.into()),
    ];
    let installation = Installation {
        program: casemate,
        env_vars,
        busybox: cache.busybox()?,
        probe: casemate_programs::PROBE.path(&cache)?,
    };
    let progress = if args.json { |_: &Path| () } else { show };
    let report = casemate_drill::run(&installation, outside, &args.without, progress)?;
    if args.json {
        say_json(&serde_json::to_string(&report)?)?;
    } else {
        list("Events missed", &report.events_missed)?;
        list("False alarms", &report.false_alarms)?;
        list("Not covered", &report.not_covered)?;
        let covered = report.paths.iter().filter(|path| path.covered).count();
        let all = report.paths.len();
        let verdict = if report.passed { "passed" } else { "FAILED" };
        let engine = &report.engine;
        say(&format!("{verdict}: {covered} of {all} paths covered, on the {engine} engine"))?;
    }
    Ok(if report.passed { YES } else { NO })
}

fn show(path: &Path) {
    let time = path.detection_ms.map(|time| format!("noticed after {time} ms"));
    let detail = path.problem.clone().or(time).unwrap_or_default();
    let verdict = if path.covered { "covered" } else { "FAILED" };
    let _ = say(format!("{verdict:8} {:29} {detail}", path.path).trim_end());
}

fn list(title: &str, items: &[impl AsRef<str>]) -> std::io::Result<()> {
    say(&format!("{title}:{}", if items.is_empty() { " none" } else { "" }))?;
    items.iter().try_for_each(|item| say(&format!("  {}", item.as_ref())))
}
