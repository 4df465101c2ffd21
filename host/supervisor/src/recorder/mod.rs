//! The supervisor's hold on the log, and its side of the broker's way into it.

mod pace;

use std::io::{self, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use casemate_protocol::evidence::{self, Sent};
use casemate_protocol::frame;
use casemate_record::{Assumption, BrokerEvent, Decision, Event, FileEvent, Log};

use crate::lock;
use crate::refusals::remark;
use pace::Pace;

const UNWRITABLE: &str = "cannot write the record";

/// The log is outside the lock, which is therefore never held while the disk is waited for.
#[derive(Clone)]
pub(crate) struct Recorder(Arc<Mutex<State>>, Arc<Log>);

struct State {
    /// Until the guest is gone or frozen. What it has queued must then get into the log.
    pace: Option<Pace>,
    has_slowed: bool,
    /// The first thing that kept an event out of the log.
    trouble: Option<(Assumption, String)>,
}

impl Recorder {
    pub(crate) fn new(log: Log) -> Self {
        let pace = Some(Pace::new(Instant::now()));
        Self(Arc::new(Mutex::new(State { pace, has_slowed: false, trouble: None })), Arc::new(log))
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

    pub(crate) fn stop_pacing(&self) {
        lock(&self.0).pace = None;
    }

    pub(crate) fn trouble(&self) -> Option<(Assumption, String)> {
        lock(&self.0).trouble.clone()
    }

    fn write<T>(&self, act: impl FnOnce(&Log) -> io::Result<T>) -> Result<T> {
        act(&self.1).context(UNWRITABLE).inspect_err(|error| {
            lock(&self.0).trouble.get_or_insert((Assumption::Recorder, format!("{error:#}")));
        })
    }

    /// Records an event that the guest caused, and says how long its answer has to wait.
    fn record_paced(&self, event: &Event) -> Result<Duration> {
        let length = self.write(|log| log.append(event))?;
        let mut state = lock(&self.0);
        let Some(pace) = &mut state.pace else { return Ok(Duration::ZERO) };
        let wait = pace.charge(length, is_denial(event), Instant::now());
        let is_first_wait = !wait.is_zero() && !std::mem::replace(&mut state.has_slowed, true);
        drop(state);
        if is_first_wait {
            self.record(&Event::RecordSlow)?;
        }
        Ok(wait)
    }

    /// Records the events of the broker or of a share's server, and answers each when it is in the
    /// log. Returns when that process has gone. After an error it gets no answer, and so does not act.
    /// `observe` sees each event before its answer, and may give one more to record. `explain` gets the
    /// words for each refusal.
    pub(crate) fn serve<M: frame::Message>(
        &self,
        broker: &UnixStream,
        into_event: impl Fn(Sent<M>) -> Result<Event>,
        observe: impl Fn(&Event) -> Option<Event>,
        mut explain: impl FnMut(String),
    ) -> Result<()> {
        let mut events = BufReader::new(broker);
        let mut answers = Vec::new();
        loop {
            let event = match evidence::read(&mut events) {
                Ok(Some(message)) => into_event(message)?,
                Err(error) if error.kind() == std::io::ErrorKind::InvalidData => {
                    let reason = "the broker sent something that is no event";
                    lock(&self.0).trouble.get_or_insert((Assumption::Broker, reason.into()));
                    return Err(error).context(reason);
                }
                Ok(None) | Err(_) => return Ok(()),
            };
            let mut next = Some(event);
            let mut wait = Duration::ZERO;
            let mut remarks = Vec::new();
            while let Some(event) = next {
                wait = self.record_paced(&event)?;
                remarks.extend(remark(&event));
                next = observe(&event);
            }
            // Last, since a guest can fill the pipe that these go to.
            remarks.into_iter().for_each(&mut explain);
            std::thread::sleep(wait);
            // Events that came together are answered together.
            answers.push(0);
            if events.buffer().is_empty()
                && (&*broker).write_all(&std::mem::take(&mut answers)).is_err()
            {
                return Ok(());
            }
        }
    }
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
    use std::io::Read;

    use casemate_record::SigningKey;

    use super::*;

    fn recorder(directory: &Path) -> Recorder {
        Recorder::new(Log::create(directory, "r", SigningKey::generate().unwrap()).unwrap())
    }

    /// What a broker hears back when it sends `frame`, and whether the recorder failed.
    fn exchange(frame: &[u8], prepare: impl FnOnce(&Recorder)) -> (usize, bool) {
        let directory = tempfile::tempdir().unwrap();
        let recorder = recorder(directory.path());
        prepare(&recorder);
        let (mut broker, ours) = UnixStream::pair().unwrap();
        broker.write_all(frame).unwrap();
        broker.shutdown(std::net::Shutdown::Write).unwrap();
        let into_event = |sent| match sent {
            Sent::Event(event) => Ok(Event::Broker(event)),
            Sent::Evidence(_) => unreachable!(),
        };
        let failed = recorder.serve(&ours, into_event, |_| None, |_| ()).is_err();
        drop(ours);
        (broker.read(&mut [0; 8]).unwrap(), failed)
    }

    #[test]
    fn an_event_is_answered_only_if_it_was_written() {
        let close = BrokerEvent::NetClose { connection: 0, bytes_out: 0, bytes_in: 0, error: None };
        let frame = frame::encode(&close).unwrap();
        assert_eq!(exchange(&frame, |_| ()), (1, false));
        assert_eq!(exchange(&frame, |recorder| drop(recorder.seal(&Event::GuestReady))), (0, true));
    }

    #[test]
    fn a_blob_that_cannot_be_synced_is_a_failure_of_the_record() {
        let directory = tempfile::tempdir().unwrap();
        let recorder = recorder(directory.path());
        assert!(
            recorder.synced_blob(directory.path(), b"a").is_ok() && recorder.trouble().is_none()
        );
        assert!(recorder.synced_blob(&directory.path().join("gone"), b"b").is_err());
        assert!(matches!(recorder.trouble(), Some((Assumption::Recorder, _))));
    }

    #[test]
    fn the_broker_cannot_record_the_supervisors_events() {
        assert_eq!(exchange(b"\x16\0\0\0{\"kind\":\"guest.ready\"}", |_| ()), (0, true));
    }
}
