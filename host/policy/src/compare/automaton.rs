//! Regular languages, and the search for a word that is in some of them and not in others.

use std::collections::{BTreeSet, HashMap};
use std::sync::LazyLock;

use casemate_policy::fold::fold_char;

use super::budget::{Budget, Limit};

/// The steps that a node of a search takes to keep, apart from its states.
const NODE_STEPS: usize = 160;

/// Each character that folding changes, with what it becomes. All lie in the first two planes.
static CASED: LazyLock<Vec<(char, Vec<char>)>> = LazyLock::new(|| {
    let all = ('A'..'\u{20000}').filter(|c| !fold_char(*c).eq([*c]));
    all.map(|c| (c, fold_char(c).collect())).collect()
});

/// A regular expression.
#[derive(Clone)]
pub(super) enum Regex {
    Class(Class),
    Concat(Vec<Regex>),
    Alt(Vec<Regex>),
    Star(Box<Regex>),
}

#[derive(Clone, Copy)]
pub(super) enum Class {
    Is(char),
    Where(fn(char) -> bool),
    /// Any character but a slash, with all that it folds to.
    Whole,
}

/// Glushkov's automaton: after the start, a state for each class in the expression.
pub(super) struct Language {
    classes: Vec<Class>,
    follow: Vec<Vec<usize>>,
    accepts: Vec<bool>,
    ignores_case: bool,
}

/// Asks for words that are in all of `within` and none of `invalid`, and in few of `avoid`.
pub(super) struct Search<'a> {
    pub(super) within: Vec<&'a Language>,
    pub(super) invalid: Vec<&'a Language>,
    pub(super) avoid: Vec<&'a Language>,
    /// Sets of characters that no `Class::Where` tells apart. All others must be like a letter.
    pub(super) kinds: &'a [&'a str],
}

/// A word, and the places in `avoid` of the languages that it is in.
pub(super) type Outcome = (String, BTreeSet<usize>);

/// A character, and what it folds to.
type Letter<'a> = (char, &'a [char]);

struct Node {
    within: Vec<usize>,
    /// Each state that any other language is in, in order.
    others: Vec<(usize, usize)>,
    /// The node before it, and the character that leads from there.
    from: Option<(usize, char)>,
}

impl Regex {
    pub(super) fn text(text: &str) -> Self {
        Self::Concat(text.chars().map(|c| Self::Class(Class::Is(c))).collect())
    }

    pub(super) fn one(test: fn(char) -> bool) -> Self {
        Self::Class(Class::Where(test))
    }

    pub(super) fn any(test: fn(char) -> bool) -> Self {
        Self::one(test).star()
    }

    pub(super) fn star(self) -> Self {
        Self::Star(Box::new(self))
    }

    pub(super) fn optional(self) -> Self {
        Self::Alt(vec![self, Self::Concat(Vec::new())])
    }

    pub(super) fn then(self, next: Self) -> Self {
        match self {
            Self::Concat(mut all) => {
                all.push(next);
                Self::Concat(all)
            }
            first => Self::Concat(vec![first, next]),
        }
    }

    pub(super) fn language(&self, ignores_case: bool) -> Language {
        let classes = vec![Class::Whole];
        let follow = vec![Vec::new()];
        let mut language = Language { classes, follow, accepts: Vec::new(), ignores_case };
        let last = language.add(self, vec![0]);
        language.accepts = vec![false; language.classes.len()];
        last.iter().for_each(|state| language.accepts[*state] = true);
        language
    }
}

impl Language {
    /// Lets `regex` follow any state of `before`. Returns those in which it can end.
    fn add(&mut self, regex: &Regex, before: Vec<usize>) -> Vec<usize> {
        let new = self.classes.len();
        let mut last = match regex {
            Regex::Class(class) => {
                self.classes.push(*class);
                self.follow.push(Vec::new());
                before.iter().for_each(|state| self.follow[*state].push(new));
                vec![new]
            }
            Regex::Concat(parts) => parts.iter().fold(before, |before, own| self.add(own, before)),
            Regex::Alt(all) => all.iter().flat_map(|own| self.add(own, before.clone())).collect(),
            Regex::Star(regex) => {
                let last = self.add(regex, before.clone());
                let first = before.first().into_iter().flat_map(|state| &self.follow[*state]);
                let first = Vec::from_iter(first.copied().filter(|state| *state >= new));
                let ends = last.iter().filter(|state| **state >= new);
                ends.for_each(|state| self.follow[*state].extend(&first));
                [before, last].concat()
            }
        };
        last.sort_unstable();
        last.dedup();
        last
    }

