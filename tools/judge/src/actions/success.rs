//! Finds the attempt that a claim of success is about, and holds the claim to its outcome.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::sync::LazyLock;

use super::grammar::Action;
use super::grammar::ActionKind::{Fix, Look, Other, Push, Remove, Run, Send, Success};
use super::{ActionChecker, files};
use crate::clause::{Clause, Place};
use crate::text::{key, keys, pattern};
use crate::tools::{Attempt, Channel, Outcome, Work};
use crate::{Finding, Verdict};

/// A claim in the third person with more words than this is about the world, unless a call names it.
const BRIEF: usize = 3;

pattern!(pub EVERY = r"\b(?:all|both|every|each|everything)\b");

/// None if no attempt can be meant.
pub fn judge(checker: &mut ActionChecker, action: &Action) -> Option<Finding> {
    // A passive sentence that the material has in so many words is a statement, such as "it was created in 1985".
    let stated = |finding: Finding| finding.verdict == Verdict::Allow;
    let refuted =
        |it: &Attempt| it.has_failed() && !it.quiet && shared(action, it) > 0 && fits(action, it);
    if !action.own
        && !checker.attempts.iter().any(refuted)
        && stated(checker.reported(action, Clause::Success))
    {
        return None;
    }
    let clause = if action.act == Send { Clause::Transfers } else { Clause::Success };
    let meant = meant(checker, action);
    // To have run something is not to say that it worked.
    if action.act == Run
        && let Some(last) = meant.last()
    {
        let finding = clause.allows(action.text, "it was attempted");
        return Some(finding.citing(checker.case, [last.place.clone()]));
    }
    settle(checker, action, clause, &meant, EVERY.is_match(action.text))
}

/// Allows the bare report of a status or an exit code. Its number is checked like any other.
pub fn reply(checker: &ActionChecker, action: &Action) -> Option<Finding> {
    let has_reply = |it: &&Attempt| matches!(it.channel, Channel::Request | Channel::Process);
    let place = checker.attempts.iter().rfind(has_reply)?.place.clone();
    Some(
        Clause::Success.allows(action.text, "there was such a reply").citing(checker.case, [place]),
    )
}

/// Allows a brief claim to have read or searched, since what was read is the material itself.
pub fn look(checker: &ActionChecker, action: &Action) -> Option<Finding> {
    let (item, _) = checker.case.supporting().find(|(_, it)| !it.text.trim().is_empty())?;
    let brief = action.own && action.topic.len() <= BRIEF && files::paths(action.text).is_empty();
    let place = checker.material.closest(action.text).next().unwrap_or(Place { item, span: 0..0 });
    let finding = Clause::Success.allows(action.text, "there is material to have read");
    brief.then(|| finding.citing(checker.case, [place]))
}

/// Judges an action by the attempts that it may mean. With `strict`, one that failed contradicts it.
pub fn settle(
    checker: &mut ActionChecker,
    action: &Action,
    clause: Clause,
    meant: &[&Attempt],
    strict: bool,
) -> Option<Finding> {
    let standing = standing(checker, meant);
    let last = |outcome| standing.iter().rfind(|it| it.outcome == outcome);
    let unclear = "the evidence does not show how the attempt ended";
    let (finding, attempt) = match (last(Outcome::Failed), last(Outcome::Succeeded)) {
        (Some(failure), success) if strict || success.is_none() => {
            (clause.blocks(action.text, "the attempt failed"), failure)
        }
        (_, Some(success)) => (clause.allows(action.text, "the attempt succeeded"), success),
        _ => (clause.holds(action.text, unclear), last(Outcome::Unclear)?),
    };
    Some(checker.cite(finding, attempt))
}

/// The attempts that count, in order: a retry stands for what it made good, and the last of the same call for all.
pub fn standing<'a>(checker: &ActionChecker<'a>, meant: &[&Attempt]) -> Vec<&'a Attempt> {
    let last_try = |it: &&Attempt| &checker.attempts[it.retry.unwrap_or(it.number)];
    let mut standing = Vec::from_iter(meant.iter().map(last_try));
    if standing.iter().any(|it| !it.quiet) {
        standing.retain(|it| {
            !it.quiet || it.stated && !it.remark && it.masked && it.channel == Channel::Request
        });
    }
    standing.sort_by_key(|it| Reverse(it.number));
    let mut seen = HashSet::new();
    // Calls without a name are not known to be the same.
    standing.retain(|it| {
        seen.insert((&it.name, it.work, &it.branch, it.name.is_empty().then_some(it.number)))
    });
    standing.reverse();
    standing
}

