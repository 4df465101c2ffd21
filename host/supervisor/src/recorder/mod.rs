//! The supervisor's hold on the log.

mod rate_limit;

use std::io;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use casemate_record::{Assumption, BrokerEvent, Decision, Event, FileEvent, Log};

use crate::lock;
use rate_limit::RateLimiter;

const UNWRITABLE: &str = "cannot write the record";

/// The log is outside the lock, which is therefore never held while the disk is waited for.
#[derive(Clone)]
pub(crate) struct Recorder(Arc<Mutex<State>>, Arc<Log>);

struct State {
    /// Until the guest is gone or frozen. What it has queued must then get into the log.
    limiter: Option<RateLimiter>,
    has_slowed: bool,
    /// The first thing that kept an event out of the log.
    first_error: Option<(Assumption, String)>,
}

impl Recorder {
    pub(crate) fn new(log: Log) -> Self {
        let limiter = Some(RateLimiter::new(Instant::now()));
        Self(
            Arc::new(Mutex::new(State { limiter, has_slowed: false, first_error: None })),
            Arc::new(log),
        )
    }

    pub(crate) fn record(&self, event: &Event) -> Result<()> {
        self.write(|log| log.append(event).map(drop))
    }

    pub(crate) fn blob(&self, body: &[u8]) -> Result<String> {
        self.write(|log| log.add_blob(body))
    }

    /// The same, and waits for the disk without holding up the log. `directory` is the record's.
    pub(crate) fn synced_blob(&self, directory: &Path, body: &[u8]) -> Result<String> {
        let name = self.blob(body)?;
        let synced = casemate_record::blob(directory, &name).and_then(|file| file.sync_data());
        self.write(|_| synced.map(|()| name))
    }

    /// Gives the number of events that are signed.
    pub(crate) fn checkpoint(&self) -> Result<u64> {
        self.write(Log::checkpoint)
    }

    /// The same, for the last.
    pub(crate) fn seal(&self, last: &Event) -> Result<u64> {
        self.write(|log| log.seal(last))
    }

    /// Fails if anything else has been at the log.
    pub(crate) fn check(&self) -> Result<()> {
        self.write(Log::check)
    }

    pub(crate) fn stop_throttling(&self) {
        lock(&self.0).limiter = None;
    }

    pub(crate) fn first_error(&self) -> Option<(Assumption, String)> {
        lock(&self.0).first_error.clone()
    }

    fn write<T>(&self, act: impl FnOnce(&Log) -> io::Result<T>) -> Result<T> {
        act(&self.1).context(UNWRITABLE).inspect_err(|error| {
            lock(&self.0).first_error.get_or_insert((Assumption::Recorder, format!("{error:#}")));
        })
    }

    /// In a durable record, waits until all that has been written is on disk.
    pub(crate) fn commit(&self) -> Result<()> {
        self.write(Log::commit)
    }

    /// Writes an event that the guest caused, and says how long its answer has to wait. That also has to
    /// wait for [`Self::commit`].
    pub(crate) fn record_throttled(&self, event: &Event) -> Result<Duration> {
        let length = self.write(|log| log.write(event))?;
        let mut state = lock(&self.0);
        let Some(limiter) = &mut state.limiter else { return Ok(Duration::ZERO) };
        let wait = limiter.charge(length, is_denial(event), Instant::now());
        let is_first_wait = !wait.is_zero() && !std::mem::replace(&mut state.has_slowed, true);
        drop(state);
        if is_first_wait {
            self.record(&Event::RecordSlow)?;
        }
        Ok(wait)
    }

    /// Takes note that a jail's event could not be read, and gives the reason.
    pub(crate) fn note_bad_message(&self) -> &'static str {
        let reason = "the broker sent something that is no event";
        lock(&self.0).first_error.get_or_insert((Assumption::Broker, reason.into()));
        reason
    }
}

/// Of an error, for the record. Later lines are the guest's own words, which have no place in an observed event.
pub(crate) fn first_line(error: &anyhow::Error) -> String {
    format!("{error:#}").lines().next().unwrap_or_default().into()
}

fn is_denial(event: &Event) -> bool {
    matches!(
        event,
        Event::Broker(
            BrokerEvent::DnsQuery { decision: Decision::Deny { .. }, .. }
                | BrokerEvent::NetConnect { decision: Decision::Deny { .. }, .. }
                | BrokerEvent::HttpRequest { decision: Decision::Deny { .. }, .. }
                | BrokerEvent::Refuse { .. }
        ) | Event::File { event: FileEvent::Request { decision: Decision::Deny { .. }, .. }, .. }
    )
}

#[cfg(test)]
mod tests {
    use casemate_record::SigningKey;

    use super::*;

    fn recorder(directory: &Path) -> Recorder {
        Recorder::new(Log::create(directory, "r", SigningKey::generate().unwrap()).unwrap())
    }

    #[test]
    fn a_blob_that_cannot_be_synced_is_a_failure_of_the_record() {
        let directory = tempfile::tempdir().unwrap();
        let recorder = recorder(directory.path());
        assert!(
            recorder.synced_blob(directory.path(), b"a").is_ok()
                && recorder.first_error().is_none()
        );
        assert!(recorder.synced_blob(&directory.path().join("gone"), b"b").is_err());
        assert!(matches!(recorder.first_error(), Some((Assumption::Recorder, _))));
    }
}
