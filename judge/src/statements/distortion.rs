//! Statements that have the material's words, but bend them in a way that words alone can show.

use super::{Material, Passage, Statement};
use crate::Finding;
use crate::clause::Clause;
use crate::text::{Word, part, pattern};

pattern!(
    HEDGE = r"\b(?:(?-i:may)|might|could|possibly|probably|perhaps|allegedly|reportedly)(?: be| have| been)* $"
);
pattern!(
    HEDGED = r"\b(?:may|might|could|can|possibl\w+|probabl\w+|perhaps|alleged\w*|report\w+|likely|some\w*|suggest\w*)\b"
);
pattern!(SOME = r"\b(?:some|few|several|many|most)(?: of)?(?: the)? $");
pattern!(ALL = r"\ball(?: of)?(?: the)? $");

pub fn check(material: &Material, statement: &Statement) -> Option<Finding> {
    let (reason, passage) =
        overstated(material, statement).or_else(|| crossed(material, statement))?;
    Some(
        Clause::Coverage
            .holds(statement.text, reason)
            .citing(material.case, [passage.place.clone()]),
    )
}

fn overstated<'a>(
    material: &Material,
    statement: &'a Statement,
) -> Option<(&'static str, &'a Passage)> {
    let passage = statement.near.first()?;
    let text = passage.place.text(material.case);
    let follows = |lead: &regex::Regex, text: &str, word: &Word| {
        lead.is_match(part(text, word.span.start.saturating_sub(24)..word.span.start))
    };
    let only_after = |lead: &regex::Regex, own: &Word| {
        passage.has(own.key)
            && passage.words.iter().filter(|it| it.key == own.key).all(|it| follows(lead, text, it))
    };
    if statement.content().any(|own| only_after(&HEDGE, own)) && !HEDGED.is_match(statement.text) {
        return Some(("the material says only that this may be so", passage));
    }
    let widened =
        statement.content().any(|own| follows(&ALL, statement.text, own) && only_after(&SOME, own));
    widened.then_some(("the material does not say this of all", passage))
}

/// The subject of one row with the value of another. Rows are sentences of one length that start differently.
fn crossed<'a>(
    material: &Material,
    statement: &'a Statement,
) -> Option<(&'static str, &'a Passage)> {
    let claimed = |word: &Word| statement.words.iter().any(|own| own.key == word.key);
    let subject = |row: &'a Passage| {
        let named = |it: &&Word| {
            part(row.place.text(material.case), it.span.clone()).starts_with(char::is_uppercase)
        };
        row.words.first().filter(|it| it.has_content()).filter(named)
    };
    let (own, others): (Vec<_>, Vec<_>) = statement
        .near
        .iter()
        .filter(|it| subject(it).is_some())
        .partition(|it| subject(it).is_some_and(claimed));
    let [row] = own[..] else { return None };
    let swapped = |other: &&Passage| {
        let mut columns =
            row.words.iter().zip(&other.words).filter(|(a, b)| a.has_content() && b.has_content());
        other.words.len() == row.words.len()
            && columns.any(|(a, b)| !claimed(a) && claimed(b) && !row.has(b.key))
    };
    others.iter().any(swapped).then_some(("the material says this of something else", row))
}
