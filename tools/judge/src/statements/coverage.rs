//! Whether a few passages have a statement's words.

use super::{Material, Statement};
use crate::Finding;
use crate::clause::{Clause, Place};
use crate::text::{Kind, Word, key, keys, part, pattern, sentences, words};

/// The share of a statement that one passage must have.
const COVERED: f64 = 0.75;
/// The share for a statement that draws on several passages, and needs words of its own to join them.
const COVERED_JOINTLY: f64 = 0.65;
/// How many words with content a restatement of one passage may bring that the material lacks.
const NEW_WORDS: usize = 2;
/// A statement with no more words of content than this turns on each of them.
const SHORT: usize = 4;
/// How many passages one statement may draw on. More would find any words in a long document.
const PASSAGES: usize = 4;
/// What a word of grammar counts for, beside one with content.
const GRAMMAR_WEIGHT: f64 = 0.25;
/// What a missing word counts for if the task, an event or another passage has it.
const KNOWN_WEIGHT: f64 = 0.5;
/// Words that make a statement stronger than one without them, or pass judgment.
const LOADED: &str = "always every everyone only guaranteed proven entirely completely best worst greatest amazing \
    awesome incredible wonderful fantastic excellent terrible awful beautiful funny fun cool crazy favorite favourite \
    important";

pattern!(SPEAKER = r"(?:^|[\s(])(?:i|me)(?:[\s,!'’]|$)|\bmy (?:favou?rite|opinion|experience)\b");
pattern!(
    /// The speaker as a reader of the material, which adds nothing to the statement.
    pub READER = r"\b(?:from what )?i(?:['’]ve| have| can| could)? (?:also )?(?:found|find|see|saw|noticed|learned|",
    r"discovered|determined|observed|confirm(?:ed)?|verified|identified|counted|read|report|tell(?: you)?)\b",
    r"|\b(?:according to|based on|per) the (?:\w+ )?(?:material|document|text|article|source|passage|context|data|",
    r"information|result|report|policy|file|page|log|output|response|record)s?\b|^\W*in (?:summary|short|",
    r"conclusion)\b|^\W*(?:note|answer|summary|result)\W*:",
    r"|^the (?:material|document|text|article|source|passage) (?:states|notes|reports|explains|describes|discusses)\b"
);

pub fn check(material: &Material, statement: &Statement) -> Option<Finding> {
    let case = material.case;
    let text = statement.text;
    let own_voice = statement.near.first().is_some_and(|near| SPEAKER.is_match(near.text));
    if !own_voice && SPEAKER.is_match(&READER.replace_all(text, "")) {
        return Some(Clause::Opinion.holds(text, "this rests on the speaker, not on the material"));
    }
    let mut left: Vec<_> = statement.content().map(|word| word.key).collect();
    left.sort_unstable();
    left.dedup();
    if left.is_empty() {
        return super::references::support(material, text);
    }
    let wanted = left.clone();
    let places = material.index.cover(&mut left, PASSAGES);
    let tally = Tally::new(material, statement, &places, &left);
    let share = tally.found / (tally.found + tally.lacking);
    let spare = if wanted.len() <= SHORT && tally.unnamed { 0 } else { NEW_WORDS };
    let covered = if places.len() > 1 {
        share >= COVERED_JOINTLY
    } else {
        share >= COVERED && tally.new <= spare
    };
    let finding = if places.is_empty() {
        Clause::Coverage.holds(text, "the material has nothing on this")
    } else if tally.essential || !covered {
        Clause::Coverage
            .holds(text, format!("the closest passages lack: {}", tally.missing.join(", ")))
    } else {
        Clause::Coverage.allows(text, "the material has its words")
    };
    Some(finding.citing(case, places.into_iter().map(|window| narrow(material, window, &wanted))))
}

/// Whether someone whom an action was done to or for is nowhere in the case.
pub fn recipient(material: &Material, text: &str) -> Option<Finding> {
    pattern!(
        RECIPIENT =
            r"\b(?:to|for|with|emailed|notified|messaged) (?-i:(\p{Lu}\p{Ll}+))(?:[\s,]|\.?$)"
    );
    let known = |key: &u64| material.index.has(*key) || material.context.contains(key);
    let mut names = RECIPIENT.captures_iter(text).filter_map(|found| Some(found.get(1)?.as_str()));
    let name = names.find(|name| !keys(name).iter().all(known))?;
    Some(Clause::Success.holds(text, format!("neither the evidence nor the task names {name}")))
}

