//! What a run did, gathered from its record in bounded memory.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;

use casemate_record::{
    Assessment, BrokerEvent, ChangeTracker, Changes, Entry, Event, Outcome, Status, Verification,
    variant_name,
};
use jiff::Timestamp;
use serde_json::Value;

/// The most events in one list.
const LIST_LIMIT: usize = 1000;
/// The timeline has from half this many columns to this many.
const COLUMNS: usize = 128;
/// The most policies that are shown after the first.
const LATER_LIMIT: usize = 16;

#[derive(Default)]
pub struct Activity {
    pub name: Option<String>,
    /// The time of `run.start`, as the record has it and as it is read.
    pub start: String,
    started: Option<Timestamp>,
    pub end: Option<(Outcome, Entry)>,
    pub changes: Changes,
    pub policy: Value,
    /// Each `policy.set`.
    pub policy_changes: List,
    /// The policies that the first few of those set, and the last one, each with its event.
    pub later_policies: Vec<(Entry, Value)>,
    /// Whether anything was kept for the judge.
    pub has_evidence: bool,
    pub allowed: u64,
    /// Decisions, touches and changes of state, in order.
    pub timeline: List,
    pub denials: List,
    pub findings: List,
    pub containment: Vec<Event>,
    /// The type and name of each, by its number.
    canaries: BTreeMap<usize, (String, String)>,
    /// For each stretch of time: the allowed, the denied, and the alarms.
    pub columns: Vec<[u64; 3]>,
    /// A stretch is two to the power of this many milliseconds.
    pub scale: u32,
}

/// The first of some events, and the number of them all.
#[derive(Default)]
pub struct List {
    pub first: Vec<Entry>,
    pub count: u64,
}

impl List {
    fn add(&mut self, entry: &Entry) {
        self.first.extend((self.first.len() < LIST_LIMIT).then(|| entry.clone()));
        self.count += 1;
    }

    /// The first events, as the record has them.
    pub fn json(&self) -> serde_json::Result<Vec<Value>> {
        self.first.iter().map(|entry| serde_json::from_str(&entry.json)).collect()
    }
}

impl Activity {
    /// A malformed event is left out. It makes the claim `unknown`, and the changes incomplete.
    /// Nothing in a broken record is passed on as if it were so.
    pub fn read(directory: &Path, record: &Verification) -> io::Result<(Self, Assessment)> {
        let mut activity = Self::default();
        let mut changes = ChangeTracker::default();
        let mut is_whole = record.status != Status::Broken;
        let mut first_policy = String::new();
        let assessment = casemate_record::assess_with(directory, record, |entry| {
            let Ok(entry) = entry else {
                is_whole = false;
                return;
            };
            if let Event::RunStart { policy, .. } = &entry.event {
                first_policy.clone_from(policy);
            }
            activity.note(&entry);
            changes.note(entry.event);
        })?;
        activity.changes = changes.finish();
        activity.changes.complete &= is_whole;
        let stored = |name| casemate_record::stored_policy(directory, name).unwrap_or_default();
        activity.policy = stored(&first_policy);
        for (entry, later) in &mut activity.later_policies {
            if let Event::PolicySet { policy, .. } = &entry.event {
                *later = stored(policy);
            }
        }
        Ok((activity, assessment))
    }

    /// A touch, with the canary that it was of.
    pub fn finding(&self, Entry { seq, event, .. }: &Entry) -> String {
        let Event::Broker(BrokerEvent::CanaryTouch { canary, seen_in, place }) = event else {
            return String::new();
        };
        let (kind, name) = self.canaries.get(canary).cloned().unwrap_or_default();
        format!("the {kind} {name}, seen in {}: {place} (event {seq})", variant_name(seen_in))
    }

    fn note(&mut self, entry: &Entry) {
        let event = &entry.event;
        let row =
            [event.is_allowed(), event.is_denied(), event.is_alarm()].iter().position(|is| *is);
        if row.is_some() || changes_state(event) {
            self.timeline.add(entry);
        }
        self.count(entry, row);
        match event {
            _ if event.is_allowed() => self.allowed += 1,
            _ if event.is_denied() => self.denials.add(entry),
            Event::Broker(BrokerEvent::CanaryTouch { .. }) => self.findings.add(entry),
            Event::CanaryPlant { canary, kind, name, .. } if self.canaries.len() < LIST_LIMIT => {
                self.canaries.insert(*canary, (variant_name(kind), name.clone()));
            }
            Event::RunContain { .. } if self.containment.len() < LIST_LIMIT => {
                self.containment.push(event.clone());
            }
            Event::PolicySet { .. } => {
                self.policy_changes.add(entry);
                self.later_policies.truncate(LATER_LIMIT - 1);
                self.later_policies.push((entry.clone(), Value::Null));
            }
            Event::EvidenceKeep(_) => self.has_evidence = true,
            Event::RunStart { name, .. } => {
                self.name.clone_from(name);
                self.start.clone_from(&entry.time);
                self.started = entry.timestamp();
            }
            Event::RunEnd { outcome, .. } => self.end = Some((*outcome, entry.clone())),
            _ => {}
        }
    }

    fn count(&mut self, entry: &Entry, row: Option<usize>) {
        let since = entry.timestamp().zip(self.started).and_then(|(at, start)| {
            usize::try_from(at.as_millisecond() - start.as_millisecond()).ok()
        });
        let since = since.unwrap_or(0);
        while since >> self.scale >= COLUMNS {
            let sum =
                |pair: &[[u64; 3]]| [0, 1, 2].map(|row| pair.iter().map(|own| own[row]).sum());
            self.columns = self.columns.chunks(2).map(sum).collect();
            self.scale += 1;
        }
        let column = since >> self.scale;
        self.columns.resize(self.columns.len().max(column + 1), [0; 3]);
        row.into_iter().for_each(|row| self.columns[column][row] += 1);
    }
}

/// Whether it is on the timeline, though it is neither a decision nor an alarm.
fn changes_state(event: &Event) -> bool {
    matches!(
        event,
        Event::RunStart { .. }
            | Event::RunContain { .. }
            | Event::RunPause { .. }
            | Event::RunResume { .. }
            | Event::RunEnd { .. }
            | Event::ProcessStart { .. }
            | Event::ProcessSignal { .. }
            | Event::ProcessKill { .. }
            | Event::ProcessExit { .. }
            | Event::CopyStart { .. }
            | Event::CopyEnd { .. }
            | Event::TemplateCreate { .. }
            | Event::TemplateEnd { .. }
            | Event::PolicySet { .. }
            | Event::Broker(BrokerEvent::PolicyApply { .. })
            | Event::Unknown { .. }
    )
}
