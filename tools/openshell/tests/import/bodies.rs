//! GraphQL, MCP and JSON-RPC.

use crate::Case;

impl Case {
    /// Each is a method, and for `tools/call` a tool.
    #[track_caller]
    fn calls(&self, allowed: &[&str], refused: &[&str]) -> &Self {
        self.holds(allowed, refused, |call| {
            let (method, tool) = call.split_once(' ').unwrap_or((call, "t"));
            let call = format!(r#""method":"{method}","params":{{"name":"{tool}"}}"#);
            self.passes("POST /x", &format!(r#"{{"jsonrpc":"2.0","id":1,{call}}}"#))
        })
    }

    #[track_caller]
    fn queries(&self, allowed: &[&str], refused: &[&str]) -> &Self {
        self.holds(allowed, refused, |text| {
            self.passes("POST /x", &format!(r#"{{"query":"{text}"}}"#))
        })
    }
}

fn rules(protocol: &str, allows: &[&str], more: &str) -> Case {
    let allows = Vec::from_iter(allows.iter().map(|own| format!("{{allow: {{{own}}}}}")));
    Case::with(protocol, &format!("path: /x, rules: [{}], {more}", allows.join(", ")))
}

#[test]
fn graphql_presets_have_their_operations() {
    let preset = |name| Case::with("graphql", &format!("access: {name}"));
    preset("read-only").queries(&["{a}"], &["mutation {a}"]).decides(&[], &["GET /x"]);
    preset("read-write").queries(&["mutation {a}"], &["subscription {a}"]);
    preset("full").queries(&["subscription {a}"], &[]);
}

#[test]
fn a_graphql_allow_keeps_every_condition_or_goes() {
    let allows = [
        "operation_type: query, fields: [a, 'b*']",
        "operation_type: query, fields: ['c?']",
        "operation_type: mutation, operation_name: Safe",
        "operation_type: subscription, fields: []",
        "fields: [d]",
    ];
    rules("graphql", &allows, "")
        .queries(&["{a bc}"], &["{a z}", "{cde}", "mutation Other {a}", "subscription {a}", "{d}"])
        .says("`operation_name`");
}

#[test]
fn a_graphql_deny_matches_no_less() {
    let denies = "[{operation_type: mutation, operation_name: X}, {fields: ['se?ret']}]";
    Case::with("graphql", &format!("access: full, deny_rules: {denies}"))
        .queries(&["{a}"], &["mutation X {a}", "{a secret}", "subscription {secret}"]);
}

#[test]
fn mcp_allows_only_the_methods_and_tools_that_are_named() {
    let allows = [
        "method: initialize",
        "method: tools/call, tool: 'read_*'",
        "method: tools/call, params: {name: {any: [a, b.c]}}",
        "method: tools/call, params: {name: d, arguments: x}",
        "method: prompts/get, params: {name: e}",
        "method: 'resources/*'",
    ];
    rules("mcp", &allows, "deny_rules: [{method: tools/call, tool: 'read_se?ret'}]")
        .calls(
            &["initialize", "tools/call read_a", "tools/call b.c"],
            &[
                "tools/list",
                "ping",
                "tools/call read_a.b",
                "tools/call read_secret",
                "tools/call d",
            ],
        )
        .calls(&[], &["prompts/get e", "tools/call e", "resources/read"])
        .decides(&[], &["GET /x", "DELETE /x"]);
}

#[test]
fn a_blanket_call_does_not_undo_named_tools() {
    for blanket in ["method: tools/call", "method: 'tools/*'"] {
        rules("mcp", &[blanket], "").calls(&["tools/call b"], &[]);
        rules("mcp", &[blanket, "tool: a"], "").calls(&["tools/call a"], &["tools/call b"]);
    }
}

#[test]
fn mcp_options_are_read_narrowly() {
    let all = "mcp: {allow_all_known_mcp_methods: true}";
    Case::with("mcp", all).calls(&["initialize", "tools/call a"], &["made/up"]);
    rules("mcp", &["tool: a"], all).calls(&["ping", "tools/call a"], &["tools/call b"]);
    rules("mcp", &["tool: 'a*'", "tool: b/c"], "mcp: {strict_tool_names: false}")
        .calls(&["tools/call b/c"], &["tools/call ab"]);
    Case::with("mcp", &format!("access: full, {all}")).calls(&[], &["ping"]);
    rules("mcp", &["tool: b/c"], "").calls(&[], &["tools/call b/c"]);
    rules("mcp", &["tool: a"], "mcp: {novel: 1}").calls(&[], &["tools/call a"]);
}

#[test]
fn an_mcp_deny_with_arguments_denies_its_method() {
    rules("mcp", &["method: 'tools/*'"], "deny_rules: [{method: tools/call, params: {x: y}}]")
        .calls(&["tools/list"], &["tools/call a"]);
}

#[test]
fn json_rpc_has_exact_methods_or_all() {
    rules("json-rpc", &["method: a.b", "method: 'c*'", "method: d, params: {x: y}"], "")
        .calls(&["a.b"], &["cd", "d"]);
    rules("json-rpc", &["method: '*'"], "deny_rules: [{method: a.b}]").calls(&["c.d"], &["a.b"]);
}

#[test]
fn the_path_must_fit_exactly() {
    let query = r#"{"query":"{a}"}"#;
    let at = |path| Case::with("graphql", &format!("access: full, path: '{path}'"));
    assert!(at("/x/").passes("POST /x/", query) && at("/").passes("POST /", query));
    assert!(!at("/x/*/y").passes("POST /x/a", query));
}