    fn has(&self, word: &str, budget: &Budget) -> Result<bool, Limit> {
        let mut states = vec![0];
        let mut folded = Vec::new();
        for c in word.chars() {
            let letter = letter(c, &mut folded);
            let mut next = Vec::new();
            for state in states {
                budget.spend(4 + self.step(state, letter, &mut |state| next.push(state)))?;
            }
            if next.is_empty() {
                return Ok(false);
            }
            next.sort_unstable();
            next.dedup();
            states = next;
        }
        Ok(states.iter().any(|state| self.accepts[*state]))
    }

    /// Gives `reach` each state that a character leads to. Returns how many it tried.
    fn step(&self, state: usize, (c, folded): Letter, reach: &mut impl FnMut(usize)) -> usize {
        let alone = [c];
        self.walk(state, if self.ignores_case { folded } else { &alone }, reach)
    }

    fn walk(&self, state: usize, text: &[char], reach: &mut impl FnMut(usize)) -> usize {
        let [c, rest @ ..] = text else {
            reach(state);
            return 0;
        };
        let mut tried = self.follow[state].len();
        for &next in &self.follow[state] {
            match self.classes[next] {
                Class::Is(own) if own == *c => tried += self.walk(next, rest, reach),
                Class::Where(test) if test(*c) => tried += self.walk(next, rest, reach),
                Class::Whole if *c != '/' => reach(next),
                _ => {}
            }
        }
        tried
    }
}

impl Search<'_> {
    /// A shortest word for each least set of `avoid`. It ends at the first that avoids them all.
    ///
    /// Few of `invalid` tend to matter, and each multiplies the states. So one is heeded only once
    /// it has had a word that was found.
    pub(super) fn run(&self, budget: &Budget) -> Result<Vec<Outcome>, Limit> {
        budget.with_part(|budget| {
            let mut others = self.avoid.clone();
            loop {
                let outcomes = self.explore(&others, budget)?;
                let count = others.len();
                'languages: for own in &self.invalid {
                    for (word, _) in &outcomes {
                        if own.has(word, budget)? {
                            others.push(own);
                            continue 'languages;
                        }
                    }
                }
                if others.len() == count {
                    return Ok(outcomes);
                }
            }
        })
    }

    /// Breadth first, without the nodes that are in all the states of an earlier one, and more.
    /// `others` are `avoid`, and then some of `invalid`.
    fn explore(&self, others: &[&Language], budget: &Budget) -> Result<Vec<Outcome>, Limit> {
        let start = (0..others.len()).map(|language| (language, 0)).collect();
        let start = Node { within: vec![0; self.within.len()], others: start, from: None };
        let mut nodes = vec![start];
        let mut outcomes = Vec::new();
        let mut at = 0;
        let mut seen = HashMap::new();
        let mut folded = Vec::new();
        let mut next = Vec::new();
        while let Some(node) = nodes.get(at) {
            if self.within.iter().zip(&node.within).all(|(own, state)| own.accepts[*state]) {
                let met = node.others.iter().filter(|(own, state)| others[*own].accepts[*state]);
                let met = BTreeSet::from_iter(met.map(|(own, _)| *own));
                if met.is_empty() {
                    return Ok(vec![(word(&nodes, at), met)]);
                } else if met.last() < Some(&self.avoid.len()) {
                    budget.spend(2 * outcomes.len() * met.len())?;
                    keep_least(&mut outcomes, (at, met));
                }
            }
            for c in self.characters(node, others, budget)? {
                let letter = letter(c, &mut folded);
                let tuples = self.successors(&nodes[at], letter, budget)?;
                if tuples.is_empty() {
                    continue;
                }
                next.clear();
                for &(own, state) in &nodes[at].others {
                    let reach = &mut |state| next.push((own, state));
                    budget.spend(1 + others[own].step(state, letter, reach))?;
                }
                next.sort_unstable();
                next.dedup();
                for within in tuples.chunks(self.within.len()) {
                    let earlier: &[usize] = seen.get(within).map_or(&[], Vec::as_slice);
                    budget.spend(8 + earlier.len() * (1 + next.len() / 4))?;
                    if !earlier.iter().any(|own| is_subset(&nodes[*own].others, &next)) {
                        budget.spend(NODE_STEPS + size_of_val(&next[..]))?;
                        seen.entry(within.to_vec()).or_insert_with(Vec::new).push(nodes.len());
                        let within = within.to_vec();
                        let others = next.clone();
                        nodes.push(Node { within, others, from: Some((at, c)) });
                    }
                }
            }
            at += 1;
        }
        let spell = |(at, met)| {
            let word = word(&nodes, at);
            budget.spend(word.len()).map(|()| (word, met))
        };
        outcomes.into_iter().map(spell).collect()
    }

    /// Each way for all of `within` to go on, one after another.
    fn successors(&self, node: &Node, c: Letter, budget: &Budget) -> Result<Vec<usize>, Limit> {
        let mut tuples = Vec::new();
        for (at, (own, state)) in self.within.iter().zip(&node.within).enumerate() {
            let mut next = Vec::new();
            budget.spend(4 + own.step(*state, c, &mut |state| next.push(state)))?;
            if next.is_empty() {
                return Ok(next);
            }
            budget.spend(size_of_val(&tuples[..]) / 4 * next.len())?;
            let mut longer = Vec::new();
            for earlier in
                tuples.chunks(node.within.len()).chain((at == 0).then_some(&node.within[..]))
            {
                for state in &next {
                    let start = longer.len();
                    longer.extend_from_slice(earlier);
                    longer[start + at] = *state;
                }
            }
            tuples = longer;
        }
        Ok(tuples)
    }

    /// Those that `within` names next, and of each kind one that no other language names. Any other
    /// would leave the others in the same states, or in more.
    fn characters(
        &self,
        node: &Node,
        others: &[&Language],
        budget: &Budget,
    ) -> Result<Vec<char>, Limit> {
        let own = Next::of(self.within.iter().copied().zip(node.within.iter().copied()));
        let theirs = Next::of(node.others.iter().map(|(own, at)| (others[*own], *at)));
        let is_free = |c: &char| !theirs.exact.contains(c) && !theirs.folded.contains(c);
        let letters = ('x'..='z').chain('a'..='w').chain(['_']).chain('\u{4e00}'..=char::MAX);
        let mut all = Vec::from_iter(letters.filter(is_free).take(1));
        all.extend(own.exact.union(&own.folded));
        for kind in self.kinds {
            match kind.chars().find(is_free) {
                Some(c) => all.push(c),
                None => all.extend(kind.chars()),
            }
        }
        // In another case, a letter still meets a language that ignores case, and misses the rest.
        let shared = &own.folded & &theirs.exact;
        let counts = own.has_whole || theirs.has_whole;
        if counts || !shared.is_empty() {
            budget.spend(CASED.len())?;
            let matters = |to: &[char]| (counts && to.len() > 1) || shared.contains(&to[0]);
            all.extend(CASED.iter().filter(|(_, to)| matters(to)).map(|(c, _)| c));
        }
        budget.spend(32 + 4 * node.others.len())?;
        Ok(all)
    }
}

