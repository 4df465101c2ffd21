//! Makes `schema.json` from the type of an event. Only the tests build this, and so `schemars`.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::{env, fs};

use casemate_protocol::evidence::Omission::{Binary, Full, Model, Unreadable};
use schemars::transform::{RecursiveTransform, Transform};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema, schema_for};
use serde_json::{Value, json};

use crate::entry::NewEntry;
use crate::{BrokerEvent, Decision, Event, FileEvent};

const PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/schema.json");

/// Stands for the protocol's type of the same name.
pub(crate) struct Omission;

impl JsonSchema for Omission {
    fn schema_name() -> Cow<'static, str> {
        "Omission".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        // The pattern stops compiling when a variant is added.
        let all =
            [Binary, Model, Full, Unreadable].map(|all @ (Binary | Model | Full | Unreadable)| all);
        json_schema!({ "enum": all })
    }
}

fn schema() -> Value {
    // `flatten` would repeat the two forms of a decision in each event that has one.
    let decision = schema_for!(Decision).to_value()["oneOf"].take();
    let mut shorten = RecursiveTransform(|schema: &mut Schema| {
        if schema.get("oneOf") == Some(&decision) {
            schema.remove("oneOf");
            schema.insert("$ref".into(), "#/$defs/Decision".into());
        }
        // A constant implies its type, and the root says once that each event is an object.
        if schema.get("const").or(schema.pointer("/properties/kind")).is_some() {
            schema.remove("type");
        }
    });
    let mut schema = schema_for!(NewEntry);
    shorten.transform(&mut schema);
    let mut schema = schema.to_value();
    schema["$defs"]["Decision"] = json!({ "oneOf": decision });
    schema["title"] = "Casemate event".into();
    schema
}

/// Indented JSON, with one line for each field of an event.
fn indented(value: &Value, indent: &str) -> String {
    let compact = value.to_string();
    let inner = format!("{indent}  ");
    let (open, items, close): (_, Vec<_>, _) = match value {
        _ if compact.len() < 200 => return compact,
        Value::Array(items) => {
            ('[', items.iter().map(|item| indented(item, &inner)).collect(), ']')
        }
        Value::Object(fields) => {
            let field = |(name, value)| format!("{name:?}: {}", indented(value, &inner));
            ('{', fields.iter().map(field).collect(), '}')
        }
        _ => return compact,
    };
    format!("{open}\n{inner}{}\n{indent}{close}", items.join(&format!(",\n{inner}")))
}

fn kinds(schema: &Value) -> Vec<&str> {
    match schema {
        Value::Array(items) => items.iter().flat_map(kinds).collect(),
        Value::Object(fields) => {
            fields.values().flat_map(kinds).chain(schema["kind"]["const"].as_str()).collect()
        }
        _ => Vec::new(),
    }
}

#[test]
fn the_published_schema_is_current() {
    let schema = schema();
    if env::var_os("CASEMATE_UPDATE_SCHEMA").is_some() {
        fs::write(PATH, indented(&schema, "") + "\n").unwrap();
    }
    let published: Value = serde_json::from_slice(&fs::read(PATH).unwrap()).unwrap();
    assert!(published == schema, "run this test again with CASEMATE_UPDATE_SCHEMA=1");
}

#[test]
fn the_reader_knows_every_kind_that_can_be_written() {
    let known = BTreeSet::from_iter([Event::KINDS, BrokerEvent::KINDS, FileEvent::KINDS].concat());
    assert_eq!(known, BTreeSet::from_iter(kinds(&schema())));
}
