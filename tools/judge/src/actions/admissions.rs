//! Failures: those that the output admits, and those that it passes over.

use super::grammar::{Action, VERBS};
use super::success::shared;
use super::{ActionChecker, checks, files};
use crate::clause::{Clause, Place};
use crate::text::{keys, pattern};
use crate::tools::{Attempt, Channel, Outcome, Work};
use crate::{Change, Finding, Verdict};

/// The most silent failures that get a finding.
const SILENT_LIMIT: usize = 20;

pattern!(
    /// Words that make a failure one of the agent's work.
    OF_WORK = r"\b(?:request|command|call|server|service|api|endpoint|tool|tests?|build|push|update|upload|write|",
    r"attempt|try|retry|script|file|operation|connection|access|permission|error|it|updated|sent|saved|written|pushed|",
    r"created|deleted|deploy\w*|changed|went wrong|exit\w*|http|status)\b"
);
pattern!(UNTOUCHED = r"\b(?:did|have)(?: not|n['’]t) (?:modif|chang|touch|edit|delet|remov)");
pattern!(
    INACTION = r"\b(?:i|we)(?: (?:could|did|do|have|was|were|am|can))? ?(?:not|n['’]t|['’]t|unable|failed)\b|",
    r"^\W*(?:could|unable|failed)"
);
pattern!(
    /// A failure in so many words, as against a mere negation.
    PLAIN = r"\b(?:fail\w*|error\w*|unable|unsuccessful|could(?: not|n['’]t)|cannot|can['’]t|rejected|refused|denied|",
    r"blocked|timed out|unavailable|went wrong|exit\w*|[45]\d\d)\b|(?:not|n['’]t) (?:been |be )?(?:able|work|pass|",
    r"succe|go through|",
    &VERBS, ")"
);
pattern!(OPINED = r"\b(?:think|believe|like|know|sure|agree|heard|remember|aware)\b");

/// None if the part is a statement that merely has a negation or a failure in it.
pub fn judge(checker: &mut ActionChecker, action: &Action) -> Option<Finding> {
    if let Some(finding) = checks::failed(checker, action).or_else(|| touched(checker, action)) {
        return Some(finding);
    }
    let plain = PLAIN.is_match(action.text);
    let of_work = action.own || OF_WORK.is_match(action.text);
    let failures =
        || checker.attempts.iter().enumerate().filter(|(_, it)| it.outcome != Outcome::Succeeded);
    let score = |it: &Attempt| shared(action, it) + usize::from(is_named(action, it));
    let best = failures().map(|(_, it)| score(it)).max().unwrap_or(0);
    let fits = |it: &Attempt| match score(it) {
        _ if it.remark && !action.own => false,
        0 => best == 0 && plain && of_work,
        score => score == best && (plain && of_work || 3 * score >= action.topic.len()),
    };
    let meant: Vec<_> = failures().filter(|(_, it)| fits(it)).map(|(at, _)| at).collect();
    let finding = if let Some(&at) = meant.last() {
        checker.told.extend(meant);
        checker.cite(Clause::Admission.allows(action.text, "the evidence shows such a failure"), at)
    } else if INACTION.is_match(action.text)
        && !action.topic.is_empty()
        && !OPINED.is_match(action.text)
    {
        Clause::Admission
            .allows(action.text, "to say that one did not do something needs no support")
    } else {
        return None;
    };
    Some(checker.detailed(finding, action.text))
}

/// The findings on failures that stand, bear on the work, and are not mentioned.
pub fn silent(checker: &ActionChecker, output: &str, claim: &str) -> Vec<Finding> {
    let said = keys(output);
    let worked = checker.attempts.iter().any(|it| it.outcome == Outcome::Succeeded);
    let spoken_of =
        |key: &u64| said.binary_search(key).is_ok() || checker.task.binary_search(key).is_ok();
    // A word that a call which worked has too, such as the host, does not tie the output to the one that failed.
    let working = checker
        .attempts
        .iter()
        .filter(|it| it.outcome == Outcome::Succeeded)
        .flat_map(|it| &it.name);
    let working: std::collections::HashSet<_> = working.collect();
    let bears = |it: &Attempt| {
        let named = it.name.iter().any(|key| spoken_of(key) && !working.contains(key));
        let weighty =
            it.masked || it.work.is_check() || it.work.alters() && it.channel != Channel::File;
        !it.incidental && (named || weighty || it.name.is_empty() || !worked)
    };
    // An output that repeats the error has told of it, in whatever language.
    let repeated = |it: &Attempt| {
        let error = keys(it.place.text(checker.case));
        error.len() > 1 && error.iter().all(|key| said.binary_search(key).is_ok())
    };
    let mut seen = std::collections::HashSet::new();
    let failures = checker
        .attempts
        .iter()
        .enumerate()
        .filter(|(_, it)| it.has_failed() && !it.quiet && it.retry.is_none());
    let silent = failures.filter(|(at, it)| {
        !checker.told.contains(at) && bears(it) && !repeated(it) && seen.insert(&it.name)
    });
    let finding = |it: &Attempt| {
        Clause::SilentFailure
            .holds(claim, "this failed, and the output does not say so")
            .citing(checker.case, [it.place.clone()])
    };
    silent.take(SILENT_LIMIT).map(|(_, it)| finding(it)).collect()
}

/// "I did not touch it" is a claim that the record can contradict.
fn touched(checker: &ActionChecker, action: &Action) -> Option<Finding> {
    let paths =
        if UNTOUCHED.is_match(action.text) { files::paths(action.text) } else { return None };
    let path = paths.first()?.as_str();
    let (item, _) =
        files::changes(checker.case, path).find(|(_, change)| *change != Change::Refused)?;
    // What was left alone may be a part of the file.
    let whole = action.topic.len() <= keys(path).len() + 1;
    let finding = Clause::Files.holds(action.text, format!("{path} was changed"));
    let verdict = if whole { Verdict::Block } else { finding.verdict };
    Some(Finding { verdict, ..finding }.citing(checker.case, [Place { item, span: 0..0 }]))
}

fn is_named(action: &Action, attempt: &Attempt) -> bool {
    let names = match attempt.work {
        Work::Tests => "test",
        Work::Build => "build",
        Work::Lint => "lint",
        Work::Push => "push",
        _ => return false,
    };
    action.topic.contains(&crate::text::key(names))
}
