//! The endpoints that policies can tell apart, and what the rules for one of them say.

use std::collections::HashSet;
use std::sync::LazyLock;

use casemate_policy::pattern::RequestPattern;
use casemate_policy::wildcard::Strictness::{Loose, Strict};
use casemate_policy::{CanaryKind, Host, HostPattern, Policy};

use super::budget::{Budget, Limit};
use super::solve::Term;

/// What a rule with no `allow` allows, apart from ambiguous paths.
static ANY: LazyLock<Option<RequestPattern>> = LazyLock::new(|| "* /**".parse().ok());

/// The rules for one endpoint.
#[derive(Default)]
pub(super) struct RuleSet<'a> {
    pub(super) allows: Vec<Term<'a>>,
    /// Denied requests, and denied acts.
    pub(super) denies: Vec<Term<'a>>,
    /// Paths where only a term with an act can allow.
    pub(super) guards: Vec<Term<'a>>,
}

impl<'a> RuleSet<'a> {
    pub(super) fn of(
        policy: &'a Policy,
        host: &Host,
        port: u16,
        budget: &Budget,
    ) -> Result<Self, Limit> {
        let mut terms = Self::default();
        for rule in policy.rules_for(host, port) {
            budget.spend(4)?;
            let term = |pattern, strictness| Term {
                rule,
                pattern,
                strictness,
                is_guard: false,
                act: None,
            };
            let allow = rule.allow.as_deref().unwrap_or(ANY.as_slice());
            terms.allows.extend(allow.iter().map(|own| term(own, Strict)));
            terms.denies.extend(rule.deny.iter().map(|own| term(own, Loose)));
            for inside in &rule.inside {
                let request = term(&inside.request, Strict);
                let guard = Term { is_guard: true, strictness: Loose, ..request };
                let with = |term, act| Term { act: Some(act), ..term };
                terms.guards.push(guard);
                terms.allows.extend(inside.allow.iter().map(|act| with(request, act)));
                terms.denies.extend(inside.deny.iter().map(|act| with(guard, act)));
            }
        }
        budget.spend(4 * terms.all().count()).map(|()| terms)
    }

    /// Only those that a request for `own` could meet.
    pub(super) fn near(&self, own: &Term, budget: &Budget) -> Result<Self, Limit> {
        budget.spend(self.all().count() * (1 + own.pattern.text.len() / 16))?;
        let is_near = |other: &Term| own.pattern.may_overlap(other.pattern);
        let [allows, denies, guards] = [&self.allows, &self.denies, &self.guards]
            .map(|all| all.iter().copied().filter(is_near).collect());
        let near = Self { allows, denies, guards };
        budget.spend(8 * near.all().count()).map(|()| near)
    }

    pub(super) fn all(&self) -> impl Iterator<Item = &Term<'a>> {
        self.allows.iter().chain(&self.denies).chain(&self.guards)
    }

    /// What a request must miss for one of `allows` to let it through: one with an act, or without.
    pub(super) fn obstacles(&self, has_act: bool) -> Vec<Term<'a>> {
        self.denies.iter().chain(self.guards.iter().filter(|_| !has_act)).copied().collect()
    }
}

/// One from each set of endpoints that these policies treat alike, and that the first has a rule for.
///
/// A host is named exactly, or its parent is, or else only its longest suffix with a `**` matters.
pub(super) fn endpoints(policies: &[&Policy], budget: &Budget) -> Result<Vec<(Host, u16)>, Limit> {
    let mut patterns =
        Vec::from_iter(policies.iter().flat_map(|own| own.egress.iter()).map(|rule| &rule.host));
    for canary in policies.iter().flat_map(|own| &own.canaries) {
        if let CanaryKind::Host(decoy) = &canary.bait {
            patterns.push(&decoy.pattern);
        }
    }
    let names = Vec::from_iter(patterns.iter().map(ToString::to_string));
    let labels = HashSet::<&str>::from_iter(names.iter().flat_map(|name| name.split('.')));
    let numbered = (0..=labels.len()).map(|number| format!("x{number}"));
    let mut fresh = ('x'..='z').map(String::from).chain(numbered);
    let fresh = fresh.find(|label| !labels.contains(label.as_str())).unwrap_or_default();
    let mut hosts = Vec::new();
    for pattern in patterns {
        match pattern {
            HostPattern::Exact(host) => hosts.push(host.clone()),
            HostPattern::Children(parent) | HostPattern::Descendants(parent) => {
                for name in [format!("{fresh}.{parent}"), format!("{fresh}.{fresh}.{parent}")] {
                    // A name that is too long is no host, but one with shorter labels would be.
                    hosts.extend(name.parse().ok());
                    if fresh.len() > 1 && name.parse::<Host>().is_err() {
                        return Err(Limit::Spelling);
                    }
                }
            }
        }
    }
    let mut all = Vec::new();
    let mut seen = HashSet::new();
    let mut known = HashSet::new();
    for host in hosts.iter().filter(|host| known.insert(*host)) {
        // Each of its suffixes is looked up.
        let lookup = 64 + host.to_string().len().pow(2) / 16;
        for port in policies[0].egress.ports(host) {
            let groups = |own: &&Policy| {
                Vec::from_iter(own.groups(host, port).iter().map(|group| group.rules[0]))
            };
            let groups = Vec::from_iter(policies.iter().map(groups));
            budget.spend(lookup + 16 * groups.iter().map(Vec::len).sum::<usize>())?;
            if !groups[0].is_empty() && seen.insert(groups) {
                budget.spend(256)?;
                all.push((host.clone(), port));
            }
        }
    }
    Ok(all)
}
