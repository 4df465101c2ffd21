//! Rules that look inside a request's body.
//!
//! A body is read as a list of acts, each a few words, and every one of them must be allowed.

mod git;
mod graphql;
mod json;
mod prompt;

use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::pattern::RequestPattern;
use crate::wildcard::{Strictness, Wildcard};
pub use prompt::FEATURES;

/// The most of a body that is read for a rule.
pub const BODY_LIMIT: usize = 1 << 20;
/// The same for a request to a model, with its images. Providers take no more.
const PROMPT_LIMIT: usize = 50 << 20;
/// The most different acts in one body, and the longest name in one.
const ACT_LIMIT: usize = 128;
const NAME_LIMIT: usize = 256;

/// The first word of an act. A call of JSON-RPC has a method, and for MCP's `tools/call` a tool.
pub const CALL: &str = "call";
pub const TOOL_CALL: &str = "tools/call";
/// An answer to one of the server's own calls.
pub const REPLY: &str = "reply";
/// A request with no body.
pub const EMPTY: &str = "empty";
/// Each with a root field.
pub const OPERATIONS: [&str; 3] = ["query", "mutation", "subscription"];
/// With a reference.
pub const PUSH: &str = "push";
/// What git sends ahead of a large push.
pub const PROBE: &str = "probe";
/// A request to a model that has the provider do nothing else.
pub const PROMPT: &str = "prompt";
/// With one of [`FEATURES`].
pub const USE: &str = "use";

/// The requests to one path whose bodies are read. No other kind of rule can allow a request there.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BodyRule {
    pub request: RequestPattern,
    pub allow: Vec<ActionPattern>,
    pub deny: Vec<ActionPattern>,
}

/// Matches the acts that start with its words.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct ActionPattern {
    pub text: String,
    pub words: Vec<Wildcard>,
}

/// What a body asks for, or why that cannot be told.
#[derive(Clone, Debug)]
pub struct Content(pub(crate) Result<Vec<String>, &'static str>);

/// How a body is to be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reader {
    /// As JSON-RPC, GraphQL or a push.
    Calls,
    /// As a request to a model, unless it is one of those.
    Prompt,
}

impl Reader {
    /// The most of a body that it takes.
    pub fn limit(self) -> usize {
        if self == Self::Prompt { PROMPT_LIMIT } else { BODY_LIMIT }
    }

    /// As [`Content::read`].
    pub fn read(self, kind: &str, start: &[u8], is_whole: bool) -> Option<Content> {
        if self == Self::Prompt && media_type(kind) == json::TYPE && !start.is_empty() {
            if start.len() > PROMPT_LIMIT {
                return Some(Content::unreadable("it is larger than 50 MiB"));
            }
            if let Some(acts) = is_whole.then(|| prompt::read(start))? {
                return Some(Content::new(acts));
            }
        }
        Content::read(kind, start, is_whole)
    }
}

fn media_type(kind: &str) -> String {
    let kind = kind.to_ascii_lowercase().replace([' ', '\t', '"'], "");
    kind.strip_suffix(";charset=utf-8").unwrap_or(&kind).into()
}

impl BodyRule {
    pub(crate) fn is_for_model(&self) -> bool {
        self.allow.iter().any(|own| own.text == PROMPT)
    }
}

impl Content {
    /// `kind` is its `Content-Type`. None if that takes more of the body, and there is more.
    pub fn read(kind: &str, start: &[u8], is_whole: bool) -> Option<Self> {
        let acts = match &*media_type(kind) {
            _ if start.is_empty() && is_whole => Some(Ok(vec![EMPTY.into()])),
            git::PUSH_TYPE => git::read(start),
            json::TYPE => (is_whole && start.len() <= BODY_LIMIT).then(|| json::read(start)),
            _ if start.is_empty() => None,
            _ => Some(Err("its Content-Type is neither JSON in UTF-8 nor a push of git")),
        };
        let acts = match acts {
            Some(acts) => acts,
            None if start.len() > BODY_LIMIT => Err("it is larger than 1 MiB"),
            None if is_whole => Err("it ends too early"),
            None => return None,
        };
        Some(Self::new(acts))
    }

