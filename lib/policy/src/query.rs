//! The parameters of a query, and what a pattern asks of them.

use std::collections::HashSet;

use percent_encoding::percent_decode_str;

use crate::fold::fold_case;
use crate::wildcard::{Strictness, Wildcard};

/// A query, decoded as a form is.
pub(crate) struct Parameters(Vec<(Name, String)>);

#[derive(Clone, Debug)]
pub struct Name {
    pub written: String,
    /// What is left when all is dropped that some server ignores.
    pub folded: String,
}

/// `name=value` in a pattern.
#[derive(Clone, Debug)]
pub struct Condition {
    pub name: Name,
    pub value: Wildcard,
}

impl Parameters {
    /// None for a query that servers would split or decode in different ways.
    pub(crate) fn of(query: &str) -> Option<Self> {
        let read = |(name, value)| Some((Name::new(decode(name)?), decode(value)?));
        (!query.contains(';')).then(|| pairs(query).map(read).collect::<Option<_>>().map(Self))?
    }
}

impl Name {
    /// ASP.NET ignores case. PHP takes a dot or a space for `_`, and it and Rails `a[]` for `a`.
    pub fn new(written: String) -> Self {
        let name = written.trim_start_matches(['[', ' ']).split(['[', ']', '\0']).next();
        Self { folded: fold_case(name.unwrap_or_default()).replace(['.', ' '], "_"), written }
    }
}

impl Condition {
    pub(crate) fn list(query: &str) -> Result<Vec<Self>, String> {
        let decode = |text: &str| decode(text).ok_or("has a query that is not UTF-8, once decoded");
        let mut all = Vec::new();
        let mut names = HashSet::new();
        for pair in query.split('&') {
            let pair =
                pair.split_once('=').filter(|(name, _)| !name.is_empty() && !name.contains('*'));
            let (name, value) = pair.ok_or("must give each parameter as name=value or name=*")?;
            let name = Name::new(decode(name)?);
            if !names.insert(name.folded.clone()) {
                return Err("names a parameter twice: write a pattern for each value".into());
            }
            all.push(Self { name, value: Wildcard::new(value, decode)? });
        }
        Ok(all)
    }

    /// Servers differ in which of a repeated parameter's values they take.
    pub(crate) fn holds(&self, query: &Parameters, strictness: Strictness) -> bool {
        let mut given =
            query.0.iter().filter(|(name, _)| name.folded == self.name.folded).peekable();
        match strictness {
            Strictness::Loose => given.any(|(_, value)| self.value.matches(value, strictness)),
            Strictness::Strict => {
                given.peek().is_some()
                    && given.all(|(name, value)| {
                        name.written == self.name.written && self.value.matches(value, strictness)
                    })
            }
        }
    }
}

/// Each name with its value, still encoded.
pub(crate) fn pairs(query: &str) -> impl Iterator<Item = (&str, &str)> {
    let pairs = query.split('&').filter(|pair| !pair.is_empty());
    pairs.map(|pair| pair.split_once('=').unwrap_or((pair, "")))
}

pub(crate) fn decode(text: &str) -> Option<String> {
    percent_decode_str(&text.replace('+', " ")).decode_utf8().ok().map(Into::into)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_doubtful_parameter_meets_a_deny_and_misses_an_allow() {
        for (pattern, query, expected) in [
            ("a_b=x*", "z=1&a_b=x.y", [true, true]),
            ("a_b=x[^.]*", "a_b=x.y", [false, false]),
            ("a_b=x+%2A", "%61_b=x%20*", [true, true]),
            ("a_b=%2A", "a_b=x", [false, false]),
            ("a_b=*", "z=1", [false, false]),
            ("a_b=x", "a_b=x&a_b=y", [false, true]),
            ("a_b=x", "a_b=x&A.b[]=y", [false, true]),
            ("a_b=x", "a_b=X", [false, true]),
        ] {
            let own = Condition::list(pattern).unwrap();
            let given = Parameters::of(query).unwrap();
            let held = [Strictness::Strict, Strictness::Loose]
                .map(|strictness| own[0].holds(&given, strictness));
            assert_eq!(held, expected, "{pattern} on {query}");
        }
        assert!(Parameters::of("a=1;b=2").is_none() && Parameters::of("a=%ff").is_none());
    }
}
