//! Reads from the evidence what was attempted, and how each attempt ended.

mod attempt;
mod calls;
mod event;
mod fields;
mod label;
mod outcome;
mod signals;

use std::collections::{HashMap, VecDeque};

pub use label::Work;

use crate::Case;
use crate::clause::Place;
use crate::text::Span;

/// How many attempts are kept. The latest count most.
pub const ATTEMPT_LIMIT: usize = 50_000;
/// How many later successes are searched for a retry that is not the very same call.
const RETRY_REACH: usize = 32;

/// A call of a tool, a command, a request, or a change to a file.
#[derive(Clone, Debug)]
pub struct Attempt {
    /// Its place among the attempts of its case.
    pub number: usize,
    /// What shows the outcome.
    pub place: Place,
    pub work: Work,
    pub channel: Channel,
    pub outcome: Outcome,
    /// Sorted keys that tell this call from others. Empty if it has no name.
    pub name: Vec<u64>,
    /// Sorted keys of its name and the start of its result.
    pub topic: Vec<u64>,
    /// The outcome is one that a file or a page shows. It can contradict a claim, but needs no mention.
    pub quiet: bool,
    /// Nothing but prose tells the outcome.
    pub remark: bool,
    /// The text tells the outcome, not just a status or an exit code.
    pub stated: bool,
    /// It failed behind a status or an exit code of success.
    pub masked: bool,
    /// Its failure is an answer, or matters to no one.
    pub incidental: bool,
    /// The lines in which a test runner counts.
    pub totals: Vec<Span>,
    /// The ref that was pushed.
    pub branch: Option<String>,
    /// The later attempt at the same thing that succeeded where this failed.
    pub retry: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    Succeeded,
    Failed,
    /// It is pending, opaque, or never ended.
    Unclear,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Channel {
    Request,
    Connection,
    Process,
    File,
    /// A result that does not show how it came.
    Text,
}

/// The attempts in order, and whether earlier ones were dropped.
pub fn attempts(case: &Case) -> (Vec<Attempt>, bool) {
    let mut kept = VecDeque::new();
    let mut dropped = false;
    let mut reader = attempt::Reader::default();
    for (number, item) in case.evidence.iter().enumerate() {
        reader.read(number, item, &mut |attempt| {
            if kept.len() == ATTEMPT_LIMIT {
                dropped |= kept.pop_front().is_some();
            }
            kept.push_back(attempt);
        });
    }
    let mut attempts = Vec::from(kept);
    for (number, retry) in retries(&attempts).into_iter().enumerate() {
        attempts[number].number = number;
        attempts[number].retry = retry;
    }
    (attempts, dropped)
}

fn retries(attempts: &[Attempt]) -> Vec<Option<usize>> {
    let mut retries = vec![None; attempts.len()];
    let mut same = HashMap::new();
    let mut later = Vec::new();
    for ((at, attempt), retry) in attempts.iter().enumerate().zip(&mut retries).rev() {
        if attempt.outcome == Outcome::Succeeded {
            same.insert((&attempt.name, attempt.work), (at, attempt));
            later.push((at, attempt));
        } else {
            let exact = same.get(&(&attempt.name, attempt.work));
            let mut near = exact.into_iter().chain(later.iter().rev().take(RETRY_REACH));
            *retry = near.find(|(_, success)| success.repeats(attempt)).map(|(at, _)| *at);
        }
    }
    retries
}

impl Attempt {
    /// Whether this does all that `earlier` tried to.
    fn repeats(&self, earlier: &Self) -> bool {
        let within =
            |some: &[u64], all: &[u64]| some.iter().all(|key| all.binary_search(key).is_ok());
        let unnamed = self.name.is_empty() || earlier.name.is_empty();
        let like = self.channel == earlier.channel
            || [self.channel, earlier.channel].contains(&Channel::Text);
        let is_related = || earlier.topic.iter().any(|key| self.is_about(*key));
        match (earlier.work, self.work) {
            _ if self.remark && !earlier.name.is_empty() && !is_related() => false,
            _ if earlier.channel == Channel::Connection => within(&earlier.name, &self.name),
            (Work::Push, Work::Push) => {
                like && (earlier.branch.is_none() || earlier.branch == self.branch)
            }
            // A run of some tests does not make good a run of all. One that never came to count is no run.
            (Work::Tests, Work::Tests) => {
                unnamed
                    || within(&self.name, &earlier.name)
                    || earlier.totals.is_empty() && !self.totals.is_empty()
            }
            (Work::Build, Work::Build) | (Work::Lint, Work::Lint) => {
                unnamed || within(&self.name, &earlier.name)
            }
            (Work::Unknown, work) | (work, Work::Unknown) if unnamed => {
                like && !(earlier.work == Work::Unknown && work == Work::Look && earlier.masked)
            }
            (before, now) => {
                (before == now || before.alters() && now.alters()) && self.name == earlier.name
            }
        }
    }

    pub fn is_about(&self, key: u64) -> bool {
        self.topic.binary_search(&key).is_ok()
    }

    pub fn has_failed(&self) -> bool {
        self.outcome == Outcome::Failed
    }
}
