//! What the supervisor does to a sandbox besides running it: watching, pausing and containing.

use std::time::Instant;

use anyhow::{Context, Result, anyhow};
use casemate_jailer::Role;
use casemate_record::{Assumption, Claim, Containment, Event, PauseReason};

use crate::delivery::Delivery;
use crate::sandbox::CHECKPOINT_INTERVAL;
use crate::{Engine, Sandbox};

pub(crate) const OPERATOR: &str = "operator";
pub(crate) const ISOLATED: &str = "the sandbox is isolated";

impl Sandbox {
    /// Takes it one step further, on the record. Ending it is the caller's part.
    pub(crate) fn contain(&mut self, action: Containment, by: String) -> Result<()> {
        if self.contained >= Some(action) {
            return Ok(());
        }
        self.recorder.record(&Event::RunContain { action, by })?;
        self.contained = Some(action);
        self.grant.revoke().context("cannot revoke the sandbox's rights")?;
        if action == Containment::Isolate {
            self.boot_deadline = None;
            self.jails.freeze(true);
            self.recorder.stop_pacing();
            self.jails.cut();
        }
        Ok(())
    }

    pub(crate) fn is_isolated(&self) -> bool {
        self.contained >= Some(Containment::Isolate)
    }

    /// Stops it with this process, as for Ctrl-Z.
    pub(crate) fn suspend(&mut self) -> Result<()> {
        let reason = PauseReason::Terminal;
        let start = Instant::now();
        self.recorder.record(&Event::RunPause { reason })?;
        if self.jails.suspend() {
            self.monitor.iter_mut().for_each(|monitor| monitor.skip(start.elapsed()));
        }
        self.recorder.record(&Event::RunResume { reason })
    }

    /// The checks that come before any command.
    pub(crate) fn first_watch(&mut self) -> Result<()> {
        let monitor = self.monitor.as_mut().context("the sandbox has not been launched")?;
        monitor.machine = (self.spec.engine == Engine::Kvm).then_some(self.spec.cpus);
        monitor.await_broker(self.spec.boot_timeout);
        monitor.check(&mut self.jails, &self.gpus)?;
        monitor.beat(false)
    }

    /// Checks, signs, and keeps the guest within reach of its collector.
    pub(crate) fn watch(&mut self) -> Result<()> {
        let Some(monitor) = &mut self.monitor else { return Ok(()) };
        monitor.check(&mut self.jails, &self.gpus)?;
        if monitor.is_due() {
            monitor.beat(false)?;
        }
        let signed = self.recorder.checkpoint()?;
        let Some(delivery) = &mut self.delivery else { return Ok(()) };
        let lag = match delivery.advance(signed) {
            Ok(lag) => lag,
            Err(error) => {
                return monitor.fail(Assumption::Witness, Claim::Unknown, &error).and(Err(error));
            }
        };
        if lag.is_some() {
            self.paused += CHECKPOINT_INTERVAL;
            self.boot_deadline = self.boot_deadline.map(|deadline| deadline + CHECKPOINT_INTERVAL);
        }
        if lag.is_some() == self.jails.is_frozen() || self.contained >= Some(Containment::Isolate) {
            return Ok(());
        }
        let reason = PauseReason::Collector;
        self.recorder
            .record(&lag.map_or(Event::RunResume { reason }, |_| Event::RunPause { reason }))?;
        self.jails.freeze(lag.is_some());
        let news = lag.map_or("the collector has caught up, and the guest goes on".into(), |why| {
            format!("the guest is paused until the collector catches up: {why}")
        });
        self.tell(news);
        Ok(())
    }

    /// Tells the user without waiting, since a guest can fill the pipe that this goes to.
    pub(crate) fn tell(&self, text: String) {
        let note = self.note;
        let _ = std::thread::Builder::new().spawn(move || note(&text));
    }

    /// Checks once more, ends the jails, and records each that had failed.
    pub(crate) fn last_watch(&mut self) -> Result<()> {
        let Some(mut monitor) = self.monitor.take() else {
            self.jails.end();
            return Ok(());
        };
        let checked = monitor.check(&mut self.jails, &self.gpus);
        self.recorder.stop_pacing();
        // Waiting for the file servers to list their changes is no gap: the guest has gone by then.
        let start = Instant::now();
        let crashes = self.jails.end();
        monitor.skip(start.elapsed());
        for (role, status) in crashes {
            let assumption = match role {
                Role::Vmm | Role::Qemu => Assumption::Engine,
                Role::Broker | Role::Files | Role::Parser => Assumption::Broker,
            };
            monitor.fail(
                assumption,
                Claim::Unknown,
                &anyhow!("the {} ended with {status}", role.name()),
            )?;
        }
        if let Some((assumption, reason)) = self.recorder.trouble() {
            monitor.fail(assumption, Claim::Unknown, &anyhow!(reason))?;
        }
        if let Some(Err(refusal)) = self.delivery.as_mut().map(Delivery::take_results) {
            monitor.fail(Assumption::Witness, Claim::Unknown, &refusal)?;
        }
        let heard = monitor.hear();
        monitor.beat(true).and(checked).and(heard)
    }
}
