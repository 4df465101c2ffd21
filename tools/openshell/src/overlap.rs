//! What endpoints for the same host and port do to each other.

use std::collections::{BTreeSet, HashSet};

use crate::ImportError;
use crate::endpoint::{Endpoint, Kind, Outcome};
use crate::path::{Path, Scope};
use crate::report::{Report, quote};
use crate::requests::{Pattern, weight};

pub(crate) fn settle(all: &mut Vec<Endpoint>, report: &mut Report) -> Result<(), ImportError> {
    let originals = all.clone();
    for (at, own) in all.iter_mut().enumerate() {
        for (_, other) in originals.iter().enumerate().filter(|(theirs, _)| *theirs != at) {
            if own.outcome == Outcome::Kept && shared_ports(own, other).is_some() {
                resolve_overlap(own, other, report);
            }
        }
    }
    let limits = limits(all, report)?;
    drop_redundant(all, report);
    all.extend(limits);
    for own in all.iter().filter(|own| own.outcome == Outcome::Kept && own.kind == Kind::Tunnel) {
        let reads = |other: &&Endpoint| {
            let refuses = !other.deny.is_empty() || other.table.is_some();
            (other.outcome == Outcome::Kept && other.kind != Kind::Tunnel)
                && (refuses || own.hosts.covers(&other.hosts))
                && shared_ports(own, other).is_some()
        };
        if let Some(Endpoint { line, .. }) = all.iter().find(reads) {
            report.note(own.line, format!("only HTTP passes where line {line} applies too"));
        }
    }
    Ok(())
}

/// The ports of `own` at which both could apply to one connection, if there are any.
fn shared_ports(own: &Endpoint, other: &Endpoint) -> Option<BTreeSet<u16>> {
    let ports = own.ports.as_ref().filter(|_| own.hosts.may_overlap(&other.hosts))?;
    let shared = other.ports.as_ref().map_or_else(|| ports.clone(), |theirs| ports & theirs);
    (!shared.is_empty()).then_some(shared)
}

/// Casemate unites all allows. This takes from `own` what OpenShell may leave to `other` alone.
fn resolve_overlap(own: &mut Endpoint, other: &Endpoint, report: &mut Report) {
    let line = other.line;
    // OpenShell refuses such a policy, and here one rule's route would serve the other's allows.
    let is_rival =
        !other.hosts.is_missing() && (!other.ranges.is_empty() || other.outcome == Outcome::Kept);
    if is_rival && own.ranges != other.ranges {
        let why = format!("line {line} has other `allowed_ips` for its host and port");
        return own.leave_out(&why, report);
    }
    if other.kind != Kind::Inspected || !other.entry.has_binaries() {
        return;
    }
    let scope = &other.scope;
    let is_undone =
        !other.allows_all() && !other.hosts.is_missing() && other.entry.covers(&own.entry);
    if own.kind != Kind::Inspected && is_undone {
        own.leave_out(&format!("it would undo the limits of line {line}"), report);
    } else if other.outcome != Outcome::Kept {
        // `limits` denies its paths.
    } else if own.table.is_none() && other.table.is_some() {
        if own.allow.iter().any(|own| own.path.may_overlap(&scope.around)) {
            let path = quote(&scope.around.to_string());
            report.note(own.line, format!("at {path} only the rules of line {line} can allow"));
        }
    } else if own.kind == Kind::Inspected && *scope != own.scope && !scope.covers(&own.scope) {
        leave_path(own, other, report);
    }
}

/// The endpoint with the most specific `path` decides alone, and that may be `other`.
fn leave_path(own: &mut Endpoint, other: &Endpoint, report: &mut Report) {
    let Endpoint { line, scope, .. } = other;
    if own.table.is_some() && own.scope.around.may_overlap(&scope.around) {
        own.leave_out(&format!("its rules would also count in the `path` of line {line}"), report);
    } else {
        own.allow.retain(|pattern| {
            let path = pattern.path.narrower(&scope.around).unwrap_or(&scope.around).clone();
            let shared = Pattern { path, ..pattern.clone() };
            let stays = !pattern.path.may_overlap(&scope.around)
                || other.allow.iter().any(|theirs| theirs.covers(&shared));
            if !stays {
                let why = format!("it would also count in the `path` of line {line}");
                let pattern = quote(&pattern.to_string());
                report.note(own.line, format!("the allow {pattern} is left out: {why}"));
            }
            stays
        });
        if !own.allows_any() {
            own.outcome = Outcome::LeftOut;
        }
    }
}

