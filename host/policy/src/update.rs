//! Replaces the policy of a live sandbox.

use casemate_policy::Policy;
use casemate_policy::share::Share;
use serde::Serialize;
use serde_json::Value;

use crate::ceiling::{self, CeilingError, in_effect};
use crate::compare::{Comparison, compare};
use crate::credential::{has_same_source, place_beyond};
use crate::{Locate, located_shares};

/// Why a live sandbox cannot be given a policy.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each has its message")]
pub enum UpdateError {
    #[error("{file}: {table} cannot change in a live sandbox: repeat what it started with")]
    FixedTable { file: String, table: &'static str },
    #[error(
        "{place}: the credential {name} cannot be added or changed in a live sandbox, only named by other rules"
    )]
    Credential { place: String, name: String },
    #[error(transparent)]
    Ceiling(#[from] CeilingError),
}

/// The policy that a live sandbox has once `next` is set, and what only that one allows.
///
/// Its rules and limits are those of `next`. The rest was fixed when the sandbox started.
pub fn update(
    before: &Policy,
    mut next: Policy,
    locate: Locate,
) -> Result<(Policy, Comparison), UpdateError> {
    check_fixed(before, &next, locate)?;
    check_credentials(before, &next, locate)?;
    if locate(&next.directory, ".") != locate(&before.directory, ".") {
        for file in next.egress.iter_mut().filter_map(|rule| rule.ca.as_mut()) {
            *file = locate(&next.directory, file).to_string_lossy().into();
        }
    }
    let Policy { file, egress, limits, quiet, mut credentials, .. } = next;
    credentials.extend(before.credentials.clone());
    let mut after = Policy { file, egress, limits, quiet, credentials, ..before.clone() };
    for rule in before.egress.iter().filter(|rule| rule.credential.is_some()) {
        let endpoint = (rule.host.clone(), rule.ports.clone());
        if !after.past_credential_endpoints.contains(&endpoint) {
            after.past_credential_endpoints.push(endpoint);
        }
    }
    ceiling::check(&after, locate)?;
    let comparison = compare(&in_effect(before), &in_effect(&after), locate);
    Ok((after, comparison))
}

fn check_fixed(before: &Policy, next: &Policy, locate: Locate) -> Result<(), UpdateError> {
    let tables = |policy: &Policy| {
        let mut shares = located_shares(policy, locate);
        shares.retain(is_from_file);
        shares.sort_by(|a, b| a.guest.cmp(&b.guest));
        [
            ("[[shares]]", meaning(&shares)),
            ("[[canaries]]", meaning(&policy.canaries)),
            ("[monitor]", meaning(&[policy.monitor])),
            ("[evidence]", meaning(policy.capture.as_slice())),
            ("[collector]", meaning(policy.collector.as_slice())),
        ]
    };
    let changed = tables(before).into_iter().zip(tables(next)).find(|(old, new)| old != new);
    let Some(((table, _), _)) = changed else { return Ok(()) };
    Err(UpdateError::FixedTable { file: next.file.clone().unwrap_or_default(), table })
}

fn check_credentials(before: &Policy, next: &Policy, locate: Locate) -> Result<(), UpdateError> {
    for (name, own) in &next.credentials {
        let is_kept = match before.credentials.get(name) {
            Some(held) if held.from.is_some() && place_beyond(held, own).is_some() => false,
            // A flag goes before the file, as it did at the start.
            Some(held) if held.source.starts_with("--credential") => true,
            Some(held) if held.from.is_some() => {
                has_same_source((before, held), (next, own), locate)
                    && (&held.guest_env, held.lifetime) == (&own.guest_env, own.lifetime)
            }
            _ => own.from.is_none(),
        };
        if !is_kept {
            return Err(UpdateError::Credential { place: own.source.clone(), name: name.clone() });
        }
    }
    Ok(())
}

/// Whether a policy file gave it, and not a flag or an orchestrator.
fn is_from_file(Share { source, .. }: &Share) -> bool {
    let line = source.rsplit_once(':').filter(|_| !source.starts_with('-'));
    line.is_some_and(|(_, line)| line.parse::<usize>().is_ok())
}

/// What a table's entries say, wherever they were written.
fn meaning(entries: &[impl Serialize]) -> Vec<Option<Value>> {
    let bare = |entry| {
        let mut value = serde_json::to_value(entry).ok()?;
        value.as_object_mut()?.remove("source");
        Some(value)
    };
    entries.iter().map(bare).collect()
}
