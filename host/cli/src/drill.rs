//! `casemate drill`.

use std::env;
use std::os::unix::process::CommandExt;

use anyhow::{Context, Result};
use casemate_drill::{Control, Path, Subject};
use casemate_state::Home;

use crate::run::{Boot, Choice, choose};
use crate::{NO, YES, say, say_json};

#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  casemate drill\n  casemate drill --without hosts    # must fail"
)]
pub struct Args {
    /// What runs the guests
    #[arg(long, env = "CASEMATE_ENGINE", default_value = "auto")]
    engine: Choice,
    /// Leave a control out of the drill's own policy, to see that the drill then fails
    #[arg(long, value_name = "CONTROL", value_delimiter = ',')]
    without: Vec<Without>,
    #[command(flatten)]
    boot: Boot,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
    /// This process has left these namespaces for the drill's own.
    #[arg(long, hide = true)]
    left: Option<String>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Without {
    /// The refusal of hosts and addresses that no rule names
    Hosts,
    /// Rules by method and path
    Paths,
    /// The check of what a name resolves to
    Addresses,
    /// A share's hidden files
    Hiding,
    /// A credential's tie to its own host
    Binding,
    /// The canaries
    Canaries,
    /// The limit on a collector's lag
    Lag,
}

pub fn run(home: &Home, args: &Args) -> Result<u8> {
    let cache = home.cache();
    let program = env::current_exe()?;
    let Some(outside) = &args.left else {
        // Nothing can be downloaded from inside.
        cache.guest_kernel(None).and_then(|_| cache.builtin()).and_then(|_| cache.busybox())?;
        let mut again = casemate_drill::enclosure(&program);
        again.args(env::args_os().skip(1)).args(["--left", &casemate_drill::namespaces()?]);
        return Err(again.env("CASEMATE_CACHE", home.cache_directory()).exec())
            .context("cannot run unshare. Run: sudo apt-get install util-linux");
    };
    let variables = vec![
        ("CASEMATE_ENGINE", choose(args.engine)?.name().into()),
        (
            "CASEMATE_BOOT_TIMEOUT",
            humantime::format_duration(args.boot.boot_timeout).to_string().into(),
        ),
    ];
    let subject = Subject {
        program,
        variables,
        busybox: cache.busybox()?,
        probe: casemate_supervisor::probe_program(&cache)?,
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
    let report =
        casemate_drill::run(&subject, outside, &without, if args.json { |_| () } else { show })?;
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
