//! `casemate bench`.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use casemate_bench::{Plan, Progress, Report, Settings, Subject};
use casemate_protocol::machine::MAX_CPUS;
use casemate_state::Home;
use casemate_supervisor::{CMDLINE, Engine};
use clap::builder::PossibleValuesParser;
use clap::value_parser;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::run::{Choice, choose};
use crate::{NO, YES, note, say, say_json, units};

/// The largest stored result that is read.
const SIZE_LIMIT: u64 = 256 << 20;
/// A larger guest's RAM is mapped in two places, and could not be told from the VMM's own memory.
const MEMORY_LIMIT_MIB: u32 = 2048;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  casemate bench --output today.json --html today.html
  casemate bench --measures start,memory --runtimes runc,casemate --rounds 30
  casemate bench --peer firecracker=./firecracker --peer youki=/opt/youki
  casemate bench --compare today.json")]
pub struct Args {
    /// Take only these measures [default: all]
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = PossibleValuesParser::new(casemate_bench::measure_names()))]
    measures: Vec<String>,
    /// Of only these: native, runc, crun, runsc, casemate, casemate-again, casemate-template,
    /// firecracker, casemate-vmm, cloud-hypervisor, qemu, or a --peer [default: all]
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    runtimes: Vec<String>,
    /// Take only what Casemate's own targets need, and judge them
    #[arg(long)]
    targets: bool,
    /// A peer that is not on PATH. Under a new name, one more OCI runtime
    #[arg(long, value_name = "NAME=PROGRAM", value_parser = peer)]
    peer: Vec<(String, PathBuf)>,
    /// The samples of each figure. Slow measures take a third as many
    #[arg(long, value_name = "N", default_value_t = 9, value_parser = value_parser!(u32).range(1..=1000))]
    rounds: u32,
    /// Multiply the work of each step by this, for a fast machine
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..=100))]
    work: u32,
    /// The numbers of sandboxes at which to measure memory [default: 1,10,50 on hardware KVM, or 1,10]
    #[arg(long, value_name = "N", value_delimiter = ',', value_parser = value_parser!(u16).range(1..=100))]
    sandboxes: Vec<u16>,
    /// The sandboxes that a burst starts at once
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = value_parser!(u32).range(1..=100))]
    burst: u32,
    /// The vCPUs of each guest
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u8).range(1..=i64::from(MAX_CPUS)))]
    cpus: u8,
    /// The memory of each guest
    #[arg(short, long, value_name = "SIZE", default_value = "128M", value_parser = units::memory_mib)]
    memory: u32,
    /// What runs Casemate's guests
    #[arg(long, env = "CASEMATE_ENGINE", default_value = "auto")]
    engine: Choice,
    /// Boot this kernel in every guest. Firecracker needs an ELF one
    #[arg(long, value_name = "FILE")]
    kernel: Option<PathBuf>,
    /// An unpacked root with python3, pip and git, for agent work
    #[arg(long, value_name = "DIR")]
    agent_root: Option<PathBuf>,
    /// The GPU to attach, as for `run`
    #[arg(long, value_name = "N|ADDR")]
    gpu: Option<String>,
    /// Keep files here meanwhile. Disk and share are measured on it [default: the temporary directory]
    #[arg(long, value_name = "DIR")]
    scratch: Option<PathBuf>,
    /// Count a trial as failed if it waits longer for any one thing
    #[arg(long, value_name = "TIME", default_value = "2m", value_parser = units::duration)]
    timeout: Duration,
    /// Measure nothing, and show this stored result
    #[arg(long, value_name = "FILE", conflicts_with_all = ["measures", "runtimes", "targets", "peer", "rounds"])]
    show: Option<PathBuf>,
    /// Say what has changed since this stored result
    #[arg(long, value_name = "OLD.json")]
    compare: Option<PathBuf>,
    /// Store the result, with every sample, as JSON
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Write one page of charts
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(home: &Home, args: &Args) -> Result<u8> {
    let settings =
        Settings { cpus: args.cpus, memory_mib: args.memory, burst: args.burst, work: args.work };
    let cannot_compare =
        || format!("cannot compare with {}", args.compare.clone().unwrap_or_default().display());
    // All that can be refused is, before a measurement that takes long.
    let old = args.compare.as_deref().map(read).transpose()?;
    if let (Some(old), None) = (&old, &args.show) {
        old.check_settings(&settings).with_context(cannot_compare)?;
        old.check_host(choose(args.engine)? == Engine::Kvm).with_context(cannot_compare)?;
    }
    if let Some(html) = &args.html {
        let place =
            |path: &PathBuf| fs::canonicalize(path).or_else(|_| std::path::absolute(path)).ok();
        let mut results = [&args.output, &args.show, &args.compare].into_iter().flatten();
        ensure!(results.all(|own| place(own) != place(html)), "--html would overwrite a result");
    }
    [&args.output, &args.html].into_iter().flatten().try_for_each(|path| check_writable(path))?;
    let report = args.show.as_deref().map_or_else(|| measure(home, args, settings), read)?;

    let mut json = serde_json::to_value(&report)?;
    let differences = old.iter().flat_map(|old| casemate_bench::differences(old, &report));
    differences.for_each(|difference| note(&difference));
    let compared = old.map(|old| casemate_bench::compare(&old, &report)).transpose();
    let changes = compared.as_ref().ok().and_then(Option::as_deref);
    if let Some(changes) = changes {
        json["changes"] = serde_json::to_value(changes)?;
    }
    // A file that cannot be written must not cost the table, nor a closed pipe the file.
    let written = write(args.output.as_deref(), || format!("{json}\n"))
        .and(write(args.html.as_deref(), || casemate_bench::page(&report, changes)));
    if args.json {
        say_json(&json.to_string())?;
    } else {
        casemate_bench::table(&report).iter().try_for_each(|line| say(line))?;
        if let Some(changes) = changes {
            say("")?;
            say(if changes.is_empty() { "Changes: none" } else { "Changes:" })?;
            changes.iter().try_for_each(|change| say(&format!("  {change}")))?;
        }
    }
    written?;
    let changes = compared.with_context(cannot_compare)?.unwrap_or_default();
    Ok(if report.is_good() && !changes.iter().any(|change| change.regression) { YES } else { NO })
}

