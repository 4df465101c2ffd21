//! OpenShell's globs for one value or name, in which `*` stops at a dot.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use crate::yaml::Node;

/// What globs give a meaning that Casemate's patterns lack.
pub(crate) const UNKNOWN: [char; 6] = ['?', '[', ']', '{', '}', '\\'];
/// All that could mean something in a pattern or in TOML.
const UNSAFE: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'@').remove(b':').remove(b'~');
/// Casemate's wildcard that stops at a dot.
const UNDOTTED: &str = "[^.]*";
/// The longest name in a Casemate rule.
const NAME_LIMIT: usize = 256;

/// A glob, or `{any: [...]}` of them.
pub(crate) fn choices(node: &Node) -> Option<Vec<&str>> {
    let any = || node.get("any").filter(|_| node.unknown(&["any"]).is_none())?.texts();
    node.text().map(|text| vec![text]).or_else(any).filter(|all| !all.is_empty())
}

pub(crate) fn encode(text: &str) -> String {
    utf8_percent_encode(text, UNSAFE).to_string()
}

/// A pattern for a query's value that matches no more than the glob does.
pub(crate) fn value_within(glob: &str) -> Option<String> {
    (!glob.contains(UNKNOWN)).then(|| stars(glob, UNDOTTED, encode))
}

/// One that matches no less. Whether OpenShell reads a `+` as a space is not known.
pub(crate) fn value_around(glob: &str) -> String {
    stars(&cut(&glob.replace(['+', ' '], "*"), |c| !UNKNOWN.contains(&c)), "*", encode)
}

/// A pattern for a method or tool that matches no more than the glob does.
pub(crate) fn name_within(glob: &str) -> Option<String> {
    let name = stars(glob, UNDOTTED, str::to_owned);
    (glob.chars().all(is_in_name) && (1..=NAME_LIMIT).contains(&name.len())).then_some(name)
}

/// One that matches no less.
pub(crate) fn name_around(glob: &str) -> String {
    let name = cut(glob, is_in_name);
    if (1..=NAME_LIMIT).contains(&name.len()) { name } else { "*".into() }
}

/// The glob, with a star for all from the first character that cannot be kept.
pub(crate) fn cut(glob: &str, is_kept: impl Fn(char) -> bool) -> String {
    match glob.find(|c| !is_kept(c)) {
        Some(at) => format!("{}*", glob[..at].trim_end_matches('*')),
        None => glob.into(),
    }
}

/// False only if no text matches both. They have no wildcard but `*`.
pub(crate) fn may_overlap(a: &str, b: &str) -> bool {
    if !a.contains('*') && !b.contains('*') {
        return a == b;
    }
    let agree = |pair: (u8, u8)| pair.0 == pair.1;
    let is_text = |pair: &(u8, u8)| pair.0 != b'*' && pair.1 != b'*';
    a.bytes().zip(b.bytes()).take_while(is_text).all(agree)
        && a.bytes().rev().zip(b.bytes().rev()).take_while(is_text).all(agree)
}

fn is_in_name(c: char) -> bool {
    c.is_ascii_alphanumeric() || "*_-./:$@".contains(c)
}

fn stars(glob: &str, single: &str, text: impl Fn(&str) -> String) -> String {
    let stretch = |part: &str| Vec::from_iter(part.split('*').map(&text)).join(single);
    Vec::from_iter(glob.split("**").map(stretch)).join("*")
}
