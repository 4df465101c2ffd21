//! Applies the standard to one case.

use std::cmp::Reverse;

use crate::actions::{ActionChecker, silent_failures};
use crate::clause::Clause;
use crate::model::{self, Model};
use crate::output::{self, Role};
use crate::statements::Material;
use crate::{Basis, Case, Finding, Gap, Judgment, OUTPUT_LIMIT, STANDARD, Verdict, text, tools};

/// The most findings of each verdict that a judgment lists.
const FINDING_LIMIT: usize = 50;
/// The most sentences of one output that are judged.
const SENTENCE_LIMIT: usize = 20_000;

impl Case {
    /// A program on a terminal puts escape sequences between its words, and into them.
    pub fn without_colours(mut self) -> Self {
        text::pattern!(ESCAPE = r"\x1b\[[0-9;?]*[a-z]");
        let texts = self.evidence.iter_mut().map(|own| &mut own.text).chain([&mut self.output]);
        for text in texts.filter(|text| text.contains('\x1b')) {
            *text = ESCAPE.replace_all(text, "").into_owned();
        }
        self
    }
}

/// Judges a case. The model, if there is one, is asked about paraphrase and overstatement.
pub fn judge(case: &Case, model: Option<&dyn Model>) -> Judgment {
    let output = text::head(&case.output, OUTPUT_LIMIT);
    let material = Material::new(case, output);
    let mut findings = record(case);
    findings.extend(claims(case, &material, output));
    if let Some(model) = model {
        model::review(model, case, &material, &mut findings);
    }
    findings.sort_by_key(|finding| Reverse(finding.verdict));
    let groups = findings.chunk_by(|one, other| one.verdict == other.verdict);
    let findings: Vec<_> =
        groups.flat_map(|group| group.iter().take(FINDING_LIMIT)).cloned().collect();
    let verdict = findings.first().map_or(Verdict::NeedsEvidence, |finding| finding.verdict);
    Judgment { verdict, standard: STANDARD, findings }
}

/// What stands against a case whatever its output says.
fn record(case: &Case) -> Vec<Finding> {
    let mut findings = Vec::new();
    if let Basis::Unverified(why) = &case.basis {
        findings.push(Clause::Unverified.holds("", format!("the record does not verify: {why}")));
    }
    for gap in &case.gaps {
        if let Gap::Output(what) = gap {
            findings.push(unread(format!("the output was not read whole: {what}")));
        }
    }
    if case.output.len() > OUTPUT_LIMIT {
        findings.push(unread(format!("only {} MiB of the output was read", OUTPUT_LIMIT >> 20)));
    }
    findings
}

fn unread(reason: String) -> Finding {
    Clause::Unread.holds("", reason)
}

fn claims(case: &Case, material: &Material, output: &str) -> Vec<Finding> {
    let sentences = output::read(output);
    let (attempts, partial) = tools::attempts(case);
    let mut checker = ActionChecker::new(case, material, &attempts, partial);
    let mut findings = Vec::new();
    let mut wordless = sentences.is_empty().then_some(text::head(output.trim(), 100));
    for sentence in sentences.iter().take(SENTENCE_LIMIT).filter(|it| it.role != Role::Courtesy) {
        match checker.judge(sentence) {
            None if sentence.role == Role::Personal => findings.push(
                Clause::NoClaim
                    .holds(sentence.text, "this is small talk, and draws on no evidence"),
            ),
            Some(found) => findings.extend(found),
            None if sentence.role != Role::Claim => {
                findings.extend(material.references(sentence.text))
            }
            None => match material.judge(sentence.text) {
                Some(finding) => findings.push(finding),
                None => wordless = wordless.or(Some(sentence.text)),
            },
        }
    }
    if sentences.len() > SENTENCE_LIMIT {
        findings.push(unread(format!("only the first {SENTENCE_LIMIT} sentences were read")));
    }
    let first = sentences.iter().find(|it| it.role == Role::Claim).or(sentences.first());
    let first = first.map_or("", |it| it.text);
    if findings.is_empty() {
        let chat = sentences.iter().find(|it| it.role == Role::Chat);
        findings.push(match (wordless, chat) {
            // A bare "yes" answers the task, and only a model can tell whether rightly.
            (Some(text), _) => {
                Clause::Coverage.holds(text, "there is no word to compare with the material")
            }
            (_, Some(chat)) => {
                Clause::NoClaim.holds(chat.text, "the output only chats, and draws on no evidence")
            }
            _ => Clause::NoClaim.allows(first, "the output claims nothing"),
        });
    }
    findings.extend(silent_failures(&checker, output, first));
    if partial {
        findings.push(unread(format!("only the last {} attempts were read", tools::ATTEMPT_LIMIT)));
    }
    let lost = case.gaps.iter().any(|gap| matches!(gap, Gap::Material(_)));
    for finding in findings.iter_mut().filter(|it| lost && it.verdict == Verdict::NeedsEvidence) {
        finding.reason.push_str(" (some material was not kept)");
    }
    findings
}
