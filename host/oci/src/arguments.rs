//! runc's command line, as far as orchestrators use it.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand, ValueEnum};

use crate::log::Log;

/// Runs OCI containers and pods in Casemate's microVMs
#[derive(Parser)]
#[command(
    name = "casemate-oci",
    version = concat!("version ", env!("CARGO_PKG_VERSION")),
    after_help = "\
Examples:
  podman run --runtime /usr/local/bin/casemate-oci --rm debian uname -a
  casemate-oci run --bundle ./bundle job
  casemate report job"
)]
pub struct Cli {
    /// The operator's settings [default: /etc/casemate/oci.toml]
    #[arg(long, env = "CASEMATE_OCI_CONFIG", value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// The policy of those settings to use in place of their default
    #[arg(long, value_name = "NAME")]
    pub policy: Option<String>,
    /// The directory of the containers' state [default: casemate-oci in /run, or in XDG_RUNTIME_DIR]
    #[arg(long, value_name = "DIR")]
    pub root: Option<PathBuf>,
    #[command(flatten)]
    pub log: Log,
    /// Read a bundle's cgroup as SLICE:PREFIX:NAME
    #[arg(long)]
    pub systemd_cgroup: bool,
    /// Has no effect: what is possible without root is found out
    #[arg(long, value_name = "WHEN", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    rootless: Option<String>,

    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Make a container, and boot its VM if it has none
    Create(Create),
    /// Run a created container's process
    Start { id: String },
    /// Create and start a container, wait for it, and delete it
    Run {
        #[command(flatten)]
        create: Create,
        /// Return once it has started
        #[arg(short, long)]
        detach: bool,
        /// Do not delete it
        #[arg(long)]
        keep: bool,
    },
    /// Print a container's state as JSON
    State { id: String },
    /// Signal a container's process
    Kill {
        /// Signal all of its processes
        #[arg(short, long)]
        all: bool,
        id: String,
        #[arg(default_value = "TERM", value_parser = signal)]
        signal: i32,
    },
    /// Remove a container, and keep its record
    Delete {
        /// Kill it if it is running
        #[arg(short, long)]
        force: bool,
        id: String,
    },
    /// Run another process in a container
    Exec(Box<Exec>),
    /// Freeze a container's processes
    Pause { id: String },
    /// Thaw them
    Resume { id: String },
    /// Change a container's limits, within the size of its VM
    Update {
        /// A file that holds `linux.resources`, or - for stdin
        #[arg(short, long, value_name = "FILE")]
        resources: PathBuf,
        id: String,
    },
    /// Show a container's proxy process on the host
    Ps {
        #[arg(short, long, default_value = "table")]
        format: Format,
        id: String,
        #[arg(hide = true, trailing_var_arg = true, allow_hyphen_values = true)]
        options: Vec<String>,
    },
    /// List containers
    List {
        #[arg(short, long, default_value = "table")]
        format: Format,
        /// Print only their ids
        #[arg(short, long)]
        quiet: bool,
    },
    /// Print a container's resource usage, as the guest reports it, in lines of JSON
    Events {
        /// The time between lines
        #[arg(long, value_name = "TIME", default_value = "5s", value_parser = interval)]
        interval: Duration,
        /// Print one line, and exit
        #[arg(long)]
        stats: bool,
        id: String,
    },
    /// Print what is supported, as JSON
    Features,
    /// Check the operator's settings, and each policy against the ceiling
    Check,
    #[command(hide = true)]
    Supervise,
    #[command(hide = true)]
    Proxy {
        link: i32,
        #[arg(long)]
        terminal: bool,
    },
}

#[derive(Args)]
pub struct Create {
    /// The directory that holds config.json
    #[arg(short, long, value_name = "DIR", default_value = ".")]
    pub bundle: PathBuf,
    #[command(flatten)]
    pub options: ProcessOptions,
    /// Has no effect
    #[arg(long)]
    no_pivot: bool,
    /// Has no effect
    #[arg(long)]
    no_new_keyring: bool,
    pub id: String,
}

#[derive(Args)]
pub struct Exec {
    /// A file that holds the whole process, in place of the flags below and the command
    #[arg(short, long, value_name = "FILE")]
    pub process: Option<PathBuf>,
    /// Return once it has started
    #[arg(short, long)]
    pub detach: bool,
    #[command(flatten)]
    pub options: ProcessOptions,
    /// Its working directory
    #[arg(long, value_name = "DIR")]
    pub cwd: Option<PathBuf>,
    /// Set an environment variable
    #[arg(short, long, value_name = "NAME=VALUE")]
    pub env: Vec<String>,
    /// Give it a terminal
    #[arg(short, long)]
    pub tty: bool,
    /// Who runs it
    #[arg(short, long, value_name = "UID[:GID]", value_parser = user)]
    pub user: Option<(u32, Option<u32>)>,
    /// Add a group
    #[arg(short = 'g', long, value_name = "GID")]
    pub additional_gids: Vec<u32>,
    /// Add a capability
    #[arg(short, long, value_name = "NAME")]
    pub cap: Vec<String>,
    /// Let it gain no privileges
    #[arg(long)]
    pub no_new_privs: bool,
    pub id: String,
    #[arg(trailing_var_arg = true, allow_hyphen_values = true, value_name = "CMD")]
    pub command: Vec<String>,
}

#[derive(Args)]
pub struct ProcessOptions {
    /// Send the master of its pseudoterminal to this socket
    #[arg(long, value_name = "PATH")]
    pub console_socket: Option<PathBuf>,
    /// Write the id of its proxy process here
    #[arg(long, value_name = "FILE")]
    pub pid_file: Option<PathBuf>,
    /// Must be 0
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub preserve_fds: u32,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Format {
    Table,
    Json,
}

fn signal(text: &str) -> Result<i32, &'static str> {
    (text == "0")
        .then_some(0)
        .or(casemate_control::signals::signal_number(text))
        .ok_or("there is no such signal")
}

fn user(text: &str) -> Result<(u32, Option<u32>), std::num::ParseIntError> {
    let (uid, gid) = text.split_once(':').map_or((text, None), |(uid, gid)| (uid, Some(gid)));
    Ok((uid.parse()?, gid.map(str::parse).transpose()?))
}

fn interval(text: &str) -> Result<Duration, &'static str> {
    humantime::parse_duration(text)
        .ok()
        .filter(|time| !time.is_zero())
        .ok_or("give a time such as 5s")
}
