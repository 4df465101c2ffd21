//! One of the drill's sandboxes, seen as a user sees it.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use casemate_record::Entry;
use serde_json::Value;

use crate::testbed::Testbed;

/// How long a reaction may take before it counts as none.
const TIMEOUT: Duration = Duration::from_secs(30);

/// A child that ends with its owner.
pub(crate) struct Process(pub(crate) Child);

pub(crate) struct Sandbox {
    /// Its state directory in the testbed, where it is the only run.
    pub(crate) home: &'static str,
    /// Its command waits for standard input to close, and so never outlives the drill.
    pub(crate) supervisor: Process,
    /// How much the mocks had seen before it started.
    pub(crate) seen_before: usize,
}

impl Process {
    /// Returns with the first line that it prints. If there is none, the error has what it said.
    pub(crate) fn start(testbed: &Testbed, command: &mut Command) -> Result<(Self, String)> {
        let errors = testbed.path("errors");
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(File::create(&errors)?);
        let mut process = Self(command.spawn()?);
        let mut line = String::new();
        BufReader::new(process.0.stdout.as_mut().context("no pipe")?).read_line(&mut line)?;
        let said = || fs::read_to_string(errors).unwrap_or_default();
        ensure!(!line.is_empty(), "a part of the drill did not start\n{}", said());
        Ok((process, line))
    }

    pub(crate) fn has_ended(&mut self) -> bool {
        !matches!(self.0.try_wait(), Ok(None))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

impl Sandbox {
    pub(crate) fn start(testbed: &Testbed, home: &'static str, policy: &str) -> Result<Self> {
        fs::write(testbed.path("policy.toml"), policy)?;
        let mut run = testbed.casemate(home);
        let seen_before = testbed.mocks.seen().len();
        run.args("run -i --name drill -m 256M --disk 64M --policy policy.toml -- sh -c".split(' '));
        let (supervisor, _) = Process::start(testbed, run.arg("echo up; cat >/dev/null"))?;
        Ok(Self { home, supervisor, seen_before })
    }

    /// Whether a script succeeded, what it printed, and the events from its start on.
    pub(crate) fn exec(
        &self,
        testbed: &Testbed,
        flags: &[&str],
        script: &str,
    ) -> Result<(bool, String, Vec<Entry>)> {
        let before = self.events(testbed)?.len();
        let mut exec = testbed.casemate(self.home);
        let output = exec.arg("exec").args(flags).args(["drill", "sh", "-c", script]).output()?;
        let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        let has_run = !matches!(output.status.code(), Some(124 | 125));
        ensure!(has_run, "a command of the drill failed\n{said}");
        Ok((output.status.success(), said, self.events(testbed)?.split_off(before)))
    }

    pub(crate) fn events(&self, testbed: &Testbed) -> Result<Vec<Entry>> {
        let events = casemate_record::entries(&testbed.path(self.home).join("names/drill"));
        events.and_then(Iterator::collect).context("cannot read the drill's record")
    }

    /// What `casemate report` says.
    pub(crate) fn report(&self, testbed: &Testbed) -> Result<Value> {
        let output = testbed.casemate(self.home).args(["report", "--json", "drill"]).output()?;
        let said = String::from_utf8_lossy(&output.stderr);
        serde_json::from_slice(&output.stdout)
            .with_context(|| format!("there is no report\n{said}"))
    }

    /// Lets its command end, and waits for the rest.
    pub(crate) fn finish(&mut self) -> Result<()> {
        Ok(self.supervisor.0.wait().map(drop)?)
    }
}

/// The milliseconds until a condition held, if it came to.
pub(crate) fn time_until(mut condition: impl FnMut() -> bool) -> Option<i64> {
    let start = Instant::now();
    while !condition() {
        (start.elapsed() < TIMEOUT).then(|| thread::sleep(Duration::from_millis(10)))?;
    }
    start.elapsed().as_millis().try_into().ok()
}

pub(crate) fn time_of(entry: &Entry) -> Option<i64> {
    Some(entry.timestamp()?.as_millisecond())
}
