//! Clients whose servers wait for them in mid-stream, so a broker that buffers would hang them.

use crate::site::Site;

const POLICY: &str = r#"
    [credentials.stream]
    from = { env = "SECRET" }
    guest_env = "TOKEN"

    [[egress]]
    host = "stream.test"
    allow = ["POST /test.Echo/*", "GET /chat"]
    deny = ["* /test.Echo/Forbidden"]
    credential = "stream"
"#;

#[test]
fn grpc_keeps_its_trailers_and_streams_both_ways_in_lock_step() {
    Site::test("rpc", &["stream.test"], POLICY, |site| assert_eq!(site.python("rpc"), "done\n"));
}

#[test]
fn a_websocket_echoes_messages_and_gives_a_fragmented_secret_back_as_the_placeholder() {
    Site::test("chat", &["stream.test"], POLICY, |site| assert_eq!(site.python("chat"), "done\n"));
}

#[test]
fn the_openai_sdk_gets_each_event_as_it_is_sent() {
    let policy = "presets = ['openai']\ncredentials.openai.from.env = 'SECRET'";
    Site::test("web", &["api.openai.com"], policy, |site| {
        assert_eq!(site.python("completion"), "one\ntwo\nthree\n");
    });
}
