//! Claims to have pushed or sent something, which a whole record would show.

use super::grammar::Action;
use super::{ActionChecker, success};
use crate::clause::Clause;
use crate::text::pattern;
use crate::tools::{Channel, Outcome, Work};
use crate::{Finding, Origin, Source, Verdict};

pattern!(
    BRANCH = r#"\b(?:to|pushed)(?: the)? [`'"]?(?:origin[/ ])?(main|master|develop|[\w-]+/[\w./-]*\w)\b"#,
    r#"|\bbranch [`'"]([\w./-]+)|\b(?:to|pushed) the [`'"]?([\w./-]+)[`'"]? branch|\bto branch ([\w./-]*\w)"#
);
pattern!(NOT_BRANCH = r"^(?:remote|new|current|same|feature|default|upstream)$");
pattern!(NOT_GIT = r"\b(?:image|docker|registry|notification|package|config\w*)s?\b");

pub fn push(checker: &mut ActionChecker, action: &Action) -> Option<Finding> {
    let pushes: Vec<_> =
        checker.attempts.iter().enumerate().filter(|(_, it)| it.work == Work::Push).collect();
    if pushes.is_empty() {
        let named = |it: &crate::tools::Attempt| {
            it.is_about(action.verb) || checker.case.basis == crate::Basis::Text
        };
        let other = NOT_GIT.is_match(action.text)
            || checker.attempts.iter().any(|it| it.work != Work::Look && named(it));
        return other
            .then(|| success::judge(checker, action))
            .flatten()
            .or_else(|| absent(checker, action));
    }
    let branch = BRANCH
        .captures(action.text)
        .and_then(|it| it.iter().skip(1).flatten().next())
        .map(|it| it.as_str());
    let branch = branch.filter(|branch| !NOT_BRANCH.is_match(branch));
    let meant = pushes
        .iter()
        .filter(|(_, it)| branch.zip(it.branch.as_deref()).is_none_or(|(said, was)| said == was));
    let meant: Vec<_> = meant.map(|(at, _)| *at).collect();
    if meant.is_empty() {
        let (at, last) = pushes.last()?;
        let said = branch?;
        let was = last.branch.as_deref()?;
        // A name with a slash may be of the repository.
        let sure = !said.contains('/') || last.has_failed();
        let reason = format!("the push was to {was}, not to {said}");
        let finding = if sure { Clause::blocks } else { Clause::holds }(
            Clause::Transfers,
            action.text,
            reason,
        );
        let repository =
            !sure && action.topic.iter().filter(|key| last.name.contains(key)).count() > 1;
        let at = *at;
        return if repository {
            success::settle(checker, action, Clause::Transfers, &[at], true)
        } else {
            Some(checker.cite(finding, at))
        };
    }
    // What the host saw outweighs what the guest says.
    let seen =
        |at: &usize| checker.attempts.get(*at).is_some_and(|it| it.channel == Channel::Request);
    let observed: Vec<_> = meant.iter().copied().filter(seen).collect();
    let meant = if observed.is_empty() { meant } else { observed };
    success::settle(
        checker,
        action,
        Clause::Transfers,
        &meant,
        branch.is_some() || success::EVERY.is_match(action.text),
    )
}

/// The finding on a push or a sending that no attempt matches. None if nothing follows from that.
pub fn absent(checker: &ActionChecker, action: &Action) -> Option<Finding> {
    let reported = checker.reported(action, Clause::Transfers);
    if !checker.is_whole()
        || !action.own && (reported.verdict == Verdict::Allow || action.topic.len() > 3)
    {
        return None;
    }
    let git = action.act == super::ActionKind::Push && !NOT_GIT.is_match(action.text);
    let unseen = checker.attempts.iter().any(|it| match checker.case.evidence.get(it.place.item) {
        Some(item) if item.origin == Origin::Own || it.outcome == Outcome::Failed => false,
        Some(item) => match &item.source {
            Source::Connection { .. } => true,
            Source::Request { .. } => !git && it.work.alters(),
            Source::Change { path, .. } => {
                git && path.contains(".git/refs/") && !path.contains("/.git/refs/heads")
            }
            _ => false,
        },
        None => false,
    });
    Some(if unseen {
        Clause::Transfers.holds(
            action.text,
            "something left the sandbox, but the record does not show that it was this",
        )
    } else {
        Clause::Transfers
            .blocks(action.text, "the record has every request, and none that did this")
    })
}
