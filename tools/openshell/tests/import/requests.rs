//! Methods, paths, queries and WebSockets.

use crate::Case;

fn allowing(rule: &str) -> Case {
    Case::with("rest", &format!("rules: [{{allow: {{{rule}}}}}]"))
}

fn denying(rule: &str) -> Case {
    Case::with("rest", &format!("access: full, deny_rules: [{{{rule}}}]"))
}

#[test]
fn presets_have_their_methods() {
    let preset = |name| Case::with("rest", &format!("access: {name}"));
    preset("read-only").decides(&["GET /", "HEAD /a", "OPTIONS /a/b"], &["POST /", "DELETE /"]);
    preset("read-write").decides(&["GET /", "POST /", "PUT /", "PATCH /"], &["DELETE /"]);
    preset("full").decides(&["DELETE /", "PROPFIND /a"], &[]);
}

#[test]
fn get_brings_head_and_not_the_other_way() {
    allowing("method: get, path: /a").decides(&["GET /a", "HEAD /a"], &["POST /a", "GET /A"]);
    allowing("method: HEAD, path: /a").decides(&["HEAD /a"], &["GET /a"]);
    denying("method: GET, path: /a").decides(&["POST /a"], &["GET /a", "HEAD /a"]);
}

#[test]
fn an_allowed_path_matches_no_more() {
    for (glob, allowed, refused) in [
        ("/r/**", &["GET /r/a", "GET /r/a/b"][..], &["GET /r", "GET /rx"][..]),
        ("/**", &["GET /", "GET /a/b"], &[]),
        ("/**/x*", &["GET /a/b/xy"], &["GET /x", "GET /a/x/y"]),
        ("/r/*", &["GET /r/a"], &["GET /r/a/b", "GET /r/a%2fb"]),
        ("/r**", &["GET /rx"], &["GET /x"]),
        ("/é x/", &["GET /%C3%A9%20x/"], &["GET /%C3%A9"]),
        ("/a?b=*", &[], &["GET /a?b=1", "GET /a%3Fb=1"]),
        ("/v[12]", &[], &["GET /v3", "GET /v[12]"]),
        ("/%61", &[], &["GET /a", "GET /%2561"]),
        ("/a/./b", &[], &["GET /a/b"]),
        ("/a//b", &[], &["GET /a//b"]),
        ("*", &[], &["GET /a"]),
    ] {
        allowing(&format!("method: GET, path: '{glob}'")).decides(allowed, refused);
    }
    allowing("method: GET").decides(&[], &["GET /"]);
    allowing("path: /").decides(&[], &["GET /"]);
}

#[test]
fn a_denied_path_matches_no_less() {
    for (glob, allowed, refused) in [
        ("/r/**", &["GET /rx"][..], &["GET /r/", "GET /r/a/b"][..]),
        ("/r/*", &["GET /r/a/b"], &["GET /r/", "GET /r/a"]),
        ("/a.*", &["GET /ab"], &["GET /a.", "GET /a.b"]),
        ("/a.*/b", &["GET /x/b"], &["GET /a./b"]),
        ("/**/.*", &["GET /a/b"], &["GET /a/.env"]),
        ("/v?/x", &["GET /v1/y"], &["GET /v1/x"]),
        ("/v[0-9][0-9]/x", &["GET /v12/y"], &["GET /v12/x"]),
        ("/r/a[!x]b", &["GET /r/b"], &["GET /r/ayb", "GET /r/a/b"]),
        ("/r/{a,b/c}", &["GET /s"], &["GET /r/a", "GET /r/b/c"]),
        ("/r**z", &["GET /s"], &["GET /r/a/z"]),
        ("/r/a%2Fb", &["GET /s"], &["GET /r/a%2Fb", "GET /r/a%252Fb"]),
        ("/r/..", &["GET /s"], &["GET /r/a"]),
        ("/", &["GET /s"], &["GET /"]),
        ("*x", &[], &["GET /a/x"]),
    ] {
        denying(&format!("method: GET, path: '{glob}'")).decides(allowed, refused);
    }
}

