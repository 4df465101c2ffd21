//! The root fields of a GraphQL document. All of its operations count, whichever is to be run.

use std::collections::{HashMap, HashSet};

use apollo_parser::Parser;
use apollo_parser::cst::{Definition, Name, Selection, SelectionSet};

use super::{OPERATIONS, name};

/// They bound the parser's stack, and the time that fragments take to follow.
const DEPTH_LIMIT: usize = 64;
const TOKEN_LIMIT: usize = 100_000;
const INVALID: &str = "its query is not valid GraphQL, or is too large";

pub(super) fn read(text: &str) -> Result<Vec<String>, &'static str> {
    let tree = Parser::new(text).recursion_limit(DEPTH_LIMIT).token_limit(TOKEN_LIMIT).parse();
    if tree.errors().next().is_some() {
        return Err(INVALID);
    }
    let mut open = Vec::new();
    let mut fragments = HashMap::new();
    for definition in tree.document().definitions() {
        match definition {
            Definition::OperationDefinition(own) => {
                let [query, mutation, subscription] = OPERATIONS;
                let operation = match own.operation_type() {
                    Some(kind) if kind.mutation_token().is_some() => mutation,
                    Some(kind) if kind.subscription_token().is_some() => subscription,
                    _ => query,
                };
                open.push((operation, own.selection_set()));
            }
            Definition::FragmentDefinition(own) => {
                let name = word(own.fragment_name().and_then(|name| name.name()))?;
                fragments.insert(name, own.selection_set()).map_or(Ok(()), |_| Err(INVALID))?;
            }
            _ => return Err(INVALID),
        }
    }
    let mut acts = Vec::new();
    let mut followed = HashSet::new();
    while let Some((operation, set)) = open.pop() {
        for selection in set.as_ref().map(SelectionSet::selections).ok_or(INVALID)? {
            match selection {
                Selection::Field(own) => acts.push(format!("{operation} {}", word(own.name())?)),
                Selection::InlineFragment(own) => open.push((operation, own.selection_set())),
                Selection::FragmentSpread(own) => {
                    let name = word(own.fragment_name().and_then(|name| name.name()))?;
                    let set = fragments.get(&name).ok_or(INVALID)?;
                    open.extend(
                        followed.insert((operation, name)).then(|| (operation, set.clone())),
                    );
                }
            }
        }
    }
    Ok(acts)
}

fn word(given: Option<Name>) -> Result<String, &'static str> {
    name(&given.ok_or(INVALID)?.text()).map(String::from)
}
