//! Holds `compare` and `warnings` to the real decision functions, on random policies.
//!
//! For a longer run, set CASEMATE_SEEDS to the number of seeds for each test.

use std::collections::BTreeSet;

use casemate_policy::share::{Access, Share};
use casemate_policy::{Policy, Source};

use super::draft::{Draft, Field, Rng, Theme};
use super::locate;
use super::probe::{Permission, Probe, secret};
use crate::{Warning, Widening, Witness, compare, warnings};

/// For each pair of policies.
const PROBES: usize = 50;

#[derive(Debug, Default)]
struct Tally {
    wider: u64,
    /// Those of `wider` for which a random probe shows it too.
    noticed: u64,
    no_wider: u64,
    undecided: u64,
    probes: u64,
    allowed: u64,
    /// The kinds of witness that there were.
    kinds: BTreeSet<&'static str>,
}

#[test]
fn hosts_ports_and_addresses_are_compared_as_they_are_decided() {
    let kinds = "request credential stream connection address authority limit command";
    check_theme(Theme::Routes, 300, kinds);
}

#[test]
fn methods_and_paths_are_compared_as_they_are_decided() {
    check_theme(Theme::Paths, 100, "request credential");
}

#[test]
fn queries_are_compared_as_they_are_decided() {
    check_theme(Theme::Queries, 100, "query credential");
}

#[test]
fn bodies_are_compared_as_they_are_decided() {
    check_theme(Theme::Bodies, 100, "call tool field push credential");
}

#[test]
fn shares_are_compared_as_they_are_guarded() {
    check_theme(Theme::Shares, 150, "read write term");
}

#[test]
fn what_a_warning_calls_needless_can_go_without_loss() {
    let seeds = seeds(150);
    let mut removed = 0;
    for (seed, theme) in
        (0..seeds).zip([Theme::Routes, Theme::Paths, Theme::Queries].iter().cycle())
    {
        let rng = &mut Rng(seed);
        let draft = Draft::new(rng, *theme);
        let policy = draft.policy().unwrap();
        for Warning { source, message } in warnings(&policy) {
            let at = (0..draft.0.len()).find(|at| draft.source(*at) == source).unwrap();
            let mut less = draft.clone();
            if let [_, pattern, claim] = message.split('"').collect::<Vec<_>>()[..] {
                let key = if claim.contains("denies") { "deny" } else { "allow" };
                let Some(Field::Many(all)) = less.0[at].1.get_mut(key) else { panic!("{message}") };
                all.remove(all.iter().rposition(|own| own.trim_matches('\'') == pattern).unwrap());
            } else if message.starts_with("the rule allows only") {
                less.0.remove(at);
            } else {
                continue;
            }
            removed += 1;
            let without = less.policy().unwrap();
            for probe in (0..PROBES).map(|_| Probe::new(rng, *theme, [&draft, &draft])) {
                // Any deny also keeps out plain TCP and ambiguous paths.
                let is_last = less.values(&["deny"]).len() < draft.values(&["deny"]).len()
                    && matches!(&less.0[at].1["deny"], Field::Many(all) if all.is_empty());
                assert!(
                    is_last || probe.permissions(&policy) == probe.permissions(&without),
                    "seed {seed}: {message}, but see {probe:?}\n{}",
                    draft.text()
                );
            }
        }
    }
    assert!(removed > seeds / 5, "{removed}");
}

fn seeds(usual: u64) -> u64 {
    std::env::var("CASEMATE_SEEDS").map_or(usual, |count| count.parse().unwrap())
}

/// Each of `kinds` of witness must occur.
fn check_theme(theme: Theme, usual: u64, kinds: &str) {
    let mut tally = Tally::default();
    let seeds = seeds(usual);
    for seed in 0..seeds {
        let rng = &mut Rng(seed);
        let first = Draft::new(rng, theme);
        let mut second = first.edited(rng, theme);
        while rng.one_in(4) {
            second = second.edited(rng, theme);
        }
        let policies = [&first, &second].map(|draft| draft.policy().unwrap());
        let probes = Vec::from_iter((0..PROBES).map(|_| Probe::new(rng, theme, [&first, &second])));
        let permissions = policies
            .each_ref()
            .map(|own| Vec::from_iter(probes.iter().map(|it| it.permissions(own))));
        tally.probes += PROBES as u64;
        tally.allowed += permissions[0].iter().filter(|own| !own.is_empty()).count() as u64;
        for (old, new) in [(0, 1), (1, 0)] {
            let gains = permissions[new].iter().zip(&permissions[old]).map(|(new, old)| new - old);
            let gains = Vec::from_iter(probes.iter().zip(gains).filter(|own| !own.1.is_empty()));
            if let Err(why) = check(&policies[old], &policies[new], &gains, &mut tally) {
                let texts = [first.text(), second.text()];
                panic!("seed {seed}: {why}\nOLD\n{}\nNEW\n{}", texts[old], texts[new]);
            }
        }
    }
    println!("{theme:?}: {tally:?}");
    let pairs = 2 * seeds;
    assert!(tally.wider > pairs / 5 && tally.no_wider > pairs / 5, "{tally:?}");
    assert!(tally.noticed > tally.wider / 2 && tally.allowed > tally.probes / 5, "{tally:?}");
    assert!(tally.undecided <= pairs / 50, "{tally:?}");
    assert!(kinds.split(' ').all(|kind| tally.kinds.contains(kind)), "{tally:?}");
}

