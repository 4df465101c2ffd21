//! The dead rules that `warnings` finds.

use super::parse;

/// The first rule is on line 3, and each takes one line.
fn warnings(rules: &[&str], rest: &str) -> Vec<String> {
    let rules = String::from_iter(rules.iter().map(|keys| format!("{{ {keys} }},\n")));
    let policy = parse(&format!("egress = [\n{rules}]\n{rest}"));
    crate::warnings(&policy).iter().map(|own| format!("{}: {}", own.source, own.message)).collect()
}

#[test]
fn an_allow_under_a_deny_is_dead() {
    let rule = "host = 'a.test', allow = ['GET /a/b', 'GET /b'], deny = ['* /a/**']";
    let expected = "p:3: \"GET /a/b\" allows nothing: all that it matches is refused";
    assert_eq!(warnings(&[rule], ""), [expected]);
}

#[test]
fn of_two_equal_rules_only_the_later_is_needless() {
    let expected = "p:4: the rule allows only what is allowed without it";
    assert_eq!(warnings(&["host = 'a.test'"; 2], ""), [expected]);
}

#[test]
fn a_deny_that_meets_no_allow_is_dead() {
    let rule = "host = 'a.test', allow = ['GET /**'], deny = ['POST /a']";
    assert_eq!(warnings(&[rule], ""), ["p:3: \"POST /a\" denies nothing that a rule allows"]);
}

#[test]
fn a_misspelt_method_in_a_deny_is_named() {
    let expected = "p:3: GTE is no usual method, so its deny may stop nothing";
    assert_eq!(warnings(&["host = 'a.test', deny = ['GTE /a', 'unlock /a']"], ""), [expected]);
}

#[test]
fn a_tool_that_is_also_denied_is_dead() {
    let rule = "host = 'a.test', mcp = { path = '/', tools = ['rm'], deny_tools = ['r*'] }";
    let expected = "p:3: \"call tools/call rm\" allows nothing: all that it matches is refused";
    assert_eq!(warnings(&[rule], ""), [expected]);
}

#[test]
fn a_rule_for_a_decoy_and_an_unused_credential_are_named() {
    let found = warnings(&["host = 'a.test'"], "[[canaries]]\nhost = '*.test'\n[credentials.key]");
    let decoy = "p:3: the rule never applies: its hosts are decoys";
    assert_eq!(found, [decoy, "p:7: no rule uses the credential key"]);
}

#[test]
fn a_narrower_rule_that_binds_a_credential_or_sets_the_route_is_needed() {
    let binds = ["host = '*.test'", "host = 'a.test', credential = 'key'"];
    assert_eq!(warnings(&binds, "[credentials.key]"), [""; 0]);
    let routes = ["host = '*.test', connect_to = '10.0.0.1:443'", "host = 'a.test'"];
    assert_eq!(warnings(&routes, ""), [""; 0]);
}