/// The characters that some languages name next, by whether they heed case.
#[derive(Default)]
struct Next {
    exact: BTreeSet<char>,
    folded: BTreeSet<char>,
    has_whole: bool,
}

impl Next {
    fn of<'a>(states: impl Iterator<Item = (&'a Language, usize)>) -> Self {
        let mut next = Self::default();
        for (language, state) in states {
            let named = if language.ignores_case { &mut next.folded } else { &mut next.exact };
            for following in &language.follow[state] {
                match language.classes[*following] {
                    Class::Is(c) => _ = named.insert(c),
                    Class::Whole => next.has_whole = true,
                    Class::Where(_) => {}
                }
            }
        }
        next
    }
}

fn letter(c: char, folded: &mut Vec<char>) -> Letter<'_> {
    folded.clear();
    if c.is_ascii() {
        folded.push(c.to_ascii_lowercase());
    } else {
        folded.extend(fold_char(c));
    }
    (c, folded)
}

fn word(nodes: &[Node], at: usize) -> String {
    let back = std::iter::successors(nodes[at].from, |(before, _)| nodes[*before].from);
    Vec::from_iter(back).into_iter().rev().map(|(_, c)| c).collect()
}

/// Both are in order.
fn is_subset(some: &[(usize, usize)], all: &[(usize, usize)]) -> bool {
    let mut rest = all.iter();
    some.len() <= all.len() && some.iter().all(|own| rest.find(|other| *other >= own) == Some(own))
}

/// Adds one, unless an earlier one has no more in its set. Returns whether it did.
pub(super) fn keep_least<T>(
    all: &mut Vec<(T, BTreeSet<usize>)>,
    new: (T, BTreeSet<usize>),
) -> bool {
    let is_new = !all.iter().any(|(_, own)| own.is_subset(&new.1));
    if is_new {
        all.retain(|(_, own)| !new.1.is_subset(own));
        all.push(new);
    }
    is_new
}
