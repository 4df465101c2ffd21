//! The rules of `rest` and `websocket` endpoints: methods, paths and queries.

use std::collections::HashSet;
use std::fmt;

use casemate_policy::query::Name;

use crate::path::{Path, Scope};
use crate::report::{Report, quote};
use crate::rules::{Preset, Rules, note_unchecked};
use crate::yaml::Node;
use crate::{ImportError, glob};

const KEYS: [&str; 3] = ["method", "path", "query"];
/// What OpenShell calls a client's text message on a WebSocket.
const TEXT: &str = "WEBSOCKET_TEXT";
/// The most patterns that the `any` lists of one query may multiply to.
const QUERY_LIMIT: usize = 64;
/// The longest name or value in one.
const PARAMETER_LIMIT: usize = 1024;

/// One entry of `allow` or `deny`.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Pattern {
    pub(crate) method: String,
    pub(crate) path: Path,
    /// Empty, or with its `?`.
    pub(crate) query: String,
}

impl Pattern {
    pub(crate) fn new(method: &str, path: Path) -> Self {
        Self { method: method.into(), path, query: String::new() }
    }

    /// True only if this matches every request that `other` does.
    pub(crate) fn covers(&self, other: &Self) -> bool {
        (self.method == "*" || self.method == other.method)
            && (self.query.is_empty() || self.query == other.query)
            && self.path.covers(&other.path)
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}{}", self.method, self.path, self.query)
    }
}

pub(crate) fn allows(
    rules: &Rules,
    scope: &Scope,
    is_websocket: bool,
    report: &mut Report,
) -> Result<Vec<Pattern>, ImportError> {
    let methods: &[_] = match (rules.preset, is_websocket) {
        (None, _) => &[],
        (Some(Preset::ReadOnly), false) => &["GET", "HEAD", "OPTIONS"],
        (Some(Preset::ReadWrite), false) => &["GET", "HEAD", "OPTIONS", "POST", "PUT", "PATCH"],
        (Some(Preset::ReadOnly), true) => &["GET"],
        (Some(Preset::ReadWrite), true) => &["GET", TEXT],
        (Some(Preset::Full), _) => &["*"],
    };
    let preset = methods.iter().map(|method| (rules.line, Pattern::new(method, Path::all())));
    let mut all = Vec::from_iter(preset);
    for rule in rules.checkable_allows(&KEYS, report) {
        match allow(rule, is_websocket, report) {
            Ok(patterns) => {
                report.spend(rule.line, weight(&patterns))?;
                all.extend(patterns.into_iter().map(|own| (rule.line, own)));
            }
            Err(why) => report.drop_allow(rule.line, &why),
        }
    }
    if is_websocket {
        all = upgrades(&all, report);
    }
    let in_scope = |(line, own): (usize, Pattern)| {
        let path = scope.within.as_ref().and_then(|within| own.path.narrower(within)).cloned();
        if path.is_none() {
            report.drop_allow(line, "it does not lie plainly within the endpoint's `path`");
        }
        Some(Pattern { path: path?, ..own })
    };
    Ok(distinct(all.into_iter().filter_map(in_scope)))
}

pub(crate) fn denies(rules: &Rules, report: &mut Report) -> Result<Vec<Pattern>, ImportError> {
    let mut all = Vec::new();
    for rule in rules.denies {
        let patterns = deny(rule, report);
        report.spend(rule.line, weight(&patterns))?;
        all.extend(patterns);
    }
    Ok(distinct(all))
}

/// About what they add to a policy file, in bytes.
pub(crate) fn weight(patterns: &[Pattern]) -> usize {
    patterns.iter().map(|own| own.to_string().len() + "\"\", ".len()).sum()
}

fn allow(rule: &Node, is_websocket: bool, report: &mut Report) -> Result<Vec<Pattern>, String> {
    let method = method(rule).filter(|method| is_websocket || method != TEXT);
    let method = method.ok_or("its `method` is not a method or `*`")?;
    let given = rule.text_of("path").ok_or("it has no `path`")?;
    let path = Path::within(given).ok_or_else(|| format!("no pattern fits {}", quote(given)))?;
    let (queries, is_whole) = queries(rule, glob::value_within);
    if !is_whole {
        return Err("no pattern fits its `query`".into());
    }
    if given.contains("**") && path != Path::all() {
        let written = quote(&path.to_string());
        let message = format!("{} becomes {written}, which may match less", quote(given));
        report.note(rule.line, message);
    }
    // In OpenShell a rule for GET also matches HEAD.
    let head = (method == "GET" && !is_websocket).then_some("HEAD");
    Ok(product([method.as_str()].into_iter().chain(head), &[path], &queries))
}

