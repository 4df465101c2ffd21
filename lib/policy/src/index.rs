//! Finds the rules and patterns that could match a request, without looking at the others.

use std::collections::{BTreeSet, HashMap};
use std::ops::{Deref, DerefMut};
use std::sync::OnceLock;

use serde::{Deserialize, Serialize};

use crate::host::{Host, HostPattern, Kind};
use crate::pattern::{Readings, RequestPattern};
use crate::rule::{Protocol, Rule};

/// A list of rules. Its index is built on first use, and dropped at any change.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Rules {
    list: Vec<Rule>,
    #[serde(skip)]
    index: OnceLock<Index>,
}

#[derive(Clone, Debug, Default)]
struct Index {
    groups: Vec<Group>,
    exact: HashMap<Host, Site>,
    /// By the name after the wildcard.
    children: HashMap<String, Site>,
    descendants: HashMap<String, Site>,
}

/// The rules with one `host`.
#[derive(Clone, Debug)]
struct Site {
    first: usize,
    groups: HashMap<u16, Vec<usize>>,
}

/// The rules with one `host` and the same ports.
#[derive(Clone, Debug, Default)]
pub struct Group {
    pub(crate) narrowness: usize,
    /// Their places in the policy.
    pub rules: Vec<usize>,
    /// One with `connect_to` if there is one, and otherwise the first.
    pub(crate) route: usize,
    /// Those with `addresses` or `ca`.
    pub(crate) trusting: Vec<usize>,
    /// Those that allow any request.
    pub(crate) open: Vec<usize>,
    pub(crate) has_http: bool,
    pub(crate) has_credential: bool,
    /// Whether a rule can refuse a request that another allows.
    pub(crate) can_refuse: bool,
    patterns: Tree,
}

/// One of a rule's patterns, by its list and its place there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Entry {
    Deny(usize),
    BodyRule(usize),
    Allow(usize),
}

/// Patterns, by the segments that come before their first `**`.
#[derive(Clone, Debug, Default)]
struct Tree(Vec<Node>);

#[derive(Clone, Debug, Default)]
struct Node {
    entries: Vec<(usize, Entry)>,
    below: HashMap<String, usize>,
    /// For the segments with a star.
    any: Option<usize>,
}

impl Index {
    fn new(rules: &[Rule]) -> Self {
        let mut index = Self::default();
        let mut known = HashMap::new();
        for (at, rule) in rules.iter().enumerate() {
            let new = Site { first: at, groups: HashMap::new() };
            let site = match &rule.host {
                HostPattern::Exact(host) => index.exact.entry(host.clone()).or_insert(new),
                HostPattern::Children(name) => index.children.entry(name.clone()).or_insert(new),
                HostPattern::Descendants(name) => {
                    index.descendants.entry(name.clone()).or_insert(new)
                }
            };
            let group = *known.entry((&rule.host, &rule.ports)).or_insert_with(|| {
                let number = index.groups.len();
                let narrowness = rule.host.narrowness();
                for port in &rule.ports {
                    site.groups.entry(*port).or_default().push(number);
                }
                index.groups.push(Group { narrowness, route: at, ..Group::default() });
                number
            });
            index.groups[group].add(at, rules);
        }
        index
    }
}

impl Deref for Rules {
    type Target = Vec<Rule>;

    fn deref(&self) -> &Vec<Rule> {
        &self.list
    }
}

impl DerefMut for Rules {
    fn deref_mut(&mut self) -> &mut Vec<Rule> {
        self.index.take();
        &mut self.list
    }
}

impl Rules {
    /// The first of the narrowest rules for a host.
    pub(crate) fn narrowest(&self, host: &Host) -> Option<&Rule> {
        self.sites(host).next().map(|site| &self.list[site.first])
    }

    /// The narrowest first.
    pub(crate) fn groups(&self, host: &Host, port: u16) -> Vec<&Group> {
        let numbers = self.sites(host).filter_map(|site| site.groups.get(&port)).flatten();
        numbers.map(|number| &self.index().groups[*number]).collect()
    }

    /// Those at which a rule covers `host`.
    pub fn ports(&self, host: &Host) -> BTreeSet<u16> {
        self.sites(host).flat_map(|site| site.groups.keys().copied()).collect()
    }

    fn index(&self) -> &Index {
        self.index.get_or_init(|| Index::new(&self.list))
    }

