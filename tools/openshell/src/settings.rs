//! Names the settings of an endpoint, given or by default, that its rule does not carry over.

use crate::endpoint::{CREDENTIAL_KEYS, Endpoint, Kind, Outcome};
use crate::report::Report;
use crate::yaml::Node;

pub(crate) fn note(node: &Node, endpoint: &Endpoint, report: &mut Report) {
    if endpoint.outcome == Outcome::LeftOut {
        return;
    }
    for key in CREDENTIAL_KEYS {
        if let Some(value) = node.get(key).filter(|own| own.text() != Some("false")) {
            report.note(value.line, format!("`{key}` is left out: the rule has no credential"));
        }
    }
    let hosts = &endpoint.hosts;
    if hosts.is_exact() && hosts.address().is_none() && endpoint.ranges.is_empty() {
        let message = "here and below, a name no longer reaches private addresses: list them in \
                       `addresses`, or give `connect_to`";
        report.note_once(node.line, message);
    }
    match endpoint.kind {
        Kind::Tunnel => {}
        Kind::Open => report.note_once(
            node.line,
            "here and below, an endpoint with no `protocol` passes only HTTP, with or without TLS: \
             for other bytes add protocol = \"tcp\"",
        ),
        Kind::Inspected => inspection(node, endpoint, report),
    }
}

fn inspection(node: &Node, endpoint: &Endpoint, report: &mut Report) {
    let mut note = |key, is_so: bool, message: &str| {
        if is_so {
            report.note(node.get(key).unwrap_or(node).line, message);
        }
    };
    let is = |key, value| node.text_of(key) == Some(value);
    note(
        "enforcement",
        !is("enforcement", "enforce"),
        "audit mode becomes enforcement: what the rules do not allow is refused, not just logged",
    );
    note("protocol", node.get("protocol").is_none(), "with no `protocol`, it is read as `rest`");
    note(
        "protocol",
        is("protocol", "websocket"),
        "the rule allows GET with or without an upgrade, and a WebSocket's messages are not read",
    );
    note("tls", is("tls", "skip"), "`tls: skip` is left out: the rules need the requests");
    note("path", !endpoint.scope.is_exact(), "no pattern fits `path` exactly, so less is allowed");
    note(
        "persisted_queries",
        is("persisted_queries", "allow_registered"),
        "persisted queries are refused, registered or not",
    );
    note(
        "protocol",
        endpoint.table.is_some(),
        "a body may now hold 1 MiB, in place of `max_body_bytes` or its default of 64 KiB",
    );
    let has_any = |path: String| path.contains("**");
    let crosses = endpoint.allow.iter().any(|own| has_any(own.path.to_string()))
        || (endpoint.table.is_some() && has_any(endpoint.scope.around.to_string()));
    if is("allow_encoded_slash", "true") {
        note(
            "allow_encoded_slash",
            !endpoint.allows_all(),
            "`%2F` passes only where `**` matches it",
        );
    } else {
        note("host", crosses, "`%2F` in a path is no longer refused where any segments may follow");
    }
}
