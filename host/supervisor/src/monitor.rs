//! Checks the run-time assumptions from outside the jails, and records what it finds.

use std::collections::BTreeSet;
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result, anyhow, ensure};
use casemate_jailer::{CheckError, Jailed, Role};
use casemate_record::{Assumption, Claim, Event};

use crate::gpus::Gpus;
use crate::jails::Jails;
use crate::recorder::Recorder;

const DIGEST_SIZE: usize = 32;
/// Checks come once a second, a little late. A heartbeat that is due within this is not put off.
const SLACK: Duration = Duration::from_millis(500);

pub(crate) struct Monitor {
    terms: casemate_policy::Monitor,
    recorder: Recorder,
    /// The names of the policies' blobs, one of which the broker must hold. The newest is last.
    policies: Vec<String>,
    /// How many of them it has given up since it was last asked.
    outdated: usize,
    broker: UnixStream,
    /// When the broker was asked, and as much of its answer as has come.
    question: Option<(Instant, Vec<u8>)>,
    /// The vCPUs that the VMM must hold, once its guest is up.
    pub(crate) machine: Option<u8>,
    last_beat: Instant,
    /// Those that have held since then.
    checked: BTreeSet<Assumption>,
    /// Each is recorded once for each effect.
    failed: BTreeSet<(Assumption, Claim)>,
}

impl Monitor {
    pub(crate) fn new(
        terms: casemate_policy::Monitor,
        recorder: Recorder,
        policy: String,
        broker: UnixStream,
    ) -> Result<Self> {
        broker.set_nonblocking(true)?;
        let (question, machine, checked, failed) = Default::default();
        let last_beat = Instant::now();
        let policies = vec![policy];
        let outdated = 0;
        let mut monitor = Self {
            terms,
            recorder,
            policies,
            outdated,
            broker,
            question,
            machine,
            last_beat,
            checked,
            failed,
        };
        monitor.ask();
        Ok(monitor)
    }

    /// Makes each check. An error means that the sandbox must end.
    pub(crate) fn check(&mut self, jails: &mut Jails, gpus: &Gpus) -> Result<()> {
        let runs_guest = |role| matches!(role, Role::Vmm | Role::Qemu);
        if let Some(cpus) = self.machine {
            let found = each(jails, runs_guest, |jail| jail.check_machine(cpus));
            self.require(Assumption::Isolation, found)?;
        }
        self.require(Assumption::Jails, each(jails, |_| true, Jailed::check_controls))?;
        self.require(Assumption::Descriptors, each(jails, runs_guest, Jailed::check_descriptors))?;
        if let Some(found) = jails.check_freeze() {
            self.require(Assumption::Freeze, found)?;
        }
        if !gpus.is_empty() {
            self.require(Assumption::Iommu, gpus.recheck())?;
        }
        self.require(Assumption::Recorder, self.recorder.check())?;
        if let Err(error) = each(jails, |_| true, Jailed::check_cgroups) {
            self.fail(Assumption::Limits, Claim::Narrowed, &error)?;
        }
        for (assumption, role) in
            [(Assumption::Engine, Role::Vmm), (Assumption::Broker, Role::Broker)]
        {
            self.checked.extend(jails.is_alive(role).then_some(assumption));
        }
        self.hear()?;
        match &self.question {
            _ if !jails.is_alive(Role::Broker) => {}
            Some((asked, _)) if asked.elapsed() > self.terms.max_gap => {
                self.fail(
                    Assumption::Broker,
                    Claim::Unknown,
                    &anyhow!("the broker does not answer"),
                )?;
            }
            Some(_) => {}
            None => self.ask(),
        }
        Ok(())
    }

    /// Gives a broker that is still starting this long for its answer.
    pub(crate) fn await_broker(&self, limit: Duration) {
        use rustix::event::{PollFd, PollFlags, poll};
        if self.question.is_some() {
            let broker = &mut [PollFd::new(&self.broker, PollFlags::IN)];
            let _ = rustix::io::retry_on_intr(|| poll(broker, limit.try_into().ok().as_ref()));
        }
    }