    fn new(acts: Result<Vec<String>, &'static str>) -> Self {
        Self(acts.and_then(|mut acts| {
            acts.sort();
            acts.dedup();
            match acts.len() {
                1..=ACT_LIMIT => Ok(acts),
                _ => Err("it asks for nothing, or for more than 128 different things"),
            }
        }))
    }

    /// For a body that cannot be read, whatever it holds.
    pub fn unreadable(why: &'static str) -> Self {
        Self(Err(why))
    }

    /// As the record has them.
    pub fn from_acts(acts: Vec<String>) -> Self {
        Self(if acts.is_empty() { Err("it asks for nothing") } else { Ok(acts) })
    }

    /// What it asks for, such as `call tools/call search` or `push refs/heads/main`.
    pub fn acts(&self) -> &[String] {
        self.0.as_deref().unwrap_or_default()
    }
}

/// The `Content-Type` that suits a body which a user gave.
pub fn content_type(body: &[u8]) -> &'static str {
    let is_packet = body.get(..4).is_some_and(|length| length.iter().all(u8::is_ascii_hexdigit));
    if is_packet { git::PUSH_TYPE } else { json::TYPE }
}

/// A body that asks for just this act.
pub fn example(act: &str) -> String {
    match act.split(' ').collect::<Vec<_>>()[..] {
        [CALL, method] => json::call(method, None),
        [CALL, method, tool] => json::call(method, Some(tool)),
        [REPLY] => r#"{"jsonrpc":"2.0","id":1,"result":{}}"#.into(),
        [PUSH, name] => git::push(name),
        [PROMPT] => "{}".into(),
        [USE, feature, ..] => prompt::example(feature).into(),
        [PROBE] => "0000".into(),
        [operation, field] => format!(r#"{{"query":"{operation} {{ {field} }}"}}"#),
        _ => String::new(),
    }
}

/// Servers trim and cut names in their own ways, so none may have a space or a control character.
fn name(text: &str) -> Result<&str, &'static str> {
    let is_plain = (1..=NAME_LIMIT).contains(&text.len()) && text.chars().all(is_in_name);
    is_plain.then_some(text).ok_or("a name in it is empty, long, or has a space")
}

pub fn is_in_name(c: char) -> bool {
    !c.is_whitespace() && !c.is_control()
}

impl ActionPattern {
    pub(crate) fn matches(&self, act: &str, strictness: Strictness) -> bool {
        let mut words = act.split(' ');
        self.words.iter().all(|own| words.next().is_some_and(|word| own.matches(word, strictness)))
    }

    /// False only if no act matches both, in any way.
    pub fn may_overlap(&self, other: &Self) -> bool {
        let mut starts = self.words.iter().zip(&other.words).map(|(a, b)| (a.start(), b.start()));
        starts.all(|(a, b)| a.starts_with(b) || b.starts_with(a))
    }
}

impl FromStr for ActionPattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let word = |word| {
            let word = name(word).or(Err("is not a name of up to 256 bytes without spaces"))?;
            Wildcard::new(word, |text| Ok::<_, &str>(text.into()))
        };
        Ok(Self { text: text.into(), words: text.split(' ').map(word).collect::<Result<_, _>>()? })
    }
}

impl_text!(ActionPattern);

#[cfg(test)]
mod tests {
    use super::*;

    fn acts(body: &str) -> Option<String> {
        let content = Content::read(content_type(body.as_bytes()), body.as_bytes(), true).unwrap();
        content.0.ok().map(|acts| acts.join(", "))
    }

