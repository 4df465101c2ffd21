//! The program `casemate-oci`: an OCI runtime that takes runc's arguments.
//!
//! Each container has a proxy process on the host, whose process id the orchestrator is given. The first
//! container of a pod, or a container on its own, owns a VM. That lives in the container's network
//! namespace and cgroup, and ends with its proxy process.
#![forbid(unsafe_code)]

mod arguments;
mod bundle;
mod create;
mod exec;
mod features;
mod hooks;
mod lifecycle;
mod log;
mod proxy;
mod settings;
mod show;
mod state;
mod vm;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use casemate_protocol::bundle::ContainerOp;
use clap::Parser;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use arguments::{Cli, Command};
use settings::Settings;
use state::Runtime;

/// Runs this process's command line. `filter` says what to log, given whether that has `--debug`.
pub fn main(filter: fn(bool) -> Result<Option<Targets>>) -> ExitCode {
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => {
            let _ = error.print();
            return u8::from(error.use_stderr()).into();
        }
    };
    cli.log.install();
    let failure = match cli.command {
        Command::Proxy { .. } => proxy::BROKEN,
        Command::Exec(_) => 255,
        _ => 1,
    };
    let result = filter(cli.log.debug).and_then(|targets| {
        if let Some(targets) = targets {
            tracing_subscriber::registry().with(targets).with(cli.log.clone()).init();
        }
        run(&cli)
    });
    result
        .inspect_err(|error| log::report("error", &format!("{error:#}")))
        .unwrap_or(failure)
        .into()
}

fn run(cli: &Cli) -> Result<u8> {
    let runtime = || Runtime::new(cli.root.as_deref());
    match &cli.command {
        Command::Create(args) => drop(runtime()?.create(cli, args, false)?),
        Command::Run { create, detach, keep } => {
            let runtime = runtime()?;
            let id = &create.id;
            let child = runtime.create(cli, create, !detach)?;
            let code = runtime.start(id).and_then(|()| if *detach { Ok(0) } else { child.wait() });
            let is_kept = *keep || (*detach && code.is_ok());
            let deleted = if is_kept { Ok(()) } else { runtime.delete(id, true) };
            return code.and_then(|code| deleted.map(|()| code));
        }
        Command::Exec(args) => return runtime()?.exec(args),
        Command::Start { id } => runtime()?.start(id)?,
        Command::State { id } => show::json(&runtime()?.state(id)?.to_json())?,
        Command::Kill { id, signal, all } => runtime()?.kill(id, *signal, *all)?,
        Command::Delete { id, force } => runtime()?.delete(id, *force)?,
        Command::Pause { id } => runtime()?.freeze(id, true)?,
        Command::Resume { id } => runtime()?.freeze(id, false)?,
        Command::Update { id, resources } => {
            runtime()?.cgroup(id, ContainerOp::Limit(bundle::read_limits(resources)?))?;
        }
        Command::Ps { id, format, .. } => show::processes(&runtime()?.state(id)?, *format)?,
        Command::List { format, quiet } => show::list(&runtime()?.list()?, *format, *quiet)?,
        Command::Events { id, interval, stats } => {
            show::events(&runtime()?, id, (!stats).then_some(*interval))?
        }
        Command::Features => show::json(&features::features())?,
        Command::Check => {
            let names = Settings::load(cli.config.as_deref())?.check()?;
            writeln!(io::stdout(), "valid, with the policies {names:?}")?
        }
        Command::Supervise => vm::supervise()?,
        Command::Proxy { link, terminal } => return proxy::proxy(*link, *terminal),
    }
    Ok(0)
}
