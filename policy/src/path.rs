//! Patterns for requests, and the ways in which a server might read a path.
//!
//! A path is sent on as it came, and servers disagree about what it means. So an allowing pattern
//! must match every reading of it, and a denying pattern needs to match only one.

use std::fmt;
use std::str::FromStr;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use serde::{Deserialize, Serialize};

/// How many times in a row a chain of servers is taken to decode a path.
const DECODINGS: usize = 3;
/// All that could mean something in a pattern, in TOML or in a shell.
const UNSAFE: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'/').remove(b'%').remove(b'-').remove(b'.').remove(b'_').remove(b'@');

/// `METHOD /path`. In the path `*` stands for part of a segment, and `**` for any segments.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub(crate) struct RequestPattern {
    text: String,
    /// In upper case. None is any.
    method: Option<String>,
    readings: Vec<Vec<Segment>>,
}

#[derive(Clone, Debug)]
enum Segment {
    Any,
    /// The text between its stars, as written and folded.
    Glob(Vec<String>, Vec<String>),
}

/// A request's path, split at its slashes before any decoding and after each.
pub(crate) struct Readings(Vec<Vec<String>>);

impl Readings {
    /// Fails for a path that no pattern can safely be held against.
    pub(crate) fn of(path: &str) -> Result<Self, &'static str> {
        if !path.starts_with('/') {
            return Err("it does not start with /");
        }
        // To many parsers of URLs, the first is the start of a host, and the second is a slash.
        if path.starts_with("//") || path.contains('\\') {
            return Err("it starts with // or has a backslash");
        }
        let decoded = |segment: &str| decode(segment).ok_or("it is not UTF-8, once decoded");
        let mut readings = vec![path[1..].split('/').map(decoded).collect::<Result<Vec<_>, _>>()?];
        let mut text = path[1..].to_owned();
        for _ in 0..DECODINGS {
            text = decoded(&text)?;
            readings.push(text.split(['/', '\\']).map(String::from).collect());
        }
        if decode(&text).is_none_or(|again| again != text) {
            return Err("it is encoded too many times");
        }
        // It leads nowhere, and apt sends it.
        readings.iter_mut().for_each(|reading| reading.retain(|segment| segment != "."));
        let is_dots = |segment: &String| {
            let name = without_parameters(segment).trim();
            !name.is_empty() && name.chars().all(|c| c == '.' || c == ' ')
        };
        if readings.iter().flatten().any(is_dots) {
            return Err("it has a segment that could mean ..");
        }
        Ok(Self(readings))
    }
}

impl RequestPattern {
    pub(crate) fn allows(&self, method: &str, path: &Readings) -> bool {
        let exactly = |segment: &Segment, text: &String| match segment {
            Segment::Any => true,
            // Servers drop an empty segment, and one that is only parameters.
            Segment::Glob(parts, _)
                if parts.len() > 1 && fold(without_parameters(text)).is_empty() =>
            {
                false
            }
            Segment::Glob(parts, _) => glob(parts, text) && glob(parts, without_parameters(text)),
        };
        self.method.as_deref().is_none_or(|own| own == method)
            && self.readings.iter().zip(&path.0).all(|(own, path)| walk(own.iter(), path, exactly))
    }

    pub(crate) fn denies(&self, method: &str, path: &Readings) -> bool {
        let method = method.to_ascii_uppercase();
        // A server answers HEAD with its code for GET.
        let covers = |own: &str| own == method || (own, &*method) == ("GET", "HEAD");
        self.method.as_deref().is_none_or(covers)
            && self.readings.iter().zip(&path.0).any(|(own, path)| matches_loosely(own, path))
    }

    /// Whether it plainly allows all that `other` does: they are equal, or it ends in `/**` and
    /// `other` starts with the rest.
    pub(crate) fn contains(&self, other: &Self) -> bool {
        let [own, theirs] = [self, other].map(|own| own.text.split_once(' ').unwrap_or_default().1);
        let starts = |top| theirs.strip_prefix(top).is_some_and(|rest| rest.starts_with('/'));
        (self.method.is_none() || self.method == other.method)
            && (own == theirs || own.strip_suffix("/**").is_some_and(starts))
    }

