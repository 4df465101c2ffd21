//! Decides what may be done at each path of a share.
//!
//! A path is read a name at a time, keeping how far each pattern has matched. That also tells what
//! a rule could still match further down, which is what a symbolic link must be judged by.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::glob::{self, Glob, Part};
use super::{Access, Share};

/// A pattern of the host's paths that guests may not see, or may not change.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PathRule {
    parts: Vec<Part>,
    hides: bool,
    refusal: Refusal,
}

/// Why something may not be done.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Refusal {
    /// The file and line or the flag of the rule, or the name of a built-in one.
    pub rule: String,
    /// The rest of a sentence that starts with a path.
    pub reason: String,
    /// What would allow it.
    pub remedy: Option<String>,
}

impl Refusal {
    /// One that nothing would lift.
    pub fn new(rule: &str, reason: impl Into<String>) -> Self {
        Self { rule: rule.into(), reason: reason.into(), remedy: None }
    }
}

impl PathRule {
    /// Hides an absolute path.
    pub fn hide(path: &Path, refusal: Refusal) -> Self {
        Self { parts: glob::literal(path).collect(), hides: true, refusal }
    }

    /// Keeps an absolute path from change.
    pub fn protect(path: &Path, refusal: Refusal) -> Self {
        Self { hides: false, ..Self::hide(path, refusal) }
    }

    fn beneath(share: &Share, pattern: &Glob, hides: bool) -> Self {
        let state = if hides { "hidden" } else { "read-only" };
        let refusal = Refusal::new(&share.source, format!("is {state} by {:?}", pattern.text()));
        let parts = glob::literal(&share.host).chain(pattern.parts().iter().cloned()).collect();
        Self { parts, hides, refusal }
    }
}

/// The rules of one share.
#[derive(Debug, Serialize, Deserialize)]
pub struct Guard {
    rules: Vec<PathRule>,
    root: PathState,
}

/// A path, as far as the rules care.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct PathState {
    /// Each rule that could yet match, with the part of it that comes next.
    live: Vec<(usize, usize)>,
    hidden_by: Option<usize>,
    protected_by: Option<usize>,
}

impl Guard {
    /// Joins the rules of `share` with those of the sandbox's `others`, so that a second share of
    /// the same files is no way round them. All host paths are absolute, and free of links.
    pub fn new(share: &Share, others: &[Share], extra: &[PathRule]) -> Self {
        let mut rules = extra.to_vec();
        for other in others.iter().filter(|other| !other.is(share)).chain([share]) {
            rules.extend(other.hide.iter().map(|glob| PathRule::beneath(other, glob, true)));
            rules.extend(other.read_only.iter().map(|glob| PathRule::beneath(other, glob, false)));
            let is_within = other.host.starts_with(&share.host) && other.host != share.host;
            if other.access == Access::ReadOnly && (is_within || other.is(share)) {
                let refusal = Refusal::new(&other.source, "is in a read-only share");
                rules.push(PathRule::protect(&other.host, refusal));
            }
        }
        let mut guard = Self { rules, root: PathState::default() };
        let mut top = PathState::default();
        (0..guard.rules.len()).for_each(|rule| guard.reach(&mut top, rule, 0));
        guard.root = guard.descend(&top, share.host.as_os_str().as_bytes());
        guard
    }

    /// The share itself.
    pub fn root(&self) -> &PathState {
        &self.root
    }

    /// The state of a path within `parent`.
    pub fn descend(&self, parent: &PathState, path: &[u8]) -> PathState {
        let names = path.split(|byte| *byte == b'/').filter(|name| !name.is_empty());
        names.fold(parent.clone(), |state, name| self.enter(&state, name))
    }

    /// The state of `name` within `parent`.
    pub fn enter(&self, parent: &PathState, name: &[u8]) -> PathState {
        let mut state = PathState { live: Vec::new(), ..*parent };
        let name = if parent.live.is_empty() { Vec::new() } else { glob::folded(name) };
        for &(rule, at) in &parent.live {
            match &self.rules[rule].parts[at] {
                Part::Names => self.reach(&mut state, rule, at),
                Part::Name(own) if glob::matches(own, &name) => {
                    self.reach(&mut state, rule, at + 1)
                }
                Part::Name(_) => {}
            }
        }
        state.live.sort_unstable();
        state.live.dedup();
        state
    }

