//! JSON-RPC 2.0, MCP on top of it, and the envelope of GraphQL over HTTP.
//!
//! Of two equal keys, parsers take the first or the last, and Go's ignores their case. So a message
//! may have only the keys of one protocol, each once.

use std::fmt;
use std::iter::from_fn;

use serde::de::{Deserialize, Deserializer, Error, MapAccess, SeqAccess, Visitor};

use super::{CALL, REPLY, TOOL_CALL, graphql, name};
use crate::fold::fold_case;

pub(super) const TYPE: &str = "application/json";

/// JSON with its repeated keys, and without its numbers.
enum Json {
    Text(String),
    List(Vec<Json>),
    Object(Vec<(String, Json)>),
    Other,
}

pub(super) fn read(body: &[u8]) -> Result<Vec<String>, &'static str> {
    let messages = match serde_json::from_slice(body).or(Err("it is not valid JSON"))? {
        Json::List(batch) => batch,
        one => vec![one],
    };
    let mut acts = Vec::new();
    for message in &messages {
        acts.extend(if message.has_only(&["jsonrpc", "id", "method", "params"]) {
            vec![read_call(message)?]
        } else if message.has_only(&["jsonrpc", "id", "result", "error"]) {
            vec![REPLY.into()]
        } else if message.has_only(&["query", "operationName", "variables", "extensions"]) {
            if let Some(all) = message.get("extensions")?
                && all.get("persistedQuery")?.is_some()
            {
                return Err("it names a persisted query, whose text only the server knows");
            }
            graphql::read(message.text("query")?)?
        } else {
            return Err("it is neither JSON-RPC nor GraphQL");
        });
    }
    Ok(acts)
}

fn read_call(message: &Json) -> Result<String, &'static str> {
    let method = name(message.text("method")?)?;
    if fold_case(method) != TOOL_CALL {
        return Ok(format!("{CALL} {method}"));
    }
    let parameters = message.get("params")?.filter(|_| method == TOOL_CALL);
    let tool = parameters.ok_or("it calls a tool, and does not plainly say which")?.text("name")?;
    Ok(format!("{CALL} {method} {}", name(tool)?))
}

pub(super) fn call(method: &str, tool: Option<&str>) -> String {
    let quoted = |text: &str| serde_json::Value::from(text);
    let params =
        tool.map_or(String::new(), |tool| format!(r#","params":{{"name":{}}}"#, quoted(tool)));
    format!(r#"{{"jsonrpc":"2.0","id":1,"method":{}{params}}}"#, quoted(method))
}

impl Json {
    fn has_only(&self, keys: &[&str]) -> bool {
        matches!(self, Self::Object(all) if all.iter().all(|(key, _)| keys.contains(&key.as_str())))
    }

    fn get(&self, key: &str) -> Result<Option<&Self>, &'static str> {
        let Self::Object(all) = self else { return Ok(None) };
        let folded = fold_case(key);
        let mut alike = all.iter().filter(|(own, _)| fold_case(own) == folded);
        match (alike.next(), alike.next()) {
            (None, _) => Ok(None),
            (Some((own, value)), None) if own == key => Ok(Some(value)),
            _ => Err("it has a key twice, or in another case"),
        }
    }

    fn text(&self, key: &str) -> Result<&str, &'static str> {
        let Some(Self::Text(text)) = self.get(key)? else {
            return Err("it lacks its method, tool or query");
        };
        Ok(text)
    }
}

impl<'de> Deserialize<'de> for Json {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_any(Self::Other)
    }
}

macro_rules! others {
    ($($visit:ident($($kind:ty)?)),*) => {
        $(fn $visit<E: Error>(self $(, _: $kind)?) -> Result<Self, E> { Ok(Self::Other) })*
    };
}

impl<'de> Visitor<'de> for Json {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("JSON")
    }

    others!(visit_unit(), visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64));

    fn visit_str<E: Error>(self, text: &str) -> Result<Self, E> {
        Ok(Self::Text(text.into()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self, A::Error> {
        from_fn(|| items.next_element().transpose()).collect::<Result<_, _>>().map(Self::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut all: A) -> Result<Self, A::Error> {
        from_fn(|| all.next_entry().transpose()).collect::<Result<_, _>>().map(Self::Object)
    }
}
