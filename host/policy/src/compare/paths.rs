//! The paths of requests as languages, which mirror the matchers in `pattern.rs`.
//!
//! A word is one reading of a path, with a stand-in before each segment. The one after the first
//! segment with a `?`, `#` or NUL is a second stand-in, since a loose match may end there.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use casemate_policy::pattern::{
    MARKS, READINGS, RequestPattern, STAND_INS, STOPS, Segment, UNSAFE,
};
use casemate_policy::wildcard::Strictness;
use percent_encoding::utf8_percent_encode;

use super::automaton::{Language, Regex, Search};
use super::budget::{Budget, Limit, size};

const SLASH: char = STAND_INS[1];
const CUT: char = STAND_INS[2];
/// The most spellings of one word that are tried.
const SPELLINGS: usize = 32;
const KINDS: [&str; 7] = [
    "\u{fdd0}",
    "\u{fdd1}",
    ".",
    ";",
    "?#\0",
    " ",
    "\t\n\x0b\x0c\r\u{85}\u{a0}\u{1680}\u{2000}\u{2001}\u{2002}\u{2003}\u{2004}\u{2005}\u{2006}\
     \u{2007}\u{2008}\u{2009}\u{200a}\u{2028}\u{2029}\u{202f}\u{205f}\u{3000}",
];

pub(super) type Path<'a> = (&'a RequestPattern, Strictness);
type Reading<'a> = (&'a [Segment], Strictness);
/// The languages to meet and to miss, by address, and whether the answer must be tidy.
type Question = (Vec<usize>, Vec<usize>, bool);

/// Answers questions about paths, each only once.
pub(super) struct Paths<'a> {
    cut: Language,
    dot_segments: Language,
    tidy: Language,
    languages: RefCell<HashMap<Reading<'a>, Rc<Language>>>,
    answers: RefCell<HashMap<Question, Result<Option<String>, Limit>>>,
}

impl<'a> Paths<'a> {
    pub(super) fn new() -> Self {
        let rest = Regex::one(|c| c == CUT).then(Regex::any(|c| c != CUT)).optional();
        let stop = Regex::one(|c| STOPS.contains(&c)).then(Regex::any(in_segment)).then(rest);
        let dots = Regex::any(|c| c == '.' || c == ' ').then(Regex::text(".")).optional();
        let after = Regex::one(|c| !in_name(c)).then(Regex::any(|_| true)).optional();
        let space = || Regex::any(char::is_whitespace);
        let dot_segments =
            [Regex::any(|_| true), slash(), space(), Regex::text("."), dots, space(), after];
        let plain = |c| in_name(c) && !c.is_whitespace();
        let segment =
            || slash().then(Regex::any(plain)).then(Regex::one(|c| in_name(c) && is_solid(c)));
        Self {
            cut: Regex::any(|c| c != CUT && !STOPS.contains(&c))
                .then(stop.optional())
                .language(false),
            dot_segments: Regex::Concat(dot_segments.into()).language(false),
            tidy: Regex::Alt(vec![slash(), segment().then(segment().star())]).language(false),
            languages: RefCell::default(),
            answers: RefCell::default(),
        }
    }

    /// A path that matches all of `within` and none of `avoid`, as `confirm` must agree.
    /// The first of `within` is strict, and a second is loose.
    pub(super) fn find<T>(
        &self,
        (within, avoid): (&[Path<'a>], &[Path<'a>]),
        budget: &Budget,
        confirm: impl Fn(String) -> Option<T>,
    ) -> Result<Option<T>, Limit> {
        // A strict match needs every reading and a loose one any. So a path can miss each strict
        // pattern in a reading of its own, and a proof can rest on only one of them.
        let (strict, loose): (Vec<_>, Vec<_>) =
            avoid.iter().partition(|own| own.1 == Strictness::Strict);
        let is_none = |within: &[Path<'a>], avoid: &[Path<'a>]| {
            (0..READINGS).all(|at| self.ask((within, avoid), at, false, budget) == Ok(None))
        };
        if (within.len() > 1 || strict.is_empty()) && is_none(within, &loose) {
            return Ok(None);
        }
        let mut limit = Limit::Spelling;
        let mut tried = Vec::new();
        let mut witness = |question, at| {
            let word =
                self.ask(question, at, false, budget).inspect_err(|why| limit = *why).ok()??;
            if tried.contains(&word) {
                return None;
            }
            tried.push(word.clone());
            let tidy = self.ask(question, at, true, budget).ok().flatten();
            tidy.iter().chain([&word]).flat_map(|word| spellings(word)).find_map(&confirm)
        };
        if let Some(found) = (0..READINGS).find_map(|at| witness((within, avoid), at)) {
            return Ok(Some(found));
        }
        let covers = |own: &Path<'a>| is_none(&within[..1], &[&loose[..], &[*own]].concat());
        let is_denied = |at| self.ask((&within[..1], &loose), at, false, budget) == Ok(None);
        if strict.iter().take_while(|_| budget.spend(1).is_ok()).any(covers)
            || (0..READINGS).any(is_denied)
        {
            return Ok(None);
        }
        // Where a pattern's readings differ, only the first spells a path that it matches.
        witness((&within[..1], &[]), 0).map(Some).ok_or(limit)
    }

