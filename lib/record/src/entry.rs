//! One line of `events.jsonl`: an event with its number and time.

use std::borrow::Cow;

use jiff::Timestamp;
use serde::de::Error as _;
use serde::{Deserialize, Serialize};

use crate::{BrokerEvent, Event, EvidenceItem, FileEvent, Part};

/// A line that has been read.
#[derive(Clone, Debug)]
pub struct Entry {
    /// Its number, from 0.
    pub seq: u64,
    /// The host's clock, in RFC 3339.
    pub time: String,
    /// The event's `kind`, for showing. Match on `event`.
    pub kind: &'static str,
    /// What happened.
    pub event: Event,
}

/// Why a line is not an [`Entry`].
#[derive(Debug, thiserror::Error)]
pub enum EntryError {
    /// A later Casemate may have written it, since new kinds do not change the format's version.
    #[error("an event is of the unknown kind {0:?}")]
    UnknownKind(String),
    /// No Casemate wrote it.
    #[error("an event is malformed")]
    Malformed(#[from] serde_json::Error),
}

impl Entry {
    /// Parses a line, which may come from anyone.
    pub fn parse(line: &str) -> Result<Self, EntryError> {
        #[derive(Deserialize)]
        struct Header<'a> {
            seq: u64,
            time: String,
            #[serde(borrow)]
            kind: Cow<'a, str>,
            share: Option<u32>,
        }
        let Header { seq, time, kind, share } = serde_json::from_str(line)?;
        // By the kind, since serde would try each of the three types in turn, and could not tell an
        // unknown kind from a malformed event.
        let find = |kinds: &[&'static str]| kinds.iter().copied().find(|known| *known == kind);
        let (kind, event) = if let Some(kind) = find(BrokerEvent::KINDS) {
            (kind, Event::Broker(serde_json::from_str(line)?))
        } else if let Some(kind) = find(FileEvent::KINDS) {
            let share = share.ok_or_else(|| serde_json::Error::missing_field("share"))?;
            (kind, Event::File { event: serde_json::from_str(line)?, share })
        } else if let Some(kind) = find(Event::KINDS) {
            (kind, serde_json::from_str(line)?)
        } else {
            return Err(EntryError::UnknownKind(kind.into()));
        };
        Ok(Self { seq, time, kind, event })
    }

    /// Its `time`, if that is one.
    pub fn timestamp(&self) -> Option<Timestamp> {
        self.time.parse().ok()
    }
}

/// An event in a Casemate record of format 1.
#[derive(Serialize)]
pub(crate) struct NewEntry<'a> {
    /// Its number, from 0 and without gaps.
    seq: u64,
    /// The host's clock, in RFC 3339 and UTC.
    time: String,
    /// Who says that it happened.
    origin: Origin,
    #[serde(flatten)]
    event: &'a Event,
    /// Opaque. `casemate events --after` takes it.
    cursor: String,
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
enum Origin {
    /// The host saw it.
    Observed,
    /// The guest said it.
    Reported,
}

impl<'a> NewEntry<'a> {
    pub(crate) fn now(run: &str, seq: u64, event: &'a Event) -> Self {
        let origin = match event {
            Event::ProcessExit { .. }
            | Event::EvidenceKeep(EvidenceItem {
                part: Part::Process { .. } | Part::Output { .. },
                ..
            }) => Origin::Reported,
            _ => Origin::Observed,
        };
        let time = format!("{:.6}", Timestamp::now());
        Self { seq, time, origin, event, cursor: format!("{run}.{seq}") }
    }
}
