//! The rules of `graphql`, `mcp` and `json-rpc` endpoints, which look inside a request.

use std::collections::{BTreeSet, HashMap};

use casemate_policy::body::{OPERATIONS, TOOL_CALL};

use crate::glob;
use crate::report::Report;
use crate::rules::{Preset, Rules, note_unchecked};
use crate::yaml::Node;

const GRAPHQL_KEYS: [&str; 2] = ["operation_type", "fields"];
const MCP_KEYS: [&str; 3] = ["method", "tool", "params"];
const TOOL_KEYS: [&str; 2] = ["tool", "params"];
/// The longest name under `strict_tool_names`.
const TOOL_LIMIT: usize = 128;
/// The methods that any reading of `allow_all_known_mcp_methods` includes.
const SESSION: [&str; 5] =
    ["initialize", "notifications/initialized", "notifications/cancelled", "ping", "tools/list"];

type Names = BTreeSet<String>;

/// A rule's table `graphql` or `jsonrpc`, without its path.
///
/// MCP becomes `jsonrpc` too: the table `mcp` allows methods that the original need not.
#[derive(Clone, Default)]
pub(crate) struct Table {
    pub(crate) is_graphql: bool,
    /// Operations with their root fields, or methods.
    pub(crate) allow: Names,
    pub(crate) deny: Names,
    pub(crate) tools: Names,
    pub(crate) deny_tools: Names,
}

impl Table {
    pub(crate) fn allows_any(&self) -> bool {
        !self.allow.is_empty() || !self.tools.is_empty()
    }

    pub(crate) fn denies_any(&self) -> bool {
        !self.deny.is_empty() || !self.deny_tools.is_empty()
    }

    pub(crate) fn graphql(rules: &Rules, report: &mut Report) -> Self {
        let operations = match rules.preset {
            None => &[],
            Some(Preset::ReadOnly) => &OPERATIONS[..1],
            Some(Preset::ReadWrite) => &OPERATIONS[..2],
            Some(Preset::Full) => &OPERATIONS[..],
        };
        let allow = operations.iter().map(|own| (*own).into()).collect();
        let mut table = Self { is_graphql: true, allow, ..Self::default() };
        let mut listed = HashMap::new();
        for rule in rules.checkable_allows(&GRAPHQL_KEYS, report) {
            let Some(operation) = operation(rule) else {
                report.drop_allow(rule.line, "it is not for a query, a mutation or a subscription");
                continue;
            };
            if rule.get("fields").is_none() {
                table.allow.insert(operation.into());
                continue;
            }
            let Some(fields) = fields(rule).filter(|all| all.iter().all(|own| field(own) == *own))
            else {
                report.drop_allow(rule.line, "no pattern fits its `fields`");
                continue;
            };
            table.allow.extend(fields.iter().map(|own| format!("{operation} {own}")));
            if let Some(line) = listed.insert(operation, rule.line) {
                let message = format!("one request may now join these fields and line {line}'s");
                report.note(rule.line, message);
            }
        }
        for rule in rules.denies {
            note_unchecked(rule, &GRAPHQL_KEYS, report);
            let given = fields(rule).unwrap_or(vec!["*"]);
            let fields = Vec::from_iter(given.iter().map(|own| field(own)));
            if fields != given || operation(rule).is_none() {
                report.note(rule.line, "the deny may refuse more: no pattern fits it exactly");
            }
            for operation in operation(rule).map_or(OPERATIONS.to_vec(), |own| vec![own]) {
                table.deny.extend(fields.iter().map(|own| format!("{operation} {own}")));
            }
        }
        report.note(rules.line, "GraphQL passes only as JSON in a POST, with the query's text");
        table
    }

    pub(crate) fn json_rpc(rules: &Rules, report: &mut Report) -> Self {
        let mut table = Self::default();
        for rule in rules.checkable_allows(&["method"], report) {
            match rule.text_of("method") {
                Some("*") => table.allow.extend(["*".into()]),
                Some(name) if !name.contains('*') && glob::name_within(name).is_some() => {
                    table.allow.extend([name.into()]);
                }
                _ => report.drop_allow(rule.line, "its `method` is not a plain name or `*`"),
            }
        }
        for rule in rules.denies {
            note_unchecked(rule, &["method"], report);
            table.deny.insert(denied(rule, rule.text_of("method"), report));
        }
        report.note(rules.line, "JSON-RPC passes only as calls in a POST");
        table
    }

