//! The dead rules that `Policy::warnings` finds.

use crate::parse;

/// The first rule is on line 3, and each takes one line.
fn warnings(rules: &[&str], rest: &str) -> Vec<String> {
    let rules = String::from_iter(rules.iter().map(|keys| format!("{{ {keys} }},\n")));
    let policy = parse(&format!("egress = [\n{rules}]\n{rest}"));
    policy.warnings().iter().map(ToString::to_string).collect()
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
fn a_rule_for_a_decoy_and_an_unlent_credential_are_named() {
    assert_eq!(
        warnings(&["host = 'a.test'"], "[[canaries]]\nhost = '*.test'\n[credentials.key]"),
        [
            "p:3: the rule never applies: its hosts are decoys",
            "p:7: no rule lends the credential key"
        ]
    );
}

#[test]
fn a_narrower_rule_that_lends_or_sets_the_route_is_needed() {
    let lends = ["host = '*.test'", "host = 'a.test', credential = 'key'"];
    assert_eq!(warnings(&lends, "[credentials.key]"), [""; 0]);
    let routes = ["host = '*.test', connect_to = '10.0.0.1:443'", "host = 'a.test'"];
    assert_eq!(warnings(&routes, ""), [""; 0]);
}
