//! Whole files, fragments, and what cannot be read.

use casemate_openshell::{FILE_LIMIT, import};

use crate::Case;

const WHOLE: &str = "version: 1
filesystem_policy: {read_only: [/usr]}
landlock: {compatibility: hard_requirement}
process: {run_as_user: sandbox}
network_middlewares:
  scan: {middleware: m, endpoints: {include: [a.test]}}
network_policies:
  api:
    endpoints:
      - host: A.Test
        port: 443
        protocol: rest
        access: read-only
        credential_binding: {provider: p}
    binaries:
      - path: /bin/a
";

fn error(text: impl AsRef<[u8]>) -> String {
    import("p.yaml", text.as_ref()).unwrap_err().to_string()
}

#[test]
fn each_difference_is_named_at_its_line() {
    Case::file(WHOLE)
        .decides(&["GET /x"], &["POST /x"])
        .says("p.yaml:2: `filesystem_policy` is left out")
        .says("p.yaml:3: `landlock` is left out")
        .says("p.yaml:4: `process` is left out")
        .says("p.yaml:6: the middleware `scan` is left out")
        .says("p.yaml:10: audit mode becomes enforcement")
        .says("p.yaml:10: `%2F`")
        .says("p.yaml:14: `credential_binding` is left out")
        .says("p.yaml:15: the rule now covers the whole sandbox, not only `/bin/a`");
    assert!(!Case::with("rest", "access: full").said().contains("audit"));
}

#[test]
fn a_file_saved_on_windows_means_the_same() {
    let saved = Case::file(&format!("\u{feff}{}", WHOLE.replace('\n', "\r\n")));
    let clean = Case::file(WHOLE);
    assert_eq!((saved.said(), saved.imported.policy), (clean.said(), clean.imported.policy));
}

#[test]
fn a_fragment_of_any_level_is_converted() {
    let endpoint = "{host: a.test, port: 443}";
    let entry = format!("{{name: n, endpoints: [{endpoint}], binaries: [{{path: /a}}]}}");
    for text in [
        format!("network_policies: {{e: {entry}}}"),
        format!("    e: {entry}"),
        format!("---\n- {entry}\n"),
        entry,
        format!("endpoints: [{endpoint}]"),
        format!("- {endpoint}"),
        endpoint.into(),
    ] {
        Case::file(&text).decides(&["GET /"], &["b.test GET /"]).says("the whole sandbox");
    }
    Case::file("process: {run_as_user: sandbox}").says("`process` is left out");
    Case::file("rules: [{allow: {method: GET, path: /}}]").says("the endpoint is left out");
}

#[test]
fn an_entry_for_no_program_allows_nothing() {
    let file = |binaries: &str| {
        let entry = format!("{{endpoints: [{{host: a.test, port: 443}}]{binaries}}}");
        Case::file(&format!("network_policies: {{e: {entry}}}"))
    };
    let case = file(", binaries: []");
    case.decides(&[], &["GET /"]).says("lists no binaries");
    assert!(case.imported.policy.contains("# host = \"a.test\""));
    file("").decides(&["GET /"], &["b.test GET /"]).says("no `binaries` are given");
}

#[test]
fn an_unknown_key_takes_with_it_what_it_could_limit() {
    Case::with("rest", "access: full, deny_rule: []").decides(&[], &["GET /"]).says("`deny_rule`");
    Case::with("rest", "rules: [{allow: {method: GET, path: /, header: x}}]")
        .decides(&[], &["GET /"])
        .says("`header`");
    Case::with("rest", "rules: [{allow: {method: GET, path: /}}, {deny: {path: /}}]")
        .decides(&[], &["GET /"]);
    Case::file("{endpoints: [{host: a.test, port: 443}], hours: 9-17}")
        .decides(&[], &["GET /"])
        .says("`hours`");
    assert!(error(format!("{WHOLE}network_denies: []")).starts_with("p.yaml:17: the unknown key"));
}

#[test]
fn an_endpoint_that_is_not_understood_allows_nothing() {
    for (protocol, keys) in [
        ("sql", "access: full"),
        ("grpc", "access: full"),
        ("tcp", "access: read-only"),
        ("rest", "access: all"),
        ("rest", "access: full, rules: []"),
        ("rest", "access: full, deny_rules: {path: /}"),
        ("rest", "access: full, tls: mutual"),
        ("rest", "access: full, path: [/a]"),
        ("rest", "access: full, allowed_ips: [lan]"),
        ("rest", "rules: []"),
        ("rest", "tls: skip"),
    ] {
        Case::with(protocol, keys).decides(&[], &["GET /"]).says("the endpoint is left out");
    }
}

