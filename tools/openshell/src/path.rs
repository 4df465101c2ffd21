//! OpenShell's globs for paths, as Casemate's patterns.
//!
//! A glob that has no equal lies between a pattern within it, for allows, and some around it, for
//! denies.

use std::fmt;

use casemate_policy::wildcard::matches_segments;

use crate::glob;

/// They bound the time that comparing two paths takes.
const SEGMENT_LIMIT: usize = 32;
const LENGTH_LIMIT: usize = 1024;
const ANY: &str = "**";

/// The segments of a Casemate pattern, percent-encoded.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Path(Vec<String>);

/// An endpoint's own `path`, in which `*` crosses `/` and `/v1/**` includes `/v1`.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Scope {
    pub(crate) within: Option<Path>,
    pub(crate) around: Path,
}

impl Scope {
    pub(crate) fn all() -> Self {
        Self { within: Some(Path::all()), around: Path::all() }
    }

    pub(crate) fn read(glob: &str) -> Self {
        if ["", "*", "/*", "**", "/**"].contains(&glob) {
            return Self::all();
        }
        let within = match (glob.strip_suffix("/**"), glob.strip_suffix("/*")) {
            _ if glob.contains("//") => None,
            (Some(start), _) if !start.contains('*') => Path::within(start).map(Path::and_below),
            (_, Some(start)) => Path::within(&format!("{start}/**")),
            _ => Path::within(glob),
        };
        let around = match glob.find(|c| c == '*' || glob::UNKNOWN.contains(&c)) {
            Some(at) => format!("{}**", &glob[..at]),
            None => glob.into(),
        };
        Self { within, around: Path::around(&around).swap_remove(0) }
    }

    /// True only if this has every path that `other` has.
    pub(crate) fn covers(&self, other: &Self) -> bool {
        self.within.as_ref().is_some_and(|path| path.covers(&other.around))
    }

    pub(crate) fn is_exact(&self) -> bool {
        self.within.as_ref() == Some(&self.around)
    }
}

impl Path {
    pub(crate) fn all() -> Self {
        Self(vec![ANY.into()])
    }

    /// Matches no more than a rule's glob does.
    pub(crate) fn within(glob: &str) -> Option<Self> {
        if glob == "**" || glob == "/**" {
            return Some(Self::all());
        }
        let rest = glob.strip_prefix('/').or(glob.starts_with("**/").then_some(glob))?;
        let mut segments = Vec::new();
        for segment in rest.split('/') {
            if segment == ANY {
                // Casemate's `**` also matches no segment at all.
                segments.extend(["*".into(), ANY.into()]);
            } else if segment.chars().all(is_kept) && !is_dots(segment) {
                segments.push(encode(segment));
            } else {
                return None;
            }
        }
        let is_small = segments.len() <= SEGMENT_LIMIT && glob.len() <= LENGTH_LIMIT;
        (is_small && !glob.contains("//")).then_some(Self(segments))
    }

    /// One or two, which together match no less than a rule's glob does.
    pub(crate) fn around(glob: &str) -> Vec<Self> {
        let Some(rest) = glob.strip_prefix('/').or(glob.starts_with("**/").then_some(glob)) else {
            return vec![Self::all()];
        };
        let mut segments = Vec::new();
        for segment in rest.split('/').filter(|own| !own.is_empty()) {
            let segment = without_classes(segment);
            if segments.len() == SEGMENT_LIMIT || segment.len() > LENGTH_LIMIT || is_dots(&segment)
            {
                return vec![Self(segments).and_below()];
            }
            if segment == ANY {
                segments.push(segment);
                continue;
            }
            // What follows could match a slash.
            let start = glob::cut(&segment.replace(ANY, "?"), is_kept);
            if start != segment {
                segments.extend((start != "*").then(|| encode(&start)));
                return vec![Self(segments).and_below()];
            }
            segments.push(encode(&segment));
        }
        segments.extend(glob.ends_with('/').then(String::new));
        // A star may match nothing, and Casemate's denies do not see a last slash or dot.
        let Some((last, start)) = segments.split_last_mut() else { return vec![Self::all()] };
        for segment in start.iter_mut() {
            if let Some(stem) = stem(segment) {
                *segment = format!("{}*", stem.trim_end_matches('*'));
            }
        }
        let bare = match stem(last) {
            Some(stem) => Some([start, &[stem.into()][..]].concat()),
            None => (last == "*").then(|| start.to_vec()),
        };
        [segments].into_iter().chain(bare).map(Self).collect()
    }

    /// The narrower of two paths, if one plainly holds the other.
    pub(crate) fn narrower<'a>(&'a self, other: &'a Self) -> Option<&'a Self> {
        if other.covers(self) { Some(self) } else { self.covers(other).then_some(other) }
    }

    /// True only if this matches every path that `other` does.
    pub(crate) fn covers(&self, other: &Self) -> bool {
        let pattern = self.0.iter().map(|own| (own != ANY).then_some(own));
        matches_segments(pattern, &other.0, |own, theirs| {
            *own == theirs || (*own == "*" && theirs != ANY && !theirs.is_empty())
        })
    }

    /// False only if no path matches both.
    pub(crate) fn may_overlap(&self, other: &Self) -> bool {
        let pairs = self.0.iter().zip(&other.0);
        pairs.take_while(|(a, b)| *a != ANY && *b != ANY).all(|(a, b)| glob::may_overlap(a, b))
    }

    /// Whether a rule that looks inside requests can have it.
    pub(crate) fn can_be_guarded(&self) -> bool {
        !self.0.iter().any(|own| own.contains('%') || own.trim_end_matches('.').ends_with(".*"))
    }

    fn and_below(mut self) -> Self {
        self.0.push(ANY.into());
        self
    }
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "/{}", self.0.join("/"))
    }
}

/// OpenShell decodes a path and drops its `;parameters` first, so `%` and `;` in a glob are unclear.
fn is_kept(c: char) -> bool {
    let is_plain = c == ' ' || c.is_ascii_graphic() || c.is_alphanumeric();
    is_plain && !glob::UNKNOWN.contains(&c) && !"%;#".contains(c)
}

fn is_dots(segment: &str) -> bool {
    !segment.is_empty() && segment.chars().all(|c| c == '.' || c == ' ')
}

/// What comes before a last `.*`.
fn stem(segment: &str) -> Option<&str> {
    Some(segment.strip_suffix(".*")?.trim_end_matches('.')).filter(|stem| !stem.is_empty())
}

/// A run of stars becomes one.
fn encode(segment: &str) -> String {
    let mut text = Vec::from_iter(segment.split('*').map(glob::encode)).join("*");
    // To Casemate, `:id` would be a wildcard.
    if text.starts_with(':') {
        text.replace_range(..1, "%3A");
    }
    while text.contains(ANY) {
        text = text.replace(ANY, "*");
    }
    text
}

/// With a star for each `?`, and for each class of letters and digits: neither matches a slash.
fn without_classes(segment: &str) -> String {
    let is_plain = |class: &str| {
        class.split('-').all(|own| !own.is_empty() && own.chars().all(char::is_alphanumeric))
    };
    let mut done = String::new();
    let mut rest = segment;
    while let Some(at) = rest.find(['?', '[']) {
        let class = rest[at + 1..].split_once(']').filter(|(class, _)| is_plain(class));
        let Some(after) = rest[at..].strip_prefix('?').or(class.map(|(_, after)| after)) else {
            break;
        };
        done.push_str(&rest[..at]);
        if !done.ends_with('*') && !after.starts_with('*') {
            done.push('*');
        }
        rest = after;
    }
    done + rest
}
