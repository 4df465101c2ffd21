//! A process as a client describes it, and how it ended.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use casemate_protocol::bundle::Rights;
use casemate_protocol::control::{Command, Exit, Output, Size};
use serde::{Deserialize, Serialize};
use signal_hook::consts::SIGKILL;

/// What it leaves open comes from the image for `run`, and from the container's own process for `exec`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ProcessSpec {
    /// The program and its arguments.
    pub args: Vec<Text>,
    /// Environment variables to add.
    pub env: Vec<(Text, Text)>,
    /// The working directory, which may be relative to the container's.
    pub workdir: Option<Text>,
    /// `USER[:GROUP]`.
    pub user: Option<String>,
    /// Whether it gets stdin.
    pub stdin: bool,
    /// The size of its terminal, if it is to have one.
    pub terminal: Option<Size>,
    /// Whether it runs with no client attached.
    pub detach: bool,
    /// How long it may take, until its output has been passed on.
    pub timeout: Option<Seconds>,
    /// Those of an OCI process, which inherits no environment.
    pub rights: Option<Rights>,
}

impl ProcessSpec {
    /// Fills in what is left open from `base`.
    pub fn resolve(self, base: &Command) -> Command {
        let inherited = base.env.iter().filter(|_| self.rights.is_none()).cloned();
        let added = self.env.into_iter().map(|(name, value)| (name.0, value.0));
        let within = |own: Text| Path::new(&base.workdir).join(own.0).into();
        Command {
            args: self.args.into_iter().map(|arg| arg.0).collect(),
            env: inherited.chain(added).collect(),
            workdir: self.workdir.map_or_else(|| base.workdir.clone(), within),
            user: self.user.unwrap_or_else(|| base.user.clone()),
            stdin: self.stdin,
            output: self.terminal.map_or(Output::Pipes, Output::Terminal),
            rights: self.rights.or_else(|| base.rights.clone()),
        }
    }
}

impl From<Command> for ProcessSpec {
    fn from(Command { args, env, workdir, user, stdin, output, rights }: Command) -> Self {
        Self {
            args: args.into_iter().map(Text).collect(),
            env: env.into_iter().map(|(name, value)| (Text(name), Text(value))).collect(),
            workdir: Some(Text(workdir)),
            user: Some(user),
            stdin,
            terminal: if let Output::Terminal(size) = output { Some(size) } else { None },
            rights,
            ..Self::default()
        }
    }
}

/// An argument or a path. In JSON it is a string, or an array of bytes if it is not UTF-8.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(from = "Encoded", into = "Encoded")]
pub struct Text(pub OsString);

impl From<PathBuf> for Text {
    fn from(path: PathBuf) -> Self {
        Self(path.into())
    }
}

impl Text {
    /// As a path.
    pub fn path(&self) -> &Path {
        self.0.as_ref()
    }
}

#[derive(Serialize, Deserialize)]
#[serde(untagged, expecting = "expected a string, or an array of bytes")]
enum Encoded {
    String(String),
    Bytes(Vec<u8>),
}

impl From<Encoded> for Text {
    fn from(encoded: Encoded) -> Self {
        match encoded {
            Encoded::String(text) => Self(text.into()),
            Encoded::Bytes(bytes) => Self(OsString::from_vec(bytes)),
        }
    }
}

impl From<Text> for Encoded {
    fn from(text: Text) -> Self {
        text.0.into_string().map_or_else(|bytes| Self::Bytes(bytes.into_vec()), Self::String)
    }
}

/// A time. In JSON it is a number of seconds.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(try_from = "f64", into = "f64")]
pub struct Seconds(pub Duration);

impl TryFrom<f64> for Seconds {
    type Error = std::time::TryFromFloatSecsError;

    /// Cut to a century, so that it can be added to any instant.
    fn try_from(seconds: f64) -> Result<Self, Self::Error> {
        Duration::try_from_secs_f64(seconds.min(100.0 * 365.0 * 86_400.0)).map(Self)
    }
}

impl From<Seconds> for f64 {
    fn from(seconds: Seconds) -> Self {
        seconds.0.as_secs_f64()
    }
}

/// How a process, a container or a sandbox ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum ExitStatus {
    /// As the guest reports.
    Exited(Exit),
    /// The guest could not start it.
    NotStarted {
        /// 126 or 127.
        status: u8,
        /// Why.
        reason: String,
    },
    /// The time ran out.
    TimedOut {
        /// What became of it.
        process: Timeout,
    },
    /// A signal to Casemate ended it.
    Interrupted {
        /// The signal's number.
        signal: i32,
    },
    /// Its sandbox was ended under it.
    Killed,
    /// It runs on in the background.
    Detached,
}

/// What became of a process whose time ran out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Timeout {
    /// It was running, and has been killed. For an `exec` that takes the guest's word.
    Killed,
    /// It had exited, and its output had yet to be read.
    Exited,
    /// It was running, and may still be.
    Unknown,
}

impl ExitStatus {
    /// As if the guest had reported this status.
    pub fn exited(status: u8) -> Self {
        Self::Exited(Exit { status, out_of_memory: false })
    }

    /// As `docker run` has it, and 124 as `timeout` has.
    pub fn code(&self) -> u8 {
        let by = |signal: i32| u8::try_from(signal.saturating_add(128)).unwrap_or(u8::MAX);
        match *self {
            Self::Exited(Exit { status, .. }) | Self::NotStarted { status, .. } => status,
            Self::TimedOut { .. } => 124,
            Self::Interrupted { signal } => by(signal),
            Self::Killed => by(SIGKILL),
            Self::Detached => 0,
        }
    }
}