    fn ask(
        &self,
        (within, avoid): (&[Path<'a>], &[Path<'a>]),
        at: usize,
        is_tidy: bool,
        budget: &Budget,
    ) -> Result<Option<String>, Limit> {
        let read = |all: &[Path<'a>]| {
            all.iter().map(|own| self.language(own, at, budget)).collect::<Result<Vec<_>, _>>()
        };
        let within = read(within)?;
        let avoid = read(avoid)?;
        let answer = || {
            let last = if is_tidy { &self.tidy } else { &self.cut };
            let search = Search {
                within: within.iter().map(Rc::as_ref).chain([last]).collect(),
                invalid: avoid.iter().map(Rc::as_ref).chain([&self.dot_segments]).collect(),
                avoid: Vec::new(),
                kinds: if is_tidy { &KINDS[..1] } else { &KINDS },
            };
            Ok(search.run(budget)?.pop().map(|(word, _)| word))
        };
        let addresses =
            |all: &[Rc<Language>]| all.iter().map(|own| Rc::as_ptr(own).addr()).collect();
        let question = (addresses(&within), addresses(&avoid), is_tidy);
        self.answers.borrow_mut().entry(question).or_insert_with(answer).clone()
    }

    fn language(
        &self,
        &(pattern, strictness): &Path<'a>,
        at: usize,
        budget: &Budget,
    ) -> Result<Rc<Language>, Limit> {
        budget.spend(16 + pattern.text.len())?;
        let reading = (&pattern.readings[at][..], strictness);
        let mut known = self.languages.borrow_mut();
        if let Some(own) = known.get(&reading) {
            return Ok(Rc::clone(own));
        }
        let stars = pattern.text.matches('*').count();
        budget.afford(size(4 * pattern.text.len() + 24 * (reading.0.len() + stars), stars))?;
        Ok(Rc::clone(known.entry(reading).or_insert(Rc::new(language(&reading)))))
    }
}

/// Paths that may have this reading: the plain one, then each with one slash encoded.
fn spellings(word: &str) -> Vec<String> {
    const IN_SEGMENT: &percent_encoding::AsciiSet = &UNSAFE.add(b'/').remove(b';').remove(b'~');
    let encode = |text| utf8_percent_encode(text, IN_SEGMENT).to_string();
    let path = word.split([SLASH, CUT]).map(encode).collect::<Vec<_>>().join("/");
    let path = if path.is_empty() || path.starts_with("//") { format!("/.{path}") } else { path };
    let joined = |(at, _)| format!("{}%2F{}", &path[..at], &path[at + 1..]);
    let all = [path.clone()].into_iter().chain(path.match_indices('/').skip(1).map(joined));
    all.take(SPELLINGS).collect()
}

fn language(&(segments, strictness): &Reading) -> Language {
    let any = || slash().then(Regex::any(in_segment)).star();
    if strictness == Strictness::Strict {
        let segment = |own: &Segment| match own {
            Segment::Any => any(),
            Segment::Glob(parts, _) => slash().then(strictly(parts)),
        };
        return Regex::Concat(segments.iter().map(segment).collect()).language(false);
    }
    let view = |is_cut: bool| {
        let end = || Regex::any(|c| in_segment(c) && !is_solid(c));
        let end = || if is_cut { end().then(parameters().optional()) } else { end() };
        let blanks = || slash().then(end()).star();
        let segment = |own: &Segment| match own {
            Segment::Any => any(),
            Segment::Glob(_, parts) => {
                Regex::Concat(vec![slash(), loosely(parts, is_cut), end(), blanks()])
            }
        };
        let segments = segments.iter().filter(|own| !own.is_blank()).map(segment);
        blanks().then(Regex::Concat(segments.collect()))
    };
    let rest = Regex::one(|c| c == CUT).then(Regex::any(|_| true)).optional();
    Regex::Alt(vec![view(false), view(true)]).then(rest).language(true)
}

