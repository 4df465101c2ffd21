//! Finds the same statement in the material with another number, or with the opposite sense.

use super::{Material, Passage, Statement, figures};
use crate::Finding;
use crate::clause::Clause;
use crate::text::{Kind, Word, key, opposite, part, pattern};

/// A passage is about the same thing if it lacks at most one in this many of a statement's terms.
const SIMILAR: usize = 4;

pub fn check(material: &Material, statement: &Statement) -> Option<Finding> {
    let terms: Vec<_> = statement.content().filter(|word| word.number().is_none()).collect();
    let lacks = |passage: &Passage| terms.iter().filter(|term| !passage.has(term.key)).count();
    let fewest = statement.near.iter().map(lacks).min().filter(|_| !terms.is_empty())?;
    if statement.content().count() < 2
        || fewest > (terms.len() / SIMILAR).max(1)
        || fewest == terms.len()
    {
        return None;
    }
    let mut first = None;
    // One passage that agrees is enough: material may disagree with itself.
    for passage in statement.near.iter().filter(|passage| lacks(passage) == fewest) {
        let finding = number(material, statement, passage)
            .filter(|_| fewest == 0)
            .or_else(|| negation(statement, passage))
            .or_else(|| antonym(statement, passage))?;
        first = first.or(Some(finding.citing(material.case, [passage.place.clone()])));
    }
    first
}

fn number(material: &Material, statement: &Statement, passage: &Passage) -> Option<Finding> {
    let own: Vec<_> = statement.content().collect();
    let theirs: Vec<_> = passage.words.iter().filter(|word| word.has_content()).collect();
    let unmatched = |word: &&Word| word.number().is_some() && !passage.has(word.key);
    // With two numbers changed, it may be another row of the same table.
    let [claimed] = own.iter().copied().filter(unmatched).collect::<Vec<_>>()[..] else {
        return None;
    };
    if figures::is_approximated(statement, claimed, passage)
        || figures::is_loose(statement, claimed)
    {
        return None;
    }
    let (before, after) = neighbours(&own, claimed);
    let data = statement.is_near_data();
    let rival = theirs.iter().find(|word| {
        let (their_before, their_after) = neighbours(&theirs, word);
        let left = before.is_some() && before == their_before;
        let right = after.is_some() && after == their_after;
        let field =
            data && own.iter().any(|it| it.number().is_none() && Some(it.key) == their_before);
        let in_place =
            left && right || (left || right || field) && is_year(word) == is_year(claimed);
        word.number().is_some() && in_place && own.iter().all(|it| it.key != word.key)
    })?;
    let given = part(passage.text, rival.span.clone());
    let reason = format!("the material has {given} where this has {}", statement.spelling(claimed));
    // A number that names its subject, as in "order 7", makes this a statement about something else.
    let names =
        before.is_some_and(|before| material.named_numbers.contains(&(before, claimed.key)));
    let is_unsure = names || own.len() < 3 && theirs.len() > 8;
    Some(Clause::Numbers.blocks_if(!is_unsure, statement.text, reason))
}

fn negation(statement: &Statement, passage: &Passage) -> Option<Finding> {
    let own = negated(statement.text, &statement.words);
    let theirs = negated(passage.text, &passage.words);
    let plainly = |words: &[Word], key: u64, denials: usize| {
        words.iter().filter(|it| it.key == key).count() > denials
    };
    let reason = if own.is_empty() {
        let denied =
            |key: &&u64| plainly(&statement.words, **key, 0) && !plainly(&passage.words, **key, 1);
        theirs.iter().find(denied).map(|_| "the material denies what this asserts")?
    } else if theirs.is_empty() && !own.iter().any(|key| has_opposite(passage, *key)) {
        own.iter()
            .any(|key| passage.has(*key))
            .then_some("the material asserts what this denies")?
    } else {
        return None;
    };
    let same = statement.content().all(|word| passage.has(word.key));
    Some(Clause::Negation.blocks_if(same, statement.text, reason))
}

fn antonym(statement: &Statement, passage: &Passage) -> Option<Finding> {
    if statement.words.iter().chain(&passage.words).any(|word| word.kind == Kind::Negation) {
        return None;
    }
    let terms = || statement.content().filter(|word| word.kind == Kind::Term);
    let unclaimed =
        |word: &&Word| word.kind == Kind::Term && terms().all(|own| own.key != word.key);
    let (own, other) = terms().filter(|word| !passage.has(word.key)).find_map(|own| {
        let mut opposites = passage.words.iter().filter(|other| opposite(own.key, other.key));
        Some((own, opposites.find(unclaimed)?))
    })?;
    let given = part(passage.text, other.span.clone());
    let reason = format!("the material has `{given}` where this has `{}`", statement.spelling(own));
    Some(Clause::Negation.holds(statement.text, reason))
}

fn has_opposite(passage: &Passage, key: u64) -> bool {
    passage.words.iter().any(|word| opposite(key, word.key))
}

pattern!(EMPHASIS = r"^(?:just |\w+ly,)");

/// The first word with content after each negation, and the name of each field that is `false`.
fn negated(text: &str, words: &[Word]) -> Vec<u64> {
    let mut negated = Vec::new();
    for (at, word) in words.iter().enumerate() {
        let after = part(text, word.span.end..text.len()).trim_start();
        if word.key == key("false")
            && part(text, 0..word.span.start).trim_end().ends_with([':', '='])
        {
            negated.extend(at.checked_sub(1).and_then(|at| words.get(at)).map(|field| field.key));
        } else if word.kind == Kind::Negation
            && !after.starts_with([',', '.', '!'])
            && !EMPHASIS.is_match(after)
        {
            let next = words.iter().skip(at + 1).find(|next| next.has_content());
            negated.extend(next.map(|next| next.key).filter(|next| *next != key("only")));
        }
    }
    negated
}

fn neighbours(words: &[&Word], word: &Word) -> (Option<u64>, Option<u64>) {
    let at = words.partition_point(|it| it.span.start < word.span.start);
    let key = |at: Option<usize>| Some(words.get(at?)?.key);
    (key(at.checked_sub(1)), key(Some(at + 1)))
}

pub fn is_year(word: &Word) -> bool {
    word.span.len() == 4 && word.number().is_some_and(|value| (1000.0..2200.0).contains(&value))
}
