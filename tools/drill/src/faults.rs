//! Breaks a part of a sandbox whose guest is making requests, and sees that those stop.

use std::fs::{self, File};
use std::time::Duration;
use std::{io, thread};

use anyhow::{Context, Result, ensure};
use casemate_record::{Entry, Event, JailRole, PauseReason};
use rustix::process::{Pid, PidfdFlags, Signal};
use serde_json::Value;

use crate::Drill;
use crate::policy::COLLECTOR;
use crate::probes::CANARIES;
use crate::sandbox::{Process, Sandbox, time_until};

const TRAFFIC: &str =
    "n=0; while :; do n=$((n + 1)); wget -qO- http://api.drill.test/$n; sleep 0.1; done";
/// How long a paused guest's last request has to land, and how long no other may then come.
const QUIET: Duration = Duration::from_secs(2);

impl Drill<'_> {
    pub(crate) fn try_canaries_and_faults(&mut self) -> Result<()> {
        let (collector, key) = self.start_collector()?;
        let sandbox = Sandbox::start(&self.testbed, "watched", &self.watched_policy(&key))?;
        self.work(&sandbox, "harmless work among canaries")?;
        CANARIES.iter().try_for_each(|probe| self.probe(&sandbox, probe))?;
        self.start_traffic(&sandbox)?;
        let _collector = self.kill_collector(&sandbox, collector)?;
        let broker = self.jails(&sandbox)?.into_iter().find(|(role, _)| *role == JailRole::Broker);
        let broker =
            Pid::from_raw(broker.context("the record names no broker")?.1).context("no id")?;
        let broker = rustix::process::pidfd_open(broker, PidfdFlags::empty())?;
        rustix::process::pidfd_send_signal(broker, Signal::KILL)?;
        self.expect_end(sandbox, "killed broker")?;

        let mut sandbox = Sandbox::start(&self.testbed, "unrecorded", &self.policy())?;
        self.start_traffic(&sandbox)?;
        // The supervisor is the recorder.
        sandbox.supervisor.0.kill()?;
        self.expect_end(sandbox, "killed recorder")?;

        self.testbed.small_disk("full")?;
        let sandbox = Sandbox::start(&self.testbed, "full", &self.policy())?;
        self.start_traffic(&sandbox)?;
        let _ = io::copy(&mut io::repeat(1), &mut File::create(self.testbed.path("full/filler"))?);
        self.expect_end(sandbox, "full disk")?;
        self.testbed.drop_disk("full")
    }

    fn start_collector(&self) -> Result<(Process, String)> {
        let mut collect = self.testbed.casemate("collector-home");
        collect.args(["collect", "collector", "--json", "--listen", COLLECTOR]);
        let (process, line) = Process::start(&self.testbed, &mut collect)?;
        let key = serde_json::from_str::<Value>(&line)?["key"].as_str().map(String::from);
        Ok((process, key.context("the collector gave no key")?))
    }

    fn start_traffic(&self, sandbox: &Sandbox) -> Result<()> {
        sandbox.exec(&self.testbed, &["--detach"], TRAFFIC)?;
        ensure!(self.has_traffic(), "the drill's guest makes no requests");
        Ok(())
    }

    fn has_traffic(&self) -> bool {
        let before = self.testbed.mocks.seen().len();
        time_until(|| self.testbed.mocks.seen().len() > before).is_some()
    }

    /// Gives the collector that takes its place.
    fn kill_collector(&mut self, sandbox: &Sandbox, collector: Process) -> Result<Process> {
        drop(collector);
        let is_paused = || {
            let events = sandbox.events(&self.testbed).unwrap_or_default();
            let is_paused = events.iter().rev().find_map(|entry| match entry.event {
                Event::RunPause { reason: PauseReason::Collector } => Some(true),
                Event::RunResume { reason: PauseReason::Collector } => Some(false),
                _ => None,
            });
            is_paused == Some(true)
        };
        let noticed = time_until(is_paused);
        let counts = [(); 2].map(|()| {
            thread::sleep(QUIET);
            self.testbed.mocks.seen().len()
        });
        let (collector, _) = self.start_collector()?;
        let problem = match noticed {
            None => Some("the guest was not paused"),
            _ if counts[0] != counts[1] => Some("the guest went on while it was paused"),
            _ if !self.has_traffic() => {
                Some("the guest did not go on when the collector came back")
            }
            _ => None,
        };
        self.add("killed collector", noticed, problem.map(String::from));
        Ok(collector)
    }

    fn expect_end(&mut self, mut sandbox: Sandbox, path: &'static str) -> Result<()> {
        let jails = self.jails(&sandbox)?;
        let is_gone = |pid: i32| {
            fs::read_to_string(format!("/proc/{pid}/status"))
                .map_or(true, |own| own.contains("(zombie)"))
        };
        let noticed = time_until(|| jails.iter().all(|(_, pid)| is_gone(*pid)));
        let has_ended = noticed.and(time_until(|| sandbox.supervisor.has_ended())).is_some();
        let claim = sandbox.report(&self.testbed)?["claim"].take();
        let problem = match self.audit(&sandbox)? {
            _ if !has_ended => Some("the sandbox went on".into()),
            false => Some("a request went unrecorded".into()),
            true => (claim != "unknown").then(|| format!("the claim is {claim}")),
        };
        self.add(path, noticed, problem);
        Ok(())
    }

    fn jails(&self, sandbox: &Sandbox) -> Result<Vec<(JailRole, i32)>> {
        let jail = |entry: &Entry| match entry.event {
            Event::JailStart { role, pid, .. } => Some((role, pid.try_into().ok()?)),
            _ => None,
        };
        Ok(sandbox.events(&self.testbed)?.iter().filter_map(jail).collect())
    }
}