    fn sites(&self, host: &Host) -> impl Iterator<Item = &Site> {
        let index = self.index();
        let name = if let Kind::Name(name) = &host.0 { name.as_str() } else { "" };
        let parents = || name.match_indices('.').map(|(at, _)| &name[at + 1..]);
        let child = parents().next().and_then(|parent| index.children.get(parent));
        let descendants = parents().filter_map(|parent| index.descendants.get(parent));
        index.exact.get(host).into_iter().chain(child).chain(descendants)
    }
}

impl Group {
    fn add(&mut self, at: usize, rules: &[Rule]) {
        let rule = &rules[at];
        self.rules.push(at);
        if rule.connect_to.is_some() && rules[self.route].connect_to.is_none() {
            self.route = at;
        }
        self.trusting.extend((!rule.addresses.is_empty() || rule.ca.is_some()).then_some(at));
        self.open.extend(rule.allow.is_none().then_some(at));
        self.has_http |= rule.protocol == Protocol::Http;
        self.has_credential |= rule.credential.is_some();
        self.can_refuse |= !rule.deny.is_empty() || !rule.inside.is_empty();
        let mut add = |entry, pattern| self.patterns.add(pattern, (at, entry));
        (0..).zip(rule.allow.iter().flatten()).for_each(|(n, own)| add(Entry::Allow(n), own));
        (0..).zip(&rule.deny).for_each(|(n, own)| add(Entry::Deny(n), own));
        (0..).zip(&rule.inside).for_each(|(n, own)| add(Entry::BodyRule(n), &own.request));
    }

    /// Each pattern that could match the path in any way, with its rule, in the order of the policy.
    pub(crate) fn candidates(&self, path: &Readings) -> Vec<(usize, Entry)> {
        let nodes = &self.patterns.0;
        let mut found = Vec::new();
        for view in path.loose_views() {
            let mut open = Vec::from_iter(nodes.first().map(|root| (root, &view[..])));
            while let Some((node, segments)) = open.pop() {
                found.extend(&node.entries);
                if let [segment, rest @ ..] = segments {
                    let below = node.below.get(segment).into_iter().chain(&node.any);
                    open.extend(below.map(|at| (&nodes[*at], rest)));
                }
            }
        }
        found.sort_unstable();
        found.dedup();
        found
    }
}

impl Tree {
    fn add(&mut self, pattern: &RequestPattern, entry: (usize, Entry)) {
        self.0.resize(self.0.len().max(1), Node::default());
        for start in &pattern.starts {
            let mut node = 0;
            for segment in start {
                let new = self.0.len();
                node = *match segment {
                    Some(text) => self.0[node].below.entry(text.clone()).or_insert(new),
                    None => self.0[node].any.get_or_insert(new),
                };
                self.0.resize(new.max(node + 1), Node::default());
            }
            self.0[node].entries.push(entry);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::wildcard::Strictness::{Loose, Strict};

    const PATTERN: &str = r"(/(a|a|B|\*|\*|\*|\*\*|a\*|\*\.|\*%3B|a%2Fb|%20|)){1,3}";

    proptest! {
        #![proptest_config(ProptestConfig { cases: 500, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        /// Decisions and proofs take the same short cuts, so neither would show the other's.
        #[test]
        fn no_short_cut_passes_over_a_pattern_that_matches(
            patterns in prop::collection::vec(PATTERN, 8),
            path in r"(/(a|a|a|b|B|a\.|a;|a%3F|;|%20|a%2Fb|a%252Fb|)){1,3}",
        ) {
            let Ok(path) = Readings::of(&path) else { return Ok(()) };
            let parse = |text| format!("GET {text}").parse::<RequestPattern>().ok();
            let patterns = Vec::from_iter(patterns.iter().filter_map(parse));
            let mut group = Group::default();
            (0..).zip(&patterns).for_each(|(at, own)| group.patterns.add(own, (at, Entry::Deny(0))));
            let found = group.candidates(&path);
            for (at, own) in patterns.iter().enumerate() {
                if own.matches_path(&path, Strict) || own.matches_path(&path, Loose) {
                    prop_assert!(found.contains(&(at, Entry::Deny(0))), "{own}");
                    let mut strict = patterns.iter().filter(|other| other.matches_path(&path, Strict));
                    prop_assert!(strict.all(|other| other.may_overlap(own)), "{own}");
                }
            }
        }
    }
}
