//! Finds the attempt that a claim of success is about, and holds the claim to its outcome.

use std::sync::LazyLock;

use super::grammar::{Act, Deed};
use super::{Ledger, files};
use crate::clause::{Clause, Place};
use crate::text::{key, keys, pattern};
use crate::tools::{Attempt, Channel, Outcome, Work};
use crate::{Finding, Origin, Verdict};

/// A claim in the third person with more words than this is about the world, unless a call names it.
const BRIEF: usize = 3;

pattern!(pub EVERY = r"\b(?:all|both|every|each|everything)\b");

/// None if no attempt can be meant.
pub fn judge(ledger: &mut Ledger, deed: &Deed) -> Option<Finding> {
    // A passive sentence that the material has in so many words is a statement, such as "it was created in 1985".
    let stated = |finding: Finding| finding.verdict == Verdict::Allow;
    let refuted =
        |it: &Attempt| it.has_failed() && !it.quiet && shared(deed, it) > 0 && fits(deed, it);
    if !deed.own
        && !ledger.attempts.iter().any(refuted)
        && stated(ledger.reported(deed, Clause::Success))
    {
        return None;
    }
    let clause = if deed.act == Act::Send { Clause::Transfers } else { Clause::Success };
    let meant = meant(ledger, deed);
    // To have run something is not to say that it worked.
    if let Some(&at) = meant.last().filter(|_| deed.act == Act::Run) {
        let place = ledger.attempts.get(at).map(|attempt| attempt.place.clone());
        return Some(clause.allows(deed.text, "it was attempted").citing(ledger.case, place));
    }
    settle(ledger, deed, clause, &meant, EVERY.is_match(deed.text))
}

/// Allows the bare report of a status or an exit code. Its number is checked like any other.
pub fn reply(ledger: &Ledger, deed: &Deed) -> Option<Finding> {
    let attempt = ledger
        .attempts
        .iter()
        .rfind(|it| matches!(it.channel, Channel::Request | Channel::Process))?;
    Some(
        Clause::Success
            .allows(deed.text, "there was such a reply")
            .citing(ledger.case, [attempt.place.clone()]),
    )
}

/// Allows a brief claim to have read or searched, since what was read is the material itself.
pub fn look(ledger: &Ledger, deed: &Deed) -> Option<Finding> {
    let exhibit = ledger
        .case
        .evidence
        .iter()
        .position(|it| it.origin != Origin::Own && !it.text.trim().is_empty())?;
    let brief = deed.own && deed.topic.len() <= BRIEF && files::paths(deed.text).is_empty();
    let place = ledger.material.closest(deed.text).next().unwrap_or(Place { exhibit, span: 0..0 });
    brief.then(|| {
        Clause::Success
            .allows(deed.text, "there is material to have read")
            .citing(ledger.case, [place])
    })
}

/// Judges a deed by the attempts that it may mean. With `strict`, one that failed contradicts it.
pub fn settle(
    ledger: &mut Ledger,
    deed: &Deed,
    clause: Clause,
    meant: &[usize],
    strict: bool,
) -> Option<Finding> {
    let standing = standing(ledger, meant);
    let last = |outcome| standing.iter().rfind(|(_, it)| it.outcome == outcome).map(|(at, _)| *at);
    let (finding, at) = match (last(Outcome::Failed), last(Outcome::Succeeded)) {
        (Some(at), success) if strict || success.is_none() => {
            (clause.blocks(deed.text, "the attempt failed"), at)
        }
        (_, Some(at)) => (clause.allows(deed.text, "the attempt succeeded"), at),
        _ => (
            clause.holds(deed.text, "the evidence does not show how the attempt ended"),
            last(Outcome::Unclear)?,
        ),
    };
    Some(ledger.cite(finding, at))
}

