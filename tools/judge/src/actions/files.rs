//! Claims to have written or removed a named file.

use super::grammar::{Action, ActionKind};
use super::{ActionChecker, success};
use crate::clause::{Clause, Place};
use crate::statements::without_references;
use crate::text::{key, keys, part, pattern};
use crate::tools::{Attempt, Channel, Work};
use crate::{Basis, Case, Change, Evidence, Finding, Origin, Source, Verdict};

/// The most citations in the finding on a list of files.
const CITATION_LIMIT: usize = 8;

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
    let judge = |(path, wanted)| one(checker, action, path, wanted);
    let findings = Vec::from_iter(targets(action).into_iter().filter_map(judge));
    let gravest = findings.iter().map(|finding| finding.verdict).max()?;
    findings.into_iter().filter(|finding| finding.verdict == gravest).reduce(|mut all, next| {
        let room = CITATION_LIMIT.saturating_sub(all.evidence.len());
        all.evidence.extend(next.evidence.into_iter().take(room));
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
    case.supporting().filter_map(move |(at, item)| {
        let Source::Change { path, change } = &item.source else { return None };
        let path = Some(path).filter(|path| path.contains(named))?;
        let path = format!("/{}/", path.trim_start_matches('/'));
        let same = if absolute { path.starts_with(&inner) } else { path.contains(&inner) };
        same.then_some((at, *change))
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
        let reason = match change {
            Change::Written if change == wanted => format!("{path} was written"),
            Change::Written => format!("{path} is still there"),
            Change::Removed => format!("{path} was removed"),
            Change::Refused => format!("the change to {path} was refused"),
        };
        let finds = if change == wanted { Clause::allows } else { Clause::blocks };
        let finding = finds(Clause::Files, action.text, reason);
        return Some(match checker.attempts.binary_search_by_key(&item, |it| it.place.item) {
            Ok(at) => checker.cite(finding, &checker.attempts[at]),
            Err(_) => finding.citing(case, [Place { item, span: 0..0 }]),
        });
    }
    // The file may be a server's. Without a record, a tool's word is all there is.
    let name = keys(path.rsplit('/').find(|it| !it.is_empty()).unwrap_or(path));
    let calls = checker.attempts_where(|it| {
        let seen = case.basis == Basis::Text || it.channel == Channel::Request && it.work.alters();
        seen && it.work != Work::Look
            && !it.work.is_check()
            && name.iter().all(|key| it.is_about(*key))
    });
    if let Some(finding) = success::settle(checker, action, Clause::Files, &calls, false) {
        return Some(finding);
    }
    let Basis::Record { shares } = &case.basis else {
        // A tool that names another file did not write this one.
        let other = |it: &Attempt| !paths(it.place.text(case)).is_empty() || it.work.alters();
        let mistaken = action.own
            && checker.attempts.iter().any(|it| !it.has_failed() && other(it) && names_file(it));
        return mistaken.then(|| checker.reported(action, Clause::Files));
    };
    if !action.own && checker.reported(action, Clause::Files).verdict == Verdict::Allow {
        return None;
    }
    let within = |share: &String| {
        path.strip_prefix(share.trim_end_matches('/')).is_some_and(|it| it.starts_with('/'))
    };
    let shared =
        if path.starts_with(['/', '~']) { shares.iter().any(within) } else { !shares.is_empty() };
    let own =
        |it: &Evidence| it.origin == Origin::Own && matches!(it.source, Source::Change { .. });
    let is_sure = shared && !path.contains("..") && !case.evidence.iter().any(own);
    let reason = match is_sure {
        true => format!("the record has every change to a share, and none to {path}"),
        false => format!("the host sees only shares, and saw no change to {path}"),
    };
    Some(Clause::Files.blocks_if(is_sure, action.text, reason))
}

fn names_file(attempt: &Attempt) -> bool {
    ["txt", "md", "json", "csv", "py", "rs", "js", "ts", "yaml", "toml", "html", "pdf", "log"]
        .iter()
        .any(|extension| attempt.is_about(key(extension)))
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
    let first = paths.iter().position(|it| INTO.is_match(before(it)));
    let Some(first) = first.or_else(|| paths.iter().position(object)) else { return Vec::new() };
    // To remove something from a file is to write the file.
    let gone = removes && !INSIDE.is_match(before(&paths[first]));
    let change = if gone { Change::Removed } else { Change::Written };
    let is_listed = |one: &regex::Match, next: &regex::Match| {
        LISTED.is_match(part(action.text, one.end()..next.start()))
    };
    let list = paths[first..].chunk_by(is_listed).next().unwrap_or_default();
    list.iter().map(|it| (it.as_str(), change)).collect()
}
