//! Compares the requests that two policies allow at one endpoint.
//!
//! One act is enough. If the old policy refuses a body with several, it refuses one of them alone.

use std::collections::HashSet;

use casemate_policy::body::{content_type, example};
use casemate_policy::pattern::AMBIGUOUS_PATH;
use casemate_policy::{Grant, Host, Policy, Request};

use super::budget::Limit;
use super::rule_set::RuleSet;
use super::solve::{Sample, Term};
use super::{Prover, Widening, Witness};

impl<'a> Prover<'a> {
    pub(super) fn requests(&mut self, host: &Host, port: u16) -> Result<(), Limit> {
        let terms = |policy| RuleSet::of(policy, host, port, &self.solver.budget);
        let mut old = terms(self.old)?;
        let new = terms(self.new)?;
        let was_opaque = self.old.is_opaque(host, port);
        // What both deny needs no search.
        self.solver.budget.spend(old.denies.iter().chain(&new.denies).map(Term::weight).sum())?;
        let kept = HashSet::<_>::from_iter(new.denies.iter().map(Term::meaning));
        old.denies.retain(|own| !kept.contains(&own.meaning()));
        for &own in &new.allows {
            let rule = own.rule;
            let budget = &self.solver.budget;
            let old = old.near(&own, budget)?;
            let new = new.near(&own, budget)?;
            let weight = old.all().chain(new.all()).map(Term::weight).sum::<usize>();
            let obstacles = &new.obstacles(own.act.is_some());
            let credential = rule.credential.as_ref().filter(|_| !was_opaque);
            let alike = credential.map(|name| self.same_secret[name].clone()).unwrap_or_default();
            let mut seek = |other: Option<Term<'a>>, avoid: &[&[Term<'a>]], name: Option<&str>| {
                let key = (own.id(), other.as_ref().map(Term::id));
                if self.shown.contains(&key) {
                    return Ok(());
                }
                let within = Vec::from_iter([own].into_iter().chain(other));
                let avoid = [&avoid.concat()[..], obstacles].concat();
                let confirm = |sample: Sample| {
                    let length = sample.target.len() + sample.act.as_ref().map_or(0, String::len);
                    self.solver.budget.spend((256 + weight) * (8 + length / 4)).ok()?;
                    // Another rule may let it through, and without this one's credential.
                    let is_own = |found: &Widening| {
                        rule.credential.iter().all(|own| found.credentials.contains(own))
                    };
                    self.confirm((host, port), sample, name).filter(is_own)
                };
                let found = self.solver.find(&within, &avoid, confirm);
                if self.note(&rule.source, found) {
                    self.shown.insert(key);
                }
                self.solver.budget.spend(1)
            };
            for deny in &old.denies {
                seek(Some(*deny), &[], None)?;
            }
            let credential = rule.credential.as_deref();
            for credential in [None].into_iter().chain(credential.map(Some)) {
                let binds = |theirs: &&Term| {
                    credential.is_none()
                        || theirs.rule.credential.iter().any(|own| alike.contains(&own))
                };
                let allows = old.allows.iter().filter(binds).copied();
                let (inside, plain): (Vec<_>, Vec<_>) = allows.partition(|term| term.act.is_some());
                for guard in &old.guards {
                    seek(Some(*guard), &[&inside], credential)?;
                }
                seek(None, &[&inside, &plain, &old.guards], credential)?;
            }
        }
        // Only a rule with no `allow` lets these through. Where it is wider for others too, that will do.
        let mut open = new.allows.iter().filter(|own| own.rule.allow.is_none());
        let sample = Sample { method: "GET".into(), target: AMBIGUOUS_PATH.into(), act: None };
        if open.any(|own| !self.shown.contains(&(own.id(), None))) {
            self.solver.budget.spend(1024 + self.result.widenings.len())?;
            let found = self.confirm((host, port), sample, None);
            let is_plain = |own: &Widening| {
                own.credentials.is_empty()
                    && self.result.widenings.iter().any(|other| other.rule == own.rule)
            };
            let found = found.filter(|own| !is_plain(own));
            self.result.widenings.extend(found);
        }
        Ok(())
    }

    /// Puts a sample to both policies. With `credential`, that credential must be newly bound to it.
    fn confirm(
        &self,
        (host, port): (&Host, u16),
        sample: Sample,
        credential: Option<&str>,
    ) -> Option<Widening> {
        let Sample { method, target, act } = sample;
        // With no act, a body that no rule can read.
        let body = act.as_deref().map_or("x".into(), example);
        let request = Request { host, port, method: &method, target: &target, content: None };
        let decide = |policy: &'a Policy| {
            let body = body.as_bytes();
            let content =
                policy.reader(request).and_then(|own| own.read(content_type(body), body, true));
            policy.decide_request(Request { content: content.as_ref(), ..request })
        };
        let grant = decide(self.new).ok()?;
        let earlier = decide(self.old);
        // Where nothing reads a request, nothing puts a secret in it.
        let was_read = !self.old.is_opaque(host, port);
        let is_new = |name: &&String| {
            let was_bound = |earlier: &Grant| {
                self.same_secret[*name].iter().any(|own| earlier.binds(own).is_some())
            };
            grant.binds(name).is_some() && !(was_read && earlier.as_ref().is_ok_and(was_bound))
        };
        let credentials = Vec::from_iter(self.new.credentials.keys().filter(is_new).cloned());
        let (rule, before) = match earlier {
            Err(denial) => (grant.rule(), denial.to_string()),
            Ok(_) => (
                grant.binds(credential.or(credentials.first().map(String::as_str))?)?,
                "it may not carry that secret".into(),
            ),
        };
        if credential.is_some_and(|credential| !credentials.iter().any(|own| own == credential)) {
            return None;
        }
        let body = self.old.reader(request).or(self.new.reader(request)).map(|_| body);
        let witness = Witness::Request { host: host.to_string(), port, method, target, body };
        Some(Widening { rule: rule.into(), witness, credentials, before })
    }
}
