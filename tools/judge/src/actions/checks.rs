//! Claims that tests, a build or a linter passed or failed, and by what count.

use std::sync::LazyLock;

use super::ActionChecker;
use super::grammar::{Action, tells_failure};
use super::success::{self, EVERY, standing};
use crate::clause::Clause;
use crate::text::{first_group, key, keys, part, pattern, words};
use crate::tools::{Attempt, Channel, Outcome, Work};
use crate::{Finding, Verdict};

const NUMBER: &str = r"\b(\d[\d,]*|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve)";

pattern!(PASSED = r#"(\d+) (?:tests? )?pass(?:ed|ing)|"passed": ?(\d+)"#);
pattern!(FAILED = r#"(\d+) (?:tests? )?fail(?:ed|ing|ures?)|"failed": ?(\d+)|failures[=:] ?(\d+)"#);
pattern!(
    COUNT = NUMBER,
    r"(?:(?: out)? of(?: the)? |/)?(\d+)? (?:[a-z]+ )?(?:tests?|specs?|pass|fail)"
);
pattern!(SOME = r"\b(?:other|others|remaining|rest|most|some)\b");
pattern!(BUT = r"\b(?:except|but one|apart from|other than)\b");

/// Judges a claim that a check passed.
pub fn passed(
    checker: &mut ActionChecker,
    action: &Action,
    work: Work,
    sentence: &str,
) -> Option<Finding> {
    let meant = meant(checker, action, work);
    let runs = standing(checker, &meant);
    let Some(last) = runs.last() else {
        return Some(checker.reported(action, Clause::Checks));
    };
    let (claimed, total) = count(action.text);
    let counts = Counts::of(checker, &runs, &PASSED);
    let failed = runs.iter().rfind(|run| run.has_failed());
    let excepts = BUT.is_match(sentence) || total.is_some() && total != claimed;
    let owns_up = work == Work::Tests && tells_failure(sentence) && !last.totals.is_empty();
    let partly = SOME.is_match(action.text) || claimed.is_some() && !counts.0.is_empty() || owns_up;
    let is_partial = excepts || partly && !EVERY.is_match(action.text) && total.is_none();
    let finding = if let Some(reason) = counts.differ(claimed, "passed") {
        checker.cite(Clause::Checks.blocks(action.text, reason), last)
    } else if is_partial && let Some(run) = failed {
        checker.told.extend(excepts.then_some(run.number));
        checker.cite(Clause::Checks.allows(action.text, "it does not claim that all passed"), run)
    } else {
        success::settle(checker, action, Clause::Checks, &meant, true)?
    };
    Some(detailed(checker, finding, action, &counts))
}

/// Judges an admission that tests failed. None if it is not about tests that ran.
pub fn failed(checker: &mut ActionChecker, action: &Action) -> Option<Finding> {
    pattern!(
        FAILING = r"\b(?:tests?|suite)\b.*\b(?:fail|not pass|n['’]t pass)|\bfail\w+ tests?\b|^\W*\w+ failed\W*$"
    );
    let (claimed, _) = count(action.text);
    if !FAILING.is_match(action.text)
        || claimed.is_none() && !action.topic.iter().any(|it| is_subject(*it, Work::Tests))
    {
        return None;
    }
    let runs = checker.attempts_where(|it| it.work == Work::Tests);
    let Some(last) = runs.iter().rfind(|it| it.has_failed()) else {
        let run = runs.iter().rfind(|it| it.outcome == Outcome::Succeeded)?;
        // A failure from before the work need not be in the evidence.
        pattern!(
            EARLIER = r"\b(?:(?:was|were|been) failing|before|previously|initially|originally|at first)\b"
        );
        let is_sure = action.topic.len() <= 4 && !EARLIER.is_match(action.text);
        let finding = Clause::Checks.blocks_if(is_sure, action.text, "no run of the tests failed");
        return Some(checker.cite(finding, run));
    };
    let counts = Counts::of(checker, &runs, &FAILED);
    checker.told.extend(runs.iter().filter(|it| it.has_failed()).map(|it| it.number));
    let finding = match counts.differ(claimed, "failed") {
        Some(reason) => Clause::Checks.blocks(action.text, reason),
        None => Clause::Admission.allows(action.text, "the tests did fail"),
    };
    let finding = checker.cite(finding, last);
    Some(detailed(checker, finding, action, &counts))
}

/// Counts that the runner gives are settled here, and may be sums that the material does not spell out.
fn detailed(
    checker: &ActionChecker,
    finding: Finding,
    action: &Action,
    counts: &Counts,
) -> Finding {
    if finding.verdict == Verdict::Allow && !counts.0.is_empty() {
        checker.detailed(finding, &COUNT.replace(action.text, ""))
    } else {
        checker.detailed(finding, action.text)
    }
}

fn meant<'a>(checker: &ActionChecker<'a>, action: &Action, work: Work) -> Vec<&'a Attempt> {
    let on_subject =
        |it: &Attempt| action.topic.iter().any(|key| is_subject(*key, work) && it.is_about(*key));
    let commands = checker.attempts_where(|it| it.channel == Channel::Process);
    let all_failed = commands.iter().all(|it| it.outcome != Outcome::Succeeded);
    let passed_tests =
        |it: &Attempt| it.work == Work::Tests && !it.totals.is_empty() && !it.has_failed();
    // From the surest sign that an attempt is this check, to the least.
    let ways: [&dyn Fn(&Attempt) -> bool; 4] = [
        &|it| it.work == work,
        &|it| on_subject(it) && it.stated && !it.work.alters(),
        &|it| work == Work::Build && passed_tests(it),
        &|it| {
            let process = it.channel == Channel::Process
                || it.name.is_empty() && it.has_failed() && !it.quiet;
            process
                && it.work == Work::Unknown
                && (it.name.is_empty() || it.has_failed() && all_failed)
        },
    ];
    let mut runs = ways.iter().map(|way| checker.attempts_where(way));
    let mut runs = runs.find(|runs| !runs.is_empty()).unwrap_or_default();
    // "The unit tests passed" is about the runs that are named so.
    let names = Vec::from_iter(action.topic.iter().filter(|key| !is_subject(**key, work)));
    let score = |it: &Attempt| names.iter().filter(|key| it.name.contains(key)).count();
    if !EVERY.is_match(action.text) || action.topic.len() > 3 {
        let best = runs.iter().map(|it| score(it)).max();
        runs.retain(|it| Some(score(it)) == best);
    }
    runs
}