    /// Why it may not be seen.
    pub fn hidden(&self, state: &PathState) -> Option<&Refusal> {
        state.hidden_by.map(|rule| &self.rules[rule].refusal)
    }

    /// Why it may not be made, changed or removed.
    pub fn protected(&self, state: &PathState) -> Option<&Refusal> {
        state.hidden_by.or(state.protected_by).map(|rule| &self.rules[rule].refusal)
    }

    /// Why it may not be a symbolic link: a rule names paths through it, which would then be other
    /// files. A pattern that matches at any depth of the share holds wherever the link leads.
    pub fn leads_to_protected(&self, state: &PathState) -> Option<&Refusal> {
        let holds_anywhere = |&(rule, at): &(usize, usize)| {
            let is_any_depth = |at: usize| {
                self.rules[rule].parts[at] == Part::Names && self.root.live.contains(&(rule, at))
            };
            is_any_depth(at) || at.checked_sub(1).is_some_and(is_any_depth)
        };
        let (rule, _) = state.live.iter().find(|own| !holds_anywhere(own))?;
        Some(&self.rules[*rule].refusal)
    }

    /// Whether it, or anything that could be beneath it, is hidden.
    pub fn may_hide(&self, state: &PathState) -> bool {
        state.hidden_by.is_some() || state.live.iter().any(|(rule, _)| self.rules[*rule].hides)
    }

    fn reach(&self, state: &mut PathState, rule: usize, at: usize) {
        match self.rules[rule].parts.get(at) {
            None if self.rules[rule].hides => state.hidden_by = state.hidden_by.or(Some(rule)),
            None => state.protected_by = state.protected_by.or(Some(rule)),
            Some(part) => {
                state.live.push((rule, at));
                if *part == Part::Names {
                    self.reach(state, rule, at + 1);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn share(flag: &str, hide: &[&str], read_only: &[&str]) -> Share {
        let globs = |list: &[&str]| list.iter().map(|text| text.parse().unwrap()).collect();
        let share = Share::from_flag(flag, flag.into()).unwrap();
        Share { hide: globs(hide), read_only: globs(read_only), ..share }
    }

    /// A letter for each path: hidden, protected, no link may be there, or free.
    fn verdicts(share: &Share, others: &[Share], paths: &str) -> String {
        let guard = Guard::new(share, others, &[]);
        let verdict = |path: &str| {
            let state = guard.descend(guard.root(), path.as_bytes());
            let tests = [Guard::hidden, Guard::protected, Guard::leads_to_protected];
            let first = tests.iter().position(|test| test(&guard, &state).is_some());
            ['h', 'p', 'l', '-'][first.unwrap_or(3)]
        };
        paths.split(' ').map(verdict).collect()
    }

    #[test]
    fn a_bare_name_matches_at_any_depth_and_a_path_from_the_root() {
        let share = share("/r:/w", &[".env", "keys/**"], &["/Makefile", "a/*/c"]);
        assert_eq!(verdicts(&share, &[], ".env x/y/.ENV .env/x keys keys/x x/keys"), "hhhhh-");
        assert_eq!(verdicts(&share, &[], "Makefile x/Makefile a a/b a/b/c/d a/b/d"), "p-llp-");
    }

    #[test]
    fn a_link_is_refused_only_where_a_rule_has_begun_to_match() {
        let share = share("/r:/w", &["**/conf/key"], &["src/**/gen.rs"]);
        assert_eq!(verdicts(&share, &[], "x x/conf x/conf/y src/a/b src/a/gen.rs"), "-l-lp");
    }

    #[test]
    fn another_share_of_the_same_files_keeps_their_rules() {
        let all = [share("/r/in:/a", &["/key", "**/.env"], &[]), share("/r/ro:/b:ro", &[], &[])];
        assert_eq!(verdicts(&share("/r:/w", &[], &[]), &all, "in/key key ro/x in"), "h-pl");
        assert_eq!(verdicts(&share("/r/in/x:/w", &[], &[]), &all, ".env key"), "h-");
        assert_eq!(verdicts(&share("/r/ro/out:/w", &[], &[]), &all, "x"), "-");
        assert_eq!(verdicts(&all[1], &all, "x"), "p");
    }
}
