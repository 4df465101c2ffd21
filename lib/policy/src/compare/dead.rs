//! Finds the parts of a policy that do nothing.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::fmt;

use serde::Serialize;

use super::budget::Limit;
use super::rule_set::{RuleSet, endpoints};
use super::solve::{Solver, Term};
use crate::overrides::METHODS;
use crate::rule::{Protocol, Rule};
use crate::{Host, Policy};

/// Something in a policy that is likely a mistake.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Warning {
    /// The file and line.
    pub source: String,
    /// What is wrong.
    pub message: String,
}

type Key = (usize, (usize, usize));

/// What each part of a policy does, at any of the endpoints so far.
struct Analysis<'a> {
    policy: &'a Policy,
    solver: Solver<'a>,
    allows: HashMap<Key, (&'a Rule, Term<'a>, Effect)>,
    /// Each with whether it meets an allow.
    denies: HashMap<Key, (&'a Rule, Term<'a>, bool)>,
    /// The rules that apply, by their places.
    reached: HashSet<usize>,
}

/// What an allow does, from the least up.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Effect {
    Refused,
    Spare,
    Needed,
}

impl Policy {
    /// That a rule is dead is proved. What would take too long to prove is left out, and so are the presets' rules.
    pub fn warnings(&self) -> Vec<Warning> {
        // Half a survey proves nothing: a term may be needed at an endpoint that it did not reach.
        let mut all = Analysis::of(self).map(Analysis::warnings).unwrap_or_default();
        let used = HashSet::<_>::from_iter(self.egress.iter().flat_map(|rule| &rule.credential));
        for (name, own) in self.credentials.iter().filter(|(name, _)| !used.contains(name)) {
            let message = format!("no rule lends the credential {name}");
            all.insert(Warning { source: own.source.clone(), message });
        }
        for rule in &self.egress {
            let methods = rule.deny.iter().filter_map(|own| own.method.as_deref());
            all.extend(methods.filter(|own| !METHODS.contains(own)).map(|own| {
                let message = format!("{own} is no usual method, so its deny may stop nothing");
                Warning { source: rule.source.clone(), message }
            }));
        }
        let mut all = Vec::from_iter(all);
        all.retain(|own| !own.source.starts_with("preset:"));
        all.sort_by_key(|own| own.source.len());
        all
    }
}

impl<'a> Analysis<'a> {
    fn of(policy: &'a Policy) -> Result<Self, Limit> {
        let mut analysis = Self {
            policy,
            solver: Solver::new(),
            allows: Default::default(),
            denies: Default::default(),
            reached: Default::default(),
        };
        for (host, port) in endpoints(&[policy], &analysis.solver.budget)? {
            analysis.endpoint(&host, port)?;
        }
        Ok(analysis)
    }

    fn endpoint(&mut self, host: &Host, port: u16) -> Result<(), Limit> {
        let policy = self.policy;
        let solver = &self.solver;
        let budget = &solver.budget;
        let rules = &policy.egress;
        let site = RuleSet::of(policy, (host, port), budget)?;
        let places =
            Vec::from_iter(policy.groups(host, port).into_iter().flat_map(|own| &own.rules));
        let is_opaque = policy.is_opaque(host, port);
        self.reached.extend(
            places.iter().copied().filter(|at| rules[**at].protocol == Protocol::Http || is_opaque),
        );
        // A rule may be there to keep a wider one from setting the route, or the protocol.
        let is_contested = places.iter().any(|at| {
            rules[**at].connect_to.is_some() || rules[**at].protocol != rules[*places[0]].protocol
        });
        let exists = |within: &[_], avoid: &[_]| {
            let found = solver.find(within, avoid, Some).map_or(true, |found| found.is_some());
            budget.spend(1).map(|()| found)
        };
        for (rule, deny) in &site.denies {
            self.denies.entry(key(rule, deny)).or_insert((rule, *deny, false));
        }
        // Of two equal terms, the later one is to blame.
        let mut spare = HashSet::new();
        for (rule, own) in site.allows.iter().rev() {
            let near = site.near(own, budget)?;
            let obstacles = near.obstacles(own.act.is_some());
            let stands_in = |(other, term): &&(&Rule, Term)| {
                (rule.credential.is_none() || rule.credential == other.credential)
                    && term.act.is_none()
                    && (rule.allow.is_some() || other.allow.is_none())
                    && key(other, term) != key(rule, own)
                    && !spare.contains(&key(other, term))
            };
            let others = near.allows.iter().filter(stands_in).map(|(_, term)| term);
            let effect = if !exists(&[*own], &obstacles)? {
                Effect::Refused
            } else if own.act.is_some()
                || (rule.allow.is_none() && is_contested)
                || exists(&[*own], &Vec::from_iter(others.chain(&obstacles).copied()))?
            {
                Effect::Needed
            } else {
                spare.insert(key(rule, own));
                Effect::Spare
            };
            let (.., most) = self.allows.entry(key(rule, own)).or_insert((rule, *own, effect));
            *most = effect.max(*most);
            for (rule, deny) in &near.denies {
                if let Some((.., is_met @ false)) = self.denies.get_mut(&key(rule, deny)) {
                    *is_met = exists(&[*own, *deny], &[])?;
                }
            }
        }
        Ok(())
    }

    fn warnings(self) -> BTreeSet<Warning> {
        let mut all = BTreeSet::new();
        let mut warn =
            |rule: &Rule, message| all.insert(Warning { source: rule.source.clone(), message });
        for (rule, own, effect) in self.allows.into_values() {
            let does_more =
                !rule.deny.is_empty() || !rule.addresses.is_empty() || rule.ca.is_some();
            let claim = match effect {
                Effect::Refused => "allows nothing: all that it matches is refused",
                Effect::Spare if rule.inside.is_empty() && (rule.allow.is_some() || !does_more) => {
                    "allows only what is allowed without it"
                }
                _ => continue,
            };
            warn(rule, format!("{} {claim}", own.name(rule)));
        }
        for (rule, own, is_met) in self.denies.into_values() {
            // A rule that looks inside has denies that nobody wrote.
            if !is_met && (rule.inside.is_empty() || own.act.is_some()) {
                warn(rule, format!("{} denies nothing that a rule allows", own.name(rule)));
            }
        }
        let rules = self.policy.egress.iter().enumerate();
        for (_, rule) in rules.filter(|(at, _)| !self.reached.contains(at)) {
            let message = match rule.protocol {
                Protocol::Http => "the rule never applies: its hosts are decoys",
                Protocol::Tcp => {
                    "the rule never lets plain TCP through: a decoy or a rule for HTTP comes first"
                }
            };
            warn(rule, message.into());
        }
        all
    }
}

fn key(rule: &Rule, term: &Term) -> Key {
    (std::ptr::from_ref(rule).addr(), term.id())
}

impl Term<'_> {
    fn name(&self, rule: &Rule) -> String {
        match self.act {
            Some(act) => format!("\"{act}\""),
            None if rule.allow.is_none()
                && self.strictness == crate::wildcard::Strictness::Strict =>
            {
                "the rule".into()
            }
            None => format!("\"{}\"", self.pattern),
        }
    }
}

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.source, self.message)
    }
}