/// Both a segment and its name must match, and a name for which a star stands is not blank.
fn strictly(parts: &[String]) -> Regex {
    let last = match parts {
        _ if parts.iter().any(|part| part.contains(MARKS)) => return Regex::Alt(Vec::new()),
        [_, .., last] => last,
        _ => return Regex::text(&parts.concat()),
    };
    let star = || Regex::any(in_name);
    let solid = || star().then(Regex::one(|c| in_name(c) && is_solid(c))).then(star());
    let name = if parts.concat().contains(is_solid) {
        joined(parts, |_| star())
    } else {
        let with = |chosen| joined(parts, |at| if at == chosen { solid() } else { star() });
        Regex::Alt((1..parts.len()).map(with).collect())
    };
    name.then(parameters().then(Regex::text(last)).optional())
}

/// What must match is trimmed, so it starts with no space and ends with no space or dot.
fn loosely(parts: &[String], is_cut: bool) -> Regex {
    if is_cut && parts.iter().any(|part| part.contains(MARKS)) {
        return Regex::Alt(Vec::new());
    }
    let [any, solid, visible]: [fn(char) -> bool; 3] = if is_cut {
        [in_name, |c| in_name(c) && is_solid(c), |c| in_name(c) && !c.is_whitespace()]
    } else {
        [in_segment, |c| in_segment(c) && is_solid(c), |c| in_segment(c) && !c.is_whitespace()]
    };
    let star = |at: usize| match (&parts[at - 1], &parts[at]) {
        (before, after) if after.is_empty() => {
            let end = Regex::any(any).then(Regex::one(solid));
            if before.ends_with(is_solid) { end.optional() } else { end }
        }
        (before, after) if before.is_empty() && after.starts_with(char::is_whitespace) => {
            Regex::one(visible).then(Regex::any(any))
        }
        _ => Regex::any(any),
    };
    Regex::any(char::is_whitespace).then(joined(parts, star))
}

/// `star` is given the place of the part that follows it.
fn joined(parts: &[String], star: impl Fn(usize) -> Regex) -> Regex {
    let piece = |(at, part): (usize, &String)| {
        (at > 0).then(|| star(at)).into_iter().chain([Regex::text(part)])
    };
    Regex::Concat(parts.iter().enumerate().flat_map(piece).collect())
}

fn slash() -> Regex {
    Regex::one(|c| !in_segment(c))
}

fn parameters() -> Regex {
    Regex::one(|c| MARKS.contains(&c)).then(Regex::any(in_segment))
}

fn in_segment(c: char) -> bool {
    c != SLASH && c != CUT
}

fn in_name(c: char) -> bool {
    in_segment(c) && !MARKS.contains(&c)
}

fn is_solid(c: char) -> bool {
    c != '.' && !c.is_whitespace()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use casemate_policy::pattern::Readings;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 4000, max_global_rejects: 100_000, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_language_has_just_the_paths_that_its_pattern_matches(
            pattern in r"(/(\*\*|(s|S|ß|\*|\*|\.|%20|%3B){0,3})){1,2}",
            path in r"(/(s|s|S|ß|x|\.| |\t|;|#){0,4}){1,3}",
        ) {
            let pattern = format!("GET {pattern}").parse::<RequestPattern>();
            let readings = Readings::of(&path);
            prop_assume!(pattern.is_ok() && !path.starts_with("//") && !path.split('/').any(|own| own == "."));
            let cut = path.find('#').and_then(|stop| Some(stop + path[stop..].find('/')?));
            let stand_in = |(at, c)| if Some(at) == cut { CUT } else if c == '/' { SLASH } else { c };
            let word = Regex::text(&String::from_iter(path.char_indices().map(stand_in))).language(false);
            let pattern = pattern.unwrap();
            let paths = Paths::new();
            let has = |language| {
                let within = vec![&word, &paths.cut, language];
                let search = Search { within, invalid: Vec::new(), avoid: Vec::new(), kinds: &[] };
                !search.run(&Budget::new()).unwrap().is_empty()
            };
            prop_assert_eq!(has(&paths.dot_segments), readings.is_err());
            let all = [Strictness::Strict, Strictness::Loose].map(|own| (own, language(&(&pattern.readings[0], own))));
            for (readings, (strictness, language)) in readings.iter().cycle().zip(&all) {
                prop_assert_eq!(has(language), pattern.matches_path(readings, *strictness), "{:?}", strictness);
            }
        }
    }
}
