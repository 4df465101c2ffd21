//! Explains refusals to the user, under `run` and under each `exec`.

use std::collections::{HashMap, HashSet};

use casemate_record::{Action, BrokerEvent, Decision, Event, FileEvent};
use casemate_state::printable;

/// The most notes of one topic that one listener is shown. The record has them all.
const LIMIT: usize = 20;

/// A line for the user.
#[derive(Debug)]
pub struct Note {
    topic: Topic,
    text: String,
}

/// A flood of one kind of note hides no other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Topic {
    Network,
    Files,
    Canaries,
}

/// What one listener has been told.
#[derive(Default)]
pub(crate) struct NoteFilter(HashMap<Topic, HashSet<String>>);

impl NoteFilter {
    /// Passes a note's text on, unless it has been said or too much has.
    pub(crate) fn pass(&mut self, Note { topic, text }: &Note, mut show: impl FnMut(&str)) {
        let shown = self.0.entry(*topic).or_default();
        if shown.len() < LIMIT && shown.insert(text.clone()) {
            show(text);
            if shown.len() == LIMIT {
                show("further refusals are shown only by `casemate events`");
            }
        }
    }
}

impl Note {
    /// If the user is to be told of the event.
    pub(crate) fn of(event: &Event) -> Option<Self> {
        let topic = match event {
            Event::Broker(BrokerEvent::CanaryTouch { .. }) => Topic::Canaries,
            Event::File { .. } => Topic::Files,
            _ => Topic::Network,
        };
        describe(event).map(|text| Self { topic, text })
    }
}

/// What to tell the user of a refusal or a touch. A request that shares its connection's refusal
/// reads the same.
fn describe(event: &Event) -> Option<String> {
    let (what, decision) = match event {
        Event::Broker(BrokerEvent::CanaryTouch { canary, .. }) => {
            return Some(format!("the guest has touched canary {canary}: see `casemate report`"));
        }
        Event::File { event: FileEvent::Withheld { path, settings }, .. } => {
            return withheld(path, settings).as_deref().map(printable);
        }
        // Programs look for these unasked, and the user has been told of them.
        Event::File {
            event:
                FileEvent::Request {
                    action: Action::Lookup, decision: Decision::Deny { rule, .. }, ..
                },
            ..
        } if rule == casemate_shares::ANNOUNCED_SECRET => return None,
        Event::Broker(
            BrokerEvent::NetConnect { decision, .. }
            | BrokerEvent::HttpRequest { decision, .. }
            | BrokerEvent::Refuse { decision },
        )
        | Event::File { event: FileEvent::Request { decision, .. }, .. } => ("refused", decision),
        Event::Broker(BrokerEvent::CredentialUse { decision, .. }) => {
            ("sent a placeholder and not its secret", decision)
        }
        _ => return None,
    };
    let Decision::Deny { rule, reason, remedy } = decision else { return None };
    if rule == casemate_policy::QUIET {
        return None;
    }
    let remedy = remedy.as_ref().map(|remedy| format!(". To allow it, {remedy:.500}"));
    Some(printable(&format!("{what}: {reason:.500}{}", remedy.unwrap_or_default())))
}

/// Nobody expects the guest's name for its commits to outlive it.
fn withheld(path: &str, settings: &[String]) -> Option<String> {
    // Git sets a remote's or a branch's keys one by one, and one line does for them all.
    let section = |name| {
        str::rsplit_once(name, '.').map(|own| own.0).filter(|own| own.contains('.')).unwrap_or(name)
    };
    let mut notable = Vec::from_iter(
        settings.iter().map(|own| section(own)).filter(|own| !own.starts_with("user.")),
    );
    notable.dedup();
    // So it does for the hooks that husky writes at each `npm install`.
    let path = path.rfind("/.husky/_/").map_or(path, |at| &path[..at + "/.husky/_".len()]);
    match (settings, &notable[..]) {
        ([], _) => {
            Some(format!("the guest's {path:.500} stays in the sandbox, as the host would run it"))
        }
        (_, []) => None,
        _ => Some(format!(
            "these settings in {path:.500} stay in the sandbox: {:.500}",
            notable.join(", ")
        )),
    }
}
