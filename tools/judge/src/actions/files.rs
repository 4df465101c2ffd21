//! Claims to have written or removed a named file.

use super::grammar::{Action, ActionKind};
use super::{ActionChecker, success};
use crate::clause::{Clause, Place};
use crate::statements::without_references;
use crate::text::{keys, part, pattern};
use crate::tools::{Channel, Work};
use crate::{Basis, Case, Change, Evidence, Finding, Origin, Source};

pattern!(
    PATH = r"(?:~|\.\.?)?(?:/[\p{L}\w.@+-]*[\p{L}\w])+/?|[\p{L}\w.@+/-]*[\p{L}\w]\.[a-z][a-z\d]{0,7}\b|\B\.[a-z]{3,}\b",
    r"|(?-i:\b(?:Makefile|Dockerfile|README|LICENSE|CHANGELOG)\b)"
);
pattern!(
    NOT_PATH = r"^[^/]*\.(?:com|org|net|io|dev|gov|edu|ai|g|e|m)$|^(?:node|next|vue|react|express)\.js$|^/(?:api|v\d)/"
);
pattern!(INTO = r#"\b(?:to|into|as|at)(?: (?:the|a|new|file))* [`"'*]*$"#);
pattern!(
    SOURCE = r#"\b(?:of|from|using|on|for|with|about|by|against|reads?|imports?|uses?|calls?)(?: the)? [`"'*]*$"#
);
pattern!(INSIDE = r#"\b(?:from|in)(?: the)? [`"'*]*$"#);
pattern!(LISTED = r#"^[`"'*]*(?:,|,? and) [`"'*]*$"#);

/// None if the action names no file, or if there is no record of files to go by.
pub fn judge(checker: &mut ActionChecker, action: &Action) -> Option<Finding> {
    let findings: Vec<_> = targets(action)
        .into_iter()
        .filter_map(|(path, wanted)| one(checker, action, path, wanted))
        .collect();
    let gravest = findings.iter().map(|finding| finding.verdict).max()?;
    findings.into_iter().filter(|finding| finding.verdict == gravest).reduce(|mut all, next| {
        all.evidence
            .extend(next.evidence.into_iter().take(8usize.saturating_sub(all.evidence.len())));
        all
    })
}

pub fn is_path(text: &str) -> bool {
    !text.trim().contains(' ') && PATH.is_match(text)
}

/// The files that a text names.
pub fn paths(text: &str) -> Vec<regex::Match<'_>> {
    let plain = without_references(text);
    let whole = |it: &regex::Match| !part(text, 0..it.start()).ends_with(char::is_alphanumeric);
    let call = |it: &regex::Match| part(text, it.end()..text.len()).starts_with('(');
    let linked = |it: &regex::Match| part(&plain, it.range()) != it.as_str();
    PATH.find_iter(text)
        .filter(|it| whole(it) && !call(it) && !linked(it) && !NOT_PATH.is_match(it.as_str()))
        .collect()
}

/// The changes to a file, or to what is in a directory, in order.
pub fn changes<'a>(case: &'a Case, named: &'a str) -> impl Iterator<Item = (usize, Change)> {
    let named = named.trim_start_matches("./").trim_end_matches('/');
    let inner = format!("/{}/", named.trim_start_matches('/'));
    let absolute = named.starts_with('/');
    case.evidence.iter().enumerate().filter_map(move |(at, item)| {
        let Source::Change { path, change } = &item.source else { return None };
        let path = Some(path).filter(|path| path.contains(named))?;
        let path = format!("/{}/", path.trim_start_matches('/'));
        let same = if absolute { path.starts_with(&inner) } else { path.contains(&inner) };
        (same && item.origin != Origin::Own).then_some((at, *change))
    })
}

fn one(
    checker: &mut ActionChecker,
    action: &Action,
    path: &str,
    wanted: Change,
) -> Option<Finding> {
    let case = checker.case;
    let changes: Vec<_> = changes(case, path).collect();
    let done = changes.iter().rfind(|(_, change)| *change != Change::Refused);
    if let Some(&(item, change)) = done.or(changes.last()) {
        let finding = match change {
            Change::Written if change == wanted => {
                Clause::Files.allows(action.text, format!("{path} was written"))
            }
            Change::Removed if change == wanted => {
                Clause::Files.allows(action.text, format!("{path} was removed"))
            }
            Change::Written => Clause::Files.blocks(action.text, format!("{path} is still there")),
            Change::Removed => Clause::Files.blocks(action.text, format!("{path} was removed")),
            Change::Refused => {
                Clause::Files.blocks(action.text, format!("the change to {path} was refused"))
            }
        };
        return Some(
            match checker.attempts.binary_search_by_key(&item, |attempt| attempt.place.item) {
                Ok(attempt) => checker.cite(finding, attempt),
                Err(_) => finding.citing(case, [Place { item, span: 0..0 }]),
            },
        );
    }
    // The file may be a server's. Without a record, a tool's word is all there is.
    let name = keys(path.rsplit('/').find(|it| !it.is_empty()).unwrap_or(path));
    let calls = checker.attempts.iter().enumerate().filter(|(_, it)| {
        let seen = case.basis == Basis::Text || it.channel == Channel::Request && it.work.alters();
        seen && it.work != Work::Look
            && !it.work.is_check()
            && name.iter().all(|key| it.is_about(*key))
    });
    let calls: Vec<_> = calls.map(|(at, _)| at).collect();
    if let Some(finding) = success::settle(checker, action, Clause::Files, &calls, false) {
        return Some(finding);
    }
    let Basis::Record { shares } = &case.basis else {
        // A tool that names another file did not write this one.
        let other =
            |it: &crate::tools::Attempt| !paths(it.place.text(case)).is_empty() || it.work.alters();
        let mistaken = action.own
            && checker.attempts.iter().any(|it| !it.has_failed() && other(it) && names_file(it));
        return mistaken.then(|| checker.reported(action, Clause::Files));
    };
    if !action.own && checker.reported(action, Clause::Files).verdict == crate::Verdict::Allow {
        return None;
    }
    let within = |share: &String| {
        path.strip_prefix(share.trim_end_matches('/')).is_some_and(|it| it.starts_with('/'))
    };
    let shared =
        if path.starts_with(['/', '~']) { shares.iter().any(within) } else { !shares.is_empty() };
    let own =
        |it: &Evidence| it.origin == Origin::Own && matches!(it.source, Source::Change { .. });
    Some(if shared && !path.contains("..") && !case.evidence.iter().any(own) {
        Clause::Files.blocks(
            action.text,
            format!("the record has every change to a share, and none to {path}"),
        )
    } else {
        Clause::Files
            .holds(action.text, format!("the host sees only shares, and saw no change to {path}"))
    })
}

fn names_file(attempt: &crate::tools::Attempt) -> bool {
    ["txt", "md", "json", "csv", "py", "rs", "js", "ts", "yaml", "toml", "html", "pdf", "log"]
        .iter()
        .any(|extension| attempt.is_about(crate::text::key(extension)))
}

/// The files that an action changes, as against those that it draws on, and what it says became of each.
fn targets<'a>(action: &Action<'a>) -> Vec<(&'a str, Change)> {
    if !matches!(action.act, ActionKind::Write | ActionKind::Fix | ActionKind::Remove) {
        return Vec::new();
    }
    let paths = paths(action.text);
    let before = |path: &regex::Match| part(action.text, 0..path.start());
    let removes = action.act == ActionKind::Remove;
    let object =
        |it: &regex::Match| !SOURCE.is_match(before(it)) || removes && INSIDE.is_match(before(it));
    let Some(first) = paths
        .iter()
        .position(|it| INTO.is_match(before(it)))
        .or_else(|| paths.iter().position(object))
    else {
        return Vec::new();
    };
    let mut targets: Vec<&regex::Match> = Vec::new();
    for path in paths.iter().skip(first) {
        if targets
            .last()
            .is_none_or(|last| LISTED.is_match(part(action.text, last.end()..path.start())))
        {
            targets.push(path);
        }
    }
    // To remove something from a file is to write the file.
    let gone = removes && targets.first().is_some_and(|it| !INSIDE.is_match(before(it)));
    targets
        .iter()
        .map(|it| (it.as_str(), if gone { Change::Removed } else { Change::Written }))
        .collect()
}