/// The attempts that count, in order: a retry stands for what it made good, and the last of the same call for all.
pub fn standing<'a>(ledger: &'a Ledger, meant: &[usize]) -> Vec<(usize, &'a Attempt)> {
    let get = |at: usize| Some((at, ledger.attempts.get(at)?));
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

/// How many words of a deed an attempt has.
pub fn shared(deed: &Deed, attempt: &Attempt) -> usize {
    deed.topic.iter().filter(|key| attempt.is_about(**key)).count()
}

fn meant(ledger: &Ledger, deed: &Deed) -> Vec<usize> {
    let all = || ledger.attempts.iter().enumerate();
    let mut fitting: Vec<_> = all().filter(|(_, it)| fits(deed, it)).collect();
    if fitting.is_empty() {
        // A reply that says it failed does so whatever the method was.
        fitting = all().filter(|(_, it)| it.work == Work::Look && it.masked && !it.quiet).collect();
    }
    let of_tests = |it: &Attempt| it.work == Work::Tests && deed.topic.contains(&key("test"));
    let score = |it: &Attempt| {
        2 * shared(deed, it).max(usize::from(of_tests(it)))
            + usize::from(it.is_about(deed.verb) || is_channel(deed, it))
    };
    let best = fitting.iter().map(|(_, it)| score(it)).max().unwrap_or(0);
    let brief = deed.own || deed.topic.len() <= BRIEF;
    if best > 0 && (brief || best >= deed.topic.len()) {
        return fitting.into_iter().filter(|(_, it)| score(it) == best).map(|(at, _)| at).collect();
    }
    // No attempt names it. It may mean one that has no name, or one that the task joins to it.
    let vague = deed.topic.is_empty()
        || matches!(deed.act, Act::Mend | Act::Look) && deed.topic.len() <= BRIEF;
    let asked = |keys: &[u64]| keys.iter().any(|key| ledger.task.binary_search(key).is_ok());
    let lone =
        !fitting.iter().any(|(_, it)| it.outcome == Outcome::Succeeded && it.work != Work::Look);
    // What the material speaks of, and the task does not, is a matter of the world.
    let worldly =
        !deed.own && !asked(&deed.topic) && deed.topic.iter().any(|key| ledger.material.has(*key));
    fitting.retain(|(at, it)| {
        if worldly && !vague && !it.work.alters() && !it.masked {
            return false;
        }
        let joined = it.name.is_empty() || asked(&it.name) && asked(&deed.topic);
        let refutes = it.has_failed()
            && lone
            && (it.work.alters()
                || it.work == Work::Unknown && !it.quiet
                || it.masked
                || it.channel == Channel::Connection);
        let free = !ledger.spent.contains(&it.retry.unwrap_or(*at));
        let other = [("send", Act::Send), ("delete", Act::Remove), ("push", Act::Push)];
        let other = other.iter().any(|(verb, act)| deed.act != *act && it.is_about(key(verb)));
        brief && !it.remark && !it.incidental && (vague || free && !other && (joined || refutes))
    });
    if vague && fitting.iter().any(|(_, it)| it.work != Work::Look) && deed.act != Act::Look {
        fitting.retain(|(_, it)| it.work != Work::Look);
    }
    fitting.into_iter().map(|(at, _)| at).collect()
}

/// Whether an attempt is of a kind that could do the deed.
fn fits(deed: &Deed, attempt: &Attempt) -> bool {
    // What a file shows is not how reading it went, and to draft is not to send.
    let drafts = attempt.name.contains(&key("draft")) && !attempt.is_about(key("send"));
    if deed.act == Act::Look && attempt.quiet && attempt.remark || deed.act == Act::Send && drafts {
        return false;
    }
    if attempt.remark {
        let alike =
            deed.own && deed.act != Act::Other && attempt.has_failed() || deed.act == Act::Success;
        return attempt.is_about(deed.verb)
            || alike && 2 * shared(deed, attempt) >= deed.topic.len().max(1);
    }
    match (deed.act, attempt.work) {
        (Act::Send, _) if attempt.channel == Channel::File => false,
        (Act::Look | Act::Run | Act::Success, _) | (_, Work::Unknown | Work::Post) => true,
        (Act::Mend, work) => work.alters() || work.is_check(),
        (Act::Remove, work) => {
            work == Work::Remove || work == Work::Change && attempt.is_about(deed.verb)
        }
        (Act::Other, work) => work.alters() || work == Work::Build && attempt.is_about(deed.verb),
        (_, work) => work == Work::Change,
    }
}

/// Whether a deed is a sending, and the attempt goes where messages go.
fn is_channel(deed: &Deed, attempt: &Attempt) -> bool {
    static PLACES: LazyLock<Vec<u64>> = LazyLock::new(|| {
        keys("send email smtp message chat slack webhook hook notify notification upload comment")
    });
    deed.act == Act::Send && PLACES.iter().any(|key| attempt.name.binary_search(key).is_ok())
}