#[test]
fn an_error_names_its_line() {
    for (text, expected) in [
        (&b"version: 1\n\nlandlock: [}"[..], "p.yaml:3: it is not valid YAML"),
        (b"\nversion: 2", "p.yaml:2: only `version: 1`"),
        (b"host: a.test\nhost: b.test", "p.yaml:2: the key `host` is given twice"),
        (b"version: 1\n---\nversion: 1", "p.yaml:3: this is a second document"),
        (b"version: 1\n# \xff", "p.yaml:2: it is not UTF-8"),
        (b"version: 1\n\0", "p.yaml:2: it is not UTF-8"),
        (b"port: 443\nhost: !not a.test", "p.yaml:2: a YAML tag"),
        (b"port: 443\n<<: {host: a.test}", "p.yaml:2: `<<`"),
        (b"endpoints: &a\n - *a", "p.yaml:2: an alias is inside"),
        (b"name: n\nendpoints: x", "p.yaml:2: expected a list"),
        (b"kind: Pod", "p.yaml:1: this is neither"),
        (b"# nothing", "p.yaml:1: it is empty"),
    ] {
        assert!(error(text).starts_with(expected), "{}", error(text));
    }
}

#[test]
fn aliases_work_and_are_bounded() {
    Case::file("- {host: a.test, ports: &p [80]}\n- {host: b.test, ports: *p}")
        .decides(&["b.test:80 GET /"], &["b.test GET /"]);
    let chain = |count: usize, width: usize| {
        let level = |at| format!("- &a{} [{}]\n", at + 1, format!("*a{at}, ").repeat(width));
        format!("- &a0 x\n{}", String::from_iter((0..count).map(level)))
    };
    assert!(error(chain(20, 9)).contains("too large, with its aliases"));
    assert!(error(chain(40, 1)).contains("nested more than 32"));
    assert!(error("- ".repeat(100_000)).contains("nested more than 32"));
}

#[test]
fn sizes_are_bounded() {
    assert!(error("#".repeat(FILE_LIMIT + 1)).contains("at most 4 MiB"));
    assert!(error("- {host: a.test, port: 1}\n".repeat(2001)).starts_with("p.yaml:2001: at most"));
    let rule = format!("- allow: {{method: GET, path: /{}}}\n", "x".repeat(1000));
    let many = format!("host: a.test\nport: 1\nprotocol: rest\nrules:\n{}", rule.repeat(600));
    assert!(error(many).contains("exceeds 1 MiB"));
}

#[test]
fn no_text_of_the_file_becomes_a_rule_or_a_control_character() {
    let text = r#""x\"]\n[[egress]]\nhost = 'b.test' # \e[2J\u202e\r\u009b""#;
    let path = r#""/x\",\"GET /admin""#;
    let file = format!(
        "network_middlewares: {{{text}: {{}}}}\nnetwork_policies:\n  {text}:
    binaries: [{{path: {text}}}]
    endpoints:
    - {{host: {text}, port: 1}}
    - {{host: c.test, port: 1, {text}: 1}}
    - {{host: d.test, port: 1, protocol: mcp, rules: [{{allow: {{tool: t}}}}, {{allow: {{method: {text}}}}}],
        deny_rules: [{{tool: {text}}}]}}
    - {{host: a.test, port: 443, protocol: rest, deny_rules: [{{method: PUT, path: {text}}}],
        rules: [{{allow: {{method: GET, path: {path}}}}}, {{allow: {{method: {text}, path: /}}}}]}}"
    );
    let case = Case::file(&file);
    case.decides(&["GET /x%22,%22GET%20/admin"], &["b.test GET /", "GET /admin", "GET /"]);
    let named = import("\x1b\n[[egress]]", file.as_bytes()).unwrap();
    let all = [case.said(), named.policy, named.differences[0].to_string()].concat()
        + &error(format!("version: 1\n{text}: 1"));
    assert!(all.chars().all(|c| c == '\n' || c == ' ' || c.is_ascii_graphic()), "{all:?}");
}

#[test]
fn a_preset_is_converted_like_a_policy() {
    let preset = "preset:\n  name: a\n  description: \"Reads a.test\"\nnetwork_policies:\n  a:\n    \
        endpoints:\n    - {host: a.test, port: 443, protocol: rest, access: read-only}\n";
    Case::file(preset).decides(&["GET /x"], &["POST /x"]);
}
