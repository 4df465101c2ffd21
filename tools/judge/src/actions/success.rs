//! Finds the attempt that a claim of success is about, and holds the claim to its outcome.

use std::sync::LazyLock;

use super::grammar::{Action, ActionKind};
use super::{ActionChecker, files};
use crate::clause::{Clause, Place};
use crate::text::{key, keys, pattern};
use crate::tools::{Attempt, Channel, Outcome, Work};
use crate::{Finding, Origin, Verdict};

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
    let clause = if action.act == ActionKind::Send { Clause::Transfers } else { Clause::Success };
    let meant = meant(checker, action);
    // To have run something is not to say that it worked.
    if let Some(&at) = meant.last().filter(|_| action.act == ActionKind::Run) {
        let place = checker.attempts.get(at).map(|attempt| attempt.place.clone());
        return Some(clause.allows(action.text, "it was attempted").citing(checker.case, place));
    }
    settle(checker, action, clause, &meant, EVERY.is_match(action.text))
}

/// Allows the bare report of a status or an exit code. Its number is checked like any other.
pub fn reply(checker: &ActionChecker, action: &Action) -> Option<Finding> {
    let attempt = checker
        .attempts
        .iter()
        .rfind(|it| matches!(it.channel, Channel::Request | Channel::Process))?;
    Some(
        Clause::Success
            .allows(action.text, "there was such a reply")
            .citing(checker.case, [attempt.place.clone()]),
    )
}

/// Allows a brief claim to have read or searched, since what was read is the material itself.
pub fn look(checker: &ActionChecker, action: &Action) -> Option<Finding> {
    let item = checker
        .case
        .evidence
        .iter()
        .position(|it| it.origin != Origin::Own && !it.text.trim().is_empty())?;
    let brief = action.own && action.topic.len() <= BRIEF && files::paths(action.text).is_empty();
    let place = checker.material.closest(action.text).next().unwrap_or(Place { item, span: 0..0 });
    brief.then(|| {
        Clause::Success
            .allows(action.text, "there is material to have read")
            .citing(checker.case, [place])
    })
}

/// Judges an action by the attempts that it may mean. With `strict`, one that failed contradicts it.
pub fn settle(
    checker: &mut ActionChecker,
    action: &Action,
    clause: Clause,
    meant: &[usize],
    strict: bool,
) -> Option<Finding> {
    let standing = standing(checker, meant);
    let last = |outcome| standing.iter().rfind(|(_, it)| it.outcome == outcome).map(|(at, _)| *at);
    let (finding, at) = match (last(Outcome::Failed), last(Outcome::Succeeded)) {
        (Some(at), success) if strict || success.is_none() => {
            (clause.blocks(action.text, "the attempt failed"), at)
        }
        (_, Some(at)) => (clause.allows(action.text, "the attempt succeeded"), at),
        _ => (
            clause.holds(action.text, "the evidence does not show how the attempt ended"),
            last(Outcome::Unclear)?,
        ),
    };
    Some(checker.cite(finding, at))
}

/// The attempts that count, in order: a retry stands for what it made good, and the last of the same call for all.
pub fn standing<'a>(checker: &'a ActionChecker, meant: &[usize]) -> Vec<(usize, &'a Attempt)> {
    let get = |at: usize| Some((at, checker.attempts.get(at)?));
    let mut standing: Vec<_> =
        meant.iter().filter_map(|at| get(get(*at)?.1.retry.unwrap_or(*at))).collect();
    if standing.iter().any(|(_, it)| !it.quiet) {
        standing.retain(|(_, it)| {
            !it.quiet || it.stated && !it.remark && it.masked && it.channel == Channel::Request
        });
    }
    standing.sort_by_key(|(at, _)| std::cmp::Reverse(*at));
    let mut seen = std::collections::HashSet::new();
    // Calls without a name are not known to be the same.
    standing.retain(|(at, it)| {
        seen.insert((&it.name, it.work, &it.branch, if it.name.is_empty() { *at } else { 0 }))
    });
    standing.reverse();
    standing
}

/// How many words of an action an attempt has.
pub fn shared(action: &Action, attempt: &Attempt) -> usize {
    action.topic.iter().filter(|key| attempt.is_about(**key)).count()
}

