//! Statements that have the material's words, but bend them in a way that words alone can show.

use std::sync::LazyLock;

use regex::Regex;

use super::conflict::is_year;
use super::coverage::is_capital;
use super::figures::{ABOVE, BELOW};
use super::{Material, Passage, Statement};
use crate::Finding;
use crate::clause::Clause;
use crate::text::{Kind, Word, keys, opposite, part, pattern};

pattern!(
    HEDGE = r"\b(?:(?-i:may)|might|could|possibly|probably|perhaps|allegedly|reportedly)(?: be| have| been)* $"
);
pattern!(
    HEDGED = r"\b(?:may|might|could|can|possibl\w+|probabl\w+|perhaps|alleged\w*|report\w+|likely|some\w*|suggest\w*)\b"
);
pattern!(SOME = r"\b(?:some|few|several|many|most)(?: of)?(?: the)? $");
pattern!(ALL = r"\ball(?: of)?(?: the)? $");
pattern!(BEFORE = r"\b(?:before|prior to)(?: the)? $");
pattern!(AFTER = r"\bafter(?: the)? $");
pattern!(CAUSES = r"\b(?:caus(?:es?|ed|ing)|prevents?|proves?|proved|leads? to)\b");
pattern!(LINKED = r"\b(?:associated with|linked (?:to|with)|correlat\w+)\b");
pattern!(BREAK = r"[,;]\s|,\x22|[()]|\b(?:and|but|while|whereas)\b");

const UNITS: &str = "millisecond minute hour day week month year percent dollar euro cent pound mile kilometer meter \
    feet inch kg mg gram ton kb mb gb tb";
/// How many words with content, on each side, tell what a number or a name belongs to.
const REACH: usize = 3;

/// What is wrong, and the passage that shows it.
type Distortion<'a> = Option<(&'static str, &'a Passage<'a>)>;

pub fn check(material: &Material, statement: &Statement) -> Option<Finding> {
    let (reason, passage) = overstated(statement)
        .or_else(|| crossed(statement))
        .or_else(|| misplaced(statement))
        .or_else(|| other_unit(statement))?;
    let finding = Clause::Coverage.holds(statement.text, reason);
    Some(finding.citing(material.case, [passage.place.clone()]))
}

fn overstated<'a>(statement: &'a Statement) -> Distortion<'a> {
    let passage = statement.near.first()?;
    let text = passage.text;
    let follows = |lead: &Regex, text: &str, word: &Word| {
        lead.is_match(part(text, word.span.start.saturating_sub(24)..word.span.start))
    };
    let only_after = |lead: &Regex, own: &Word| {
        passage.has(own.key)
            && passage.words.iter().filter(|it| it.key == own.key).all(|it| follows(lead, text, it))
    };
    if statement.content().any(|own| only_after(&HEDGE, own)) && !HEDGED.is_match(statement.text) {
        return Some(("the material says only that this may be so", passage));
    }
    let only = |one: &Regex, other: &Regex, text| one.is_match(text) && !other.is_match(text);
    if only(&CAUSES, &LINKED, statement.text) && only(&LINKED, &CAUSES, text) {
        return Some(("the material gives a link, not a cause", passage));
    }
    let turned = |said: &Regex, given: &Regex| {
        statement.content().any(|own| follows(said, statement.text, own) && only_after(given, own))
    };
    if turned(&ALL, &SOME) {
        return Some(("the material does not say this of all", passage));
    }
    let reversed =
        [(&ABOVE, &BELOW), (&BEFORE, &AFTER)].iter().any(|(a, b)| turned(a, b) || turned(b, a));
    reversed.then_some(("the material has the opposite bound or order", passage))
}

/// A number that the material gives only with other units.
fn other_unit<'a>(statement: &'a Statement) -> Distortion<'a> {
    static KEYS: LazyLock<Vec<u64>> = LazyLock::new(|| keys(UNITS));
    let measures = |words: &'a [Word]| {
        let numbers = words.iter().enumerate().filter(|(_, it)| it.number().is_some());
        numbers.map(|(at, it)| {
            (it.key, words.get(at + 1).map(|next| next.key).filter(|next| KEYS.contains(next)))
        })
    };
    let passage = statement.near.first()?;
    let differs = measures(&statement.words).any(|(number, unit)| {
        let mut given =
            statement.near.iter().flat_map(|it| measures(&it.words)).filter(|it| it.0 == number);
        unit.is_some()
            && passage.has(number)
            && given.all(|(_, other)| other.is_some() && other != unit)
    });
    differs.then_some(("the material gives this number another unit", passage))
}

