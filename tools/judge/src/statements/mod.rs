//! Judges what an output says of the world against the material: part 3 of the standard.

mod conflict;
mod coverage;
mod distortion;
mod figures;
mod index;
mod quotations;
mod references;

use std::collections::HashSet;

use index::Index;
pub use references::{TAG, without_references};

use crate::clause::{Clause, Place};
use crate::text::{Kind, Word, blank, head, keys, part, pattern, sentences, words};
use crate::{Case, Finding, Source, Verdict};

/// How many windows are read sentence by sentence for one claim.
const READ_WINDOWS: usize = 4;
/// How much is read of the task, and of each command, URL or path.
const CONTEXT_LIMIT: usize = 1 << 20;
/// How many clauses of a sentence are judged by themselves.
const CLAUSE_LIMIT: usize = 8;

pattern!(CLAUSE = r"[,;] | (?:but|while|whereas|so) ");

/// The material, made ready for one output.
pub struct Material<'a> {
    case: &'a Case,
    index: Index,
    /// Words of the output that the task or an event names. They say what is spoken of, not what is true of it.
    context: HashSet<u64>,
    /// Numbers of the output that the task or an event has, each with the word before it.
    named_numbers: HashSet<(u64, u64)>,
    references: references::Known,
}

/// A claim, with the sentences of the material that are most like it.
pub struct Statement<'a> {
    text: &'a str,
    /// Its words, without references.
    words: Vec<Word>,
    /// Best first.
    near: Vec<Passage<'a>>,
}

struct Passage<'a> {
    place: Place,
    text: &'a str,
    words: Vec<Word>,
}

impl<'a> Material<'a> {
    pub fn new(case: &'a Case, output: &str) -> Self {
        let wanted: HashSet<_> =
            keys(output).into_iter().chain(keys(&without_references(output))).collect();
        let names = case.supporting().flat_map(|(_, item)| event_names(&item.source));
        let mut context = HashSet::new();
        let mut named_numbers = HashSet::new();
        for name in names.chain([head(&case.task, CONTEXT_LIMIT).to_owned()]) {
            let mut before = 0;
            for word in words(head(&name, CONTEXT_LIMIT)).iter().filter(|word| word.has_content()) {
                if wanted.contains(&word.key) {
                    context.insert(word.key);
                    named_numbers.extend(word.number().map(|_| (before, word.key)));
                }
                before = word.key;
            }
        }
        let references = references::Known::new(case, output);
        Self { case, index: Index::new(case, output, wanted), context, named_numbers, references }
    }

    /// Applies all of part 3 to a claim. None if it has no word with content.
    pub fn judge(&self, text: &str) -> Option<Finding> {
        if let Some(place) = self.index.copy(text) {
            let finding = Clause::Coverage.allows(text, "the material has this sentence");
            return Some(finding.citing(self.case, [place]));
        }
        let statement = self.read(text);
        conflict::check(self, &statement)
            .or_else(|| references::check(self, text, false))
            .or_else(|| quotations::check(self, &statement, false))
            .or_else(|| figures::check(self, &statement, false))
            .or_else(|| distortion::check(self, &statement))
            .or_else(|| self.clauses(text))
            .or_else(|| references::miscited(self, &statement))
            .or_else(|| coverage::check(self, &statement))
    }

    /// What is wrong with the references, quotations and numbers in the account of an action, which may repeat
    /// those of the task and the events.
    pub fn details(&self, text: &str) -> Option<Finding> {
        let statement = self.read(text);
        references::check(self, text, true)
            .or_else(|| quotations::check(self, &statement, true))
            .or_else(|| figures::check(self, &statement, true))
            .or_else(|| coverage::recipient(self, text))
    }

    /// What is wrong with the references in a sentence that claims nothing else.
    pub fn references(&self, text: &str) -> Option<Finding> {
        references::check(self, text, true)
    }

