//! Looks for a request that meets some terms and none of some others.
//!
//! A request misses a term if it misses any part of it. So its method, its act and each parameter are
//! chosen in turn, in every way that leaves a least set of terms, and its path must miss what is left.

use std::collections::BTreeSet;
use std::ptr::from_ref;

use casemate_policy::Rule;
use casemate_policy::body::{
    ActionPattern, CALL, EMPTY, FEATURES, OPERATIONS, PROBE, PROMPT, PUSH, REPLY, TOOL_CALL, USE,
    is_in_name,
};
use casemate_policy::pattern::{RequestPattern, UNSAFE};
use casemate_policy::query::Condition;
use casemate_policy::wildcard::{Piece, Strictness, Wildcard};
use percent_encoding::utf8_percent_encode;

use super::automaton::{Language, Regex, Search, keep_least};
use super::budget::{Budget, Limit, size};
use super::paths::Paths;

/// The addresses of a term's rule, pattern and act.
pub(super) type TermId = [usize; 3];

/// A set of requests, which a rule allows, denies or guards.
#[derive(Clone, Copy)]
pub(super) struct Term<'a> {
    pub(super) rule: &'a Rule,
    pub(super) pattern: &'a RequestPattern,
    pub(super) strictness: Strictness,
    /// Whether any method will do.
    pub(super) is_guard: bool,
    pub(super) act: Option<&'a ActionPattern>,
}

/// A request, or as much of one as has been chosen.
#[derive(Clone, Default)]
pub(super) struct Sample {
    pub(super) method: String,
    pub(super) target: String,
    pub(super) act: Option<String>,
}

/// Samples, each with the terms that it has yet to miss.
type Choices = Vec<(Sample, BTreeSet<usize>)>;

pub(super) struct Solver<'a> {
    pub(super) budget: Budget,
    paths: Paths<'a>,
}

impl<'a> Solver<'a> {
    pub(super) fn new() -> Self {
        Self { budget: Budget::new(), paths: Paths::new() }
    }

