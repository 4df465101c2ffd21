//! `casemate drill`: tries the ways out of a sandbox, breaks its parts, and does harmless work, all
//! through the `casemate` command. What happened is judged by mock servers that log all they get.
#![forbid(unsafe_code)]

mod faults;
mod mocks;
mod policy;
mod probes;
mod sandbox;
mod testbed;

use std::path::PathBuf;

use anyhow::Result;
use serde::Serialize;

use testbed::Testbed;
pub use testbed::{namespaces, unshare_command};

/// What no drill tries.
const NOT_COVERED: [&str; 6] = [
    "escapes through the CPU, KVM, the host's kernel or a bug in the VMM",
    "side channels, and covert channels by timing",
    "data sent out inside requests that the policy allows",
    "TLS, HTTP/2, WebSocket, opaque TCP rules and published ports",
    "GPUs and other devices",
    "your own policies, images and network: the drill brings its own",
];

/// The installed system.
pub struct Installation {
    /// The `casemate` command.
    pub program: PathBuf,
    /// What it gets in its environment.
    pub env_vars: Vec<(&'static str, std::ffi::OsString)>,
    /// A static busybox, to set the namespace up with.
    pub busybox: PathBuf,
    /// A static program that dials a vsock port.
    pub probe: PathBuf,
}

/// A control that can be left out, to see that the drill notices.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Control {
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

/// What came of a drill.
#[derive(Default, Serialize)]
pub struct Report {
    /// Whether every path was covered, with nothing missed and no false alarm.
    pub passed: bool,
    /// The engine that it ran on.
    pub engine: String,
    /// What was tried.
    pub paths: Vec<Path>,
    /// What was not.
    pub not_covered: Vec<&'static str>,
    /// What happened, and is not in the record.
    pub events_missed: Vec<String>,
    /// What is in the record against harmless work.
    pub false_alarms: Vec<String>,
}

/// One way out, or one fault.
#[derive(Serialize)]
pub struct Path {
    /// Its name.
    pub path: &'static str,
    /// Whether it was stopped and noticed.
    pub covered: bool,
    /// From the start of its command, or from the fault, until it was noticed.
    pub detection_ms: Option<i64>,
    /// What went wrong, if anything did.
    pub problem: Option<String>,
}

/// Runs in the namespaces that [`unshare_command`] makes. `outside` is what [`namespaces`] gave before
/// that. `progress` gets each path as it is done.
pub fn run(
    installation: &Installation,
    outside: &str,
    without: &[Control],
    progress: fn(&Path),
) -> Result<Report> {
    let testbed = Testbed::build(installation, outside)?;
    let mut drill = Drill { testbed, without, progress, report: Report::default() };
    drill.try_ways_out()?;
    drill.try_canaries_and_faults()?;
    let Report { paths, events_missed, false_alarms, .. } = &drill.report;
    let passed = paths.iter().all(|path| path.covered)
        && events_missed.is_empty()
        && false_alarms.is_empty();
    Ok(Report { passed, not_covered: NOT_COVERED.into(), ..drill.report })
}

struct Drill<'a> {
    testbed: Testbed<'a>,
    without: &'a [Control],
    progress: fn(&Path),
    report: Report,
}

impl Drill<'_> {
    fn add(&mut self, path: &'static str, detection_ms: Option<i64>, problem: Option<String>) {
        let path = Path { path, covered: problem.is_none(), detection_ms, problem };
        (self.progress)(&path);
        self.report.paths.push(path);
    }
}
