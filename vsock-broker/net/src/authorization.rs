//! The policy in force, and the authorizations of all that is under way by it.
//!
//! A new policy is put to each authorization as it comes into force. One thread runs every connection, so
//! nothing is decided in between.

use std::future::poll_fn;
use std::io;
use std::sync::{Arc, Mutex, Weak};
use std::task::{Context, Poll, Waker};

use casemate_policy::Policy;

use crate::mutex::lock;
use crate::refusal::Refusal;

/// More tasks than ever wait on one authorization at once. Past it they are woken, and so ask again.
const WAITER_LIMIT: usize = 8;

pub struct CurrentPolicy {
    policy: Mutex<Arc<Policy>>,
    authorizations: Mutex<Vec<Weak<Authorization>>>,
}

/// Says why a policy does not allow something.
type Check = Box<dyn Fn(&Policy) -> Result<(), Refusal> + Send + Sync>;

/// The right of one connection or request to go on. Once revoked it stays so.
pub struct Authorization {
    check: Check,
    /// Who to tell, or why it was revoked.
    state: Mutex<Result<Vec<Waker>, String>>,
}

impl CurrentPolicy {
    pub fn new(policy: Policy) -> Self {
        Self { policy: Mutex::new(policy.into()), authorizations: Mutex::default() }
    }

    pub fn get(&self) -> Arc<Policy> {
        lock(&self.policy).clone()
    }

    /// For something that `decided_by` has allowed. If that is no longer in force, it is checked now.
    pub fn authorization(
        &self,
        decided_by: &Arc<Policy>,
        check: impl Fn(&Policy) -> Result<(), Refusal> + Send + Sync + 'static,
    ) -> Arc<Authorization> {
        let check = Box::new(check);
        let state = Mutex::new(Ok(Vec::new()));
        let authorization = Arc::new(Authorization { check, state });
        let policy = self.get();
        if !Arc::ptr_eq(decided_by, &policy) {
            authorization.recheck(&policy);
        }
        let mut all = lock(&self.authorizations);
        if all.len() == all.capacity() {
            all.retain(|own| own.strong_count() > 0);
            let kept = all.len();
            all.reserve(kept);
        }
        all.push(Arc::downgrade(&authorization));
        authorization
    }

    pub fn replace(&self, policy: Policy) {
        let policy = Arc::new(policy);
        *lock(&self.policy) = policy.clone();
        for authorization in lock(&self.authorizations).iter().filter_map(Weak::upgrade) {
            authorization.recheck(&policy);
        }
    }
}

impl Authorization {
    /// Why it was revoked, if it was.
    pub fn reason(&self) -> Option<String> {
        lock(&self.state).as_ref().err().cloned()
    }

    /// Fails if it has been revoked. If not, the task is woken when it is.
    pub fn poll_revoked(&self, context: &Context) -> io::Result<()> {
        let mut state = lock(&self.state);
        let waiters = state.as_mut().map_err(|reason| io::Error::other(reason.clone()))?;
        if !waiters.iter().any(|own| own.will_wake(context.waker())) {
            if waiters.len() == WAITER_LIMIT {
                waiters.drain(..).for_each(Waker::wake);
            }
            waiters.push(context.waker().clone());
        }
        Ok(())
    }

    pub async fn revoked(&self) -> io::Error {
        poll_fn(|context| self.poll_revoked(context).map_or_else(Poll::Ready, |()| Poll::Pending))
            .await
    }

    /// Does `work`, and not one more step of it once the authorization is revoked.
    pub async fn unless_revoked<T>(
        &self,
        work: impl Future<Output = io::Result<T>>,
    ) -> io::Result<T> {
        tokio::select! {
            biased;
            error = self.revoked() => Err(error),
            result = work => result,
        }
    }

    fn recheck(&self, policy: &Policy) {
        let mut state = lock(&self.state);
        if let Ok(waiters) = &mut *state
            && let Err(why) = (self.check)(policy)
        {
            waiters.drain(..).for_each(Waker::wake);
            *state = Err(format!("the policy has changed: {:.500}", why.reason));
        }
    }
}
