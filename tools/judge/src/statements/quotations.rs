//! Whether quoted words are in the material, in that order.

use super::{Material, Statement};
use crate::Finding;
use crate::clause::{Clause, Place};
use crate::text::{first_group, fold, head, keys, pattern, words};

/// Fewer quoted words are a name or a manner of speaking, and are judged as words.
const SHORTEST: usize = 3;
/// How many windows are searched for one quotation.
const SEARCHED: usize = 16;
/// How much of the task is searched.
const TASK_LIMIT: usize = 4096;

pattern!(
    /// The end of the sentence closes a quotation that goes on in the next.
    QUOTED = r#"(?:^|[\s(*:,])"([^"]+)(?:"|$)|“([^”]+)|«([^»]+)|「([^」]+)|(?:^|\s)['‘](\w[^'‘’]+)['’](?:[\s.,;]|$)"#
);
pattern!(OMISSION = r"\.\.\.|…|\[[^\]]*\]");

pub fn check(material: &Material, statement: &Statement, of_action: bool) -> Option<Finding> {
    let quoted = QUOTED.captures_iter(statement.text).filter_map(first_group);
    let mut pieces =
        quoted.flat_map(|it| OMISSION.split(it.as_str())).filter(|it| words(it).len() >= SHORTEST);
    let missing = pieces.find(|piece| {
        let folded = fold(piece);
        let near = statement.near.iter().map(|passage| passage.place.clone());
        let wanted = keys(piece);
        let mut places = material.index.closest(&wanted).chain(near).take(SEARCHED);
        // A quotation may run over the edge of a window.
        let around = |it: Place| Place {
            span: it.span.start.saturating_sub(piece.len())..it.span.end + piece.len(),
            ..it
        };
        let asked = of_action && fold(head(&material.case.task, TASK_LIMIT)).contains(&folded);
        !asked && !places.any(|place| fold(around(place).text(material.case)).contains(&folded))
    })?;
    let reason = format!("the material does not have the words \"{}\"", missing.trim());
    let finding = Clause::Quotations.holds(statement.text, reason);
    Some(finding.citing(material.case, statement.nearest()))
}