/// Rules that only deny, for what the endpoints that are not kept refuse of those that are.
fn limits(all: &[Endpoint], report: &mut Report) -> Result<Vec<Endpoint>, ImportError> {
    let mut limits = Vec::new();
    let mut seen = HashSet::new();
    for lost in all.iter().filter(|own| own.outcome != Outcome::Kept) {
        for kept in all.iter().filter(|own| own.outcome == Outcome::Kept) {
            let Some(ports) = shared_ports(kept, lost) else { continue };
            let deny = refusals(lost, kept);
            if deny.is_empty() {
                continue;
            }
            // A rule must not name a host that no kept one does.
            let hosts = if kept.hosts.covers(&lost.hosts) { &lost.hosts } else { &kept.hosts };
            if !seen.insert((lost.line, hosts, ports.clone(), deny.clone())) {
                continue;
            }
            report.spend(lost.line, weight(&deny) + hosts.text.len() + ports.len())?;
            let host = quote(&hosts.text);
            let first = quote(&deny[0].to_string());
            let more = if deny.len() > 1 { " and more" } else { "" };
            let message = format!("so that its limits hold, {first}{more} is denied on {host}");
            report.note(lost.line, message);
            limits.push(Endpoint {
                line: lost.line,
                entry: lost.entry.clone(),
                hosts: hosts.clone(),
                ports: Some(ports),
                ranges: BTreeSet::new(),
                kind: Kind::Inspected,
                scope: Scope::all(),
                allow: Vec::new(),
                deny,
                table: None,
                outcome: Outcome::Kept,
            });
        }
    }
    Ok(limits)
}

/// What `lost` denies, and the paths at which it could decide in place of `kept`.
fn refusals(lost: &Endpoint, kept: &Endpoint) -> Vec<Pattern> {
    let is_broader = lost.scope != kept.scope && lost.scope.covers(&kept.scope);
    let has_say = match &lost.table {
        Some(table) => !is_broader || table.denies_any(),
        None => !is_broader && lost.scope != Scope::all(),
    };
    let paths = has_say.then(|| Pattern::new("*", lost.scope.around.clone()));
    lost.deny.iter().cloned().chain(paths).collect()
}

/// Entries for different programs often repeat each other, and `policy check` would warn of that.
fn drop_redundant(all: &mut [Endpoint], report: &mut Report) {
    let mut sets = Vec::from_iter(all.iter().map(|own| HashSet::from_iter(own.allow.clone())));
    for at in (0..all.len()).rev() {
        for theirs in (0..all.len()).filter(|theirs| *theirs != at) {
            if !makes_redundant(&all[theirs], &all[at]) {
                continue;
            }
            if all[theirs].allows_all() && !all[at].allows_all() && !all[at].allow.is_empty() {
                let why = format!("line {} allows any request there", all[theirs].line);
                report.note(all[at].line, format!("its allows no longer limit anything: {why}"));
            }
            let set: &HashSet<_> = &sets[theirs];
            let is_spare = |own: &Pattern| {
                let broad = |method| set.contains(&Pattern::new(method, Path::all()));
                set.contains(own) || broad("*") || broad(&own.method)
            };
            all[at].allow.retain(|own| !is_spare(own));
            sets[at] = HashSet::from_iter(all[at].allow.clone());
        }
        if all[at].outcome == Outcome::Kept && !all[at].allows_any() && all[at].deny.is_empty() {
            all[at].outcome = Outcome::LeftOut;
        }
    }
}

fn makes_redundant(other: &Endpoint, own: &Endpoint) -> bool {
    (own.outcome, other.outcome) == (Outcome::Kept, Outcome::Kept)
        && (own.kind == Kind::Tunnel) == (other.kind == Kind::Tunnel)
        && other.hosts.covers(&own.hosts)
        && other.ports.as_ref().zip(own.ports.as_ref()).is_some_and(|(a, b)| a.is_superset(b))
}
