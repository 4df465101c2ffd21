//! What to run, and how it came to its end.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use casemate_images::ImageConfig;
use casemate_protocol::control::{Command, Exit, Output};
use serde::{Deserialize, Serialize};
use signal_hook::consts::{SIGKILL, SIGTERM};

use crate::signals::signal_number;

pub(crate) const DEFAULT_PATH: &str =
    "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// A command as the user gave it. What it leaves open comes from the image for `run`, and from
/// the sandbox's own command for `exec`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Order {
    /// The program and its arguments.
    pub args: Vec<OsString>,
    /// Variables to add.
    pub env: Vec<(OsString, OsString)>,
    /// The working directory.
    pub workdir: Option<OsString>,
    /// `USER[:GROUP]`.
    pub user: Option<String>,
    /// Whether it gets standard input.
    pub stdin: bool,
    /// Where its output goes.
    pub output: Output,
    /// How long it may take, until its output has been passed on.
    pub timeout: Option<Duration>,
}

impl Order {
    pub(crate) fn over(self, base: &Command) -> Command {
        Command {
            args: self.args,
            env: base.env.iter().cloned().chain(self.env).collect(),
            workdir: self.workdir.unwrap_or_else(|| base.workdir.clone()),
            user: self.user.unwrap_or_else(|| base.user.clone()),
            stdin: self.stdin,
            output: self.output,
            rights: None,
        }
    }
}

/// The command that a sandbox lives for.
pub struct Job {
    pub(crate) command: Command,
    pub(crate) timeout: Option<Duration>,
    pub(crate) stop_signal: i32,
    /// Once the command has started, print the run's id and let go of the terminal.
    pub detach: bool,
    /// Keep nothing of the sandbox but its record.
    pub remove: bool,
}

impl Job {
    /// By Docker's rules: arguments replace the image's command and follow its entrypoint. Another
    /// entrypoint, which may be empty, drops both.
    pub fn new(
        image: &ImageConfig,
        entrypoint: Option<OsString>,
        mut order: Order,
    ) -> Result<Self> {
        let words = |words: &[String]| words.iter().map(OsString::from).collect::<Vec<_>>();
        if order.args.is_empty() && entrypoint.is_none() {
            order.args = words(&image.command);
        }
        let entrypoint = entrypoint.map_or_else(|| words(&image.entrypoint), |own| vec![own]);
        if entrypoint != [""] {
            order.args.splice(..0, entrypoint);
        }
        ensure!(!order.args.is_empty(), "the image names no command: give one after --");

        let variables = image.env.iter().filter_map(|variable| variable.split_once('='));
        let env = [("PATH", DEFAULT_PATH)].into_iter().chain(variables);
        let base = Command {
            args: Vec::new(),
            env: env.map(|(name, value)| (name.into(), value.into())).collect(),
            workdir: Path::new("/").join(image.workdir.as_deref().unwrap_or_default()).into(),
            user: image.user.clone().unwrap_or_default(),
            stdin: false,
            output: Output::Discarded,
            rights: None,
        };
        let stop_signal = image.stop_signal.as_deref().map_or(Ok(SIGTERM), |name| {
            signal_number(name)
                .with_context(|| format!("the image's stop signal {name:?} is unknown"))
        })?;
        let timeout = order.timeout;
        Ok(Self { command: order.over(&base), timeout, stop_signal, detach: false, remove: false })
    }

    /// A path as the command would take it.
    pub fn resolve(&self, path: &str) -> String {
        let whole = Path::new(&self.command.workdir).join(path);
        whole.components().collect::<PathBuf>().to_string_lossy().into()
    }
}

/// How a command came to its end, in a sandbox that did not break.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Ending {
    /// As the guest reports.
    Exited(Exit),
    /// The guest could not start it: 126 or 127, and why.
    NotStarted(u8, String),
    /// The time ran out.
    TimedOut(Caught),
    /// This signal to us ended it.
    Interrupted(i32),
    /// Its sandbox was ended under it.
    Cut,
    /// It runs on in the background.
    Detached,
}

/// What a command was doing when its time ran out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Caught {
    /// It was running, and has been killed. For an `exec` that takes the guest's word.
    Running,
    /// It had ended, and its output had yet to be taken.
    Finished,
    /// It was running, and may still be.
    Unanswered,
}

impl Ending {
    pub(crate) fn not_started(command: &Command, not_found: bool, reason: &str) -> Self {
        let program = command.args.first().cloned().unwrap_or_default();
        let reason = format!("cannot run {program:?}: {}", crate::printable(reason));
        Self::NotStarted(if not_found { 127 } else { 126 }, reason)
    }

    /// As `docker run` has it, and 124 as `timeout` has.
    pub fn exit_code(&self) -> u8 {
        let by = |signal: i32| u8::try_from(128 + signal).unwrap_or(u8::MAX);
        match *self {
            Self::Exited(Exit { status, .. }) | Self::NotStarted(status, _) => status,
            Self::TimedOut { .. } => 124,
            Self::Interrupted(signal) => by(signal),
            Self::Cut => by(SIGKILL),
            Self::Detached => 0,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn args(image: [&[&str]; 2], entrypoint: Option<&str>, args: &[&str]) -> Option<String> {
        let [own, command] = image.map(|words| words.iter().map(|word| word.to_string()).collect());
        let image = ImageConfig { entrypoint: own, command, ..ImageConfig::default() };
        let order = Order {
            args: args.iter().map(Into::into).collect(),
            env: Vec::new(),
            workdir: None,
            user: None,
            stdin: false,
            output: Output::Pipes,
            timeout: None,
        };
        let job = Job::new(&image, entrypoint.map(Into::into), order).ok()?;
        job.command.args.join(std::ffi::OsStr::new(" ")).into_string().ok()
    }

    #[test]
    fn entrypoint_and_command_combine_as_in_docker() {
        let image: [&[&str]; 2] = [&["entry", "-x"], &["default"]];
        assert_eq!(args(image, None, &[]).unwrap(), "entry -x default");
        assert_eq!(args(image, None, &["own"]).unwrap(), "entry -x own");
        assert_eq!(args(image, Some("other"), &[]).unwrap(), "other");
        assert_eq!(args(image, Some(""), &["own"]).unwrap(), "own");
        assert_eq!(args([&[""], &["default"]], None, &[]).unwrap(), "default");
        assert_eq!(args(image, Some(""), &[]), None);
        assert_eq!(args([&[], &[]], None, &[]), None);
    }
}
