//! Policies that are made to blow a proof up. Each must end as undecided, in little memory.
//!
//! No test looks at a clock: a proof counts its steps. They have a process to themselves and take
//! turns, so that its peak of memory is theirs.
#![cfg(test)]

use std::path::Path;
use std::sync::{Mutex, PoisonError};

use casemate_policy::Policy;
use casemate_policy_analysis::{Comparison, compare, warnings};

/// With the two policies themselves.
const MOST_MIB: u64 = 256;

#[test]
fn a_search_with_exponentially_many_states_ends_and_the_next_is_still_made() {
    let old = rule("a.test", &format!("deny = ['* /**/a{}/b']", "/*".repeat(20)));
    let hard = format!("{old}allow = ['GET {}{}/b']\n", "/**/a".repeat(10), "/*".repeat(20));
    let found = undecided("", &(hard + &rule("b.test", "")));
    assert!(found.widenings.iter().any(|own| own.to_string() == "GET https://b.test/"));
}

#[test]
fn a_pattern_with_thousands_of_wildcards_is_not_built() {
    for target in [
        "/**".repeat(20_000),
        format!("/{}", "*.".repeat(20_000)),
        format!("/?q={}", "*".repeat(20_000)),
    ] {
        undecided("", &rule("a.test", &format!("allow = ['GET {target}']")));
    }
}

#[test]
fn a_pattern_with_thousands_of_parameters_ends() {
    let query = String::from_iter((0..20_000).map(|n| format!("p{n}=*&")));
    undecided("", &rule("a.test", &format!("allow = ['GET /?{query}z=*']")));
}

#[test]
fn many_hosts_times_many_ports_end() {
    let label = "a".repeat(60);
    let hosts = (0..300).map(|n| rule(&format!("{label}.{label}.{label}.h{n}.test"), ""));
    let ports = rule("**.test", &format!("ports = [{}]", list(60_000, |n| (n + 1).to_string())));
    let policy = ports + &String::from_iter(hosts);
    undecided(&policy, &policy);
}

#[test]
fn many_hosts_times_many_patterns_end() {
    let hosts = String::from_iter((0..5000).map(|n| rule(&format!("h{n}.test"), "")));
    let patterns = list(2000, |n| format!("'GET /{}{n}'", "a".repeat(200)));
    let policy = rule("*.test", &format!("allow = [{patterns}]")) + &hosts;
    undecided(&policy, &policy);
}

#[test]
fn many_ranges_end() {
    let ranges = list(20_000, |n| format!("'10.0.{}.{}'", n / 256, n % 256));
    let policy = rule("a.test", &format!("addresses = [{ranges}]"));
    undecided(&policy, &policy);
}

#[test]
fn many_shares_with_many_patterns_end() {
    let shares = |letter: char| {
        let share = |at| {
            let globs = list(1000, |n| format!("'*{letter}{at}?{n}'"));
            format!("[[shares]]\nhost = '/r'\nguest = '/g{at}'\nhide = [{globs}]\n")
        };
        String::from_iter((0..32).map(share))
    };
    undecided(&shares('a'), &shares('b'));
}

#[test]
fn too_many_credentials_are_not_compared() {
    let policy = String::from_iter((0..257).map(|n| format!("[credentials.c{n}]\n")));
    assert!(undecided(&policy, &policy).undecided[0].contains("at most 256 credentials"));
}

#[test]
fn many_repositories_times_many_branches_are_refused_when_read() {
    let names = list(20_000, |n| format!("'/{n}'"));
    let text = rule("a.test", &format!("git = {{ repos = [{names}], push = [{names}] }}"));
    let error = Policy::parse("p", format!("version = 1\n{text}").as_bytes()).unwrap_err();
    assert!(error.to_string().starts_with("p:2: `repos` times `push`"), "{error}");
}

/// Looks for the new policy's dead rules too, which must end as well.
#[track_caller]
fn undecided(old: &str, new: &str) -> Comparison {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    let parse = |text| Policy::parse("p", format!("version = 1\n{text}").as_bytes()).unwrap();
    let old = parse(old);
    let new = parse(new);
    let found = compare(&old, &new, &|directory: &Path, path| directory.join(path));
    warnings(&new);
    assert!(!found.undecided.is_empty() && !found.is_no_wider());
    assert!(peak_mib() <= MOST_MIB, "{} MiB", peak_mib());
    found
}

fn peak_mib() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    peak.trim().trim_end_matches(" kB").parse::<u64>().unwrap() >> 10
}

fn rule(host: &str, keys: &str) -> String {
    format!("[[egress]]\nhost = '{host}'\n{keys}\n")
}

fn list(count: usize, item: impl Fn(usize) -> String) -> String {
    Vec::from_iter((0..count).map(item)).join(",")
}
