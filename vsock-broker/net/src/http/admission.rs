//! Whether a request may be sent, and with which credentials.

use std::sync::Arc;
use std::time::Instant;

use casemate_policy::{Grant, Policy};
use hyper::body::Body as _;
use hyper::http::request::Parts;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::body::Body;
use super::policy_request::PolicyRequest;
use super::rate_limit::RateLimiter;
use crate::authorization::Authorization;
use crate::credentials::{Binding, Credential, CredentialStore};
use crate::recorder::Allowed;
use crate::refusal::Refusal;
use crate::shared::Shared;

/// The most requests at once, over all connections.
const REQUEST_LIMIT: usize = 2048;

pub struct AdmissionControl {
    shared: Arc<Shared>,
    store: Arc<CredentialStore>,
    semaphore: Arc<Semaphore>,
    rate_limiter: RateLimiter,
}

/// A request that may be sent.
pub struct Admission<'a> {
    grant: Grant<'a>,
    /// Each credential that it asks for, or its name and why it is withheld. One whose placeholder
    /// is also where it may not go comes twice.
    pub credentials: Vec<Result<Binding<'a>, (&'a str, Refusal)>>,
    /// Whether its server has been given a secret, or may be.
    pub may_reflect_secret: bool,
    pub authorization: Arc<Authorization>,
}

impl Allowed for Admission<'_> {
    fn rule(&self) -> &str {
        self.grant.rule()
    }
}

impl AdmissionControl {
    pub fn new(shared: Arc<Shared>, store: Arc<CredentialStore>) -> Self {
        Self {
            shared,
            store,
            semaphore: Semaphore::new(REQUEST_LIMIT).into(),
            rate_limiter: RateLimiter::new(),
        }
    }

    /// The request counts towards the limit while the permit is held.
    pub fn admit<'a>(
        &'a self,
        policy: &'a Arc<Policy>,
        policy_request: PolicyRequest,
        head: &Parts,
        body: &Body,
    ) -> Result<(Admission<'a>, OwnedSemaphorePermit), Refusal> {
        let grant = policy_request.decide(policy)?;
        let shared = &self.shared;
        if body.size_hint().lower() >= shared.budget() {
            return Err(Refusal::over_budget());
        }
        let busy = |_| {
            Refusal::new("rate", format!("a sandbox may have {REQUEST_LIMIT} requests at once"))
        };
        let permit = self.semaphore.clone().try_acquire_owned().map_err(busy)?;
        if !self.rate_limiter.admits(policy.limits.requests_per_second, Instant::now()) {
            let reason = "the run is past its policy's limits.requests_per_second";
            return Err(Refusal::new("rate", reason));
        }
        let decide = |credential: &'a Credential| {
            let name = credential.name();
            if !self.store.permit.is_valid() {
                let reason = format!("the credential {name} has been revoked");
                return vec![Err((name, Refusal::new("contained", reason)))];
            }
            let rule = match policy_request.credential_rule(policy, &grant, name) {
                Ok(rule) => rule,
                Err(refusal) => return vec![Err((name, refusal))],
            };
            let Some(settings) = policy.credentials.get(name) else { return Vec::new() };
            let (is_in_place, misplaced) = credential.placement(settings, &head.headers);
            let binding = is_in_place.then_some(Ok(Binding { credential, rule, settings }));
            binding.into_iter().chain(misplaced.map(|refusal| Err((name, refusal)))).collect()
        };
        let asked = self.store.asked_for(&head.headers).into_iter();
        let credentials = Vec::from_iter(asked.flat_map(decide));
        let injected = bound_names(&credentials);
        let has_secrets = !self.store.is_empty();
        let may_reflect_secret = has_secrets && policy_request.may_reflect_secret(policy);
        let authorization = shared.policy.authorization(policy, move |policy| {
            policy_request.recheck(policy, &injected, may_reflect_secret || !has_secrets)
        });
        Ok((Admission { grant, credentials, may_reflect_secret, authorization }, permit))
    }
}

/// The names of the credentials that go with the request.
pub fn bound_names<E>(credentials: &[Result<Binding, E>]) -> Vec<String> {
    credentials.iter().flatten().map(|binding| binding.credential.name().into()).collect()
}
