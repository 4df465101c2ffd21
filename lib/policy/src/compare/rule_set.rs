//! The endpoints that policies can tell apart, and what the rules for one of them say.

use std::collections::HashSet;
use std::sync::LazyLock;

use super::budget::{Budget, Limit};
use super::solve::{Sample, Term};
use crate::body::{content_type, example};
use crate::host::{Host, Pattern};
use crate::pattern::RequestPattern;
use crate::rule::Rule;
use crate::wildcard::Strictness::{self, Loose, Strict};
use crate::{CanaryKind, Denial, Grant, Policy, Request};

/// What a rule with no `allow` allows, apart from ambiguous paths.
static ANY: LazyLock<Option<RequestPattern>> = LazyLock::new(|| "* /**".parse().ok());

/// The rules for one endpoint.
#[derive(Default)]
pub(super) struct RuleSet<'a> {
    pub(super) allows: Vec<(&'a Rule, Term<'a>)>,
    /// Denied requests, and denied acts.
    pub(super) denies: Vec<(&'a Rule, Term<'a>)>,
    /// Paths where only a term with an act can allow.
    pub(super) guards: Vec<Term<'a>>,
}

impl<'a> RuleSet<'a> {
    pub(super) fn of(
        policy: &'a Policy,
        (host, port): (&Host, u16),
        budget: &Budget,
    ) -> Result<Self, Limit> {
        let mut terms = Self::default();
        let term = |pattern, strictness: Strictness| Term {
            pattern,
            strictness,
            is_guard: false,
            act: None,
        };
        for at in policy.groups(host, port).iter().flat_map(|group| &group.rules) {
            let rule = &policy.egress[*at];
            budget.spend(4)?;
            let allow = rule.allow.as_deref().unwrap_or(ANY.as_slice());
            terms.allows.extend(allow.iter().map(|own| (rule, term(own, Strict))));
            terms.denies.extend(rule.deny.iter().map(|own| (rule, term(own, Loose))));
            for inside in &rule.inside {
                let guard = Term { is_guard: true, ..term(&inside.request, Loose) };
                let with = |term, act| (rule, Term { act: Some(act), ..term });
                terms.guards.push(guard);
                terms.allows.extend(
                    inside.allow.iter().map(|act| with(term(&inside.request, Strict), act)),
                );
                terms.denies.extend(inside.deny.iter().map(|act| with(guard, act)));
            }
        }
        budget.spend(4 * terms.all().count()).map(|()| terms)
    }

    /// Only those that a request for `own` could meet.
    pub(super) fn near(&self, own: &Term, budget: &Budget) -> Result<Self, Limit> {
        let count = self.allows.len() + self.denies.len() + self.guards.len();
        budget.spend(count * (1 + own.pattern.text.len() / 16))?;
        let is_near = |other: &Term| own.pattern.may_meet(other.pattern);
        let near =
            |all: &[(_, Term<'a>)]| all.iter().filter(|own| is_near(&own.1)).copied().collect();
        let guards = self.guards.iter().copied().filter(is_near).collect();
        let near = Self { allows: near(&self.allows), denies: near(&self.denies), guards };
        budget.spend(8 * near.all().count()).map(|()| near)
    }

    pub(super) fn all(&self) -> impl Iterator<Item = &Term<'a>> {
        self.allows.iter().chain(&self.denies).map(|(_, term)| term).chain(&self.guards)
    }

    /// What a request must miss for one of `allows` to let it through: one with an act, or without.
    pub(super) fn obstacles(&self, has_act: bool) -> Vec<Term<'a>> {
        let guards = self.guards.iter().filter(|_| !has_act);
        self.denies.iter().map(|(_, term)| term).chain(guards).copied().collect()
    }
}

impl Term<'_> {
    /// The same for the same term at any endpoint, and for no other of its rule.
    pub(super) fn id(&self) -> (usize, usize) {
        let act = self.act.map_or(0, |act| std::ptr::from_ref(act).addr());
        (std::ptr::from_ref(self.pattern).addr(), act)
    }
}

impl Sample {
    /// With no act, one that no rule can read.
    pub(super) fn body(&self) -> String {
        self.act.as_deref().map_or("x".into(), example)
    }

    pub(super) fn decide<'a>(
        &self,
        policy: &'a Policy,
        host: &Host,
        port: u16,
    ) -> Result<Grant<'a>, Denial> {
        let body = self.body().into_bytes();
        let Self { method, target, .. } = self;
        let request = Request { host, port, method, target, content: None };
        let content =
            policy.reader(request).and_then(|own| own.read(content_type(&body), &body, true));
        policy.decide_request(Request { content: content.as_ref(), ..request })
    }
}

/// One from each set of endpoints that these policies treat alike, and that the first has a rule for.
///
/// A host is named exactly, or its parent is, or else only its longest suffix with a `**` matters.
pub(super) fn endpoints(policies: &[&Policy], budget: &Budget) -> Result<Vec<(Host, u16)>, Limit> {
    let mut patterns =
        Vec::from_iter(policies.iter().flat_map(|own| &own.egress).map(|rule| &rule.host));
    for canary in policies.iter().flat_map(|own| &own.canaries) {
        patterns.extend(if let CanaryKind::Host(decoy) = &canary.bait {
            Some(&decoy.pattern)
        } else {
            None
        });
    }
    let names = Vec::from_iter(patterns.iter().map(ToString::to_string));
    let labels = HashSet::<&str>::from_iter(names.iter().flat_map(|name| name.split('.')));
    let fresh =
        ('x'..='z').map(String::from).chain((0..=labels.len()).map(|number| format!("x{number}")));
    let fresh =
        fresh.into_iter().find(|label| !labels.contains(label.as_str())).unwrap_or_default();
    let mut hosts = Vec::new();
    for pattern in patterns {
        match pattern {
            Pattern::Exact(host) => hosts.push(host.clone()),
            Pattern::Children(parent) | Pattern::Descendants(parent) => {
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
        for port in policies[0].index().ports(host) {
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
