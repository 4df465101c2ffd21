//! Patterns for requests, and the ways in which a server might read a path.
//!
//! A path is sent on as it came, and servers disagree about what it means. So an allowing pattern
//! must match every reading of it, and a denying pattern needs to match only one.

use std::str::FromStr;

use percent_encoding::{
    AsciiSet, NON_ALPHANUMERIC, percent_decode_str, percent_encode, utf8_percent_encode,
};
use serde::{Deserialize, Serialize};

use crate::fold::fold_case;
use crate::query::{self, Condition, Parameters};
use crate::wildcard::{Strictness, matches_segments};

/// How many times in a row a chain of servers is taken to decode a path.
const DECODINGS: usize = 3;
pub const READINGS: usize = DECODINGS + 1;
/// All that could mean something in a pattern, in TOML or in a shell.
pub const UNSAFE: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'.').remove(b'_').remove(b'@');
/// Where a server may take a segment to end, and where the whole path.
pub const MARKS: [char; 4] = [';', '?', '#', '\0'];
pub const STOPS: [char; 3] = ['?', '#', '\0'];
/// Noncharacters, which no pattern has. They stand in for a star, and for two kinds of slash.
pub const STAND_INS: [char; 3] = ['\u{ffff}', '\u{fdd0}', '\u{fdd1}'];
/// One for which [`Readings::of`] fails.
pub const AMBIGUOUS_PATH: &str = "/%2e%2e/";

/// `METHOD /path?name=value`. In the path `*` stands for part of a segment, and `**` for any segments.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct RequestPattern {
    pub text: String,
    /// In upper case. None is any.
    pub method: Option<String>,
    pub readings: Vec<Vec<Segment>>,
    pub query: Vec<Condition>,
    /// Some loose view of any path that it matches starts with one of these. None is any segment.
    pub(crate) starts: Vec<Vec<Option<String>>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Segment {
    Any,
    /// As written, and folded.
    Glob(Parts, Parts),
}

/// The text between stars.
type Parts = Vec<String>;

/// A request's path, split at its slashes before any decoding and after each.
pub struct Readings {
    strict: Vec<Vec<String>>,
    /// The different ways to see each without regard to case, empty segments, parameters, or
    /// whatever follows a decoded `?`, `#` or NUL.
    loose: Vec<Vec<Vec<String>>>,
}

impl Readings {
    /// Fails for a path that no pattern can safely be held against.
    pub fn of(path: &str) -> Result<Self, &'static str> {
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
        let mut loose: Vec<Vec<_>> = Vec::new();
        for (at, reading) in readings.iter().enumerate() {
            let is_same = at > 0 && readings[at - 1] == *reading;
            loose.push(if is_same { loose[at - 1].clone() } else { views(reading) });
        }
        Ok(Self { strict: readings, loose })
    }

    pub(crate) fn loose_views(&self) -> Vec<&Vec<String>> {
        let mut all = Vec::from_iter(self.loose.iter().flatten());
        all.dedup();
        all
    }
}

fn views(path: &[String]) -> Vec<Vec<String>> {
    let stop = path.iter().position(|segment| segment.contains(STOPS));
    let lengths = [Some(path.len()), stop.map(|index| index + 1)].into_iter().flatten();
    let whole: fn(&str) -> &str = |segment| segment;
    let view = |(length, cut): (usize, fn(&str) -> &str)| {
        let folded = path[..length].iter().map(|segment| fold(cut(segment)));
        folded.filter(|text| !text.is_empty()).collect()
    };
    let mut all = Vec::from_iter(
        lengths.flat_map(|length| [(length, whole), (length, without_parameters)]).map(view),
    );
    all.dedup();
    all
}

impl RequestPattern {
    /// `query` is None if it is ambiguous.
    pub(crate) fn matches(
        &self,
        method: &str,
        path: &Readings,
        query: Option<&Parameters>,
        strictness: Strictness,
    ) -> bool {
        let holds = |own: &Condition| {
            query.map_or(strictness == Strictness::Loose, |query| own.holds(query, strictness))
        };
        self.matches_method(method, strictness)
            && self.matches_path(path, strictness)
            && self.query.iter().all(holds)
    }