/// Whatever of it cannot be read matches anything.
fn deny(rule: &Node, report: &mut Report) -> Vec<Pattern> {
    note_unchecked(rule, &KEYS, report);
    let given = (method(rule), rule.text_of("path"));
    let method = match given.0.as_deref() {
        // Messages are not read, so the socket must not open.
        Some(TEXT) => "GET",
        method => method.unwrap_or("*"),
    };
    let paths = Path::around(given.1.unwrap_or_default());
    let (queries, _) = queries(rule, |value| Some(glob::value_around(value)));
    let patterns = product([method], &paths, &queries);
    let is_same = given.0.as_deref() == Some(method)
        && rule.get("query").is_none()
        && matches!(&paths[..], [only] if given.1.and_then(Path::within).as_ref() == Some(only));
    if !is_same {
        let written = Vec::from_iter(patterns.iter().take(2).map(|own| quote(&own.to_string())));
        let more = if patterns.len() > written.len() { " and more" } else { "" };
        let message = format!("the deny may refuse more, as {}{more}", written.join(" and "));
        report.note(rule.line, message);
    }
    patterns
}

/// Casemate does not read messages, so a socket may open only where any text may be sent.
fn upgrades(all: &[(usize, Pattern)], report: &mut Report) -> Vec<(usize, Pattern)> {
    let mut kept = Vec::new();
    for (line, own) in all.iter().filter(|(_, own)| own.method != TEXT) {
        let text = Pattern { method: TEXT.into(), ..own.clone() };
        let why = if own.method != "GET" && own.method != "*" {
            "it does not open a WebSocket"
        } else if !all.iter().any(|(_, other)| other.covers(&text)) {
            "it limits what is sent on a WebSocket, whose messages are not read"
        } else {
            kept.push((*line, Pattern { method: "GET".into(), ..own.clone() }));
            continue;
        };
        report.drop_allow(*line, why);
    }
    kept
}

fn method(rule: &Node) -> Option<String> {
    let method = rule.text_of("method")?.to_ascii_uppercase();
    let is_word = !method.is_empty() && method.chars().all(|c| c.is_ascii_alphabetic() || c == '-');
    (is_word || method == "*" || method == TEXT).then_some(method)
}

/// A query for each choice of values, and whether they have all of the rule's conditions.
fn queries(rule: &Node, convert: fn(&str) -> Option<String>) -> (Vec<String>, bool) {
    let mut all = vec![String::new()];
    let Some(query) = rule.get("query") else { return (all, true) };
    let mut is_whole = query.map().is_some();
    let mut names = HashSet::new();
    for (name, globs) in query.map().unwrap_or_default() {
        // Casemate takes names that some server would confuse for one, and a pattern has each once.
        let folded = Name::new(name.clone()).folded;
        let is_usable = name.is_ascii() && !name.is_empty() && !name.contains(['*', '+']);
        let values = glob::choices(globs)
            .filter(|globs| is_usable && all.len() * globs.len() <= QUERY_LIMIT)
            .filter(|globs| {
                globs.iter().chain([&&name[..]]).all(|own| own.len() <= PARAMETER_LIMIT)
            })
            .and_then(|globs| globs.into_iter().map(convert).collect::<Option<Vec<_>>>())
            .filter(|_| names.len() < QUERY_LIMIT && names.insert(folded));
        let Some(values) = values else {
            is_whole = false;
            continue;
        };
        let mark = if names.len() == 1 { '?' } else { '&' };
        let name = glob::encode(name);
        let longer =
            |start| Vec::from_iter(values.iter().map(|own| format!("{start}{mark}{name}={own}")));
        all = all.iter().flat_map(longer).collect();
    }
    (all, is_whole)
}

fn product<'a>(
    methods: impl IntoIterator<Item = &'a str>,
    paths: &[Path],
    queries: &[String],
) -> Vec<Pattern> {
    let mut all = Vec::new();
    for method in methods {
        for path in paths {
            let plain = Pattern::new(method, path.clone());
            all.extend(queries.iter().map(|own| Pattern { query: own.clone(), ..plain.clone() }));
        }
    }
    all
}

fn distinct(patterns: impl IntoIterator<Item = Pattern>) -> Vec<Pattern> {
    let mut seen = HashSet::new();
    patterns.into_iter().filter(|own| seen.insert(own.clone())).collect()
}