    pub(crate) fn mcp(rules: &Rules, options: Option<&Node>, report: &mut Report) -> Self {
        let option = |key| options.and_then(|own| own.text_of(key));
        let is_strict = option("strict_tool_names").is_none_or(|own| own == "true");
        let mut table = Self::default();
        let names_tools = rules.allows.iter().any(|rule| rule.has_any(&TOOL_KEYS));
        for rule in rules.checkable_allows(&MCP_KEYS, report) {
            if let Err(why) = table.allow_call(rule, is_strict, names_tools) {
                report.drop_allow(rule.line, why);
            }
        }
        if option("allow_all_known_mcp_methods") == Some("true") {
            let calls = rules.allows.is_empty().then_some(TOOL_CALL);
            let known = Vec::from_iter(SESSION.into_iter().chain(calls));
            table.allow.extend(known.iter().map(|own| (*own).into()));
            report.note(rules.line, format!("all known methods are now {}", known.join(", ")));
        }
        for rule in rules.denies {
            table.deny_call(rule, report);
        }
        let is_open = |own: &String| own.contains('*') || own == TOOL_CALL;
        if is_strict && table.allow.iter().chain(&table.tools).any(is_open) {
            let message = "a wildcard now also matches tools that `strict_tool_names` refuses";
            report.note(rules.line, message);
        }
        let message = "MCP passes only as calls in a POST, of any version. For the server's \
                       stream, replies and the session's own methods, rename `jsonrpc` to `mcp`";
        report.note(rules.line, message);
        table
    }

    fn allow_call(
        &mut self,
        rule: &Node,
        is_strict: bool,
        names_tools: bool,
    ) -> Result<(), &'static str> {
        if !rule.has_any(&TOOL_KEYS) {
            let method = rule.text_of("method").ok_or("it names no method or tool")?;
            if method.contains('*') && !method.starts_with("tools/") {
                return Err("a method may have a wildcard only under `tools/`");
            }
            if names_tools && glob::may_overlap(method, TOOL_CALL) {
                return Err("it would allow every tool, beside rules that name some");
            }
            self.allow.insert(glob::name_within(method).ok_or("no pattern fits its `method`")?);
            return Ok(());
        }
        let tools = tools(rule).ok_or("only a tool's name in `tools/call` can be checked")?;
        let is_valid = |c: char| c.is_ascii_alphanumeric() || "_.-*".contains(c);
        let is_usable = |own: &&str| {
            if is_strict {
                own.len() <= TOOL_LIMIT && own.chars().all(is_valid)
            } else {
                !own.contains('*')
            }
        };
        let convert = |own| Some(own).filter(is_usable).and_then(glob::name_within);
        let tools: Option<Vec<_>> = tools.into_iter().map(convert).collect();
        self.tools.extend(tools.ok_or("no pattern fits its tool, or OpenShell refuses the name")?);
        Ok(())
    }

    fn deny_call(&mut self, rule: &Node, report: &mut Report) {
        note_unchecked(rule, &MCP_KEYS, report);
        if let Some(tools) = tools(rule) {
            self.deny_tools.extend(tools.into_iter().map(|own| denied(rule, Some(own), report)));
            return;
        }
        note_unchecked(rule, &["method"], report);
        self.deny.insert(denied(rule, rule.text_of("method"), report));
    }
}

fn operation(rule: &Node) -> Option<&'static str> {
    let given = rule.text_of("operation_type")?;
    OPERATIONS.into_iter().find(|own| own.eq_ignore_ascii_case(given))
}

fn fields(rule: &Node) -> Option<Vec<&str>> {
    rule.get("fields")?.texts().filter(|all| !all.is_empty())
}

/// A pattern that matches no less than the glob. No field has a dot, so `*` means the same.
fn field(glob: &str) -> String {
    glob::name_around(&glob::cut(glob, |c| c.is_ascii_alphanumeric() || "_*".contains(c)))
}

/// The tools that a rule is for, if it asks nothing else than their names.
fn tools(rule: &Node) -> Option<Vec<&str>> {
    if rule.get("method").is_some_and(|own| own.text() != Some(TOOL_CALL)) {
        return None;
    }
    match (rule.get("tool"), rule.get("params")) {
        (Some(tool), None) => glob::choices(tool),
        (None, Some(all)) if all.unknown(&["name"]).is_none() => glob::choices(all.get("name")?),
        _ => None,
    }
}

fn denied(rule: &Node, given: Option<&str>, report: &mut Report) -> String {
    let name = glob::name_around(given.unwrap_or_default());
    if name.contains('*') {
        report.note(rule.line, format!("the deny may refuse more: `*` in `{name}` matches dots"));
    }
    name
}