    /// The narrowest pattern for a request. None of the guest's text becomes a wildcard.
    pub(crate) fn suggest(method: &str, path: &str) -> String {
        let method = utf8_percent_encode(method, UNSAFE);
        format!("{method} {}", utf8_percent_encode(path, UNSAFE))
    }
}

/// Without regard to case, empty segments, parameters, or whatever follows a decoded `?`, `#` or NUL.
fn matches_loosely(pattern: &[Segment], path: &[String]) -> bool {
    let pattern =
        || pattern.iter().filter(|own| !matches!(own, Segment::Glob(_, parts) if parts == &[""]));
    let matches = |segment: &Segment, text: &String| match segment {
        Segment::Any => true,
        Segment::Glob(_, parts) => glob(parts, text),
    };
    let stop = path.iter().position(|segment| segment.contains(['?', '#', '\0']));
    let lengths = [Some(path.len()), stop.map(|index| index + 1)].into_iter().flatten();
    let whole: fn(&str) -> &str = |segment| segment;
    lengths.flat_map(|length| [(length, whole), (length, without_parameters)]).any(
        |(length, cut)| {
            let folded = path[..length].iter().map(|segment| fold(cut(segment)));
            walk(pattern(), &folded.filter(|text| !text.is_empty()).collect::<Vec<_>>(), matches)
        },
    )
}

/// Keeps, for each length, whether the pattern so far matches that much of the path.
fn walk<'a>(
    pattern: impl Iterator<Item = &'a Segment>,
    path: &[String],
    matches: impl Fn(&Segment, &String) -> bool,
) -> bool {
    let mut reached = vec![false; path.len() + 1];
    reached[0] = true;
    for segment in pattern {
        if let Segment::Any = segment {
            (1..reached.len()).for_each(|length| reached[length] |= reached[length - 1]);
        } else {
            for (index, text) in path.iter().enumerate().rev() {
                reached[index + 1] = reached[index] && matches(segment, text);
            }
            reached[0] = false;
        }
    }
    reached[path.len()]
}

fn glob(parts: &[String], text: &str) -> bool {
    let [first, middle @ .., last] = parts else { return parts == [text] };
    let inner = text.strip_prefix(first).and_then(|rest| rest.strip_suffix(last));
    let after = |rest, part: &String| Some(str::split_once(rest, part.as_str())?.1);
    inner.and_then(|inner| middle.iter().try_fold(inner, after)).is_some()
}

fn decode(text: &str) -> Option<String> {
    percent_decode_str(text).decode_utf8().ok().map(Into::into)
}

fn without_parameters(segment: &str) -> &str {
    segment.split([';', '?', '#', '\0']).next().unwrap_or_default()
}

/// As a file system that ignores case, and dots and spaces at the end of a name, would have it.
fn fold(segment: &str) -> String {
    fold_case(segment.trim_end_matches(|c: char| c == '.' || c.is_whitespace()).trim_start())
}

fn fold_case(text: &str) -> String {
    text.chars().flat_map(char::to_uppercase).flat_map(char::to_lowercase).collect()
}

impl FromStr for RequestPattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let [method, path] = text.split_whitespace().collect::<Vec<_>>()[..] else {
            return Err("is not a method and a path, such as \"GET /repos/**\"".into());
        };
        if method != "*" && !method.chars().all(|c| c.is_ascii_alphabetic() || c == '-') {
            return Err("does not start with a method or *".into());
        }
        if path.contains(['?', '#', ';']) {
            return Err("has a query, a fragment or a parameter, which no rule looks at".into());
        }
        if path.split('/').any(|segment| segment.contains("**") && segment != "**") {
            return Err("has ** within a segment: write * there".into());
        }
        // A noncharacter stands in for each star, so that `%2A` can be a star that is no wildcard.
        const STAR: &str = "\u{ffff}";
        let readings = Readings::of(&path.replace('*', STAR));
        let segment = |text: String| {
            let parts = |text: &str| text.split(STAR).map(String::from).collect();
            if text == STAR.repeat(2) {
                Segment::Any
            } else {
                Segment::Glob(parts(&text), parts(&fold(&text)))
            }
        };
        let readings = readings.map_err(|why| format!("has a path that cannot match: {why}"))?.0;
        Ok(Self {
            text: format!("{} {path}", method.to_ascii_uppercase()),
            method: (method != "*").then(|| method.to_ascii_uppercase()),
            readings: readings
                .into_iter()
                .map(|own| own.into_iter().map(segment).collect())
                .collect(),
        })
    }
}

