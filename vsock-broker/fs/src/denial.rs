//! Why a request is refused, and what the guest is told.

use casemate_policy::share::Refusal;
use rustix::io::Errno;

#[derive(Clone)]
pub struct Denial {
    pub errno: Errno,
    pub refusal: Refusal,
}

pub type Verdict = Result<(), Denial>;

impl Denial {
    pub fn new(errno: Errno, rule: &str, reason: impl Into<String>) -> Self {
        Self { errno, refusal: Refusal::new(rule, reason) }
    }

    pub fn with_remedy(mut self, remedy: impl Into<String>) -> Self {
        self.refusal.remedy = Some(remedy.into());
        self
    }

    pub fn with_reason(mut self, reason: impl Into<String>) -> Self {
        self.refusal.reason = reason.into();
        self
    }
}

/// Refuses with `errno`, if there is a reason to.
pub fn unless(refusal: Option<&Refusal>, errno: Errno) -> Verdict {
    refusal.map_or(Ok(()), |refusal| Err(Denial { errno, refusal: refusal.clone() }))
}

pub fn refuse(errno: Errno, rule: &str, reason: &str) -> Verdict {
    Err(Denial::new(errno, rule, reason))
}