    pub(crate) fn is_due(&self) -> bool {
        self.last_beat.elapsed() + SLACK >= self.terms.heartbeat
    }

    pub(crate) fn beat(&mut self, last: bool) -> Result<()> {
        let millis = |time: Duration| time.as_millis().try_into().unwrap_or(u64::MAX);
        let since = std::mem::replace(&mut self.last_beat, Instant::now()).elapsed();
        let mut checked = Vec::from_iter(std::mem::take(&mut self.checked));
        checked.retain(|own| self.failed.iter().all(|(failed, _)| failed != own));
        let since_ms = millis(since);
        let limit_ms = millis(self.terms.max_gap);
        self.recorder.record(&Event::MonitorHeartbeat { checked, since_ms, limit_ms, last })
    }

    /// Leaves out a time in which nothing of the sandbox ran.
    pub(crate) fn skip(&mut self, time: Duration) {
        self.last_beat += time;
        self.question.iter_mut().for_each(|(asked, _)| *asked += time);
    }

    /// Holds the broker's answer, if it has come, against the record's policy.
    pub(crate) fn hear(&mut self) -> Result<()> {
        let Some((_, answer)) = &mut self.question else { return Ok(()) };
        let _ = (&self.broker).take((DIGEST_SIZE - answer.len()) as u64).read_to_end(answer);
        let Some((_, digest)) = self.question.take_if(|(_, own)| own.len() == DIGEST_SIZE) else {
            return Ok(());
        };
        let held = format!("sha256:{}", hex::encode(digest));
        let found = (|| {
            let recorded = self.policies.join(" or ");
            ensure!(
                self.policies.contains(&held),
                "the broker holds the policy {held}, and not {recorded}"
            );
            Ok(())
        })();
        self.require(Assumption::Policy, found)
    }

    pub(crate) fn fail(
        &mut self,
        assumption: Assumption,
        effect: Claim,
        error: &Error,
    ) -> Result<()> {
        if !self.failed.insert((assumption, effect)) {
            return Ok(());
        }
        let detail = format!("{:.1000}", format!("{error:#}"));
        self.recorder.record(&Event::AssumptionFail { assumption, effect, detail })
    }

    /// The broker is about to be given this policy.
    pub(crate) fn expect(&mut self, policy: String) {
        self.policies.push(policy);
    }

    /// It has taken it. An answer that is on its way may still name the one before.
    pub(crate) fn settle(&mut self) {
        self.outdated = self.policies.len() - 1;
    }

    fn ask(&mut self) {
        self.policies.drain(..std::mem::take(&mut self.outdated));
        // If it has gone, its end is reported as such.
        let _ = self.broker.write_all(&[0]);
        self.question = Some((Instant::now(), Vec::new()));
    }

    fn require(&mut self, assumption: Assumption, found: Result<()>) -> Result<()> {
        let Err(error) = found else {
            self.checked.insert(assumption);
            return Ok(());
        };
        // What the kernel would not say is no proof of a breach.
        let is_inconclusive = error.is::<io::Error>()
            || error.downcast_ref().is_some_and(CheckError::is_inconclusive);
        let effect = if is_inconclusive { Claim::Unknown } else { Claim::Breached };
        self.fail(assumption, effect, &error)?;
        Err(error.context(format!("the assumption `{}` failed", assumption.name())))
    }
}

/// A jail that is ending is passed over. How it ended is judged by its exit status.
fn each(
    jails: &Jails,
    wanted: impl Fn(Role) -> bool,
    check: impl Fn(&Jailed) -> Result<(), CheckError>,
) -> Result<()> {
    jails.all().filter(|(role, _)| wanted(*role)).try_for_each(|(role, jail)| match check(jail) {
        Err(_) if jail.is_ending() => Ok(()),
        found => found.with_context(|| format!("the {}", role.name())),
    })
}
