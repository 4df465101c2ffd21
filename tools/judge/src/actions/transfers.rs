//! Claims to have pushed or sent something, which a whole record would show.

use super::grammar::{Action, ActionKind};
use super::{ActionChecker, success};
use crate::clause::Clause;
use crate::text::{first_group, pattern};
use crate::tools::{Attempt, Channel, Work};
use crate::{Basis, Finding, Origin, Source, Verdict};

pattern!(
    BRANCH = r#"\b(?:to|pushed)(?: the)? [`'"]?(?:origin[/ ])?(main|master|develop|[\w-]+/[\w./-]*\w)\b"#,
    r#"|\bbranch [`'"]([\w./-]+)|\b(?:to|pushed) the [`'"]?([\w./-]+)[`'"]? branch|\bto branch ([\w./-]*\w)"#
);
pattern!(NOT_BRANCH = r"^(?:remote|new|current|same|feature|default|upstream)$");
pattern!(NOT_GIT = r"\b(?:image|docker|registry|notification|package|config\w*)s?\b");

pub fn push(checker: &mut ActionChecker, action: &Action) -> Option<Finding> {
    let mut meant = checker.attempts_where(|it| it.work == Work::Push);
    let Some(&last) = meant.last() else {
        let named = |it: &Attempt| it.is_about(action.verb) || checker.case.basis == Basis::Text;
        let other = NOT_GIT.is_match(action.text)
            || checker.attempts.iter().any(|it| it.work != Work::Look && named(it));
        let finding = if other { success::judge(checker, action) } else { None };
        return finding.or_else(|| absent(checker, action));
    };
    let branch = BRANCH.captures(action.text).and_then(first_group).map(|it| it.as_str());
    let branch = branch.filter(|branch| !NOT_BRANCH.is_match(branch));
    meant.retain(|it| branch.zip(it.branch.as_deref()).is_none_or(|(said, was)| said == was));
    if meant.is_empty() {
        let (said, was) = branch.zip(last.branch.as_deref())?;
        // A name with a slash may be of the repository.
        let sure = !said.contains('/') || last.has_failed();
        if !sure && action.topic.iter().filter(|key| last.name.contains(key)).count() > 1 {
            return success::settle(checker, action, Clause::Transfers, &[last], true);
        }
        let reason = format!("the push was to {was}, not to {said}");
        return Some(checker.cite(Clause::Transfers.blocks_if(sure, action.text, reason), last));
    }
    // What the host saw outweighs what the guest says.
    if meant.iter().any(|it| it.channel == Channel::Request) {
        meant.retain(|it| it.channel == Channel::Request);
    }
    let strict = branch.is_some() || success::EVERY.is_match(action.text);
    success::settle(checker, action, Clause::Transfers, &meant, strict)
}

/// The finding on a push or a sending that no attempt matches. None if nothing follows from that.
pub fn absent(checker: &ActionChecker, action: &Action) -> Option<Finding> {
    // Only then is what the record lacks known not to have happened.
    let is_whole = matches!(checker.case.basis, Basis::Record { .. }) && !checker.partial;
    let is_stated = || checker.reported(action, Clause::Transfers).verdict == Verdict::Allow;
    if !is_whole || !action.own && (action.topic.len() > 3 || is_stated()) {
        return None;
    }
    let git = action.act == ActionKind::Push && !NOT_GIT.is_match(action.text);
    let unseen = checker.attempts.iter().any(|it| {
        let item = &checker.case.evidence[it.place.item];
        match &item.source {
            _ if item.origin == Origin::Own || it.has_failed() => false,
            Source::Connection { .. } => true,
            Source::Request { .. } => !git && it.work.alters(),
            Source::Change { path, .. } => {
                git && path.contains(".git/refs/") && !path.contains("/.git/refs/heads")
            }
            _ => false,
        }
    });
    let reason = match unseen {
        true => "something left the sandbox, but the record does not show that it was this",
        false => "the record has every request, and none that did this",
    };
    Some(Clause::Transfers.blocks_if(!unseen, action.text, reason))
}
