//! Makes `schema.json` from the type of an event. Only the tests build this, and so `schemars`.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::{env, fs};

use casemate_protocol::evidence::Omission::{Binary, Full, Model, Unreadable};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema, schema_for};
use serde_json::Value;

use crate::entry::NewEntry;
use crate::{BrokerEvent, Event, FileEvent};

const PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/schema.json");

/// Stands for the protocol's type of the same name.
pub(crate) struct Omission;

impl JsonSchema for Omission {
    fn schema_name() -> Cow<'static, str> {
        "Omission".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        // A new variant fails to compile here.
        let all =
            [Binary, Model, Full, Unreadable].map(|all @ (Binary | Model | Full | Unreadable)| all);
        json_schema!({ "enum": all })
    }
}

fn schema() -> Value {
    let mut schema = schema_for!(NewEntry).to_value();
    schema["title"] = "Casemate event".into();
    schema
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
        fs::write(PATH, format!("{schema:#}\n")).unwrap();
    }
    let published: Value = serde_json::from_slice(&fs::read(PATH).unwrap()).unwrap();
    assert!(published == schema, "run this test again with CASEMATE_UPDATE_SCHEMA=1");
}

#[test]
fn the_reader_knows_every_kind_that_can_be_written() {
    let known = BTreeSet::from_iter([Event::KINDS, BrokerEvent::KINDS, FileEvent::KINDS].concat());
    assert_eq!(known, BTreeSet::from_iter(kinds(&schema())));
}
