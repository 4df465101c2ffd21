//! What Claude Code and Codex send besides their prompts, under the plain presets.

use super::server::{Server, exchange, status};
use super::*;

fn start(server: &Server, presets: &str) -> (Broker, Events) {
    let routes =
        ["api.anthropic.com", "api.openai.com"].map(|host| server.rule(host, "allow = []"));
    let policy = format!("presets = [{presets}]\n{}", routes.concat());
    let broker = Setup { policy, ..Setup::default() }.start();
    let events = broker.record_all();
    (broker, events)
}

/// Sends it without TLS to port 443, and gives the response.
fn send(broker: &Broker, host: &str, line: &str, more: &str) -> String {
    exchange(&mut broker.open(host, 443), &format!("{line} HTTP/1.1\nHost: {host}\n{more}\n"))
}

#[test]
fn a_side_request_is_refused_quietly_and_its_neighbour_aloud() {
    let server = Server::echo(None);
    let (broker, events) = start(&server, "'anthropic', 'openai'");
    for (host, line, rule) in [
        ("api.anthropic.com", "POST /api/event_logging/v2/batch", "quiet"),
        ("api.anthropic.com", "GET /api/claude_code/organizations/metrics_enabled", "quiet"),
        ("api.anthropic.com", "GET /v1/files", "default"),
        ("ab.chatgpt.com", "POST /otlp/v1/metrics", "quiet"),
        ("github.com", "GET /openai/plugins.git/info/refs?service=git-upload-pack", "quiet"),
        ("github.com", "GET /acme/site.git/info/refs?service=git-upload-pack", "default"),
    ] {
        assert_eq!(status(&send(&broker, host, line, "")), "403");
        if host != "api.anthropic.com" {
            assert_eq!(events.next("net.connect")["rule"], "quiet");
        }
        let event = events.next("http.request");
        assert!(event["decision"] == "deny" && event["rule"] == rule, "{event}");
    }
    assert_eq!(server.connections(), 0);
}

#[test]
fn a_websocket_gets_426_where_a_post_would_do() {
    let server = Server::echo(None);
    let (broker, events) = start(&server, "'openai'");
    let upgrade = "Connection: Upgrade\nUpgrade: websocket\n";
    for (line, code, rule) in
        [("GET /v1/responses", "426", "quiet"), ("GET /v1/realtime", "403", "default")]
    {
        assert_eq!(status(&send(&broker, "api.openai.com", line, upgrade)), code);
        assert_eq!(events.next("http.request")["rule"], rule);
    }
    assert_eq!(server.connections(), 0);
}
