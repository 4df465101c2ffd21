//! Times a decision among 1,000 rules beside one among 10, and a comparison of two policies of 200
//! rules. It fails where a promise is missed. Run: cargo bench --package casemate-policy-analysis

use std::error::Error;
use std::hint::black_box;
use std::path::Path;
use std::time::{Duration, Instant};

use casemate_policy::{Host, Policy, Request};
use casemate_policy_analysis::compare;

/// How many times dearer a decision may be among 1,000 rules than among 10.
const MOST_RATIO: f64 = 5.0;
const MOST_COMPARISON: Duration = Duration::from_secs(1);
/// The median counts.
const ROUNDS: usize = 7;
const DECISIONS: u32 = 20_000;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// Gives the host of the rule with some number, and the path beneath which it allows.
type Layout = fn(usize) -> (String, String);

const LAYOUTS: [(&str, Layout); 4] = [
    ("many hosts", |n| (format!("h{n}.example.com"), "/v1".into())),
    ("many wildcard hosts", |n| (format!("**.h{n}.example.com"), "/v1".into())),
    ("one host, many paths", |n| ("example.com".into(), format!("/repos/r{n}"))),
    ("one host, paths after a *", |n| ("example.com".into(), format!("/repos/*/r{n}"))),
];

fn main() -> Result<()> {
    let mut is_kept = true;
    for (name, layout) in LAYOUTS {
        let few = decision(layout, 10)?;
        let many = decision(layout, 1000)?;
        let ratio = many.div_duration_f64(few);
        println!("decide, {name}: {few:.1?} among 10, {many:.1?} among 1,000, {ratio:.1} times");
        is_kept &= ratio <= MOST_RATIO;
    }
    for (name, layout) in LAYOUTS {
        // No pattern is the same in both, so that each takes a proof.
        let wide = policy(layout, 200, "'GET @/**', 'POST @/issues/*'", "'* @/keys/*.pem'")?;
        let narrow = policy(layout, 200, "'GET @/*/**', 'POST @/issues/n*'", "'* @/keys/**'")?;
        let proof = comparison(&wide, &narrow, 0);
        let search = comparison(&narrow, &wide, 200);
        println!("diff, {name}: {proof:.1?} for no wider, {search:.1?} with all 200 rules wider");
        is_kept &= proof.max(search) <= MOST_COMPARISON;
    }
    if is_kept { Ok(()) } else { Err("a ratio is above 5, or a diff took over a second".into()) }
}

/// The requests go to all of the rules in turn. Half are allowed, and half refused.
fn decision(layout: Layout, rules: usize) -> Result<Duration> {
    let policy = policy(layout, rules, "'GET @/**', 'POST @/issues/*'", "'* @/keys/**'")?;
    let mut requests = Vec::new();
    for (host, path) in (0..rules).map(layout) {
        let host = host.replace("**", "api").parse::<Host>()?;
        let path = path.replace('*', "acme");
        for (method, rest, is_allowed) in [
            ("GET", "issues/7?page=2", true),
            ("POST", "issues/7", true),
            ("GET", "keys/7", false),
            ("PUT", "issues/7", false),
        ] {
            requests.push((host.clone(), method, format!("{path}/{rest}"), is_allowed));
        }
    }
    let round = || {
        for (_, (host, method, target, is_allowed)) in (0..DECISIONS).zip(requests.iter().cycle()) {
            let request = Request { host, port: 443, method, target, content: None };
            assert!(black_box(policy.decide_connect(host, 443)).is_ok());
            assert_eq!(policy.decide_request(black_box(request)).is_ok(), *is_allowed);
        }
    };
    Ok(median(round) / DECISIONS)
}

fn comparison(old: &Policy, new: &Policy, least_widenings: usize) -> Duration {
    median(|| {
        let found = compare(old, new, &|directory: &Path, path| directory.join(path));
        assert_eq!(found.undecided.first(), None);
        assert_eq!(found.is_no_wider(), least_widenings == 0);
        assert!(found.widenings.len() >= least_widenings);
    })
}

/// In the patterns, `@` stands for the rule's path.
fn policy(layout: Layout, rules: usize, allow: &str, deny: &str) -> Result<Policy> {
    let rule = |(host, path): (String, String)| {
        format!("[[egress]]\nhost = '{host}'\nallow = [{allow}]\ndeny = [{deny}]\n")
            .replace('@', &path)
    };
    let rules = String::from_iter((0..rules).map(layout).map(rule));
    Ok(Policy::parse("policy.toml", format!("version = 1\n{rules}").as_bytes())?)
}

fn median(work: impl Fn()) -> Duration {
    let mut times = [(); ROUNDS].map(|()| {
        let start = Instant::now();
        work();
        start.elapsed()
    });
    times.sort();
    times[ROUNDS / 2]
}
