//! Why a request is refused, and what the guest is told.

use casemate_policy::share::Refusal;
use rustix::io::Errno;

#[derive(Clone)]
pub struct Denial {
    pub errno: Errno,
    pub refusal: Refusal,
}

pub type Verdict = Result<(), Denial>;

/// Refuses with `errno`, if there is a reason to.
pub fn unless(refusal: Option<&Refusal>, errno: Errno) -> Verdict {
    refusal.map_or(Ok(()), |refusal| Err(Denial { errno, refusal: refusal.clone() }))
}

pub fn refuse(errno: Errno, rule: &str, reason: &str) -> Verdict {
    Err(Denial { errno, refusal: Refusal::new(rule, reason) })
}
