//! Holds a policy, and all that is added to it, within an operator's ceiling.

use std::net::SocketAddr;

use casemate_policy::share::Share;
use casemate_policy::{Allowance, Policy, Ports};

use crate::Locate;
use crate::allowance::flag_beyond;
use crate::compare::{Widening, Witness, compare};

/// Why something cannot be held within a ceiling.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each has its message")]
pub enum CeilingError {
    #[error("a ceiling only bounds: put canaries and a collector in each policy")]
    NotOnlyBounds,
    #[error("{}: the {} goes past the ceiling: it allows {}. In the ceiling, {}", .widening.rule, .what, .widening, .widening.before)]
    Exceeded { what: &'static str, widening: Box<Widening> },
    #[error("cannot prove that the policy is within the ceiling: {0}")]
    Undecided(String),
    #[error(
        "{flag} goes past the ceiling: [ceiling] in {file} does not allow it under `publish`, `gpus` or `devices`"
    )]
    Flag { flag: String, file: String },
}

/// Proves that `policy` lies within `ceiling`, which then bounds all that is added or follows too.
pub fn bound_by(policy: &mut Policy, ceiling: Policy, locate: Locate) -> Result<(), CeilingError> {
    if !ceiling.canaries.is_empty() || ceiling.collector.is_some() {
        return Err(CeilingError::NotOnlyBounds);
    }
    policy.ceiling = Some(ceiling.into());
    check(policy, locate)
}

/// Whether a sandbox that has these shares, and no others, is within the ceiling.
pub fn check_shares(
    policy: &Policy,
    shares: Vec<Share>,
    locate: Locate,
) -> Result<(), CeilingError> {
    let Policy { directory, limits, ceiling, .. } = policy.clone();
    check(&Policy { directory, limits, ceiling, shares, ..Policy::default() }, locate)
}

/// Whether the ceiling, if there is one, allows these published ports, this many free GPUs and the
/// devices at these PCI addresses.
pub fn check_allowance(
    policy: &Policy,
    published: &[SocketAddr],
    gpus: usize,
    devices: Vec<String>,
) -> Result<(), CeilingError> {
    let Some(ceiling) = &policy.ceiling else { return Ok(()) };
    let ports = |own: &SocketAddr| Ports { address: own.ip(), first: own.port(), last: own.port() };
    let asked = Allowance { publish: published.iter().map(ports).collect(), gpus, devices };
    let Some(flag) = flag_beyond(&asked, &ceiling.allowance) else { return Ok(()) };
    Err(CeilingError::Flag { flag, file: ceiling.file.clone().unwrap_or_default() })
}

pub(crate) fn check(policy: &Policy, locate: Locate) -> Result<(), CeilingError> {
    let Some(ceiling) = &policy.ceiling else { return Ok(()) };
    let comparison = compare(ceiling, &in_effect(policy), locate);
    if let Some(own) = comparison.widenings.into_iter().next() {
        let what = match own.witness {
            Witness::File { .. } => "share",
            Witness::Limit { .. } | Witness::Flag { .. } => "policy",
            Witness::Command { .. } | Witness::Header { .. } => "credential",
            _ => "rule",
        };
        return Err(CeilingError::Exceeded { what, widening: own.into() });
    }
    comparison.undecided.into_iter().next().map_or(Ok(()), |why| Err(CeilingError::Undecided(why)))
}

/// A credential that is not bound when a sandbox starts never will be.
pub(crate) fn in_effect(policy: &Policy) -> Policy {
    let mut own = policy.clone();
    for rule in own.egress.iter_mut() {
        rule.credential.take_if(|name| !policy.is_bound(name));
    }
    own
}
