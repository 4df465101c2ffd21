//! What a request to a model's API has the provider do, besides answer.
//!
//! It knows Anthropic's Messages, and OpenAI's Responses and Chat Completions. Providers keep adding
//! places where a tool or a URL may stand, so a key counts at any depth, in any case and however
//! often it comes. Only what the caller defines, such as a tool's schema, is passed over.

use std::collections::BTreeSet;
use std::fmt;

use serde::de::{DeserializeSeed, Deserializer, Error, IgnoredAny, MapAccess, SeqAccess, Visitor};

use super::{ACT_LIMIT, PROMPT, USE, name};
use crate::fold::fold_case;

const WEB_SEARCH: &str = "web_search";
const WEB_FETCH: &str = "web_fetch";
const MCP: &str = "mcp";
const URL: &str = "url";
const STORED: &str = "stored";
const CODE_EXECUTION: &str = "code_execution";
const BATCH: &str = "batch";
const OTHER_TOOLS: &str = "other_tools";
/// All that a rule can grant.
pub const FEATURES: [&str; 8] =
    [WEB_SEARCH, WEB_FETCH, MCP, URL, STORED, CODE_EXECUTION, BATCH, OTHER_TOOLS];

/// The tools that the client runs, or that reach nothing outside the request. A date may follow.
const CLOSED_TOOLS: &str = "advisor apply_patch bash browser_toolset clock computer \
    computer_toolset computer_use_preview custom function image_generation local_shell memory \
    namespace programmatic_tool_calling shell text_editor tool_search tool_search_tool_bm25 \
    tool_search_tool_regex video_read wait";
/// The keys whose values the caller defines, or that only repeat an earlier answer.
const PASSED_OVER: &str = "action annotations arguments citations client_metadata input_examples \
    input_schema internal_chat_message_metadata_passthrough metadata output_schema parameters \
    schema tool_choice";
/// At the top of a body, these make it JSON-RPC or GraphQL.
const FOREIGN: [&str; 5] = ["jsonrpc", "method", "query", "result", "error"];
/// How much of a key or a string is kept.
const START_LIMIT: usize = 128;

/// None for a body of another protocol.
pub(super) fn read(body: &[u8]) -> Option<Result<Vec<String>, &'static str>> {
    let mut found = Found::default();
    let mut json = serde_json::Deserializer::from_slice(body);
    let scan = Scan { found: &mut found, place: Place::Top, is_in_messages: false };
    match scan.deserialize(&mut json).and_then(|value| json.end().map(|()| value)) {
        Ok(Value::Object) if !found.is_foreign => {}
        Ok(_) => return None,
        Err(_) => return Some(Err("it is not valid JSON, or gives a tool's type twice")),
    }
    Some(Ok(if found.acts.is_empty() { vec![PROMPT.into()] } else { Vec::from_iter(found.acts) }))
}

/// A body that uses just this feature.
pub(super) fn example(feature: &str) -> &'static str {
    match feature {
        WEB_SEARCH => r#"{"tools":[{"type":"web_search"}]}"#,
        WEB_FETCH => r#"{"tools":[{"type":"web_fetch"}]}"#,
        MCP => r#"{"tools":[{"type":"mcp"}]}"#,
        URL => r#"{"input":[{"file_url":"https://example.com/"}]}"#,
        STORED => r#"{"input":[{"file_id":"x"}]}"#,
        CODE_EXECUTION => r#"{"tools":[{"type":"code_execution"}]}"#,
        BATCH => r#"{"requests":[{}]}"#,
        _ => r#"{"tools":[{"type":"x"}]}"#,
    }
}

#[derive(Default)]
struct Found {
    acts: BTreeSet<String>,
    is_foreign: bool,
}

/// Visits one value. Nothing of it is kept but what it uses.
struct Scan<'a> {
    found: &'a mut Found,
    place: Place,
    is_in_messages: bool,
}

/// What an object is, by the key that it or its list stands under.
#[derive(Clone, Copy, PartialEq)]
enum Place {
    Top,
    Tool,
    /// Where a tool runs.
    Environment,
    /// Its `url` is fetched.
    Link,
    /// The caller names its keys, and the provider reads their values.
    Variables,
    Other,
}

#[derive(PartialEq)]
enum Value {
    /// Null, or an empty list or string.
    Nothing,
    False,
    /// The start of a string.
    Text(String),
    Object,
    Other,
}

impl Found {
    fn add(&mut self, feature: &str) {
        if self.acts.len() <= ACT_LIMIT {
            self.acts.insert(format!("{USE} {feature}"));
        }
    }

