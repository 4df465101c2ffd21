//! One line of `events.jsonl`: an event with its number and time.

use jiff::Timestamp;
use serde::de::Error as _;
use serde::{Deserialize, Serialize};

use crate::{BrokerEvent, Decision, Event, EvidenceItem, FileEvent, Part};

/// A line that has been read.
#[derive(Clone, Debug)]
pub struct Entry {
    /// Its number, from 0.
    pub seq: u64,
    /// The host's clock, in RFC 3339.
    pub time: String,
    /// The event's `kind`, for showing. Match on `event`.
    pub kind: String,
    /// What happened.
    pub event: Event,
    /// The line itself, with any fields that a later Casemate has added.
    pub json: String,
}

impl Entry {
    /// Parses a line, which may come from anyone. An unknown kind gives [`Event::Unknown`], while a
    /// known kind in a shape that no Casemate writes is an error.
    pub fn parse(json: &str) -> serde_json::Result<Self> {
        #[derive(Deserialize)]
        struct Header {
            seq: u64,
            time: String,
            kind: String,
            share: Option<u32>,
        }
        let Header { seq, time, kind, share } = serde_json::from_str(json)?;
        // By the kind, since serde would try each of the three types in turn, and could not tell an
        // unknown kind from a malformed event.
        let event = if BrokerEvent::KINDS.contains(&&*kind) {
            Event::Broker(serde_json::from_str(json)?)
        } else if FileEvent::KINDS.contains(&&*kind) {
            let share = share.ok_or_else(|| serde_json::Error::missing_field("share"))?;
            Event::File { event: serde_json::from_str(json)?, share }
        } else if Event::KINDS.contains(&&*kind) {
            serde_json::from_str(json)?
        } else {
            let fields: serde_json::Value = serde_json::from_str(json)?;
            let decision = fields.get("decision").map(|_| Decision::deserialize(&fields));
            let reason = fields["reason"].as_str().unwrap_or_default().into();
            Event::Unknown { decision: decision.transpose()?, reason }
        };
        Ok(Self { seq, time, kind, event, json: json.into() })
    }

    /// Its `time`, if that is one.
    pub fn timestamp(&self) -> Option<Timestamp> {
        self.time.parse().ok()
    }
}

/// An event in a Casemate record of format 1.
#[derive(Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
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
#[cfg_attr(test, derive(schemars::JsonSchema))]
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

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(fields: &str) -> serde_json::Result<Event> {
        Entry::parse(&format!(r#"{{"seq":0,"time":"",{fields}}}"#)).map(|entry| entry.event)
    }

    fn fixture(name: &str) -> impl Iterator<Item = Entry> {
        let directory =
            format!("{}/../../host/cli/tests/fixtures/{name}", env!("CARGO_MANIFEST_DIR"));
        crate::entries(directory.as_ref()).unwrap().map(Result::unwrap)
    }

    #[test]
    fn every_version_1_record_is_read_whole() {
        for (name, count) in
            [("record-v1", 15), ("collector-v1/runs/58f0374517078d6e", 20), ("evidence-v1", 27)]
        {
            let known = fixture(name).filter(|entry| !matches!(entry.event, Event::Unknown { .. }));
            assert_eq!(known.count(), count);
        }
    }

    #[test]
    fn what_is_read_is_written_again_byte_for_byte() {
        for Entry { seq, time, event, json, .. } in fixture("evidence-v1") {
            let again = NewEntry { time, ..NewEntry::now("832712aaa8a22d99", seq, &event) };
            assert_eq!(serde_json::to_string(&again).unwrap(), json);
        }
    }

    #[test]
    fn an_unknown_kind_keeps_its_decision() {
        let event = parse(r#""kind":"net.novel","decision":"deny","rule":"r","reason":"why""#);
        assert!(matches!(event.unwrap(), event @ Event::Unknown { .. } if event.is_denied()));
    }

    #[test]
    fn a_known_kind_in_another_shape_is_an_error() {
        for fields in [
            r#""kind":"run.end","outcome":"forged""#,
            r#""kind":"net.close","connection":0"#,
            r#""kind":"broker.refuse","decision":"maybe","rule":"r""#,
            r#""kind":"file.remove","path":"/a","decision":"allow","rule":"r""#,
            r#""kind":"guest.ready","kind":"record.slow""#,
            r#""kind":7"#,
        ] {
            assert!(parse(fields).is_err(), "{fields}");
        }
    }
}
