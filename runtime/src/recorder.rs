//! The supervisor's hold on the log, and its side of the broker's way into it.

use std::collections::HashSet;
use std::io::{BufReader, Write};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use casemate_evidence::{Crossing, Decision, Event, FileEvent, Log};
use casemate_protocol::frame;

use crate::{lock, printable};

/// The most refusals that are shown to the user in one run. The record has them all.
const NOTE_LIMIT: usize = 20;
const UNWRITABLE: &str = "cannot write the record";

#[derive(Clone)]
pub(crate) struct Recorder(Arc<Mutex<Log>>);

impl Recorder {
    pub(crate) fn new(log: Log) -> Self {
        Self(Arc::new(Mutex::new(log)))
    }

    pub(crate) fn record(&self, event: &Event) -> Result<()> {
        lock(&self.0).append(event).context(UNWRITABLE)
    }

    pub(crate) fn blob(&self, body: &[u8]) -> Result<String> {
        lock(&self.0).add_blob(body).context(UNWRITABLE)
    }

    pub(crate) fn checkpoint(&self) -> Result<()> {
        lock(&self.0).checkpoint().context(UNWRITABLE)
    }

    pub(crate) fn seal(&self, last: &Event) -> Result<()> {
        lock(&self.0).seal(last).context(UNWRITABLE)
    }

    /// Records the events of the broker or of a share's server, and answers each when it is in the
    /// log. Returns when that process has gone. After an error it gets no answer, and so does not act.
    pub(crate) fn serve<M: frame::Message>(
        &self,
        broker: &UnixStream,
        into_event: impl Fn(M) -> Event,
        note: fn(&str),
    ) -> Result<()> {
        let (mut events, mut noted) = (BufReader::new(broker), HashSet::new());
        let mut answers = Vec::new();
        loop {
            let event = match frame::read(&mut events) {
                Ok(Some(message)) => into_event(message),
                Err(error) if error.kind() == std::io::ErrorKind::InvalidData => {
                    return Err(error).context("the broker sent something that is no event");
                }
                Ok(None) | Err(_) => return Ok(()),
            };
            let refusal = refusal(&event);
            self.record(&event)?;
            if let Some(text) =
                refusal.filter(|text| noted.len() < NOTE_LIMIT && noted.insert(text.clone()))
            {
                note(&text);
                if noted.len() == NOTE_LIMIT {
                    note("further refusals are shown only by `casemate events`");
                }
            }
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

/// What to tell the user of a refusal. A request that shares its connection's reads the same.
fn refusal(event: &Event) -> Option<String> {
    let (what, decision) = match event {
        Event::Crossing(
            Crossing::Connect { decision, .. }
            | Crossing::Request { decision, .. }
            | Crossing::Refuse { decision },
        )
        | Event::File { event: FileEvent::Request { decision, .. }, .. } => ("refused", decision),
        Event::Crossing(Crossing::Credential { decision, .. }) => {
            ("sent a placeholder and not its secret", decision)
        }
        _ => return None,
    };
    let Decision::Deny { reason, remedy, .. } = decision else { return None };
    let remedy = remedy.as_ref().map(|remedy| format!(". To allow it, {remedy:.500}"));
    Some(printable(&format!("{what}: {reason:.500}{}", remedy.unwrap_or_default())))
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use casemate_evidence::SigningKey;

    use super::*;

    /// What a broker hears back when it sends `frame`, and whether the recorder failed.
    fn exchange(frame: &[u8], prepare: impl FnOnce(&Recorder)) -> (usize, bool) {
        let folder = tempfile::tempdir().unwrap();
        let recorder = Recorder::new(
            Log::create(folder.path(), "r", SigningKey::generate().unwrap()).unwrap(),
        );
        prepare(&recorder);
        let (mut broker, ours) = UnixStream::pair().unwrap();
        broker.write_all(frame).unwrap();
        broker.shutdown(std::net::Shutdown::Write).unwrap();
        let failed = recorder.serve(&ours, Event::Crossing, |_| ()).is_err();
        drop(ours);
        (broker.read(&mut [0; 8]).unwrap(), failed)
    }

    #[test]
    fn an_event_is_answered_only_if_it_was_written() {
        let close = Crossing::Close { connection: 0, bytes_out: 0, bytes_in: 0, error: None };
        let frame = frame::encode(&close).unwrap();
        assert_eq!(exchange(&frame, |_| ()), (1, false));
        assert_eq!(
            exchange(&frame, |recorder| recorder.seal(&Event::GuestReady).unwrap()),
            (0, true)
        );
    }

    #[test]
    fn the_broker_cannot_record_the_supervisors_events() {
        assert_eq!(exchange(b"\x16\0\0\0{\"kind\":\"guest.ready\"}", |_| ()), (0, true));
    }
}
