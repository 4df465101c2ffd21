//! Finds the parts of a policy that do nothing.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ptr::from_ref;

use casemate_policy::overrides::METHODS;
use casemate_policy::wildcard::Strictness::Strict;
use casemate_policy::{Host, Policy, Protocol, Rule};
use serde::Serialize;

use super::budget::Limit;
use super::rule_set::{RuleSet, endpoints};
use super::solve::{Solver, Term, TermId};

/// Something in a policy that is likely a mistake.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Warning {
    /// The file and line.
    pub source: String,
    /// What is wrong.
    pub message: String,
}

/// What each part of a policy does, at any of the endpoints so far.
struct Analysis<'a> {
    policy: &'a Policy,
    solver: Solver<'a>,
    allows: HashMap<TermId, (Term<'a>, Effect)>,
    /// Each with whether it meets an allow.
    denies: HashMap<TermId, (Term<'a>, bool)>,
    /// The rules that apply, by their addresses.
    reached: HashSet<*const Rule>,
}

/// What an allow does, from the least up.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Effect {
    Refused,
    Redundant,
    Needed,
}

/// That a rule is dead is proved. What would take too long to prove is left out, and so are the
/// presets' rules.
pub fn warnings(policy: &Policy) -> Vec<Warning> {
    // Half an analysis proves nothing: a term may be needed at an endpoint that it did not reach.
    let mut all = Analysis::of(policy).map(Analysis::warnings).unwrap_or_default();
    let used = HashSet::<_>::from_iter(policy.egress.iter().flat_map(|rule| &rule.credential));
    for (name, own) in policy.credentials.iter().filter(|(name, _)| !used.contains(name)) {
        let message = format!("no rule uses the credential {name}");
        all.insert(Warning { source: own.source.clone(), message });
    }
    for rule in policy.egress.iter() {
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
        let terms = RuleSet::of(policy, host, port, budget)?;
        let rules = Vec::from_iter(policy.rules_for(host, port));
        let is_opaque = policy.is_opaque(host, port);
        let applying = rules.iter().filter(|rule| rule.protocol == Protocol::Http || is_opaque);
        self.reached.extend(applying.copied().map(from_ref));
        // A rule may be there to keep a wider one from setting the route, or the protocol.
        let is_contested = rules
            .iter()
            .any(|rule| rule.connect_to.is_some() || rule.protocol != rules[0].protocol);
        let exists = |within: &[_], avoid: &[_]| {
            let found = solver.find(within, avoid, Some).map_or(true, |found| found.is_some());
            budget.spend(1).map(|()| found)
        };
        for deny in &terms.denies {
            self.denies.entry(deny.id()).or_insert((*deny, false));
        }
        // Of two equal terms, the later one is to blame.
        let mut redundant = HashSet::new();
        for own in terms.allows.iter().rev() {
            let rule = own.rule;
            let near = terms.near(own, budget)?;
            let obstacles = near.obstacles(own.act.is_some());
            let stands_in = |term: &&Term| {
                (rule.credential.is_none() || rule.credential == term.rule.credential)
                    && term.act.is_none()
                    && (rule.allow.is_some() || term.rule.allow.is_none())
                    && term.id() != own.id()
                    && !redundant.contains(&term.id())
            };
            let others = near.allows.iter().filter(stands_in);
            let effect = if !exists(&[*own], &obstacles)? {
                Effect::Refused
            } else if own.act.is_some()
                || (rule.allow.is_none() && is_contested)
                || exists(&[*own], &Vec::from_iter(others.chain(&obstacles).copied()))?
            {
                Effect::Needed
            } else {
                redundant.insert(own.id());
                Effect::Redundant
            };
            let (_, most) = self.allows.entry(own.id()).or_insert((*own, effect));
            *most = effect.max(*most);
            for deny in &near.denies {
                if let Some((_, is_met @ false)) = self.denies.get_mut(&deny.id()) {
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
        for (own @ Term { rule, .. }, effect) in self.allows.into_values() {
            let does_more =
                !rule.deny.is_empty() || !rule.addresses.is_empty() || rule.ca.is_some();
            let claim = match effect {
                Effect::Refused => "allows nothing: all that it matches is refused",
                Effect::Redundant
                    if rule.inside.is_empty() && (rule.allow.is_some() || !does_more) =>
                {
                    "allows only what is allowed without it"
                }
                _ => continue,
            };
            warn(rule, format!("{} {claim}", name(&own)));
        }
        for (own @ Term { rule, .. }, is_met) in self.denies.into_values() {
            // A rule that looks inside has denies that nobody wrote.
            if !is_met && (rule.inside.is_empty() || own.act.is_some()) {
                warn(rule, format!("{} denies nothing that a rule allows", name(&own)));
            }
        }
        for rule in self.policy.egress.iter().filter(|own| !self.reached.contains(&from_ref(*own)))
        {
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

fn name(term: &Term) -> String {
    match term.act {
        Some(act) => format!("\"{act}\""),
        None if term.rule.allow.is_none() && term.strictness == Strict => "the rule".into(),
        None => format!("\"{}\"", term.pattern),
    }
}
