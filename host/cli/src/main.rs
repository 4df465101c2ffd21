//! The `casemate` command: arguments in, text out.
#![forbid(unsafe_code)]

mod collect;
mod contain;
mod copy;
mod diff;
mod doctor;
mod events;
mod exec;
mod gpu;
mod image;
mod judge;
mod kernel;
mod logs;
mod policy;
mod process;
mod ps;
mod record;
mod report;
mod run;
mod share;
mod stop;
mod supervise;
mod template;
mod undo;

use std::io::{self, Write};
use std::process::ExitCode;

use casemate_cli::external::{self, bench};
use casemate_cli::output::{CANNOT_TELL, NO, YES, note, remove_each, report_error};
use casemate_cli::output::{say, say_json, say_result};
use casemate_cli::{logging, units};
use casemate_state::Home;
use clap::{CommandFactory, Parser, Subcommand};

/// Casemate's own failure, as `docker run` has it.
const FAILED: u8 = 125;

/// Runs untrusted agents in microVMs, and keeps a record that they cannot touch
#[derive(Parser)]
#[command(
    version,
    after_help = "\
Examples:
  casemate run --image python:3.12 -d --name work --allow pypi.org -- sleep infinity
  casemate cp ./project work:/src
  casemate exec -it -w /src work -- bash
  casemate stop work
  casemate events work"
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Log each step on stderr. CASEMATE_LOG=trace logs more
    #[arg(long, global = true)]
    debug: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Run a command in a new sandbox
    Run(Box<run::Args>),
    /// Run another command in a running sandbox
    Exec(exec::Args),
    /// Copy files into or out of a running sandbox
    Cp(copy::Args),
    /// Give a running sandbox one more directory or file of the host
    Share(share::Args),
    /// Show what a run changed in the host's files, as a unified diff
    Diff(diff::Args),
    /// Put back what a run changed in the host's files: exit 0 if done, 1 if the host's own edits are in the way
    Undo(undo::Args),
    /// Show what a sandbox's command has written
    Logs(logs::Args),
    /// List sandboxes
    Ps(ps::Args),
    /// End sandboxes
    Stop(stop::StopArgs),
    /// Restrict, isolate or terminate a running sandbox at once
    Contain(contain::ContainArgs),
    /// Look for what is left of a sandbox: exit 0 if nothing is, 1 if something is, 2 if that cannot be told
    Assure(contain::AssureArgs),
    /// Remove sandboxes, and keep their records
    Rm(stop::RemoveArgs),
    /// Pull, import, list and remove images
    #[command(subcommand)]
    Image(image::Command),
    /// Build or remove the small guest kernel, which boots sooner than the distribution's
    #[command(subcommand)]
    Kernel(kernel::Command),
    /// Snapshot a warmed-up sandbox, for `run --from`
    #[command(subcommand)]
    Template(template::Command),
    /// List, bind and check GPUs, and build their driver
    #[command(subcommand)]
    Gpu(gpu::Command),
    /// Show what happened in a run
    Events(events::Args),
    /// Say whether containment held: exit 0 if it did, 1 if not, 2 if that cannot be told
    Report(report::Args),
    /// Say whether an output stays inside its evidence: exit 0 if so, 1 if it is contradicted, 2 if unsupported
    Judge(judge::Args),
    /// Check that a record is whole: exit 0 if so, 1 if not, 2 if that cannot be told
    Verify(record::VerifyArgs),
    /// Copy a run's record into a directory that verifies anywhere
    Export(record::ExportArgs),
    /// Keep and cosign the records of other hosts
    Collect(collect::CollectArgs),
    /// Send a collector what it lacks of a run that has ended
    Deliver(collect::DeliverArgs),
    /// Try the ways out of a sandbox against mock servers: exit 0 if each is stopped and noticed, 1 if not
    Drill(external::Forwarded),
    /// Measure what isolation costs, beside other runtimes: exit 1 if Casemate failed or got worse
    Bench(Box<bench::Args>),
    /// Show, prove, change and import policies
    #[command(subcommand)]
    Policy(policy::Command),
    /// Show what works on this host, and how to fix what does not
    Doctor(doctor::Args),
    /// Print a script that completes commands and flags in a shell
    #[command(after_help = "\
Examples:
  casemate completions bash > ~/.local/share/bash-completion/completions/casemate
  casemate completions zsh > ~/.zfunc/_casemate
  casemate completions fish > ~/.config/fish/completions/casemate.fish")]
    Completions { shell: clap_complete::Shell },
    /// The process that `run --detach` leaves running
    #[command(hide = true)]
    Supervise { spec: std::os::fd::RawFd },
}

fn main() -> ExitCode {
    // A mistake in the flags of `run` or `exec` must not look like the command's own exit code.
    let name = std::env::args_os().skip(1).find(|word| word != "--debug");
    let is_run = name.is_some_and(|name| name == "run" || name == "exec" || name == "supervise");
    let failure = if is_run { FAILED } else { CANNOT_TELL };
    let Cli { command, debug } = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => {
            let _ = error.print();
            return if error.use_stderr() { failure } else { YES }.into();
        }
    };
    let home = logging::init(debug)
        .and_then(|()| Ok(Home::from_env(note)?))
        .and_then(|home| Ok(home.distrust_shares().map(|()| home)?));
    let result = home.inspect(Home::reconcile).and_then(|home| match command {
        Command::Run(args) => run::run(&home, *args),
        Command::Exec(args) => exec::run(&home, args),
        Command::Cp(args) => copy::run(&home, &args),
        Command::Share(args) => share::run(&home, &args),
        Command::Diff(args) => diff::run(&home, &args),
        Command::Undo(args) => undo::run(&home, &args),
        Command::Logs(args) => logs::run(&home, &args),
        Command::Ps(args) => ps::run(&home, &args),
        Command::Stop(args) => stop::stop(&home, &args),
        Command::Contain(args) => contain::contain(&home, &args),
        Command::Assure(args) => contain::assure(&home, &args),
        Command::Collect(args) => collect::collect(args),
        Command::Deliver(args) => collect::deliver(&home, &args),
        Command::Drill(_) => external::exec("casemate-drill"),
        Command::Bench(_) => external::exec("casemate-bench"),
        Command::Rm(args) => stop::remove(&home, &args),
        Command::Image(command) => image::run(&home, command),
        Command::Kernel(command) => kernel::run(&home, &command),
        Command::Template(command) => template::run(&home, command),
        Command::Gpu(command) => gpu::run(&home, &command),
        Command::Events(args) => events::show(&home, &args),
        Command::Report(args) => report::run(&home, &args),
        Command::Judge(args) => judge::run(&home, &args),
        Command::Verify(args) => record::verify(&home, &args),
        Command::Export(args) => record::export(&home, &args),
        Command::Policy(command) => policy::run(&home, &command),
        Command::Doctor(args) => doctor::run(&home, &args),
        Command::Supervise { spec } => supervise::child(&home, spec),
        Command::Completions { shell } => completions(shell),
    });
    ExitCode::from(result.unwrap_or_else(|error| {
        if is_run {
            note(&format!("{error:#}"));
        } else {
            report_error(&error);
        }
        failure
    }))
}

fn completions(shell: clap_complete::Shell) -> anyhow::Result<u8> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "casemate", &mut script);
    Ok(io::stdout().write_all(&script).map(|()| YES)?)
}
