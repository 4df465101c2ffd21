//! What `compare` says of small changes.

use casemate_policy::PRESETS;
use casemate_policy::body::FEATURES;

use super::{locate, parse};
use crate::compare;

const KEY: &str = "[credentials.key]\nfrom = { env = 'KEY' }\n";

/// Nothing may be undecided.
fn widenings(old: &str, new: &str) -> Vec<String> {
    let found = compare(&parse(old), &parse(new), &locate);
    assert_eq!(found.undecided.first(), None);
    found.widenings.iter().map(ToString::to_string).collect()
}

fn rule(keys: &str) -> String {
    format!("[[egress]]\nhost = 'a.test'\n{keys}\n")
}

fn share(host: &str, access: &str, keys: &str) -> String {
    format!("[[shares]]\nhost = '{host}'\nguest = '/{access}{host}'\naccess = '{access}'\n{keys}\n")
}

/// Only the second allows the witness, and the first allows nothing more than the second.
#[track_caller]
fn assert_wider(narrow: &str, wide: &str, witness: &str) {
    assert_eq!(widenings(narrow, wide), [witness]);
    assert_eq!(widenings(wide, narrow), [""; 0]);
}

#[test]
fn patterns_that_only_together_cover_another_are_no_narrower() {
    let split = rule("addresses = ['10.0.0.0/9', '10.128.0.0/9']\nallow = ['GET /a/**']");
    let whole = rule("addresses = ['10.0.0.0/8']\nallow = ['GET /a/*/b', 'get /a']");
    assert_eq!(widenings(&split, &whole), [""; 0]);
}

#[test]
fn a_deeper_wildcard_host_is_wider() {
    let hosts = |host| format!("[[egress]]\nhost = '{host}'");
    assert_wider(&hosts("*.a.test"), &hosts("**.a.test"), "GET https://x.x.a.test/");
}

#[test]
fn a_private_range_is_wider() {
    let ranges = |range| rule(&format!("addresses = ['{range}']"));
    let witness = "a connection to a.test:443 that leads to 10.128.0.0:443";
    assert_wider(&ranges("10.0.0.0/9"), &ranges("10.0.0.0/8"), witness);
}

#[test]
fn a_lifted_deny_is_wider() {
    let open = "allow = ['GET /**']";
    let narrow = rule(&format!("{open}\ndeny = ['* /keys/**']"));
    assert_wider(&narrow, &rule(open), "GET https://a.test/keys");
}

#[test]
fn a_rule_with_no_allow_also_passes_ambiguous_paths() {
    assert_wider(&rule("allow = ['* /**']"), &rule(""), "GET https://a.test/%2e%2e/");
}

