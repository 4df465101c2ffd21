//! The `casemate-oci` command, which takes runc's arguments.
#![forbid(unsafe_code)]

mod arguments;
mod log;
mod show;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use casemate_control::ExitStatus;
use casemate_oci::{Runtime, is_host_root, read_limits};
use casemate_protocol::bundle::ContainerOp;
use clap::Parser;

use arguments::{Cli, Command};

/// The exit code of a container whose sandbox broke.
const BROKEN: u8 = 125;

fn main() -> ExitCode {
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => {
            let _ = error.print();
            return u8::from(error.use_stderr()).into();
        }
    };
    log::open(cli.log.clone(), cli.log_format);
    let failure = match cli.command {
        Command::Proxy { .. } => BROKEN,
        Command::Exec(_) => 255,
        _ => 1,
    };
    ExitCode::from(run(cli).unwrap_or_else(|error| {
        log::write("error", &format!("{error:#}"));
        failure
    }))
}

fn run(cli: Cli) -> Result<u8> {
    // An orchestrator passes `--debug` for its own sake, and takes stderr for the container's.
    casemate_cli::logging::init(false)?;
    let runtime = || {
        anyhow::Ok(Runtime {
            root: std::path::absolute(cli.root.clone().map_or_else(default_root, Ok)?)?,
            settings: cli.config.clone(),
            policy: cli.policy.clone(),
            has_systemd_cgroups: cli.systemd_cgroup,
            warn: |text| log::write("warning", text),
        })
    };
    match cli.command {
        Command::Create(args) => {
            drop(runtime()?.create(&args.id, &args.bundle, &args.holding.options(false)?)?)
        }
        Command::Run { create, detach, keep } => {
            let runtime = runtime()?;
            let id = &create.id;
            let child = runtime.create(id, &create.bundle, &create.holding.options(!detach)?)?;
            let code = runtime.start(id).and_then(|()| if detach { Ok(0) } else { child.wait() });
            let is_kept = keep || (detach && code.is_ok());
            let deleted = if is_kept { Ok(()) } else { runtime.delete(id, true) };
            return code.and_then(|code| deleted.map(|()| code));
        }
        Command::Exec(args) => {
            let options = args.holding.options(!args.detach)?;
            let child =
                runtime()?.exec(&args.id, args.process.as_deref(), args.changes(), &options)?;
            return if args.detach { Ok(0) } else { child.wait() };
        }
        Command::Start { id } => runtime()?.start(&id)?,
        Command::State { id } => show::json(&runtime()?.state(&id)?.to_json())?,
        Command::Kill { id, signal, all } => runtime()?.kill(&id, signal, all)?,
        Command::Delete { id, force } => runtime()?.delete(&id, force)?,
        Command::Pause { id } => runtime()?.freeze(&id, true)?,
        Command::Resume { id } => runtime()?.freeze(&id, false)?,
        Command::Update { id, resources } => {
            runtime()?.cgroup(&id, ContainerOp::Limit(read_limits(&resources)?))?;
        }
        Command::Ps { id, format, .. } => show::processes(&runtime()?.state(&id)?, format)?,
        Command::List { format, quiet } => show::list(&runtime()?.list()?, format, quiet)?,
        Command::Events { id, interval, stats } => {
            show::events(&runtime()?, &id, (!stats).then_some(interval))?
        }
        Command::Features => show::json(&casemate_oci::features())?,
        Command::Check => {
            writeln!(io::stdout(), "valid, with the policies {:?}", runtime()?.check()?)?
        }
        Command::Supervise => casemate_oci::supervise()?,
        Command::Proxy { link, terminal } => {
            return Ok(conclude(casemate_oci::proxy(link, terminal)?));
        }
    }
    Ok(0)
}

/// An orchestrator sees none of the guest's own kills, so the container's output says it.
fn conclude(ending: Option<ExitStatus>) -> u8 {
    if let Some(ExitStatus::Exited(exit)) = ending
        && exit.out_of_memory
        && exit.status == 137
    {
        log::write("warning", "the guest reports that it killed a process for lack of memory");
    }
    ending.as_ref().map_or(BROKEN, ExitStatus::code)
}

fn default_root() -> Result<PathBuf> {
    let own = std::env::var_os("XDG_RUNTIME_DIR")
        .filter(|directory| !directory.is_empty() && !is_host_root());
    let base =
        own.map(PathBuf::from).or(rustix::process::geteuid().is_root().then(|| "/run".into()));
    Ok(base.context("pass --root, or set XDG_RUNTIME_DIR")?.join("casemate-oci"))
}
