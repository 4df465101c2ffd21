//! `casemate-drill`, which `casemate drill` runs.
#![forbid(unsafe_code)]

use std::env;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use casemate_cli::engine::choose;
use casemate_cli::external::{self, drill::Args, drill::Without};
use casemate_cli::output::{NO, YES, say, say_json};
use casemate_drill::{Control, Installation, Path};
use casemate_state::Home;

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
    let env_vars = vec![
        ("CASEMATE_ENGINE", choose(args.engine)?.name().into()),
        (
            "CASEMATE_BOOT_TIMEOUT",
            humantime::format_duration(args.boot.boot_timeout).to_string().into(),
        ),
    ];
    let installation = Installation {
        program: casemate,
        env_vars,
        busybox: cache.busybox()?,
        probe: casemate_programs::PROBE.path(&cache)?,
    };
    let without = Vec::from_iter(args.without.iter().map(|control| match control {
        Without::Hosts => Control::Hosts,
        Without::Paths => Control::Paths,
        Without::Addresses => Control::Addresses,
        Without::Hiding => Control::Hiding,
        Without::Binding => Control::Binding,
        Without::Canaries => Control::Canaries,
        Without::Lag => Control::Lag,
    }));
    let report = casemate_drill::run(
        &installation,
        outside,
        &without,
        if args.json { |_| () } else { show },
    )?;
    if args.json {
        say_json(&serde_json::to_string(&report)?)?;
    } else {
        list("Events missed", &report.events_missed)?;
        list("False alarms", &report.false_alarms)?;
        list("Not covered", &report.not_covered)?;
        let covered = report.paths.iter().filter(|path| path.covered).count();
        let all = report.paths.len();
        let verdict = if report.passed { "passed" } else { "FAILED" };
        say(&format!(
            "{verdict}: {covered} of {all} paths covered, on the {} engine",
            report.engine
        ))?;
    }
    Ok(if report.passed { YES } else { NO })
}

fn show(path: &Path) {
    let time = path.detection_ms.map(|time| format!("noticed after {time} ms"));
    let detail = path.problem.clone().or(time).unwrap_or_default();
    let _ = say(format!(
        "{:8} {:29} {detail}",
        if path.covered { "covered" } else { "FAILED" },
        path.path
    )
    .trim_end());
}

fn list(title: &str, items: &[impl AsRef<str>]) -> std::io::Result<()> {
    say(&format!("{title}:{}", if items.is_empty() { " none" } else { "" }))?;
    items.iter().try_for_each(|item| say(&format!("  {}", item.as_ref())))
}