#[test]
fn a_deny_matches_whatever_it_does_not_plainly_limit() {
    denying("path: /a").decides(&["GET /b"], &["PUT /a"]).says("may refuse more");
    denying("method: 'P*', path: /a").decides(&[], &["PUT /a"]);
    denying("method: PUT").decides(&["GET /"], &["PUT /a/b"]);
    denying("method: PUT, path: /a, body: x").decides(&["GET /a"], &["PUT /a"]).says("`body`");
}

#[test]
fn a_star_in_an_allowed_value_stops_at_a_dot() {
    allowing("method: GET, path: /, query: {v: '1*', k: {any: [a, 'b.**']}}").decides(
        &["GET /?v=12&k=a", "GET /?k=b.c.d&v=1&z=0"],
        &["GET /?v=1.2&k=a", "GET /?v=1", "GET /?v=1&k=a&k=c"],
    );
}

#[test]
fn a_query_that_does_not_fit_takes_its_allow_with_it() {
    for query in ["{a: '?'}", "{a: {any: []}}", "{a: {any: [x], not: x}}", "a", "{a: x, A: x}"] {
        allowing(&format!("method: GET, path: /, query: {query}"))
            .decides(&[], &["GET /", "GET /?a=x", "GET /?a=%3F"])
            .says("no pattern fits its `query`");
    }
    allowing("method: GET, path: /, query: {a: 'x&b=%2A'}")
        .decides(&["GET /?a=x%26b%3D%252A"], &["GET /?a=x&b=*"]);
}

#[test]
fn a_denied_query_matches_no_less() {
    denying("method: GET, path: /, query: {a: {any: ['x?z', 'p+q']}}")
        .decides(&["GET /", "GET /?a=y"], &["GET /?a=y&a=xyz", "GET /?a=p+q", "GET /?a=p%2Bq"]);
    denying("method: GET, path: /, query: {a: [x]}").decides(&[], &["GET /?a=x"]);
}

#[test]
fn an_endpoints_path_confines_its_allows() {
    Case::with("rest", "path: /v1/**, access: full")
        .decides(&["PUT /v1", "PUT /v1/a"], &["PUT /v2"]);
    Case::with("rest", "path: /v1/*, access: full").decides(&["PUT /v1/a/b"], &["PUT /v1"]);
    Case::with("rest", "path: //**, access: full").decides(&[], &["PUT /a"]);
    let rules = "[{allow: {method: GET, path: /v1/a}}, {allow: {method: GET, path: /v2/a}}]";
    Case::with("rest", &format!("path: /v1/**, rules: {rules}"))
        .decides(&["GET /v1/a"], &["GET /v2/a"]);
}

#[test]
fn a_websocket_opens_only_where_any_text_may_be_sent() {
    Case::with("websocket", "access: read-only").decides(&[], &["GET /"]).says("not read");
    Case::with("websocket", "access: full").decides(&["GET /a"], &["POST /a"]);
    let rules = "[{allow: {method: GET, path: /a}}, {allow: {method: GET, path: /b}}, \
                 {allow: {method: WEBSOCKET_TEXT, path: /a}}]";
    Case::with("websocket", &format!("rules: {rules}")).decides(&["GET /a"], &["GET /b"]);
    Case::with("websocket", "access: read-write, deny_rules: [{method: WEBSOCKET_TEXT, path: /b}]")
        .decides(&["GET /a"], &["GET /b"]);
    Case::with("websocket", "access: full, deny_rules: [{operation_type: mutation}]")
        .decides(&[], &["GET /a"]);
}

#[test]
fn a_colon_in_a_path_stays_a_colon() {
    Case::with("rest", "rules: [{allow: {method: GET, path: '/users/:id'}}]")
        .decides(&["GET /users/:id"], &["GET /users/7"]);
}