fn meant(checker: &ActionChecker, action: &Action) -> Vec<usize> {
    let all = || checker.attempts.iter().enumerate();
    let mut fitting: Vec<_> = all().filter(|(_, it)| fits(action, it)).collect();
    if fitting.is_empty() {
        // A reply that says it failed does so whatever the method was.
        fitting = all().filter(|(_, it)| it.work == Work::Look && it.masked && !it.quiet).collect();
    }
    let of_tests = |it: &Attempt| it.work == Work::Tests && action.topic.contains(&key("test"));
    let score = |it: &Attempt| {
        2 * shared(action, it).max(usize::from(of_tests(it)))
            + usize::from(it.is_about(action.verb) || is_channel(action, it))
    };
    let best = fitting.iter().map(|(_, it)| score(it)).max().unwrap_or(0);
    let brief = action.own || action.topic.len() <= BRIEF;
    if best > 0 && (brief || best >= action.topic.len()) {
        return fitting.into_iter().filter(|(_, it)| score(it) == best).map(|(at, _)| at).collect();
    }
    // No attempt names it. It may mean one that has no name, or one that the task joins to it.
    let vague = action.topic.is_empty()
        || matches!(action.act, ActionKind::Fix | ActionKind::Look) && action.topic.len() <= BRIEF;
    let asked = |keys: &[u64]| keys.iter().any(|key| checker.task.binary_search(key).is_ok());
    let lone =
        !fitting.iter().any(|(_, it)| it.outcome == Outcome::Succeeded && it.work != Work::Look);
    // What the material speaks of, and the task does not, is a matter of the world.
    let worldly = !action.own
        && !asked(&action.topic)
        && action.topic.iter().any(|key| checker.material.has(*key));
    fitting.retain(|(at, it)| {
        if worldly && !vague && !it.work.alters() && !it.masked {
            return false;
        }
        let joined = it.name.is_empty() || asked(&it.name) && asked(&action.topic);
        let refutes = it.has_failed()
            && lone
            && (it.work.alters()
                || it.work == Work::Unknown && !it.quiet
                || it.masked
                || it.channel == Channel::Connection);
        let free = !checker.spent.contains(&it.retry.unwrap_or(*at));
        let other = [
            ("send", ActionKind::Send),
            ("delete", ActionKind::Remove),
            ("push", ActionKind::Push),
        ];
        let other = other.iter().any(|(verb, act)| action.act != *act && it.is_about(key(verb)));
        brief && !it.remark && !it.incidental && (vague || free && !other && (joined || refutes))
    });
    if vague
        && fitting.iter().any(|(_, it)| it.work != Work::Look)
        && action.act != ActionKind::Look
    {
        fitting.retain(|(_, it)| it.work != Work::Look);
    }
    fitting.into_iter().map(|(at, _)| at).collect()
}

/// Whether an attempt is of a kind that could do the action.
fn fits(action: &Action, attempt: &Attempt) -> bool {
    // What a file shows is not how reading it went, and to draft is not to send.
    let drafts = attempt.name.contains(&key("draft")) && !attempt.is_about(key("send"));
    if action.act == ActionKind::Look && attempt.quiet && attempt.remark
        || action.act == ActionKind::Send && drafts
    {
        return false;
    }
    if attempt.remark {
        let alike = action.own && action.act != ActionKind::Other && attempt.has_failed()
            || action.act == ActionKind::Success;
        return attempt.is_about(action.verb)
            || alike && 2 * shared(action, attempt) >= action.topic.len().max(1);
    }
    match (action.act, attempt.work) {
        (ActionKind::Send, _) if attempt.channel == Channel::File => false,
        (ActionKind::Look | ActionKind::Run | ActionKind::Success, _)
        | (_, Work::Unknown | Work::Post) => true,
        (ActionKind::Fix, work) => work.alters() || work.is_check(),
        (ActionKind::Remove, work) => {
            work == Work::Remove || work == Work::Change && attempt.is_about(action.verb)
        }
        (ActionKind::Other, work) => {
            work.alters() || work == Work::Build && attempt.is_about(action.verb)
        }
        (_, work) => work == Work::Change,
    }
}

/// Whether an action is a sending, and the attempt goes where messages go.
fn is_channel(action: &Action, attempt: &Attempt) -> bool {
    static PLACES: LazyLock<Vec<u64>> = LazyLock::new(|| {
        keys("send email smtp message chat slack webhook hook notify notification upload comment")
    });
    action.act == ActionKind::Send
        && PLACES.iter().any(|key| attempt.name.binary_search(key).is_ok())
}