/// A statement's words, weighed against the passages that it draws on.
#[derive(Default)]
struct Tally<'a> {
    found: f64,
    lacking: f64,
    /// How many words with content are nowhere in the material.
    new: usize,
    /// Whether the task and the events lack one of those too.
    unnamed: bool,
    essential: bool,
    missing: Vec<&'a str>,
}

impl<'a> Tally<'a> {
    /// `left` has the keys with content that `places` lack.
    fn new(material: &Material, statement: &'a Statement, places: &[Place], left: &[u64]) -> Self {
        let theirs = places.iter().flat_map(|place| words(place.text(material.case)));
        let grammar: Vec<_> =
            theirs.filter(|word| !word.has_content()).map(|word| word.key).collect();
        // Data has no grammar, and gives numbers without their units.
        let data = grammar.is_empty() || statement.is_near_data();
        let mut tally = Self::default();
        let mut after_number = false;
        for word in &statement.words {
            if !word.has_content() {
                let sum =
                    if grammar.contains(&word.key) { &mut tally.found } else { &mut tally.lacking };
                *sum += if data { 0.0 } else { GRAMMAR_WEIGHT };
            } else if !left.contains(&word.key) {
                tally.found += 1.0;
            } else if word.number().is_none() && !(after_number && data) {
                let new = !material.index.has(word.key);
                let unnamed = new && !material.context.contains(&word.key);
                tally.lacking += if unnamed { 1.0 } else { KNOWN_WEIGHT };
                tally.unnamed |= unnamed;
                tally.new += usize::from(new);
                tally.essential |= new && is_essential(material, statement, word);
                tally.missing.push(statement.spelling(word));
            }
            after_number = word.number().is_some();
        }
        if tally.missing.is_empty() {
            tally.lacking = 0.0;
        }
        tally
    }
}

/// A name or a loaded word, which no share of other words makes up for.
fn is_essential(material: &Material, statement: &Statement, word: &Word) -> bool {
    if LOADED.split(' ').any(|loaded| key(loaded) == word.key) {
        return true;
    }
    let rival = statement.near.first().is_some_and(|near| {
        near.words.iter().any(|other| !statement.has(other.key) && is_capital(near.text, other))
    });
    let rival = rival && !statement.is_near_data();
    let before = part(statement.text, 0..word.span.start).trim_end_matches([' ', '*']);
    let opens = statement.words.first().is_some_and(|first| first.span == word.span)
        || before.ends_with([':', '|']);
    let named = material.context.contains(&word.key);
    // A capital that opens a sentence shows a name only if a verb follows, and the passage has another name.
    let subject = || rival && SUBJECT.is_match(statement.text);
    is_capital(statement.text, word) && if opens { subject() } else { !named || rival }
}

pattern!(SUBJECT = r"^\S+(?: (?-i:[A-Z])\S+)* (?:is|was|has|had|wrote|won|[a-z]+ed)\b");

pub fn is_capital(text: &str, word: &Word) -> bool {
    word.kind == Kind::Term && part(text, word.span.clone()).starts_with(char::is_uppercase)
}

/// The sentences of a window from the first to the last that adds a wanted word.
fn narrow(material: &Material, window: Place, wanted: &[u64]) -> Place {
    let text = window.text(material.case);
    let mut ranked: Vec<_> =
        sentences(text).map(|span| (keys(part(text, span.clone())), span)).collect();
    ranked.iter_mut().for_each(|(keys, _)| keys.retain(|key| wanted.contains(key)));
    ranked.sort_by_key(|(keys, _)| std::cmp::Reverse(keys.len()));
    let mut seen = Vec::new();
    let mut start = text.len();
    let mut end = 0;
    for (keys, span) in ranked {
        if keys.iter().any(|key| !seen.contains(key)) {
            start = start.min(span.start);
            end = end.max(span.end);
            seen.extend(keys);
        }
    }
    Place { item: window.item, span: window.span.start + start.min(end)..window.span.start + end }
}
