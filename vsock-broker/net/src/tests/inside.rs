//! Rules that look inside a request.

use casemate_policy::BODY_LIMIT;

use super::*;

const JSON: &str = "Content-Type: application/json\r\n";
const SEARCH: &str = r#"{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"search"}}"#;

fn start(rule: &str) -> (Server, Broker, Events) {
    let server = Server::echo(None);
    let (broker, events) = server.behind_broker(rule);
    (server, broker, events)
}

fn send(broker: &Broker, request: &str) -> String {
    let mut client = broker.client();
    // A refusal may come before the body has gone.
    let _ = client.write_all(request.as_bytes());
    message(&mut client).unwrap()
}

fn post(broker: &Broker, path: &str, headers: &str, body: &str) -> String {
    let length = body.len();
    let head = format!("POST {path} HTTP/1.1\r\nHost: a.test\r\nContent-Length: {length}\r\n");
    send(broker, &format!("{head}{headers}\r\n{body}"))
}

#[test]
fn only_a_named_tool_is_called_and_its_body_arrives_whole() {
    let (server, broker, events) = start("mcp = { path = '/mcp', tools = ['search'] }");
    assert!(post(&broker, "/mcp", JSON, SEARCH).ends_with(SEARCH));
    assert_eq!(events.next("http.request")["acts"][0], "call tools/call search");
    let wipe = SEARCH.replace("search", "wipe");
    for body in [wipe.clone(), format!("[{SEARCH},{wipe}]")] {
        let response = post(&broker, "/mcp", JSON, &body);
        assert!(status(&response) == "403" && response.contains("wipe"), "{response}");
    }
    let chunks = String::from_iter(SEARCH.chars().map(|c| format!("1\r\n{c}\r\n")));
    let head = format!("POST /mcp HTTP/1.1\r\nHost: a.test\r\n{JSON}Transfer-Encoding: chunked");
    assert!(send(&broker, &format!("{head}\r\n\r\n{chunks}0\r\n\r\n")).ends_with(SEARCH));
    assert_eq!(server.requests().len(), 2);
}

#[test]
fn a_body_that_cannot_be_read_is_refused() {
    let (server, broker, events) = start("mcp = { path = '/mcp', tools = ['search'] }");
    let twice = SEARCH.replace(r#""name":"search""#, r#""name":"wipe","name":"search""#);
    let long = format!("{SEARCH}{}", " ".repeat(BODY_LIMIT + 1 - SEARCH.len()));
    for (headers, body) in [
        (JSON.into(), "{"),
        (JSON.into(), &twice),
        (JSON.into(), &long),
        (String::new(), SEARCH),
        ("Content-Type: application/json; charset=utf-16\r\n".into(), SEARCH),
        (format!("{JSON}Content-Type: text/plain\r\n"), SEARCH),
        (format!("{JSON}Content_Type: text/plain\r\n"), SEARCH),
        (format!("{JSON}Connection: content-type\r\n"), SEARCH),
        (format!("{JSON}Content-Encoding: gzip\r\n"), SEARCH),
    ] {
        assert_eq!(status(&post(&broker, "/mcp", &headers, body)), "403", "{headers}{body:.80}");
        assert_eq!(events.next("http.request")["rule"], "unreadable");
    }
    let upgrade = "Connection: upgrade\nUpgrade: websocket\nSec-WebSocket-Version: 13\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\n";
    assert_eq!(status(&broker.get("/mcp", upgrade)), "403");
    assert_eq!(server.requests(), [""; 0]);
}

#[test]
fn a_query_is_no_way_round_a_graphql_rule() {
    let (server, broker, _events) = start("graphql = { path = '/q', allow = ['query viewer'] }");
    let ask = |path, query| {
        let body = serde_json::json!({ "query": query }).to_string();
        status(&post(&broker, path, JSON, &body)).to_owned()
    };
    assert_eq!(ask("/q", "{ me: viewer { login } }"), "200");
    assert_eq!(ask("/q", "{ viewer: secrets }"), "403");
    assert_eq!(ask("/q", "{ ...a } fragment a on Query { secrets }"), "403");
    assert_eq!(ask("/q", "mutation { viewer }"), "403");
    assert_eq!(ask("/q?query=mutation%7Bwipe%7D", "{ viewer }"), "403");
    assert_eq!(server.requests().len(), 1);
}

#[test]
fn a_push_is_decided_by_its_start_however_large_its_pack_is() {
    let (server, broker, _events) = start("git = { repos = ['/r'], push = ['agent/*'] }");
    let push = |branch: &str, size| {
        let line = format!("{} {} refs/heads/{branch}", "0".repeat(40), "1".repeat(40));
        let body = format!("{:04x}{line}0000PACK{}", line.len() + 4, "x".repeat(size));
        let kind = "Content-Type: application/x-git-receive-pack-request\r\n";
        post(&broker, "/r.git/git-receive-pack", kind, &body).ends_with(&body)
    };
    assert!(push("agent/fix", 3 * BODY_LIMIT));
    assert!(!push("main", 10));
    assert_eq!(server.requests().len(), 1);
}

#[test]
fn a_method_in_the_query_or_the_body_is_decided_too() {
    let (server, broker, events) = start("deny = ['DELETE /users/{id}']");
    let form = "Content-Type: application/x-www-form-urlencoded\r\n";
    let parts = "Content-Type: multipart/form-data; boundary=b\r\n";
    let part = "\r\n--b\r\nContent-Disposition: form-data; name=\"_method\"\r\n\r\nDELETE\r\n--b--";
    let gzipped = format!("{form}Content-Encoding: gzip\r\n");
    for (target, headers, body) in [
        ("/users/7?_method=DELETE", "", ""),
        ("/users/7", form, "a=1&_method=delete"),
        ("/users/7", "", "_method=DELETE"),
        ("/users/7", parts, part),
        ("/users/7", JSON, r#"{"_method":"DELETE"}"#),
        ("/users/7", &gzipped, "x"),
    ] {
        assert_eq!(status(&post(&broker, target, headers, body)), "403", "{target} {body}");
        assert_eq!(events.next("http.request")["decision"], "deny");
    }
    let upload = "x".repeat(2 * BODY_LIMIT);
    let mut client = broker.client();
    let length = upload.len() + part.len();
    let head = format!("POST /users/7 HTTP/1.1\r\nHost: a.test\r\n{parts}Content-Length: {length}");
    let _ = write!(client, "{head}\r\n\r\n{upload}{part}");
    assert!(events.next("http.response")["error"].as_str().unwrap().contains("overrides"));
    assert_eq!(server.requests(), [""; 0]);

    for (path, headers, body) in [
        ("/users/7", form, "_method=PUT"),
        ("/posts/7", form, "_method=DELETE"),
        ("/users/7", parts, &upload),
    ] {
        assert!(post(&broker, path, headers, body).ends_with(body), "{path} {body:.80}");
    }
}

#[test]
fn a_form_cannot_ask_for_a_method_that_no_rule_allows() {
    let (_server, broker, _events) = start("allow = ['POST /**', 'PUT /**']");
    let with = |method| status(&post(&broker, "/a", "", &format!("_method={method}"))).to_owned();
    assert_eq!(["PUT", "PATCH"].map(with), ["200", "403"]);
}