    /// `key` is folded.
    fn field(&mut self, place: Place, key: &str, value: &Value) {
        self.is_foreign |= place == Place::Top && FOREIGN.contains(&key);
        let text = if let Value::Text(text) = value { text.as_str() } else { "" };
        let is_remote = !text.is_empty() && !text.starts_with("data:");
        let feature = match key {
            _ if *value == Value::Nothing => return,
            "mcp_servers" | "server_url" | "connector_id" => MCP,
            "web_search_options" => WEB_SEARCH,
            "model" if fold_case(text).split(['-', ':']).any(|word| word == "search") => WEB_SEARCH,
            "container" | "container_id" => CODE_EXECUTION,
            "requests" if place == Place::Top => BATCH,
            // Its requests are in a file, where they cannot be read.
            "input_file_id" => BATCH,
            "file_id" | "file_ids" | "vector_store_ids" | "video_id" | "skill_id" => STORED,
            "conversation" => STORED,
            // One that is stored can bring tools of its own.
            "prompt" if *value == Value::Object => STORED,
            "url" if place == Place::Link && is_remote => URL,
            "file_data" if is_remote && text.contains(':') => URL,
            _ if key.ends_with("_url") && is_remote => URL,
            _ => return,
        };
        self.add(feature);
    }

    /// `is_offline` if it says that it wants the provider's cache and not the web.
    fn tool(&mut self, kind: &str, is_offline: bool) {
        let is_date = |part: &&str| part.bytes().all(|byte| byte.is_ascii_digit());
        let dates = kind.rsplit('_').take_while(is_date).map(|part| part.len() + 1).sum::<usize>();
        match &kind[..kind.len().saturating_sub(dates)] {
            // Only these two heed it.
            _ if is_offline && ["web_search", "web_search_2025_08_26"].contains(&kind) => {}
            "web_search" | "web_search_preview" => self.add(WEB_SEARCH),
            "web_fetch" => self.add(WEB_FETCH),
            "mcp" | "mcp_toolset" => self.add(MCP),
            "file_search" => self.add(STORED),
            "code_execution" | "code_interpreter" => self.add(CODE_EXECUTION),
            family if is_among(CLOSED_TOOLS, family) => {}
            _ => self.add(&format!("{OTHER_TOOLS} {}", name(kind).unwrap_or("?"))),
        }
    }
}

fn is_among(words: &str, word: &str) -> bool {
    words.split(' ').any(|own| own == word)
}

impl Scan<'_> {
    fn at(&mut self, place: Place) -> Scan<'_> {
        Scan { found: self.found, place, is_in_messages: self.is_in_messages }
    }

    /// For the value of a key, which is folded.
    fn under(&mut self, key: &str) -> Scan<'_> {
        let mut inner = self.at(match key {
            "tools" | "definition" => Place::Tool,
            "environment" => Place::Environment,
            "variables" => Place::Variables,
            _ if key == "source" || key.ends_with("_url") => Place::Link,
            _ => Place::Other,
        });
        inner.is_in_messages |= key == "messages";
        inner
    }
}

impl<'de> DeserializeSeed<'de> for Scan<'_> {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, from: D) -> Result<Value, D::Error> {
        from.deserialize_any(self)
    }
}

macro_rules! numbers {
    ($($visit:ident($kind:ty)),*) => {
        $(fn $visit<E: Error>(self, _: $kind) -> Result<Value, E> { Ok(Value::Other) })*
    };
}

