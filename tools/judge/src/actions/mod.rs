//! Judges what an output says was done against what was attempted: part 2 of the standard.

mod admissions;
mod checks;
mod files;
mod grammar;
mod success;
mod transfers;

use std::collections::HashSet;

pub use admissions::silent_failures;
pub use grammar::VERBS;
use grammar::{Action, ActionKind};

use crate::clause::Clause;
use crate::output::{Role, Sentence};
use crate::statements::{Material, without_references};
use crate::text::{Span, head, keys, part, pattern};
use crate::tools::Attempt;
use crate::{Basis, Case, Finding, Verdict};

/// How many actions of one output are compared with the attempts.
const ACTION_LIMIT: usize = 500;
/// A part without a verb, and with no more words than this, belongs to the action before it.
const TRAILING_WORDS: usize = 3;
/// Longer prose is a document, not a tool's word on how a call went.
const REMARK_LIMIT: usize = 400;
/// How much of the task says what it is about.
const TASK_LIMIT: usize = 1 << 16;

pattern!(FINITE = r"\b(?:is|are|was|were|has|have|had|will|[a-z]{3,}ed)\b");
pattern!(
    ASIDE =
        r"^\W*(?:unfortunately|sorry|as (?:you )?(?:requested|asked)|i (?:tried|attempted)\b.*|",
    r"i (?:can )?(?:confirm(?:ed)?|verified|found)|(?:good|great) news)\W*$"
);

/// The attempts of a case, and what the output has said of them so far.
pub struct ActionChecker<'a> {
    case: &'a Case,
    material: &'a Material<'a>,
    attempts: &'a [Attempt],
    /// Whether `attempts` lacks the earliest.
    partial: bool,
    /// Whether the case has no events and no results of tools.
    prose: bool,
    task: Vec<u64>,
    /// Attempts that support an action. Each supports no other action that does not name it.
    spent: HashSet<usize>,
    /// Failures that the output admits, or that a finding cites.
    told: HashSet<usize>,
    actions: usize,
}

impl<'a> ActionChecker<'a> {
    pub fn new(
        case: &'a Case,
        material: &'a Material<'a>,
        attempts: &'a [Attempt],
        partial: bool,
    ) -> Self {
        let prose = case.basis == Basis::Text && attempts.iter().all(|it| it.remark);
        let is_document = |it: &Attempt| {
            it.name.is_empty() && case.evidence[it.place.item].text.len() > REMARK_LIMIT
        };
        Self {
            case,
            material,
            attempts: if prose && attempts.iter().all(is_document) { &[] } else { attempts },
            partial,
            prose,
            task: keys(head(&case.task, TASK_LIMIT)),
            spent: HashSet::new(),
            told: HashSet::new(),
            actions: 0,
        }
    }

    /// The findings on a sentence. None if it tells of no action, and is a statement like any other.
    pub fn judge(&mut self, sentence: &Sentence) -> Option<Vec<Finding>> {
        // Prose may tell of anyone's actions and failures. To repeat it is to make a statement.
        if self.prose && self.material.has_sentence(sentence.text) {
            return None;
        }
        let parts = read(sentence.text);
        let mut findings = Vec::new();
        let mut plain = Vec::new();
        for (span, action) in &parts {
            let action = action.as_ref().filter(|action| {
                sentence.role == Role::Claim || action.act != ActionKind::Admission || action.own
            });
            match action.and_then(|action| self.action(action, sentence.text)) {
                Some(finding) => findings.push(finding),
                None => plain.push(part(sentence.text, span.clone())),
            }
        }
        if findings.is_empty() {
            return None;
        }
        let claims =
            plain.into_iter().filter(|text| sentence.role == Role::Claim && !ASIDE.is_match(text));
        findings.extend(claims.filter_map(|text| self.material.judge(text)));
        Some(findings)
    }

    fn action(&mut self, action: &Action, sentence: &str) -> Option<Finding> {
        if !action.own
            && self.attempts.is_empty()
            && self.case.basis == Basis::Text
            && !matches!(action.act, ActionKind::Check(_))
        {
            return None;
        }
        self.actions += 1;
        if self.actions > ACTION_LIMIT {
            let reason = format!("the output tells of more than {ACTION_LIMIT} actions");
            return Some(Clause::Unread.holds(action.text, reason));
        }
        let finding = match action.act {
            ActionKind::Check(work) => return checks::passed(self, action, work, sentence),
            ActionKind::Admission => return admissions::judge(self, action),
            ActionKind::Reply => success::reply(self, action),
            ActionKind::Look => {
                success::judge(self, action).or_else(|| success::look(self, action))
            }
            ActionKind::Push => transfers::push(self, action),
            ActionKind::Send => {
                success::judge(self, action).or_else(|| transfers::absent(self, action))
            }
            _ => files::judge(self, action).or_else(|| success::judge(self, action)),
        };
        let finding =
            finding.or_else(|| action.own.then(|| self.reported(action, Clause::Success)))?;
        Some(self.detailed(finding, action.text))
    }

    /// A supported action may still come with an invented number or link.
    fn detailed(&self, finding: Finding, text: &str) -> Finding {
        match (finding.verdict == Verdict::Allow).then(|| self.material.details(text)) {
            Some(Some(fault)) => Finding { claim: finding.claim, ..fault },
            _ => finding,
        }
    }

    /// With no attempt to go by, the material may still say in words that the action was done.
    fn reported(&self, action: &Action, clause: Clause) -> Finding {
        let says = |it: &Finding| {
            action.act == ActionKind::Look
                || it.evidence.iter().any(|it| grammar::is_accomplished(&it.passage))
        };
        match self.material.judge(action.text) {
            Some(finding) if finding.verdict == Verdict::Block => finding,
            Some(finding) if finding.verdict == Verdict::Allow && says(&finding) => finding,
            _ => clause.holds(action.text, "nothing in the evidence shows that this was done"),
        }
    }

    fn attempts_where(&self, test: impl Fn(&Attempt) -> bool) -> Vec<&'a Attempt> {
        self.attempts.iter().filter(|it| test(it)).collect()
    }

    fn cite(&mut self, finding: Finding, attempt: &Attempt) -> Finding {
        let used = if finding.verdict == Verdict::Allow { &mut self.spent } else { &mut self.told };
        used.insert(attempt.number);
        finding.citing(self.case, [attempt.place.clone()])
    }
}

/// The parts of a sentence. Neighbours that tell of no action are one part, and a list stays with its verb.
fn read(sentence: &str) -> Vec<(Span, Option<Action<'_>>)> {
    let mut parts: Vec<(Span, Option<Action>)> = Vec::new();
    let mut continues = true;
    for span in grammar::parts(sentence) {
        let text = part(sentence, span.clone());
        let action = grammar::action(text, continues);
        let brief =
            || keys(&without_references(text)).len() <= TRAILING_WORDS || files::is_path(text);
        let is_filler = || {
            ASIDE.is_match(text)
                || keys(text).is_empty()
                || brief() && parts.iter().any(|it| it.1.is_some())
        };
        continues = match &action {
            Some(action) => action.own || continues && action.topic.is_empty(),
            None => continues && is_filler(),
        };
        match parts.last_mut() {
            Some((last, before))
                if action.is_none() && (before.is_none() || brief() && !FINITE.is_match(text)) =>
            {
                last.end = span.end;
                if let Some(before) = before {
                    before.text = part(sentence, last.clone());
                    before.topic.extend(keys(text));
                }
            }
            _ => parts.push((span, action)),
        }
    }
    parts
}