impl TryFrom<String> for RequestPattern {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<RequestPattern> for String {
    fn from(pattern: RequestPattern) -> Self {
        pattern.text
    }
}

impl fmt::Display for RequestPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.text.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether the pattern allows the request, and whether it denies it.
    fn held(pattern: &str, request: &str) -> (bool, bool) {
        let (pattern, (method, path)) =
            (pattern.parse::<RequestPattern>().unwrap(), request.split_once(' ').unwrap());
        let path = Readings::of(path).unwrap();
        (pattern.allows(method, &path), pattern.denies(method, &path))
    }

    #[test]
    fn stars_match_within_a_segment_and_double_stars_across() {
        for (pattern, request, matches) in [
            ("GET /a/**", "GET /a", true),
            ("GET /a/**", "GET /a/b/c/", true),
            ("GET /a/**", "GET /ab", false),
            ("GET /a/**", "POST /a/b", false),
            ("get /a/*/c", "GET /a/b/c", true),
            ("GET /a/*/c", "GET /a/b/b/c", false),
            ("* /**/x*y*.whl", "PUT /a/b/x1y2.whl", true),
            ("* /x*x", "GET /x", false),
            ("GET /", "GET /", true),
            ("GET /a/*", "GET /a/./b", true),
            ("GET /a/*/b", "GET /a/./b", false),
            ("GET /%2A", "GET /a", false),
            ("GET /é", "GET /%C3%A9", true),
            ("GET /**", "GET /@scope%2fname", true),
            ("GET /@scope%2f*", "GET /@scope%2Fname", true),
        ] {
            assert_eq!(held(pattern, request), (matches, matches), "{pattern} on {request}");
        }
    }

    #[test]
    fn a_doubtful_spelling_meets_a_deny_and_misses_an_allow() {
        for request in [
            "get /a/b/secret",
            "HEAD /a/b/secret",
            "GET /A/b/SECRET",
            "GET /a/b/%53ecret",
            "GET /a/b/%2573ecret",
            "GET /a/b/%C5%BFecret",
            "GET /a//b//secret/",
            "GET /a/b%2fsecret",
            "GET /a/b%252Fsecret",
            "GET /a/b%5csecret",
            "GET /a/b%2fb/Secret",
            "GET /a/b%2fb/secret",
            "GET /a;x/b/secret;y=1",
            "GET /a/b/secret.",
            "GET /a/b/%2e/Secret",
            "GET /a/b/secret%20",
            "GET /a/b/secret%3f/more",
            "GET /a/b/secret%00.png",
        ] {
            assert_eq!(held("GET /a/*/secret", request), (false, true), "{request}");
        }
        for request in ["GET /a//c", "GET /a/;x/c"] {
            assert!(!held("GET /a/*/c", request).0, "{request}");
        }
        assert!(!held("GET /*.png", "GET /admin;.png").0);
    }

    #[test]
    fn a_path_that_could_climb_or_hide_has_no_reading() {
        for path in [
            "/a/../b",
            "/.;/a",
            "//host/a",
            "/a\\b",
            "/a/%2e%2E/b",
            "/a/..%2fb",
            "/a/..;x/b",
            "/a\\..\\b",
            "/%252e%252e",
            "/%c0%ae",
            "/%25252541",
            "*",
        ] {
            assert!(Readings::of(path).is_err(), "{path}");
        }
        assert!(Readings::of("/a/..b/.c/100%/v1...v2").is_ok());
    }

    #[test]
    fn a_suggestion_allows_its_request_and_no_wider_one() {
        let pattern = RequestPattern::suggest("GET", "/a/*/\"$(x)");
        assert_eq!(pattern, "GET /a/%2A/%22%24%28x%29");
        assert!(held(&pattern, "GET /a/*/\"$(x)").0 && !held(&pattern, "GET /a/b/\"$(x)").0);
    }
}
