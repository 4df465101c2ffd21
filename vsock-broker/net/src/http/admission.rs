//! Whether a request may be sent, and with which credentials.

use std::sync::Arc;
use std::time::Instant;

use casemate_policy::{Credential as Terms, Policy};
use hyper::body::Body as _;
use hyper::http::request::Parts;
use tokio::sync::OwnedSemaphorePermit;

use super::body::Body;
use super::question::Question;
use super::{REQUEST_LIMIT, Web};
use crate::credentials::Credential;
use crate::traffic::Refusal;
use crate::warrant::Warrant;

/// A credential that a request asks for, with the rule that binds it and the policy's terms for it,
/// or why it is withheld. One whose placeholder is also where it may not go comes twice.
type Asked<'a> = (&'a Credential, Result<(&'a str, &'a Terms), Refusal>);

pub struct Admission<'a> {
    pub rule: &'a str,
    pub loans: Loans<'a>,
    pub warrant: Arc<Warrant>,
    pub place: OwnedSemaphorePermit,
}

pub struct Loans<'a> {
    pub asked: Vec<Asked<'a>>,
    /// Whether its server has been given a secret, or may be.
    pub may_echo: bool,
}

impl Web {
    pub(super) fn admit<'a>(
        &'a self,
        policy: &'a Arc<Policy>,
        question: Question,
        head: &Parts,
        body: &Body,
    ) -> Result<Admission<'a>, Refusal> {
        let grant = question.decide(policy)?;
        let traffic = &self.dialer.traffic;
        if body.size_hint().lower() >= traffic.budget() {
            return Err(Refusal::over_budget());
        }
        let busy = |_| {
            Refusal::new("rate", format!("a sandbox may have {REQUEST_LIMIT} requests at once"))
        };
        let place = self.room.clone().try_acquire_owned().map_err(busy)?;
        if !self.pace.admits(policy.limits().requests_per_second, Instant::now()) {
            let reason = "the run is past its policy's limits.requests_per_second";
            return Err(Refusal::new("rate", reason));
        }
        let decide = |credential: &'a Credential| {
            let name = credential.name();
            if !self.vault.permit.stands() {
                let reason = format!("the credential {name} has been revoked");
                return vec![Err(Refusal::new("contained", reason))];
            }
            let rule = match question.lends(policy, &grant, name) {
                Ok(rule) => rule,
                Err(refusal) => return vec![Err(refusal)],
            };
            let Some(terms) = policy.credentials().get(name) else { return Vec::new() };
            let (is_due, stray) = credential.placement(terms, &head.headers);
            is_due.then_some(Ok((rule, terms))).into_iter().chain(stray.map(Err)).collect()
        };
        let asked = self.vault.asked_for(&head.headers).into_iter();
        let asked = asked.flat_map(|own| decide(own).into_iter().map(move |bound| (own, bound)));
        let asked = Vec::from_iter(asked);
        let lent = lent(&asked);
        let has_secrets = !self.vault.is_empty();
        let may_echo = has_secrets && question.may_echo(policy);
        let warrant = traffic.policy.warrant(policy, move |policy| {
            let found = question.review(policy, &lent, may_echo || !has_secrets);
            found.map_err(|refusal| refusal.reason)
        });
        Ok(Admission { rule: grant.rule(), loans: Loans { asked, may_echo }, warrant, place })
    }
}

/// The names of those that go with the request.
pub fn lent(asked: &[Asked]) -> Vec<String> {
    asked.iter().filter(|own| own.1.is_ok()).map(|own| own.0.name().into()).collect()
}