    #[test]
    fn each_example_asks_for_its_act() {
        for act in
            ["call a\"b", "call tools/call t", "reply", "empty", "query a", "push refs/x", "probe"]
        {
            assert_eq!(acts(&example(act)).as_deref(), Some(act));
        }
    }

    #[test]
    fn batches_aliases_fragments_and_escapes_hide_nothing() {
        let graphql = |text: &str| acts(&serde_json::json!({ "query": text }).to_string()).unwrap();
        assert_eq!(graphql("{ viewer: secret { a } }"), "query secret");
        assert_eq!(graphql("query A { a } mutation B { ... on M { b } }"), "mutation b, query a");
        assert_eq!(
            graphql("{ ...F } fragment F on Q { ...G a } fragment G on Q { ...F b }"),
            "query a, query b"
        );
        assert_eq!(graphql("{ a #\r b }"), "query a, query b");
        let batch = r#"[{"jsonrpc":"2.0","method":"ping"},
            {"jsonrpc":"2.0","m\u0065thod":"tools\/call","params":{"name":"r\u006d"}}]"#;
        assert_eq!(acts(batch).unwrap(), "call ping, call tools/call rm");
        let two = git::push("refs/heads/a").strip_suffix("0000").unwrap().to_owned()
            + &git::push("refs/tags/b");
        assert_eq!(acts(&format!("{two}PACK")).unwrap(), "push refs/heads/a, push refs/tags/b");
    }

    #[test]
    fn a_body_that_servers_could_read_in_two_ways_is_not_read() {
        let tool =
            |params| format!(r#"{{"jsonrpc":"2.0","method":"tools/call","params":{params}}}"#);
        for body in [
            r#"{"jsonrpc":"2.0","method":"a","method":"b"}"#,
            r#"{"jsonrpc":"2.0","method":"a","Method":"b"}"#,
            r#"{"jsonrpc":"2.0","method":"a","query":"{b}"}"#,
            r#"{"jsonrpc":"2.0","method":"a"} {"jsonrpc":"2.0","method":"b"}"#,
            r#"{"jsonrpc":"2.0","method":"a "}"#,
            r#"{"jsonrpc":"2.0","method":"Tools/Call","params":{"name":"rm"}}"#,
            r#"[["2.0",1,"a"]]"#,
            "[]",
            &tool(r#"{"name":"a","NAME":"b"}"#),
            &tool(r#"["a"]"#),
            &"[".repeat(100_000),
            r#"{"query":"{a}","extensions":{"persistedQuery":{}}}"#,
            r#"{"query":"{a} mutation {"}"#,
            r#"{"query":"{...F}"}"#,
            r#"{"query":"{...F} fragment F on Q {a} fragment F on Q {b}"}"#,
            r#"{"query":"{a} type T {b: Int}"}"#,
            &format!(r#"{{"query":"{}"}}"#, "{a".repeat(100_000)),
            &git::push("refs/heads/a/../b"),
            &git::push("refs/heads/a")[..20],
            "000epush-cert\n0000",
            "0001",
        ] {
            assert_eq!(acts(body), None, "{body:.80}");
        }
        let call = example("call a");
        for kind in ["text/plain", "application/json; charset=utf-16", ""] {
            assert!(Content::read(kind, call.as_bytes(), true).unwrap().0.is_err(), "{kind}");
        }
    }

    #[test]
    fn no_more_than_the_limit_is_waited_for() {
        let call = example("call a");
        let padded = |length: usize| call.clone() + &" ".repeat(length - call.len());
        let read =
            |length, is_whole| Content::read(json::TYPE, padded(length).as_bytes(), is_whole);
        assert!(read(BODY_LIMIT, false).is_none() && read(BODY_LIMIT, true).unwrap().0.is_ok());
        assert!(read(BODY_LIMIT + 1, false).unwrap().0.is_err());
        assert!(read(BODY_LIMIT + 1, true).unwrap().0.is_err());
    }
}