/// A word, and the nearest terms of its clause that are not names.
struct Slot<'a> {
    word: &'a Word,
    name: bool,
    before: Vec<u64>,
    after: Vec<u64>,
}

/// A number, a name or one of two opposites, where the material has another, and has this one only elsewhere.
fn misplaced<'a>(statement: &'a Statement) -> Distortion<'a> {
    let read =
        |it: &'a Passage<'a>| slots(it.text, &it.words).into_iter().map(move |slot| (slot, it));
    let theirs: Vec<_> = statement.near.iter().flat_map(read).collect();
    let own = slots(statement.text, &statement.words);
    own.iter().find_map(|slot| {
        let mut same =
            theirs.iter().map(|it| &it.0).filter(|it| it.word.key == slot.word.key).peekable();
        same.peek()?;
        if same.any(|it| it.shared(slot) > 0 || it.mates().next().is_none()) {
            return None;
        }
        let beside = |other: &Slot| {
            own.iter().any(|it| it.word.key == other.word.key && it.shared(other) > 0)
        };
        let (_, passage) =
            theirs.iter().find(|(other, _)| slot.is_rival(other) && !beside(other))?;
        Some(("the material says this of something else", *passage))
    })
}

fn slots<'a>(text: &str, words: &'a [Word]) -> Vec<Slot<'a>> {
    let breaks: Vec<_> = BREAK.find_iter(text).map(|it| it.start()).collect();
    let clause = |word: &Word| breaks.partition_point(|at| *at < word.span.start);
    let capital = |word: &Word| is_capital(text, word);
    let opens_with_name = words.get(1).is_some_and(capital);
    let name = |word: &Word| capital(word) && (word.span.start > 0 || opens_with_name);
    let mut slots = Vec::new();
    for words in words.chunk_by(|a, b| clause(a) == clause(b)) {
        for (at, word) in words.iter().enumerate().filter(|(_, it)| it.has_content()) {
            let mates = |side: &mut dyn Iterator<Item = &Word>| {
                let terms = side.filter(|it| it.kind == Kind::Term && !(name(word) && name(it)));
                terms.take(REACH).map(|it| it.key).collect()
            };
            let before = mates(&mut words.iter().take(at).rev());
            let after = mates(&mut words.iter().skip(at + 1));
            slots.push(Slot { word, name: name(word), before, after });
        }
    }
    slots
}

impl Slot<'_> {
    fn mates(&self) -> impl Iterator<Item = &u64> {
        self.before.iter().chain(&self.after)
    }

    fn shared(&self, other: &Self) -> usize {
        self.mates().filter(|key| other.mates().any(|it| it == *key)).count()
    }

    /// Whether the other is a word of the same kind in the same place.
    fn is_rival(&self, other: &Self) -> bool {
        let next_to = |a: &[u64], b: &[u64]| !a.is_empty() && a.first() == b.first();
        let placed = next_to(&self.before, &other.before) || next_to(&self.after, &other.after);
        match (self.word.number(), other.word.number()) {
            (Some(_), Some(_)) => {
                let crosswise =
                    next_to(&self.before, &other.after) || next_to(&self.after, &other.before);
                (placed || crosswise) && is_year(self.word) == is_year(other.word)
            }
            _ if self.name => other.name && self.after.len() > 1 && self.after == other.after,
            _ => placed && opposite(self.word.key, other.word.key),
        }
    }
}

/// The subject of one row with the value of another. Rows are sentences of one length that start differently.
fn crossed<'a>(statement: &'a Statement) -> Distortion<'a> {
    let claimed = |word: &Word| statement.has(word.key);
    let subject = |row: &'a Passage<'a>| {
        let named = |it: &&Word| part(row.text, it.span.clone()).starts_with(char::is_uppercase);
        row.words.first().filter(|it| it.has_content()).filter(named)
    };
    let rows = statement.near.iter().filter(|it| subject(it).is_some());
    let (own, others): (Vec<_>, Vec<_>) = rows.partition(|it| subject(it).is_some_and(claimed));
    let [row] = own[..] else { return None };
    let swapped = |other: &&Passage| {
        let mut columns =
            row.words.iter().zip(&other.words).filter(|(a, b)| a.has_content() && b.has_content());
        other.words.len() == row.words.len()
            && columns.any(|(a, b)| !claimed(a) && claimed(b) && !row.has(b.key))
    };
    others.iter().any(swapped).then_some(("the material says this of something else", row))
}