fn check(
    old: &Policy,
    new: &Policy,
    gains: &[(&Probe, BTreeSet<Permission>)],
    tally: &mut Tally,
) -> Result<(), String> {
    let comparison = compare(old, new, &locate);
    if let Some(own) = comparison.widenings.iter().find(|own| !is_true(own, old, new)) {
        return Err(format!("a false witness: {own:?}"));
    }
    tally.kinds.extend(comparison.widenings.iter().map(kind));
    if !comparison.undecided.is_empty() {
        tally.undecided += 1;
        return Ok(());
    }
    for (probe, gain) in gains {
        let is_reported = |permission: &Permission| {
            comparison.widenings.iter().any(|own| match (permission, &own.witness) {
                (Permission::Carry(_), _) => {
                    own.credentials.iter().any(|it| secret(new, it) == *permission)
                }
                (Permission::File(writes, _), Witness::File { writes: shown, .. }) => {
                    writes == shown
                }
                (Permission::Stream, witness) => matches!(witness, Witness::Stream { .. }),
                (Permission::Trust(_), witness) => matches!(witness, Witness::Authority { .. }),
                (_, witness) => !matches!(witness, Witness::Limit { .. } | Witness::Command { .. }),
            })
        };
        if let Some(permission) = gain.iter().find(|permission| !is_reported(permission)) {
            return Err(format!("{probe:?} gains {permission:?}, which is not in {comparison:?}"));
        }
    }
    let is_raised = |key: &&str| limit(new, key) > limit(old, key);
    if comparison.is_no_wider()
        && ["connections", "requests_per_second", "bytes_out"].iter().any(is_raised)
    {
        return Err("a limit is raised".into());
    }
    *if comparison.is_no_wider() { &mut tally.no_wider } else { &mut tally.wider } += 1;
    tally.noticed += u64::from(!gains.is_empty());
    Ok(())
}

/// Whether the new policy allows it and the old one does not, with just the credentials it names.
fn is_true(widening: &Widening, old: &Policy, new: &Policy) -> bool {
    let gain = |probe: Probe| &probe.permissions(new) - &probe.permissions(old);
    let connect =
        |host: &str, port: &u16, ip| gain(Probe::Connection(host.parse().unwrap(), *port, ip));
    let public = [11, 0, 0, 1].into();
    match &widening.witness {
        Witness::Request { host, port, method, target, body } => {
            let mut gain = gain(Probe::Request {
                host: host.parse().unwrap(),
                port: *port,
                method: method.clone(),
                target: target.clone(),
                body: body.clone().unwrap_or_default(),
            });
            let is_sent = gain.remove(&Permission::Send);
            let named = widening.credentials.iter().map(|name| secret(new, name)).collect();
            gain == named && (is_sent || !gain.is_empty())
        }
        Witness::Stream { host, port } => connect(host, port, public).contains(&Permission::Stream),
        Witness::Connection { host, port, address: None } => {
            connect(host, port, public).contains(&Permission::Connect)
        }
        Witness::Connection { host, port, address: Some(to) } => connect(host, port, to.ip())
            .iter()
            .any(|own| matches!(own, Permission::Reach(at, _) if at == to)),
        Witness::Authority { host, port, file } => {
            connect(host, port, public).contains(&Permission::Trust(file.clone()))
        }
        Witness::File { path, term: Some(term), .. } if term.ends_with(" in all") => {
            let total = |policy: &Policy| {
                let gives =
                    |own: &&Share| own.access == Access::ReadWrite && own.host.starts_with(path);
                let amount = |own: &Share| match term.starts_with("files") {
                    true => own.limits.files.into(),
                    false => own.limits.bytes_written,
                };
                policy.shares.iter().filter(gives).map(amount).sum::<u64>()
            };
            total(new) > total(old) && term.contains(&format!(" {} ", total(new)))
        }
        Witness::File { path, writes, term } => {
            gain(Probe::File(path.clone())).contains(&Permission::File(*writes, term.clone()))
        }
        Witness::Limit { key, value } => {
            value.unwrap_or(u64::MAX) == limit(new, key) && limit(new, key) > limit(old, key)
        }
        Witness::Command { words } => {
            let command = Some(Source::Command(words.clone()));
            let runs = |policy: &Policy| policy.credentials.values().any(|own| own.from == command);
            runs(new) && !runs(old)
        }
        // No draft names a header or has a [ceiling].
        Witness::Header { .. } | Witness::Flag { .. } => false,
    }
}

fn kind(widening: &Widening) -> &'static str {
    match &widening.witness {
        _ if !widening.credentials.is_empty() => "credential",
        Witness::Request { body: Some(body), .. } => {
            let marks =
                [("params", "tool"), ("method", "call"), ("query", "field"), ("refs/", "push")];
            marks.iter().find(|(mark, _)| body.contains(mark)).map_or("body", |(_, kind)| kind)
        }
        Witness::Request { target, .. } if target.contains('?') => "query",
        Witness::Request { .. } => "request",
        Witness::Stream { .. } => "stream",
        Witness::Connection { address: None, .. } => "connection",
        Witness::Connection { .. } => "address",
        Witness::Authority { .. } => "authority",
        Witness::File { term: Some(_), .. } => "term",
        Witness::File { writes: true, .. } => "write",
        Witness::File { .. } => "read",
        Witness::Limit { .. } => "limit",
        Witness::Command { .. } => "command",
        Witness::Header { .. } => "header",
        Witness::Flag { .. } => "flag",
    }
}

fn limit(policy: &Policy, key: &str) -> u64 {
    serde_json::to_value(policy.limits).unwrap()[key].as_u64().unwrap_or(u64::MAX)
}