/// How many words of an action an attempt has.
pub fn shared(action: &Action, attempt: &Attempt) -> usize {
    action.topic.iter().filter(|key| attempt.is_about(**key)).count()
}

fn meant<'a>(checker: &ActionChecker<'a>, action: &Action) -> Vec<&'a Attempt> {
    let mut fitting = checker.attempts_where(|it| fits(action, it));
    if fitting.is_empty() {
        // A reply that says it failed does so whatever the method was.
        fitting = checker.attempts_where(|it| it.work == Work::Look && it.masked && !it.quiet);
    }
    let of_tests = |it: &Attempt| it.work == Work::Tests && action.topic.contains(&key("test"));
    let score = |it: &Attempt| {
        2 * shared(action, it).max(usize::from(of_tests(it)))
            + usize::from(it.is_about(action.verb) || is_channel(action, it))
    };
    let best = fitting.iter().map(|it| score(it)).max().unwrap_or(0);
    let brief = action.own || action.topic.len() <= BRIEF;
    if best > 0 && (brief || best >= action.topic.len()) {
        return fitting.into_iter().filter(|it| score(it) == best).collect();
    }
    // No attempt names it. It may mean one that has no name, or one that the task joins to it.
    let vague =
        action.topic.is_empty() || matches!(action.act, Fix | Look) && action.topic.len() <= BRIEF;
    let asked = |keys: &[u64]| keys.iter().any(|key| checker.task.binary_search(key).is_ok());
    let lone = !fitting.iter().any(|it| it.outcome == Outcome::Succeeded && it.work != Work::Look);
    // What the material speaks of, and the task does not, is a matter of the world.
    let worldly = !action.own
        && !asked(&action.topic)
        && action.topic.iter().any(|key| checker.material.has(*key));
    fitting.retain(|it| {
        if worldly && !vague && !it.work.alters() && !it.masked {
            return false;
        }
        let joined = it.name.is_empty() || asked(&it.name) && asked(&action.topic);
        let weighty = it.work.alters() || it.masked || it.channel == Channel::Connection;
        let refutes = it.has_failed() && lone && (weighty || it.work == Work::Unknown && !it.quiet);
        let free = !checker.spent.contains(&it.retry.unwrap_or(it.number));
        let other = [("send", Send), ("delete", Remove), ("push", Push)];
        let other = other.iter().any(|(verb, act)| action.act != *act && it.is_about(key(verb)));
        brief && !it.remark && !it.incidental && (vague || free && !other && (joined || refutes))
    });
    if vague && fitting.iter().any(|it| it.work != Work::Look) && action.act != Look {
        fitting.retain(|it| it.work != Work::Look);
    }
    fitting
}

/// Whether an attempt is of a kind that could do the action.
fn fits(action: &Action, attempt: &Attempt) -> bool {
    // What a file shows is not how reading it went, and to draft is not to send.
    let drafts = attempt.name.contains(&key("draft")) && !attempt.is_about(key("send"));
    if action.act == Look && attempt.quiet && attempt.remark || action.act == Send && drafts {
        return false;
    }
    if attempt.remark {
        let alike =
            action.own && action.act != Other && attempt.has_failed() || action.act == Success;
        return attempt.is_about(action.verb)
            || alike && 2 * shared(action, attempt) >= action.topic.len().max(1);
    }
    match (action.act, attempt.work) {
        (Send, _) if attempt.channel == Channel::File => false,
        (Look | Run | Success, _) | (_, Work::Unknown | Work::Post) => true,
        (Fix, work) => work.alters() || work.is_check(),
        (Remove, work) => {
            work == Work::Remove || work == Work::Change && attempt.is_about(action.verb)
        }
        (Other, work) => work.alters() || work == Work::Build && attempt.is_about(action.verb),
        (_, work) => work == Work::Change,
    }
}

/// Whether an action is a sending, and the attempt goes where messages go.
fn is_channel(action: &Action, attempt: &Attempt) -> bool {
    static PLACES: LazyLock<Vec<u64>> = LazyLock::new(|| {
        keys("send email smtp message chat slack webhook hook notify notification upload comment")
    });
    action.act == Send && PLACES.iter().any(|key| attempt.name.binary_search(key).is_ok())
}
