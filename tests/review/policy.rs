//! The `policy` commands that need no sandbox.

use casemate_tests::User;
use serde_json::Value;

use crate::interop::check_schema;

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
const OLD: &str = "version = 1
credentials.key = { from.env = 'KEY', guest_env = 'KEY' }
[[egress]]
host = 'a.test'
allow = ['GET /repos/*']
credential = 'key'
[[egress]]
host = 'a.test'
allow = ['GET /**']
deny = ['* /admin/**']
[[egress]]
host = 'b.test'
mcp = { path = '/mcp', tools = ['search'] }
";

#[test]
fn each_witness_of_a_diff_is_allowed_by_the_new_policy_alone() {
    let user = User::new();
    user.file("old.toml", OLD);
    let wider = OLD.replace("'GET /**'", "'* /**'").replace("'search'", "'search', 'read_*'");
    user.file("new.toml", wider);
    assert_eq!(user.casemate(&["policy", "diff", "new.toml", "old.toml"]).text(0), "no wider\n");
    let answer = user.casemate(&["policy", "diff", "old.toml", "new.toml", "--json"]).text(1);
    let answer: Value = serde_json::from_str(&answer).unwrap();
    let widenings = answer["widenings"].as_array().unwrap();
    assert_eq!(widenings.len(), 2, "{answer}");
    for own in widenings {
        let field = |name: &str| own["witness"][name].as_str().unwrap_or_default();
        let url = format!("https://{}{}", field("host"), field("target"));
        for (file, code) in [("new.toml", 0), ("old.toml", 1)] {
            let args = ["policy", "test", file, field("method"), &url, "--body", field("body")];
            user.casemate(&args).text(code);
        }
    }
}

#[test]
fn a_credentials_new_reach_is_called_out_though_no_request_is_new() {
    let user = User::new();
    user.file("old.toml", OLD);
    user.file("new.toml", OLD.replace("/repos/*", "/repos/**"));
    let said = user.casemate(&["policy", "diff", "old.toml", "new.toml"]).text(1);
    assert!(said.contains("NEW REACH of the credential key"), "{said}");
}

#[test]
fn test_names_the_deciding_rule() {
    let user = User::new();
    let from_windows = OLD.replace("a.test", "A.Test").replace('\n', "\r\n");
    user.file("p.toml", format!("\u{feff}{from_windows}"));
    for (request, code, expected) in [
        ("get https://a.test/repos/x", 0, "allow, by p.toml:3\nIt may carry the credential key.\n"),
        ("https://a.test/x", 0, "allow, by p.toml:7\n"),
        ("https://a.test/%61dmin/x", 1, "deny, by p.toml:7"),
        ("https://a.test/x --address 169.254.169.254", 1, "deny, by address"),
        ("tcp://a.test:443", 1, "deny, by p.toml:3"),
        ("https://b.test/mcp --body {", 1, "deny, by unreadable"),
        ("https://c.test/", 1, "deny, by default"),
        ("a.test", 2, ""),
    ] {
        let args = ["policy", "test", "p.toml"].into_iter().chain(request.split(' '));
        let said = user.casemate(&Vec::from_iter(args)).text(code);
        assert!(said.starts_with(expected), "{request}: {said}");
    }
}

#[test]
fn check_warns_of_a_dead_rule() {
    let user = User::new();
    user.file("p.toml", format!("{OLD}[[egress]]\nhost = 'a.test'\nallow = ['GET /admin/x']"));
    let finished = user.casemate(&["policy", "check", "p.toml"]);
    assert_eq!(finished.text(0), "valid\n");
    assert!(finished.stderr.starts_with("casemate: p.toml:14: warning: "), "{}", finished.stderr);
}

#[test]
fn an_import_prints_a_policy_and_apart_from_it_what_differs() {
    let user = User::new();
    let endpoint =
        "{ host: a.test, port: 443, protocol: rest, enforcement: audit, access: read-only }";
    let entry =
        format!("{{ name: api, endpoints: [{endpoint}], binaries: [{{ path: /bin/curl }}] }}");
    user.file("p.yaml", format!("version: 1\nnetwork_policies:\n  api: {entry}\n"));
    let finished = user.casemate(&["policy", "import", "p.yaml"]);
    user.file("p.toml", finished.text(0));
    for word in ["whole sandbox", "audit"] {
        assert!(finished.stderr.contains(word), "{}", finished.stderr);
    }
    user.casemate(&["policy", "test", "p.toml", "GET", "https://a.test/x"]).text(0);
    user.casemate(&["policy", "test", "p.toml", "PUT", "https://a.test/x"]).text(1);
    user.file("p.yaml", "a: [");
    assert_eq!(user.casemate(&["policy", "import", "p.yaml"]).text(2), "");
}

#[test]
fn a_validator_of_json_schema_agrees_with_check() {
    let user = User::new();
    let mut files = vec![format!("{ROOT}/lib/policy/fixtures/v1.toml"), user.file("old.toml", OLD)];
    for (name, text) in casemate_policy::PRESETS {
        files.push(user.file(&format!("{name}.toml"), text));
    }
    let valid = files.len();
    for (old, new) in [("tools", "tool"), ("version = 1", ""), ("host = 'b.test'", "host = 1")] {
        files.push(user.file(&format!("{}.toml", files.len()), OLD.replace(old, new)));
    }
    let schema = user.file("schema.json", user.casemate(&["policy", "schema"]).text(0));
    let verdicts = check_schema(&user, &schema, &files);
    assert_eq!(verdicts, "True\n".repeat(valid) + &"False\n".repeat(3));
    for (at, file) in files.iter().enumerate() {
        user.casemate(&["policy", "check", file]).text((at >= valid).into());
    }
}

#[test]
fn show_takes_a_file() {
    let user = User::new();
    user.file("p.toml", OLD);
    let said = user.casemate(&["policy", "show", "p.toml"]).text(0);
    assert!(said.contains("deny * /admin/**") && said.contains("(p.toml:7)"), "{said}");
    let answer = user.casemate(&["policy", "show", "p.toml", "--json"]).text(0);
    assert_eq!(serde_json::from_str::<Value>(&answer).unwrap()["terms"][0]["source"], "p.toml:3");
}

#[test]
fn test_reads_a_prompt_and_a_form_as_the_broker_does() {
    let user = User::new();
    let rule = "egress = [{ host = 'a.test', deny = ['DELETE /users/:id'] }]";
    user.file("p.toml", format!("version = 1\npresets = ['anthropic+url']\n{rule}"));
    let messages = "https://api.anthropic.com/v1/messages";
    for (url, body, code) in [
        (messages, r#"{"messages":[{"content":[{"source":{"url":"https://x"}}]}]}"#, 0),
        (messages, r#"{"tools":[{"type":"web_fetch_20250910"}]}"#, 1),
        ("https://a.test/users/7", "_method=PUT", 0),
        ("https://a.test/users/7", "_method=DELETE", 1),
        ("https://a.test/users/7?_method=DELETE", "", 1),
    ] {
        user.casemate(&["policy", "test", "p.toml", url, "--body", body]).text(code);
    }
}
