//! runc's `--log`, `--log-format` and `--debug`. An orchestrator reads the file after a failure.

use std::fs::File;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::OnceLock;

use casemate_state::printable;
use serde_json::json;
use tracing::{Event, Subscriber};
use tracing_subscriber::fmt::format::{DefaultFields, FormatFields, Writer};
use tracing_subscriber::layer::{Context, Layer};

static LOG: OnceLock<Log> = OnceLock::new();

#[derive(clap::Args, Clone, Default)]
pub struct Log {
    /// Append errors and warnings to this file too, with those of the VM's supervisor
    #[arg(long = "log", value_name = "FILE")]
    file: Option<PathBuf>,
    /// The form that they take
    #[arg(long = "log-format", value_name = "FORMAT", default_value = "text")]
    format: Format,
    /// Log each step to that file, or with none to stderr
    #[arg(long)]
    pub debug: bool,
}

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
enum Format {
    #[default]
    Text,
    Json,
}

impl Log {
    pub fn install(&self) {
        LOG.get_or_init(|| self.clone());
    }

    fn open(&self) -> Option<File> {
        File::options().create(true).append(true).open(self.file.as_ref()?).ok()
    }

    fn write(&self, level: &str, text: &str) {
        let entry = match self.format {
            Format::Text => plain(text),
            Format::Json => {
                let time = jiff::Timestamp::now().to_string();
                format!("{}\n", json!({ "level": level, "msg": one_line(text), "time": time }))
            }
        };
        let _ = match self.open() {
            Some(mut file) => file.write_all(entry.as_bytes()),
            None => io::stderr().write_all(entry.as_bytes()),
        };
    }
}

impl<S: Subscriber> Layer<S> for Log {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let metadata = event.metadata();
        let mut text = format!("{}: ", metadata.target());
        let _ = DefaultFields::new().format_fields(Writer::new(&mut text), event);
        self.write(&metadata.level().as_str().to_lowercase(), &text);
    }
}

/// Logs a warning or an error. Unlike the lines of `--debug`, it always reaches stderr too.
pub fn report(level: &str, text: &str) {
    let log = LOG.get_or_init(Log::default);
    log.write(level, text);
    if log.open().is_some() {
        let _ = io::stderr().write_all(plain(text).as_bytes());
    }
}

pub fn warn(error: &anyhow::Error) {
    report("warning", &format!("{error:#}"));
}

/// Has a supervisor log as this process does. It gets the file open, since its guest may be able to
/// replace the path. It gets our stderr only for `--debug`, since it would keep that open for a pod's life.
pub fn pass_to(supervisor: &mut Command) {
    let log = LOG.get_or_init(Log::default);
    supervisor.args((log.format == Format::Json).then_some("--log-format=json"));
    supervisor.args(log.debug.then_some("--debug"));
    supervisor.stderr(match log.open() {
        Some(file) => file.into(),
        None if log.debug => Stdio::inherit(),
        None => Stdio::null(),
    });
}

fn plain(text: &str) -> String {
    format!("casemate-oci: {}\n", one_line(text))
}

fn one_line(text: &str) -> String {
    Vec::from_iter(text.lines().map(printable)).join(" ")
}
