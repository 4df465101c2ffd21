//! `casemate run`.

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use casemate_policy::Policy;
use casemate_protocol::control::Command;
use casemate_protocol::machine::MAX_CPUS;
use casemate_runtime::{Ending, Engine, Home, Job, Spec};
use clap::ValueEnum;

use crate::{note, policy, units};

const TIMED_OUT: u8 = 124;
const DEFAULT_ENV: [(&str, &str); 2] =
    [("PATH", "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"), ("HOME", "/root")];

#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  casemate run --allow example.com:80 -- wget -qO- http://example.com/"
)]
pub struct Args {
    /// A name to find the run by
    #[arg(long)]
    name: Option<String>,
    /// What the sandbox may do. With no policy and no --allow, it may do nothing
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// Allow connections to a host, on port 443 unless another is given
    #[arg(long, value_name = "HOST[:PORT]")]
    allow: Vec<String>,
    /// The number of vCPUs
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=i64::from(MAX_CPUS)))]
    cpus: u8,
    /// The guest's memory, which also holds the files that it writes
    #[arg(long, value_name = "SIZE", default_value = "512M", value_parser = units::memory_mib)]
    memory: u32,
    /// End the sandbox, with exit code 124, if the command and its output take longer
    #[arg(long, value_name = "TIME", value_parser = units::duration)]
    timeout: Option<Duration>,
    /// What runs the guest
    #[arg(long, env = "CASEMATE_ENGINE", default_value = "auto")]
    engine: Choice,
    /// Boot this ELF or bzImage kernel, not the distribution's
    #[arg(long, value_name = "FILE")]
    kernel: Option<PathBuf>,
    #[command(flatten)]
    boot: Boot,
    /// Pass standard input to the command
    #[arg(short, long)]
    interactive: bool,
    /// Set a variable. A name alone passes the host's value, if it has one
    #[arg(short, long, value_name = "NAME[=VALUE]")]
    env: Vec<OsString>,
    /// The command's working folder
    #[arg(short, long, value_name = "DIR", default_value = "/")]
    workdir: PathBuf,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    command: Vec<OsString>,
}

#[derive(clap::Args)]
pub struct Boot {
    /// Give up on a guest that takes longer to come up
    #[arg(long, env = "CASEMATE_BOOT_TIMEOUT", value_name = "TIME", default_value = "30s", value_parser = units::duration)]
    pub boot_timeout: Duration,
}

#[derive(Clone, Copy, ValueEnum)]
enum Choice {
    /// kvm where it works, and otherwise emulated
    Auto,
    /// Casemate's VMM, on hardware virtualisation
    Kvm,
    /// QEMU's software emulation: slower, and without hardware isolation
    Emulated,
}

pub fn run(home: &Home, args: Args) -> Result<u8> {
    let mut policy = args.policy.as_deref().map_or_else(|| Ok(Policy::default()), policy::read)?;
    args.allow.iter().try_for_each(|target| policy.allow(target))?;
    ensure!(args.workdir.is_absolute(), "--workdir {} must start with /", args.workdir.display());
    let program = args.command[0].display().to_string();
    let command = Command {
        args: args.command,
        env: environment(&args.env)?,
        workdir: args.workdir.into(),
        stdin: args.interactive,
    };
    let spec = Spec {
        name: args.name,
        engine: choose(args.engine)?,
        cpus: args.cpus,
        memory_mib: args.memory,
        kernel: args.kernel,
        policy,
        boot_timeout: args.boot.boot_timeout,
    };
    Ok(match casemate_runtime::run(home, spec, Job { command, timeout: args.timeout })? {
        Ending::Exited(status) => status,
        Ending::NotStarted(status, reason) => {
            note(&format!("cannot run {program:?}: {reason}"));
            status
        }
        Ending::TimedOut => {
            note("the time ran out, and the sandbox was ended");
            TIMED_OUT
        }
        Ending::Interrupted(signal) => u8::try_from(128 + signal)?,
    })
}

fn choose(choice: Choice) -> Result<Engine> {
    Ok(match choice {
        Choice::Kvm => Engine::Kvm,
        Choice::Emulated => Engine::Emulated,
        Choice::Auto if Engine::Kvm.check().is_ok() => Engine::Kvm,
        Choice::Auto => {
            Engine::Emulated.check().context("there is no hardware KVM here, nor the emulator")?;
            note("no hardware KVM here, so the guest is emulated (`casemate doctor` says why)");
            Engine::Emulated
        }
    })
}

fn environment(flags: &[OsString]) -> Result<Vec<(OsString, OsString)>> {
    let mut variables = Vec::from(DEFAULT_ENV.map(|(name, value)| (name.into(), value.into())));
    for flag in flags {
        let mut parts = flag.as_bytes().splitn(2, |byte| *byte == b'=').map(OsStr::from_bytes);
        let name = parts.next().unwrap_or_default();
        ensure!(!name.is_empty(), "--env {flag:?} has no name");
        let value = parts.next().map(OsString::from).or_else(|| env::var_os(name));
        variables.extend(value.map(|value| (name.into(), value)));
    }
    Ok(variables)
}