fn measure(home: &Home, args: &Args, settings: Settings) -> Result<Report> {
    ensure!(args.memory <= MEMORY_LIMIT_MIB, "a benchmark's guest has at most {MEMORY_LIMIT_MIB}M");
    let mut sandboxes = Vec::from_iter(args.sandboxes.iter().copied().map(usize::from));
    let cache = home.cache();
    let engine = choose(args.engine)?;
    if sandboxes.is_empty() {
        sandboxes = vec![1, 10];
        sandboxes.extend((engine == Engine::Kvm && !casemate_bench::is_lab()).then_some(50));
    }
    sandboxes.sort_unstable();
    sandboxes.dedup();
    let plan = Plan {
        settings,
        measures: args.measures.clone(),
        runtimes: args.runtimes.clone(),
        targets: args.targets,
        peers: args.peer.clone(),
        rounds: args.rounds,
        sandboxes,
        agent_root: args.agent_root.as_deref().map(agent_root).transpose()?,
        gpu: args.gpu.clone(),
        scratch: args.scratch.clone(),
        patience: args.timeout,
    };
    let subject = Subject {
        program: std::env::current_exe()?,
        has_kvm: engine == Engine::Kvm,
        variables: vec![
            ("CASEMATE_ENGINE", engine.name().into()),
            ("CASEMATE_BOOT_TIMEOUT", humantime::format_duration(args.timeout).to_string().into()),
        ],
        vmm: casemate_supervisor::vmm_program(&cache)?,
        workload: casemate_supervisor::workload_program(&cache)?,
        kernel: cache.guest_kernel(args.kernel.as_deref())?,
        cache: home.cache_directory().into(),
        is_own_kernel: args.kernel.is_some(),
        cmdline: CMDLINE.into(),
        emulated_machine: Engine::emulated_machine(args.cpus, args.memory),
    };
    let style = ProgressStyle::with_template("{msg:36} {wide_bar} {pos} of {len}, {elapsed}")?;
    let bar = ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear);
    let mut last = String::new();
    casemate_bench::run(&subject, &plan, &mut |Progress { measure, runtime, done, total }| {
        if bar.is_hidden() && std::mem::replace(&mut last, measure.into()) != measure {
            note(
                &total.map_or(measure.into(), |all| {
                    format!("{measure}, after {done} of {all} trials")
                }),
            );
        }
        bar.set_length(total.unwrap_or(0));
        bar.set_position(done);
        bar.set_message(format!("{measure}: {runtime}"));
    })
}

fn peer(text: &str) -> Result<(String, PathBuf), &'static str> {
    let (name, program) = text.split_once('=').ok_or("give one as in firecracker=./firecracker")?;
    Ok((name.into(), program.into()))
}

fn agent_root(path: &Path) -> Result<PathBuf> {
    let is_root = ["dev", "proc", "var/tmp"].iter().all(|directory| path.join(directory).is_dir());
    ensure!(is_root, "--agent-root {} is no root: it needs dev, proc and var/tmp", path.display());
    Ok(fs::canonicalize(path)?)
}

fn read(path: &Path) -> Result<Report> {
    let parse = || {
        let mut json = Vec::new();
        let size = File::open(path)?.take(SIZE_LIMIT).read_to_end(&mut json)?;
        ensure!((size as u64) < SIZE_LIMIT, "it is larger than any result of casemate bench");
        Report::parse(&json)
    };
    parse().with_context(|| format!("cannot read {}", path.display()))
}

/// Leaves the file as it was.
fn check_writable(path: &Path) -> Result<()> {
    let made = File::create_new(path).and_then(|_| fs::remove_file(path));
    made.or_else(|error| {
        if path.exists() { File::options().append(true).open(path).map(drop) } else { Err(error) }
    })
    .with_context(|| format!("cannot write {}", path.display()))
}

fn write(path: Option<&Path>, text: impl FnOnce() -> String) -> Result<()> {
    let Some(path) = path else { return Ok(()) };
    fs::write(path, text()).with_context(|| format!("cannot write {}", path.display()))
}