#[test]
fn a_wider_parameter_tool_field_or_branch_has_its_own_witness() {
    for (keys, narrow, wide, part) in [
        ("allow = ['GET /s?q=@']", "a*", "*", "GET https://a.test/s?q="),
        ("mcp = { path = '/m', tools = ['@'] }", "read", "read*", r#"{"name":"readx"}"#),
        ("graphql = { path = '/g', allow = ['query @'] }", "a1", "*1", "query { x1 }"),
        ("git = { repos = ['/r*'], push = ['@'] }", "a/*", "a*", " refs/heads/a0000"),
    ] {
        let [narrow, wide] = [narrow, wide].map(|own| rule(&keys.replace('@', own)));
        let found = widenings(&narrow, &wide);
        assert!(matches!(&found[..], [own] if own.contains(part)), "{found:?}");
        assert_eq!(widenings(&wide, &narrow), [""; 0]);
    }
}

#[test]
fn a_credential_is_known_by_its_source_and_not_its_name() {
    let bound = |name, variable| {
        let rule = rule(&format!("allow = ['GET /']\ncredential = '{name}'"));
        format!("{rule}[credentials.{name}]\nfrom = {{ env = '{variable}' }}")
    };
    assert_eq!(widenings(&bound("a", "A"), &bound("b", "A")), [""; 0]);
    let witness = "GET https://a.test/, with the credential a";
    assert_eq!(widenings(&bound("a", "A"), &bound("a", "B")), [witness]);
}

#[test]
fn a_credential_gains_a_host_that_a_tcp_rule_kept_from_it() {
    let new = format!("{KEY}[[egress]]\nhost = '*.test'\nallow = ['GET /']\ncredential = 'key'\n");
    let old = new.clone() + &rule("protocol = 'tcp'");
    assert_eq!(widenings(&old, &new), ["GET https://a.test/, with the credential key"]);
}

#[test]
fn a_credential_is_named_though_another_rule_allows_a_like_path() {
    let new = KEY.to_owned()
        + &rule("allow = ['GET /%2561']\ncredential = 'key'")
        + &rule("allow = ['GET /**']");
    let found = widenings(&(new.clone() + "deny = ['* /a']"), &new);
    let witness = "GET https://a.test/%2561, with the credential key";
    assert!(found.contains(&witness.into()), "{found:?}");
}

#[test]
fn a_file_that_is_no_longer_hidden_is_wider() {
    let hiding = |glob| share("/r", "read-only", &format!("hide = ['{glob}']"));
    assert_wider(&hiding(".env"), &hiding("/.env"), "a read of /r/x/.env");
}

#[test]
fn a_share_of_the_root_has_a_witness() {
    assert_wider("", &share("/", "read-only", ""), "a read of /");
}

#[test]
fn a_quota_is_not_multiplied_by_splitting_its_share() {
    let with = |host, most: u8| share(host, "read-write", &format!("limits.files = {most}"));
    let whole = with("/r", 4);
    let halves = with("/r/a", 2) + &with("/r/b", 2);
    assert_eq!(widenings(&whole, &halves), [""; 0]);
    let found = widenings(&whole, &(with("/r/a", 4) + &with("/r/b", 1)));
    assert_eq!(found, ["a write to /r under `files = 5 in all`"]);
}

#[test]
fn a_read_only_share_also_kept_its_name_in_another_case() {
    let wide = share("/r", "read-write", "") + &share("/r/a", "read-write", "");
    assert_wider(&(wide.clone() + &share("/r/a", "read-only", "")), &wide, "a write to /r/A");
}

#[test]
fn many_tools_and_many_denies_at_any_depth_are_still_decided() {
    let list = |item: &str| {
        String::from_iter((0..30).map(|n| format!("'{}',", item.replace('@', &n.to_string()))))
    };
    let policy = |tool, allow| {
        let tools = list(tool);
        let deny = list("* /**/d@/**");
        rule(&format!("mcp = {{ path = '/m', tools = [{tools}] }}"))
            + &rule(&format!("allow = ['{allow}']\ndeny = [{deny}]"))
    };
    assert_eq!(widenings(&policy("t@_*", "GET /a/**"), &policy("t@_a", "GET /a/*/**")), [""; 0]);
}

#[test]
fn a_lifted_limit_is_wider() {
    assert_wider("limits.connections = 1", "", "no `limits.connections`");
}

#[test]
fn the_presets_are_proved_to_lie_within_themselves_and_a_feature_is_wider() {
    let with = |names: &[&str]| parse(&format!("presets = {names:?}"));
    let diff = |old: &[&str], new: &[&str]| compare(&with(old), &with(new), &locate);
    let names = Vec::from_iter(PRESETS.iter().map(|(name, _)| *name));
    assert!(diff(&names, &names).is_no_wider());
    for feature in FEATURES {
        let wider = format!("openai+{feature}");
        assert!(diff(&[&wider], &["openai"]).is_no_wider());
        let found = diff(&["openai"], &[&wider]);
        assert!(found.undecided.is_empty() && found.widenings[0].before.contains(feature));
    }
}