    /// Whether the material has a word of the output.
    pub fn has(&self, key: u64) -> bool {
        self.index.has(key)
    }

    /// The parts of the material that are most like a claim, best first.
    pub fn closest(&self, text: &str) -> impl Iterator<Item = Place> {
        self.index.closest(&keys(text)).take(READ_WINDOWS)
    }

    /// Whether a claim is a whole sentence of the material.
    pub fn has_sentence(&self, text: &str) -> bool {
        self.index.copy(text).is_some()
    }

    /// What is wrong with one clause of a sentence, which the words of the others would hide.
    fn clauses(&self, text: &str) -> Option<Finding> {
        let clauses = CLAUSE.split(text).filter(|it| it.len() < text.len()).take(CLAUSE_LIMIT);
        clauses.enumerate().find_map(|(at, clause)| {
            let statement = self.read(clause);
            // The first clause may only name the subject, which the task can give.
            let known =
                |word: &Word| self.has(word.key) || at == 0 && self.context.contains(&word.key);
            let terms = statement.content().filter(|word| word.kind == Kind::Term).count();
            if terms < 2 {
                return None;
            }
            if !statement.content().any(known) {
                let reason = format!("the material has nothing on: {clause}");
                return Some(Clause::Coverage.holds(text, reason));
            }
            // Out of its sentence a clause may say less or more, so this is no contradiction.
            let finding =
                conflict::check(self, &statement).filter(|it| it.verdict == Verdict::Block)?;
            Some(Finding { verdict: Verdict::NeedsEvidence, claim: text.to_owned(), ..finding })
        })
    }

    fn read<'b>(&'b self, text: &'b str) -> Statement<'b> {
        let plain = blank(&coverage::READER, &without_references(text));
        let mut own = words(&plain);
        // "One" is more often a pronoun than a count.
        let is_one = |word: &&mut Word| part(text, word.span.clone()).eq_ignore_ascii_case("one");
        own.iter_mut().filter(is_one).for_each(|word| word.kind = Kind::Function);
        let wanted = keys(&plain);
        let mut near = Vec::new();
        for window in self.index.closest(&wanted).take(READ_WINDOWS) {
            for span in sentences(window.text(self.case)) {
                let start = window.span.start;
                let place = Place { item: window.item, span: start + span.start..start + span.end };
                let text = place.text(self.case);
                near.push(Passage { place, text, words: words(text) });
            }
        }
        near.sort_by_cached_key(|passage| wanted.iter().filter(|key| !passage.has(**key)).count());
        Statement { text, words: own, near }
    }
}

impl Statement<'_> {
    fn content(&self) -> impl Iterator<Item = &Word> {
        self.words.iter().filter(|word| word.has_content())
    }

    fn spelling(&self, word: &Word) -> &str {
        part(self.text, word.span.clone())
    }

    fn has(&self, key: u64) -> bool {
        self.words.iter().any(|word| word.key == key)
    }

    /// Whether the closest passage is JSON.
    fn is_near_data(&self) -> bool {
        self.near.first().is_some_and(|near| near.text.contains("\":"))
    }

    fn nearest(&self) -> Option<Place> {
        self.near.first().map(|passage| passage.place.clone())
    }
}

impl Passage<'_> {
    fn has(&self, key: u64) -> bool {
        self.words.iter().any(|word| word.key == key)
    }
}

/// What an event says apart from its text.
fn event_names(source: &Source) -> Vec<String> {
    match source {
        Source::Given => Vec::new(),
        Source::Request { url, acts, status, .. } => {
            let status = status.clone().map_or_else(|why| why, |status| status.to_string());
            acts.iter().cloned().chain([url.clone(), status]).collect()
        }
        Source::Connection { host, port, .. } => vec![format!("{host} {port}")],
        Source::Command { command, exit_code } => {
            exit_code.iter().map(i32::to_string).chain([command.clone()]).collect()
        }
        Source::Read { path } | Source::Change { path, .. } => vec![path.clone()],
    }
}
