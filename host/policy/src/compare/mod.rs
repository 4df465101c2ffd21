//! Proves whether one policy allows anything that another does not.
//!
//! "No wider" rests on automata that cover every request and path. Each witness is put to the real
//! decision function before it is given. Where neither succeeds, the rule is named as undecided.

mod automaton;
mod budget;
mod files;
mod paths;
mod requests;
mod routes;
mod rule_set;
mod solve;
mod warnings;
mod witness;

use std::collections::{BTreeMap, HashSet};

use casemate_policy::{Credential, Policy, Source};

use self::budget::{CREDENTIAL_LIMIT, Limit};
use self::solve::{Solver, TermId};
pub use self::warnings::{Warning, warnings};
pub use self::witness::{Comparison, Widening, Witness};
use crate::allowance::flag_beyond;
use crate::credential::{has_same_source, place_beyond};
use crate::{Locate, limits};

struct Prover<'a> {
    old: &'a Policy,
    new: &'a Policy,
    locate: Locate<'a>,
    solver: Solver<'a>,
    /// For each of the new policy's credentials, the old one's names for the same secret.
    same_secret: BTreeMap<&'a String, Vec<&'a String>>,
    /// The terms that have a witness, at whichever endpoint, each with the old policy's term that
    /// stood in the way.
    shown: HashSet<(TermId, Option<TermId>)>,
    result: Comparison,
}

/// What `new` allows and `old` does not. A credential that is not bound counts by its name.
pub fn compare(old: &Policy, new: &Policy, locate: Locate) -> Comparison {
    let file = new.file.as_deref().unwrap_or("the flags");
    if old.credentials.len().max(new.credentials.len()) > CREDENTIAL_LIMIT {
        let undecided = vec![format!("{file}: {}", Limit::Credentials)];
        return Comparison { widenings: Vec::new(), undecided };
    }
    let alike = |(name, own): (_, &Credential)| {
        let is_same = |(theirs, other): &(&String, &Credential)| match own.from {
            Some(_) => has_same_source((new, own), (old, other), locate),
            None => *theirs == name,
        };
        let same = old.credentials.iter().filter(is_same);
        let (covering, narrower): (Vec<_>, Vec<_>) =
            same.partition(|(_, other)| place_beyond(own, other).is_none());
        // Where none goes in all of its headers, that is a widening of its own.
        let same = if covering.is_empty() { narrower } else { covering };
        (name, same.into_iter().map(|(name, _)| name).collect())
    };
    let same_secret = new.credentials.iter().map(alike).collect();
    let solver = Solver::new();
    let shown = Default::default();
    let result = Default::default();
    let mut prover = Prover { old, new, locate, solver, same_secret, shown, result };
    if let Err(limit) = prover.endpoints() {
        prover.note(file, Err(limit));
    }
    prover.files();
    for ((key, value), (_, bound)) in limits(new).into_iter().zip(limits(old)) {
        if let Some(bound) = bound.filter(|bound| value.is_none_or(|value| value > *bound)) {
            let witness = Witness::Limit { key: key.into(), value };
            prover.add(file, witness, format!("it is at most {bound}"));
        }
    }
    if let Some(flag) = flag_beyond(&new.allowance, &old.allowance) {
        prover.add(file, Witness::Flag { flag }, "[ceiling] does not allow that");
    }
    for (name, own) in &new.credentials {
        let earlier = prover.same_secret[name].first().filter(|_| new.uses(name));
        if let Some(place) = earlier.and_then(|other| place_beyond(own, &old.credentials[*other])) {
            let witness = Witness::Header { credential: name.clone(), place: place.into() };
            prover.add(&own.source, witness, "that secret does not go there");
        }
        if let (Some(Source::Command(words)), []) = (&own.from, &prover.same_secret[name][..]) {
            let witness = Witness::Command { words: words.clone() };
            prover.add(&own.source, witness, "no credential runs that, in that directory");
        }
    }
    let mut result = prover.result;
    let mut seen = HashSet::new();
    result.widenings.retain(|own| seen.insert(own.to_string()));
    result.undecided.retain(|own| seen.insert(own.clone()));
    result
}

impl Prover<'_> {
    fn endpoints(&mut self) -> Result<(), Limit> {
        let all = rule_set::endpoints(&[self.new, self.old], &self.solver.budget)?;
        all.iter().try_for_each(|(host, port)| self.endpoint(host, *port))
    }

    fn add(&mut self, rule: &str, witness: Witness, before: impl ToString) {
        self.result.widenings.push(Widening::new(rule, witness, before));
    }

    /// Returns whether there is a witness.
    fn note(&mut self, rule: &str, found: Result<Option<Widening>, Limit>) -> bool {
        let is_found = matches!(found, Ok(Some(_)));
        match found {
            Ok(found) => self.result.widenings.extend(found),
            Err(limit) => self.result.undecided.push(format!("{rule}: {limit}")),
        }
        is_found
    }
}
