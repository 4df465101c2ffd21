//! What a run did, gathered from its record in bounded memory.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;

use serde_json::Value;

use crate::events::text::plain;

/// The most events in one list.
const LIST_LIMIT: usize = 1000;
/// The timeline has from half this many columns to this many.
pub const COLUMNS: usize = 128;
/// The most policies that are shown after the first.
const LATER_LIMIT: usize = 16;

#[derive(Default)]
pub struct Activity {
    pub start: Value,
    pub end: Value,
    pub policy: Value,
    /// Each `policy.set`.
    pub policy_changes: List,
    /// The policies that the first few of those set, and the last one, each with its event.
    pub later_policies: Vec<(Value, Value)>,
    /// Whether anything was kept for the judge.
    pub has_evidence: bool,
    pub allowed: u64,
    /// Decisions, touches and changes of state, in order.
    pub timeline: List,
    pub denials: List,
    pub findings: List,
    pub containment: Vec<Value>,
    pub canaries: BTreeMap<u64, Value>,
    /// For each stretch of time: the allowed, the denied, and the alarms.
    pub columns: Vec<[u64; 3]>,
    /// A stretch is two to the power of this many milliseconds.
    pub scale: u32,
}

/// The first of some events, and the number of them all.
#[derive(Default)]
pub struct List {
    pub first: Vec<Value>,
    pub count: u64,
}

impl List {
    fn add(&mut self, event: &Value) {
        self.first.extend((self.first.len() < LIST_LIMIT).then(|| event.clone()));
        self.count += 1;
    }
}

impl Activity {
    pub fn read(directory: &Path) -> io::Result<Self> {
        let mut activity = Self::default();
        for event in casemate_record::entries(directory)? {
            activity.note(event?);
        }
        let policy =
            |event: &Value| casemate_record::stored_policy(directory, &plain(&event["policy"]));
        for (event, own) in &mut activity.later_policies {
            *own = policy(event).unwrap_or_default();
        }
        Ok(Self { policy: policy(&activity.start).unwrap_or_default(), ..activity })
    }

    /// A touch, with the canary that it was of.
    pub fn finding(&self, touch: &Value) -> String {
        let canary = touch["canary"].as_u64().and_then(|number| self.canaries.get(&number));
        let [kind, name] =
            ["type", "name"].map(|field| plain(&canary.unwrap_or(&Value::Null)[field]));
        let [seq, seen_in, place] = ["seq", "seen_in", "place"].map(|field| plain(&touch[field]));
        format!("the {kind} {name}, seen in {seen_in}: {place} (event {seq})")
    }

    fn note(&mut self, event: Value) {
        let row = match (event["kind"].as_str().unwrap_or_default(), event["decision"].as_str()) {
            (_, Some("allow")) => Some(0),
            (_, Some(_)) => Some(1),
            ("canary.touch" | "assumption.fail", _) => Some(2),
            _ => None,
        };
        let kind = plain(&event["kind"]);
        if row.is_some()
            || ["run.", "process.", "copy.", "template.", "policy."]
                .iter()
                .any(|start| kind.starts_with(start))
                && kind != "run.host"
        {
            self.timeline.add(&event);
        }
        self.count(&event, row);
        match kind.as_str() {
            _ if row == Some(0) => self.allowed += 1,
            _ if row == Some(1) => self.denials.add(&event),
            "canary.touch" => self.findings.add(&event),
            "canary.plant" if self.canaries.len() < LIST_LIMIT => {
                self.canaries.extend(event["canary"].as_u64().map(|number| (number, event)));
            }
            "run.contain" if self.containment.len() < LIST_LIMIT => self.containment.push(event),
            "policy.set" => {
                self.policy_changes.add(&event);
                self.later_policies.truncate(LATER_LIMIT - 1);
                self.later_policies.push((event, Value::Null));
            }
            "evidence.keep" => self.has_evidence = true,
            "run.start" => self.start = event,
            "run.end" => self.end = event,
            _ => {}
        }
    }

    fn count(&mut self, event: &Value, row: Option<usize>) {
        let time = |event: &Value| {
            Some(event["time"].as_str()?.parse::<jiff::Timestamp>().ok()?.as_millisecond())
        };
        let since = time(event)
            .zip(time(&self.start))
            .and_then(|(at, start)| usize::try_from(at - start).ok());
        let since = since.unwrap_or(0);
        while since >> self.scale >= COLUMNS {
            let sum =
                |pair: &[[u64; 3]]| [0, 1, 2].map(|row| pair.iter().map(|own| own[row]).sum());
            (self.columns, self.scale) =
                (self.columns.chunks(2).map(sum).collect(), self.scale + 1);
        }
        let column = since >> self.scale;
        self.columns.resize(self.columns.len().max(column + 1), [0; 3]);
        row.into_iter().for_each(|row| self.columns[column][row] += 1);
    }
}