    pub fn matches_method(&self, method: &str, strictness: Strictness) -> bool {
        // A server answers HEAD with its code for GET.
        let is_like = |own: &str| {
            own.eq_ignore_ascii_case(method)
                || (own == "GET" && method.eq_ignore_ascii_case("HEAD"))
        };
        self.method
            .as_deref()
            .is_none_or(|own| own == method || (strictness == Strictness::Loose && is_like(own)))
    }

    pub fn matches_path(&self, path: &Readings, strictness: Strictness) -> bool {
        let strictly = |(parts, _): &(&Parts, &Parts), text: &String| {
            let name = without_parameters(text);
            // Servers drop an empty segment, and one that is only parameters.
            let is_dropped = parts.len() > 1 && fold(name).is_empty();
            !is_dropped && glob(parts, text) && glob(parts, name)
        };
        let loosely = |(_, parts): &(&Parts, &Parts), text: &String| glob(parts, text);
        match strictness {
            Strictness::Strict => (self.readings.iter().zip(&path.strict))
                .all(|(own, path)| matches_segments(own.iter().map(Segment::glob), path, strictly)),
            Strictness::Loose => self.readings.iter().zip(&path.loose).any(|(own, views)| {
                let own = own.iter().filter(|own| !own.is_blank()).map(Segment::glob);
                views.iter().any(|view| matches_segments(own.clone(), view, loosely))
            }),
        }
    }

    /// False only if no path that this matches strictly matches `other` in any way.
    pub fn may_overlap(&self, other: &Self) -> bool {
        let agree = |a: &[Option<String>], b: &[Option<String>]| {
            a.iter().zip(b).all(|(a, b)| a.is_none() || b.is_none() || a == b)
        };
        self.starts.iter().any(|own| other.starts.iter().any(|theirs| agree(own, theirs)))
    }

    /// The narrowest pattern for a request. None of the guest's text becomes a wildcard.
    pub fn suggest(method: &str, path: &str, query: &str) -> String {
        const IN_SEGMENT: &AsciiSet = &UNSAFE.add(b'/');
        // Every reading starts from the decoded segments, so one spelling of those serves for all.
        let respelled = |segment: &str| {
            percent_encode(&Vec::from_iter(percent_decode_str(segment)), IN_SEGMENT).to_string()
        };
        let path = Vec::from_iter(path.split('/').map(respelled)).join("/");
        let safe = |text: &str| utf8_percent_encode(text, UNSAFE).to_string();
        let pair = |(name, value)| {
            Some(format!("{}={}", safe(&query::decode(name)?), safe(&query::decode(value)?)))
        };
        let pairs = query::pairs(query).filter_map(pair).collect::<Vec<_>>().join("&");
        let is_usable = Parameters::of(query).is_some() && Condition::list(&pairs).is_ok();
        let query = if is_usable { format!("?{pairs}") } else { String::new() };
        format!("{} {path}{query}", safe(method))
    }
}

impl Segment {
    fn glob(&self) -> Option<(&Parts, &Parts)> {
        if let Self::Glob(written, folded) = self { Some((written, folded)) } else { None }
    }

    /// Whether a loose match passes over it.
    pub fn is_blank(&self) -> bool {
        matches!(self, Self::Glob(_, parts) if parts == &[""])
    }
}

/// Its folded segments, up to the first `**` or mark. One with a star is never blank in a path that
/// matches, so it keeps those after it in their places.
fn start(reading: &[Segment]) -> Vec<Option<String>> {
    let plain = |segment: &Segment| match segment {
        Segment::Glob(_, parts) if !parts.iter().any(|part| part.contains(MARKS)) => {
            Some((parts.len() == 1).then(|| parts.concat()))
        }
        _ => None,
    };
    reading.iter().filter(|own| !own.is_blank()).map_while(plain).collect()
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
    segment.split(MARKS).next().unwrap_or_default()
}