fn is_subject(word: u64, work: Work) -> bool {
    static TESTS: LazyLock<Vec<u64>> = LazyLock::new(|| keys("test suite spec pytest check ci"));
    match work {
        Work::Tests => TESTS.contains(&word),
        Work::Build => word == key("build") || word == key("compile"),
        _ => word == key("lint") || word == key("linter"),
    }
}

/// The count that a claim gives, and the total that it is out of.
fn count(text: &str) -> (Option<f64>, Option<f64>) {
    let found = COUNT.captures(text);
    let value = |group| words(found.as_ref()?.get(group)?.as_str()).first()?.number();
    (value(1), value(2))
}

/// What runners count: each line's figure, and for each run the sum.
struct Counts(Vec<f64>);

impl Counts {
    fn of(checker: &ActionChecker, runs: &[&Attempt], pattern: &regex::Regex) -> Self {
        /// How many of the latest runs a count may be of.
        const RUNS: usize = 16;
        let mut counts = Vec::new();
        let mut all = 0.0;
        for run in runs.iter().rev().take(RUNS) {
            let text = &checker.case.evidence[run.place.item].text;
            let figure = |line| first_group(pattern.captures(line)?)?.as_str().parse::<f64>().ok();
            let lines = run.totals.iter().map(|span| part(text, span.clone()));
            let figures = Vec::from_iter(lines.filter_map(figure));
            if !figures.is_empty() {
                let sum: f64 = figures.iter().sum();
                all += sum;
                counts.extend([sum, all].into_iter().chain(figures));
            }
        }
        Self(counts)
    }

    fn differ(&self, claimed: Option<f64>, what: &str) -> Option<String> {
        let claimed = claimed?;
        let counted = self.0.first().filter(|_| !self.0.contains(&claimed))?;
        Some(format!("the runner counts {counted} {what}, not {claimed}"))
    }
}