    /// The first of `within` is strict, and a second is loose. Without an act in the first, the
    /// request has none. `confirm` has the last word on each sample.
    pub(super) fn find<T>(
        &self,
        within: &[Term<'a>],
        avoid: &[Term<'a>],
        confirm: impl Fn(Sample) -> Option<T>,
    ) -> Result<Option<T>, Limit> {
        let can_meet = |other: &&Term| {
            other.act.is_none_or(|act| within[0].act.is_some_and(|own| own.may_overlap(act)))
                && within[0].pattern.may_overlap(other.pattern)
        };
        let weight = within.iter().chain(avoid).map(Term::weight).sum::<usize>();
        let parameters = within.iter().map(|own| own.pattern.query.len()).sum::<usize>();
        self.budget.spend(256 + weight * (1 + parameters))?;
        if !within.iter().all(|own| can_meet(&own)) {
            return Ok(None);
        }
        // A parameter that nothing asks for is left out.
        let is_asked = |own: &Condition| within.iter().any(|term| term.condition(own).is_some());
        let avoid =
            avoid.iter().filter(can_meet).filter(|own| own.pattern.query.iter().all(is_asked));
        let avoid = Vec::from_iter(avoid.copied());
        if within.iter().any(|own| avoid.iter().any(|other| other.is(own))) {
            return Ok(None);
        }
        let mut choices = methods(within, &avoid);
        if within[0].act.is_some() {
            choices = self.combine(&choices, &self.acts(within, &avoid)?)?;
        }
        let mut asked = BTreeSet::new();
        for own in within.iter().flat_map(|term| &term.pattern.query) {
            if asked.insert(&own.name.folded) {
                choices = self.combine(&choices, &self.values(own, within, &avoid)?)?;
            }
        }
        let path = |term: &Term<'a>| (term.pattern, term.strictness);
        let wanted = Vec::from_iter(within.iter().map(path));
        let mut answer = Ok(None);
        for (sample, left) in choices {
            let left = Vec::from_iter(left.iter().map(|at| path(&avoid[*at])));
            let query = sample.target.replacen('&', "?", 1);
            let confirm =
                |path: String| confirm(Sample { target: path + &query, ..sample.clone() });
            match self.paths.find((&wanted, &left), &self.budget, confirm) {
                Ok(None) => {}
                Ok(found) => return Ok(found),
                Err(limit) => answer = Err(limit),
            }
        }
        answer
    }

    fn acts(&self, within: &[Term], avoid: &[Term]) -> Result<Choices, Limit> {
        let acts = within.iter().chain(avoid).filter_map(|term| term.act);
        let states = acts.flat_map(|act| &act.words).map(wild_size).sum::<usize>();
        self.budget.afford(size(128, 0) + states)?;
        let language = |term: &Term| {
            let words = term.act?.words.iter().map(|own| wild(own, term.strictness, true));
            let words = words.reduce(|start, word| start.then(Regex::text(" ")).then(word))?;
            let rest = Regex::text(" ").then(Regex::any(|_| true)).optional();
            Some(words.then(rest).language(term.strictness == Strictness::Loose))
        };
        let tool = format!("{CALL} {TOOL_CALL}");
        let starts = [CALL, &tool, PUSH].into_iter().chain(OPERATIONS).map(Regex::text);
        let name = Regex::text(" ").then(Regex::one(is_in_name)).then(Regex::any(is_in_name));
        let named = Regex::Alt(starts.collect()).then(name);
        // They are many states, so they are left out where no request could have them.
        let is_feature = within[0].act.is_some_and(|own| own.words[0].start() == USE);
        let features = FEATURES.iter().filter(|_| is_feature);
        let features = features.map(|own| Regex::text(&format!("{USE} {own}")));
        let fixed = [REPLY, EMPTY, PROBE, PROMPT].map(Regex::text).into_iter().chain(features);
        let valid = Regex::Alt(fixed.chain([named]).collect());
        let rest = || Regex::any(|_| true);
        let dot_segments = Regex::text(PUSH).then(rest()).then(Regex::text("..")).then(rest());
        // No name in GraphQL starts with a digit.
        let digit = Regex::text(" ").then(Regex::one(|c| c.is_ascii_digit()));
        let numbered = Regex::Alt(OPERATIONS.map(Regex::text).into()).then(digit).then(rest());
        let invalid = Regex::Alt(vec![Regex::text(&tool), dot_segments, numbered]).language(true);
        let within = within.iter().filter_map(language).chain([valid.language(false)]);
        let words =
            self.words(within.collect(), Some(&invalid), avoid.iter().map(language).collect())?;
        let choice = |(act, left)| (Sample { act: Some(act), ..Sample::default() }, left);
        Ok(words.into_iter().map(choice).collect())
    }

    /// The ways to give one parameter.
    fn values(&self, own: &Condition, within: &[Term], avoid: &[Term]) -> Result<Choices, Limit> {
        let conditions = within.iter().chain(avoid).filter_map(|term| term.condition(own));
        self.budget.afford(conditions.map(|own| wild_size(&own.value)).sum())?;
        let language = |term: &Term| {
            let theirs = term.condition(own)?;
            let is_loose = term.strictness == Strictness::Loose;
            let is_met = is_loose || theirs.name.written == own.name.written;
            let regex = if is_met {
                wild(&theirs.value, term.strictness, false)
            } else {
                Regex::Alt(Vec::new())
            };
            Some(regex.language(is_loose))
        };
        let within = within.iter().filter_map(language).collect();
        let safe = |text: &str| utf8_percent_encode(text, UNSAFE).to_string();
        let single = self.words(within, None, avoid.iter().map(language).collect())?;
        let pair = |(value, left): (String, _)| {
            (format!("&{}={}", safe(&own.name.written), safe(&value)), left)
        };
        let single = Vec::from_iter(single.into_iter().map(pair));
        // When it is repeated, a strict term needs all of the values, and a loose one any.
        let mut all = single.clone();
        let mut open = single.clone();
        while let Some((start, first)) = open.pop() {
            for (more, second) in &single {
                self.budget.spend(choice_steps(all.len(), &first, start.len() + more.len()))?;
                let is_left = |at: &&usize| {
                    avoid[**at].strictness == Strictness::Loose
                        || (first.contains(at) && second.contains(at))
                };
                let left = first.union(second).filter(is_left).copied().collect();
                let both = (format!("{start}{more}"), left);
                open.extend(keep_least(&mut all, both.clone()).then_some(both));
            }
        }
        let choice = |(target, left)| (Sample { target, ..Sample::default() }, left);
        Ok(all.into_iter().map(choice).collect())
    }

    /// A term with no language in `avoid` is left by any word.
    fn words(
        &self,
        within: Vec<Language>,
        invalid: Option<&Language>,
        avoid: Vec<Option<Language>>,
    ) -> Result<Vec<(String, BTreeSet<usize>)>, Limit> {
        let (asking, others): (Vec<_>, Vec<_>) =
            (0..avoid.len()).partition(|at| avoid[*at].is_some());
        let search = Search {
            within: within.iter().collect(),
            invalid: Vec::from_iter(invalid),
            avoid: avoid.iter().flatten().collect(),
            kinds: &["."],
        };
        let left =
            |met: BTreeSet<usize>| met.iter().map(|at| asking[*at]).chain(others.clone()).collect();
        let outcomes = search.run(&self.budget)?;
        self.budget.spend(32 * outcomes.len() * others.len())?;
        Ok(outcomes.into_iter().map(|(word, met)| (word, left(met))).collect())
    }

    fn combine(&self, earlier: &Choices, more: &Choices) -> Result<Choices, Limit> {
        let mut all = Vec::new();
        for (start, first) in earlier {
            for (rest, second) in more {
                let act = start.act.clone().or(rest.act.clone());
                let target = format!("{}{}", start.target, rest.target);
                let length = target.len() + act.as_ref().map_or(0, String::len);
                self.budget.spend(choice_steps(all.len(), first, length))?;
                let sample = Sample { method: start.method.clone(), target, act };
                keep_least(&mut all, (sample, first & second));
            }
        }
        Ok(all)
    }
}

impl<'a> Term<'a> {
    /// The same for the same term at any endpoint, and for no other.
    pub(super) fn id(&self) -> TermId {
        let act = self.act.map_or(0, |act| from_ref(act).addr());
        [from_ref(self.rule).addr(), from_ref(self.pattern).addr(), act]
    }

    /// The steps that it takes to look through it.
    pub(super) fn weight(&self) -> usize {
        8 + self.pattern.text.len() + self.act.map_or(0, |act| act.text.len())
    }

    /// As it is written, which is the same in any policy.
    pub(super) fn meaning(&self) -> (&'a str, Strictness, bool, Option<&'a str>) {
        (&self.pattern.text, self.strictness, self.is_guard, self.act.map(|act| &act.text[..]))
    }

    fn is(&self, other: &Self) -> bool {
        Self { act: self.act.or(other.act), ..*self }.meaning() == other.meaning()
    }

    fn condition(&self, like: &Condition) -> Option<&'a Condition> {
        self.pattern.query.iter().find(|own| own.name.folded == like.name.folded)
    }
}

/// Tries the usual ones, those that are asked for, and one that no pattern can name.
fn methods(within: &[Term], avoid: &[Term]) -> Choices {
    let named = within.iter().filter_map(|term| term.pattern.method.as_deref());
    let mut all = Vec::new();
    for method in named.chain(["GET", "POST", "PUT", "DELETE", "PATCH", "HEAD", "OTHER1"]) {
        let meets =
            |term: &Term| term.is_guard || term.pattern.matches_method(method, term.strictness);
        if within.iter().all(meets) {
            let left = (0..avoid.len()).filter(|at| meets(&avoid[*at])).collect();
            keep_least(&mut all, (Sample { method: method.into(), ..Sample::default() }, left));
        }
    }
    all
}

/// The steps that it takes to make one more choice, and to hold it against those that there are.
fn choice_steps(earlier: usize, left: &BTreeSet<usize>, length: usize) -> usize {
    length + 2 * (16 + earlier) * (2 + left.len())
}

fn wild_size(wild: &Wildcard) -> usize {
    let states = |piece: &Piece| match piece {
        Piece::Text(written, folded) => written.len().max(folded.len()),
        Piece::Anything | Piece::Undotted => 1,
    };
    size(2 + wild.0.iter().map(states).sum::<usize>(), wild.0.len() / 2)
}

fn wild(wild: &Wildcard, strictness: Strictness, is_word: bool) -> Regex {
    let piece = |piece: &Piece| match (piece, is_word) {
        (Piece::Text(written, folded), _) => {
            Regex::text(if strictness == Strictness::Loose { folded } else { written })
        }
        (Piece::Anything, true) => Regex::any(|c| c != ' '),
        (Piece::Anything, false) => Regex::any(|_| true),
        (Piece::Undotted, true) => Regex::any(|c| c != ' ' && c != '.'),
        (Piece::Undotted, false) => Regex::any(|c| c != '.'),
    };
    Regex::Concat(wild.0.iter().map(piece).collect())
}