/// As a file system that ignores case, and dots and spaces at the end of a name, would have it.
fn fold(segment: &str) -> String {
    fold_case(segment.trim_end_matches(|c: char| c == '.' || c.is_whitespace()).trim_start())
}

impl FromStr for RequestPattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let [method, target] = text.split_whitespace().collect::<Vec<_>>()[..] else {
            return Err("is not a method and a path, such as \"GET /repos/**\"".into());
        };
        if method != "*" && !method.chars().all(|c| c.is_ascii_alphabetic() || c == '-') {
            return Err("does not start with a method or *".into());
        }
        if target.contains(['#', ';']) {
            return Err("has a # or a ;, which no rule looks at".into());
        }
        let (path, query) = target.split_once('?').map_or((target, None), |(a, b)| (a, Some(b)));
        if path.split('/').any(|segment| segment.contains("**") && segment != "**") {
            return Err("has ** within a segment: write * there".into());
        }
        let read = |star: &str| {
            let cannot_match = |why| format!("has a path that cannot match: {why}");
            Readings::of(&path.replace('*', star)).map(|own| own.strict).map_err(cannot_match)
        };
        if read("x")?.iter().flatten().any(|segment| segment.contains(STAND_INS)) {
            return Err("has a code point that is no character".into());
        }
        // With a stand-in for each star, `%2A` can be a star that is no wildcard.
        let star = &STAND_INS[0].to_string();
        let segment = |text: String| {
            let parts = |text: &str| text.split(star).map(String::from).collect();
            if text == star.repeat(2) {
                Segment::Any
            } else {
                Segment::Glob(parts(&text), parts(&fold(&text)))
            }
        };
        let readings: Vec<Vec<_>> =
            read(star)?.into_iter().map(|own| own.into_iter().map(segment).collect()).collect();
        let mut starts = Vec::from_iter(readings.iter().map(|own| start(own)));
        starts.dedup();
        Ok(Self {
            text: format!("{} {target}", method.to_ascii_uppercase()),
            method: (method != "*").then(|| method.to_ascii_uppercase()),
            readings,
            query: query.map_or(Ok(Vec::new()), Condition::list)?,
            starts,
        })
    }
}

impl_text!(RequestPattern);

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether the pattern allows the request, and whether it denies it.
    fn held(pattern: &str, request: &str) -> (bool, bool) {
        let pattern = pattern.parse::<RequestPattern>().unwrap();
        let (method, path) = request.split_once(' ').unwrap();
        let (path, query) = path.split_once('?').unwrap_or((path, ""));
        let path = Readings::of(path).unwrap();
        let query = Parameters::of(query);
        let held = |strictness| pattern.matches(method, &path, query.as_ref(), strictness);
        (held(Strictness::Strict), held(Strictness::Loose))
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
        assert_eq!(held("GET /?a=1", "GET /?b=2;a=1"), (false, true));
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
        let pattern = RequestPattern::suggest("GET", "/a/*/\"$(x)", "");
        assert_eq!(pattern, "GET /a/%2A/%22%24%28x%29");
        assert!(held(&pattern, "GET /a/*/\"$(x)").0 && !held(&pattern, "GET /a/b/\"$(x)").0);
        assert_eq!(
            RequestPattern::suggest("GET", "/", "a=*&b=[^.]+c"),
            "GET /?a=%2A&b=%5B%5E.%5D%20c"
        );
        for hidden_star in ["GET /%EF%BF%BF", "GET /%25EF%25BF%25BF"] {
            assert!(hidden_star.parse::<RequestPattern>().is_err());
        }
    }

    #[test]
    fn the_spellings_of_one_path_get_one_suggestion() {
        for (expected, paths) in [
            ("GET /@a%2Fb", ["/@a%2fb", "/%40%61%2Fb"]),
            ("GET /%2A/%C3%A9", ["/*/é", "/%2a/%c3%a9"]),
            ("GET /%252f/1%25", ["/%252f/1%", "/%25%32f/1%25"]),
        ] {
            for path in paths {
                assert_eq!(RequestPattern::suggest("GET", path, ""), expected);
                assert!(held(expected, &format!("GET {path}")).0, "{path}");
            }
        }
    }
}
