//! Endpoints that share a host and port.

use crate::Case;

const REST: &str = "port: 443, protocol: rest";
const DENY: &str = "deny_rules: [{method: '*', path: /secret}]";

#[test]
fn the_denies_of_an_endpoint_that_is_left_out_still_hold() {
    for host in ["host: 'x*.a.test'", "host: 'x.*.test'", "allowed_ips: [10.0.0.0/8]"] {
        let case = Case::endpoints(&[
            &format!("host: '*.a.test', {REST}, access: full"),
            &format!("{host}, {REST}, access: full, {DENY}"),
        ]);
        case.decides(&["x.a.test GET /"], &["x.a.test GET /secret"]).says("its limits hold");
    }
}

#[test]
fn an_endpoint_that_is_not_understood_closes_its_host_alone() {
    Case::endpoints(&[
        &format!("host: '*.a.test', {REST}, access: full"),
        &format!("host: x.a.test, {REST}, access: full, denies: [x]"),
    ])
    .decides(&["y.a.test GET /"], &["x.a.test GET /"]);
}

#[test]
fn a_deny_opens_no_host_or_port() {
    let case = Case::endpoints(&[
        &format!("host: x.a.test, {REST}, access: full"),
        &format!("host: '*.a.test', ports: [80, 443], protocol: rest, {DENY}"),
    ]);
    case.decides(&["x.a.test GET /"], &["x.a.test GET /secret"]);
    assert_eq!(case.reaches("y.a.test", 443, "11.0.0.1"), None);
    assert_eq!(case.reaches("x.a.test", 80, "11.0.0.1"), None);
}

#[test]
fn an_open_endpoint_does_not_undo_limits_on_the_same_program() {
    for open in ["host: a.test, port: 443", "host: a.test, port: 443, protocol: tcp"] {
        Case::endpoints(&[open, &format!("host: a.test, {REST}, access: read-only")])
            .decides(&["GET /"], &["POST /"])
            .says("p.yaml:6: the endpoint is left out: it would undo the limits of line 7");
    }
}

#[test]
fn the_allows_of_different_programs_are_united_without_repeats() {
    let case = Case::file(&format!(
        "a: {{binaries: [{{path: /a}}], endpoints: [{{host: a.test, {REST}, access: read-only}}]}}
b: {{binaries: [{{path: /b}}], endpoints: [{{host: a.test, port: 443}}]}}
c: {{binaries: [{{path: /c}}], endpoints: [{{host: a.test, port: 443}}]}}"
    ));
    case.decides(&["POST /"], &[]).says("p.yaml:1: its allows no longer limit anything");
    assert_eq!(casemate_policy_analysis::warnings(&case.policy), []);
}

#[test]
fn the_most_specific_path_decides_alone() {
    let pair = |broad: &str, narrow: &str| {
        Case::endpoints(&[
            &format!("host: a.test, port: 443, protocol: {broad}"),
            &format!("host: a.test, port: 443, path: /v1/**, protocol: {narrow}"),
        ])
    };
    pair("rest, access: read-write", "rest, access: read-only")
        .decides(&["GET /", "GET /v1/a"], &["POST /v1/a"]);
    pair("rest, access: read-only", "rest, access: full")
        .decides(&["GET /", "PUT /v1/a"], &["PUT /"]);
    pair("rest, access: full", "websocket, access: read-only").decides(&["GET /"], &["GET /v1/a"]);
    let denying =
        pair("graphql, access: full, deny_rules: [{fields: [a]}]", "graphql, access: full");
    assert!(!denying.passes("POST /v1", r#"{"query":"{a}"}"#));
    let mutation = r#"{"query":"mutation {a}"}"#;
    for broad in ["rest, access: full", "graphql, access: full"] {
        let case = pair(broad, "graphql, access: read-only");
        assert!(
            case.passes("POST /v1", r#"{"query":"{a}"}"#) && !case.passes("POST /v1", mutation)
        );
    }
}

#[test]
fn one_endpoints_address_does_not_serve_another() {
    let case = Case::endpoints(&[
        &format!("host: a.test, {REST}, access: read-only, allowed_ips: [10.0.0.5]"),
        &format!("host: a.test, {REST}, access: full"),
    ]);
    case.decides(&[], &["PUT /"]).says("other `allowed_ips`");
}