impl<'de> Visitor<'de> for Scan<'_> {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a request to a model")
    }

    numbers!(visit_i64(i64), visit_u64(u64), visit_f64(f64));

    fn visit_unit<E: Error>(self) -> Result<Value, E> {
        Ok(Value::Nothing)
    }

    fn visit_bool<E: Error>(self, is_true: bool) -> Result<Value, E> {
        Ok(if is_true { Value::Other } else { Value::False })
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Value, E> {
        let start = &text[..text.floor_char_boundary(START_LIMIT)];
        Ok(if text.is_empty() { Value::Nothing } else { Value::Text(start.into()) })
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<Value, A::Error> {
        let mut whole = Value::Nothing;
        while items.next_element_seed(self.at(self.place))?.is_some() {
            whole = Value::Other;
        }
        Ok(whole)
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut fields: A) -> Result<Value, A::Error> {
        let is_typed = matches!(self.place, Place::Tool | Place::Environment);
        let mut kind = None;
        let mut says_offline = false;
        let mut says_online = false;
        while let Some(key) = fields.next_key_seed(self.at(Place::Other))? {
            let key = match key {
                Value::Text(key) if self.place != Place::Variables => key,
                _ => String::new(),
            };
            // In a message, `input` is that of a call of a tool.
            if is_among(PASSED_OVER, &key) || (self.is_in_messages && key == "input") {
                fields.next_value::<IgnoredAny>()?;
                continue;
            }
            let folded = fold_case(&key);
            let value = fields.next_value_seed(self.under(&folded))?;
            self.found.field(self.place, &folded, &value);
            says_offline |= key == "external_web_access";
            says_online |= folded.ends_with("_web_access") && value != Value::False;
            if is_typed && folded == "type" && kind.replace((key, value)).is_some() {
                return Err(A::Error::duplicate_field("type"));
            }
        }
        match (self.place, kind) {
            (Place::Tool, Some((_, Value::Text(kind)))) => {
                self.found.tool(&kind, says_offline && !says_online);
            }
            (Place::Environment, Some((key, Value::Text(kind))))
                if key == "type" && kind == "local" => {}
            (Place::Environment, _) => self.found.add(CODE_EXECUTION),
            _ => {}
        }
        Ok(Value::Object)
    }
}

#[cfg(test)]
mod tests {
    fn acts(body: &str) -> Option<String> {
        Some(super::read(body.as_bytes())?.ok()?.join(", "))
    }

    #[test]
    fn each_way_to_have_the_provider_fetch_is_named() {
        let part = |part: &str| format!(r#"{{"messages":[{{"content":[{part}]}}]}}"#);
        let tool = |tool: &str| format!(r#"{{"tools":[{tool}]}}"#);
        for (feature, bodies) in [
            ("url", vec![
                part(r#"{"type":"image","source":{"type":"url","url":"https://x"}}"#),
                part(r#"{"type":"tool_result","content":[{"source":{"url":" https://x"}}]}"#),
                part(r#"{"image_url":{"url":"data:,","url":"https://x"}}"#),
                part(r#"{"Image_\u0055rl":"https://x"}"#),
                part(r#"{"file":{"file_data":"https://x"}}"#),
                r#"{"input":[{"output":[{"audio_url":"https://x"}]}]}"#.into(),
            ]),
            ("web_search", vec![
                tool(r#"{"type":"web_search_20250305","external_web_access":false}"#),
                tool(r#"{"type":"web_search_preview_2025_03_11","external_web_access":false}"#),
                tool(r#"{"type":"web_search","External_Web_Access":false}"#),
                tool(r#"{"type":"web_search","external_web_access":false,"external_web_access":1}"#),
                tool(r#"{"type":"web_search","external_web_access":false,"indexed_web_access":true}"#),
                r#"{"input":[{"tools":[{"type":"namespace","tools":[{"type":"web_search"}]}]}]}"#.into(),
                r#"{"web_search_options":{}}"#.into(),
                r#"{"model":"gpt-4o-search-preview"}"#.into(),
            ]),
            ("web_fetch", vec![part(r#"{"tool":{"definition":{"type":"web_fetch_20260209"}}}"#)]),
            ("mcp", vec![
                r#"{"mcp_servers":[{"type":"url","url":"https://x"}]}"#.into(),
                tool(r#"{"type":"mcp","server_url":"https://x"}"#),
            ]),
            ("stored", vec![
                part(r#"{"source":{"type":"file","file_id":"f"}}"#),
                tool(r#"{"type":"file_search"}"#),
                r#"{"conversation":"c"}"#.into(),
            ]),
            ("code_execution", vec![
                tool(r#"{"type":"code_interpreter"}"#),
                tool(r#"{"type":"shell","environment":{"type":"container_auto"}}"#),
            ]),
            ("other_tools novel_20270101", vec![tool(r#"{"type":"novel_20270101"}"#)]),
            ("batch, use mcp", vec![r#"{"requests":[{"params":{"mcp_servers":[{}]}}]}"#.into()]),
            ("stored, use url", vec![
                r#"{"prompt":{"variables":{"metadata":{"file_url":"https://x"}}}}"#.into(),
            ]),
        ] {
            for body in bodies {
                assert_eq!(acts(&body), Some(format!("use {feature}")), "{body}");
            }
        }
    }

    #[test]
    fn text_schemas_and_the_inputs_of_tools_ask_for_nothing() {
        let all = r#"{"type":"web_fetch","mcp_servers":[1],"file_url":"https://x","file_id":"f"}"#;
        let text = serde_json::Value::from(all);
        let body = format!(
            r#"{{"model":"o3-deep-research","mcp_servers":[],"container":null,"metadata":{all},
            "messages":[{{"content":[{{"type":"text","text":{text}}},{{"type":"tool_use","input":{all}}},
                {{"source":{{"type":"base64","data":"AAAA"}}}},{{"image_url":{{"url":"data:,"}}}},
                {{"type":"web_search_result","url":"https://x"}}]}}],
            "input":[{{"type":"function_call","arguments":{text}}},{{"file_data":"data:,"}}],
            "text":{{"format":{{"schema":{all}}}}},
            "tools":[{{"name":"web_fetch","input_schema":{all}}},{{"type":"bash_20250124"}},
                {{"type":"function","function":{{"parameters":{all}}}}},
                {{"type":"shell","environment":{{"type":"local"}}}},
                {{"type":"web_search","external_web_access":false}}]}}"#
        );
        assert_eq!(acts(&body).unwrap(), "prompt");
    }

    #[test]
    fn what_is_not_plainly_one_prompt_is_not_read() {
        let deep = format!(r#"{{"input":{}"#, "[".repeat(100_000));
        let twice = r#"{"tools":[{"type":"mcp","type":"function"}]}"#;
        for body in ["{} {}", "[{}]", "\u{feff}{}", r#"{"method":"tools/call"}"#, twice, &deep] {
            assert_eq!(acts(body), None, "{body:.80}");
        }
    }
}
