//! YAML as a tree that knows its lines, and is of bounded size even with its aliases written out.

use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use granit_parser::{Event, Parser, ScalarStyle};

use crate::report::{Report, quote};
use crate::{FILE_LIMIT, ImportError};

const DEPTH_LIMIT: usize = 32;
/// A tree weighs the bytes of its text, and `NODE_WEIGHT` for each node.
const WEIGHT_LIMIT: usize = 2 * FILE_LIMIT;
const NODE_WEIGHT: usize = 16;

#[derive(Clone)]
pub(crate) struct Node {
    /// For a value in a mapping, that of its key.
    pub(crate) line: usize,
    value: Rc<Value>,
}

enum Value {
    Null,
    /// Any other scalar. What reads it knows which type it must have.
    Text(String),
    List(Vec<Node>),
    Map(Vec<(String, Node)>),
}

impl Node {
    pub(crate) fn is_null(&self) -> bool {
        matches!(*self.value, Value::Null)
    }

    pub(crate) fn text(&self) -> Option<&str> {
        if let Value::Text(text) = &*self.value { Some(text) } else { None }
    }

    pub(crate) fn list(&self) -> Option<&[Node]> {
        if let Value::List(items) = &*self.value { Some(items) } else { None }
    }

    pub(crate) fn texts(&self) -> Option<Vec<&str>> {
        self.list()?.iter().map(Node::text).collect()
    }

    pub(crate) fn map(&self) -> Option<&[(String, Node)]> {
        if let Value::Map(pairs) = &*self.value { Some(pairs) } else { None }
    }

    pub(crate) fn get(&self, key: &str) -> Option<&Node> {
        self.map()?.iter().find(|(own, _)| own == key).map(|(_, value)| value)
    }

    pub(crate) fn text_of(&self, key: &str) -> Option<&str> {
        self.get(key)?.text()
    }

    pub(crate) fn has_any(&self, keys: &[&str]) -> bool {
        keys.iter().any(|key| self.get(key).is_some())
    }

    /// The first key that is not among these.
    pub(crate) fn unknown(&self, known: &[&str]) -> Option<&(String, Node)> {
        self.map()?.iter().find(|(key, _)| !known.contains(&key.as_str()))
    }
}

pub(crate) fn read(bytes: &[u8], report: &Report) -> Result<Node, ImportError> {
    if bytes.len() > FILE_LIMIT {
        return Err(report.file_error("an OpenShell policy may hold at most 4 MiB"));
    }
    let start = bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid());
    let text = start.split('\0').next().unwrap_or_default();
    if text.len() < bytes.len() {
        let line = text.matches('\n').count() + 1;
        return Err(report.error(line, "it is not UTF-8 text: save it as UTF-8"));
    }
    let mut tree = Tree::default();
    for next in Parser::new_from_str(text.trim_start_matches('\u{feff}')) {
        let (event, span) = next.map_err(|error| {
            report.error(error.marker().line(), &format!("it is not valid YAML: {}", error.info()))
        })?;
        tree.take(&event, span.start.line()).map_err(|(line, why)| report.error(line, &why))?;
    }
    tree.root.ok_or_else(|| report.error(1, "it is empty"))
}

#[derive(Default)]
struct Tree {
    root: Option<Node>,
    open: Vec<Open>,
    /// Each with its weight and its height.
    anchors: HashMap<usize, (Node, usize, usize)>,
    weight: usize,
}

/// A list or a mapping whose end is yet to come.
struct Open {
    line: usize,
    anchor: Option<usize>,
    weight_before: usize,
    height: usize,
    items: Vec<Node>,
}

type Fault = (usize, String);

impl Tree {
    fn take(&mut self, event: &Event, line: usize) -> Result<(), Fault> {
        if event.tag().is_some_and(|tag| !tag.is_yaml_core_schema_tag("str")) {
            return Err((line, "a YAML tag has no known meaning here: remove it".into()));
        }
        let anchor = event.anchor_id();
        let weight_before = self.weight;
        if let Some((text, style)) = event.scalar() {
            let is_bare = matches!(style, ScalarStyle::Plain { .. }) && event.tag().is_none();
            let is_null = is_bare && ["", "~", "null", "Null", "NULL"].contains(&text);
            let value = Rc::new(if is_null { Value::Null } else { Value::Text(text.into()) });
            self.grow(line, NODE_WEIGHT + text.len(), 0)?;
            return self.add(Node { line, value }, anchor, weight_before, 0);
        }
        if let Some(id) = event.alias_id() {
            let (node, weight, height) = (self.anchors.get(&id).cloned())
                .ok_or((line, "an alias is inside what it stands for".into()))?;
            self.grow(line, weight, height)?;
            return self.add(Node { line, ..node }, None, weight_before, height);
        }
        match event {
            Event::SequenceStart { .. } | Event::MappingStart { .. } => {
                self.grow(line, NODE_WEIGHT, 1)?;
                self.open.push(Open { line, anchor, weight_before, height: 1, items: Vec::new() });
                Ok(())
            }
            Event::SequenceEnd { .. } => self.close(|items| Ok(Value::List(items))),
            Event::MappingEnd { .. } => self.close(mapping),
            _ => Ok(()),
        }
    }

    fn grow(&mut self, line: usize, weight: usize, height: usize) -> Result<(), Fault> {
        self.weight += weight;
        if self.weight > WEIGHT_LIMIT {
            return Err((line, "it is too large, with its aliases written out".into()));
        }
        if self.open.len() + height > DEPTH_LIMIT {
            return Err((line, format!("it is nested more than {DEPTH_LIMIT} deep")));
        }
        Ok(())
    }

    fn close(&mut self, value: fn(Vec<Node>) -> Result<Value, Fault>) -> Result<(), Fault> {
        let Some(open) = self.open.pop() else { return Ok(()) };
        let node = Node { line: open.line, value: Rc::new(value(open.items)?) };
        self.add(node, open.anchor, open.weight_before, open.height)
    }

    fn add(
        &mut self,
        node: Node,
        anchor: Option<usize>,
        weight_before: usize,
        height: usize,
    ) -> Result<(), Fault> {
        let weight = self.weight - weight_before;
        self.anchors.extend(anchor.map(|id| (id, (node.clone(), weight, height))));
        match self.open.last_mut() {
            Some(parent) => {
                parent.height = parent.height.max(height + 1);
                parent.items.push(node);
            }
            None if node.is_null() => {}
            None if self.root.is_none() => self.root = Some(node),
            None => return Err((node.line, "this is a second document: give one".into())),
        }
        Ok(())
    }
}

fn mapping(items: Vec<Node>) -> Result<Value, Fault> {
    let mut pairs = Vec::new();
    let mut seen = HashSet::new();
    for [key, value] in items.as_chunks().0 {
        let line = key.line;
        let key = key.text().ok_or((line, "a key must be text".into()))?;
        if key == "<<" {
            return Err((line, "`<<` has no known meaning here: write its keys out".into()));
        }
        if !seen.insert(key) {
            return Err((line, format!("the key {} is given twice", quote(key))));
        }
        pairs.push((key.into(), Node { line, ..value.clone() }));
    }
    Ok(Value::Map(pairs))
}
