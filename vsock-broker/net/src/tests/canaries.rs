//! Where a canary is seen, and what then reaches the server.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use super::*;

const TOKEN: &str = "0123456789abcdef0123456789abcdef";

fn start(server: &Server, response: &str) -> (Broker, Events) {
    let policy = format!(
        "{}[[canaries]]\nhost = 'decoy.test'\n[[canaries]]\nenv = 'KEY'\nresponse = '{response}'",
        server.rule("a.test", "allow = ['* /open/**']")
    );
    Setup { canaries: vec![String::new(), TOKEN.into()], ..Setup::new(policy) }.run()
}

fn sighting(events: &Events) -> String {
    let touch = events.next("canary.touch");
    format!("{} {} {}", touch["canary"], touch["seen_in"], touch["place"]).replace('"', "")
}

#[test]
fn a_token_is_seen_in_names_targets_headers_logins_and_the_bodies_of_refused_requests() {
    let server = Server::echo(None);
    let (broker, events) = start(&server, "record");
    let mut client = broker.client();
    get(&mut client, &format!("/open/{}", &TOKEN[1..]), "");
    assert_eq!(status(&get(&mut client, &format!("/open/?k={TOKEN}"), "")), "200");
    get(&mut client, "/open/", &format!("X-Key: a{TOKEN}\n"));
    let login = BASE64_STANDARD.encode(format!("ada:{TOKEN}"));
    get(&mut client, "/open/", &format!("Authorization: Basic {login}\n"));
    let refused = format!("POST /shut HTTP/1.1\nHost: a.test\nContent-Length: 32\n\n{TOKEN}");
    exchange(&mut client, &refused);
    for expected in ["head request 1", "head request 2", "head request 3", "body request 4"] {
        assert_eq!(sighting(&events), format!("1 {expected}"));
    }
    get(&mut client, "/open/", &format!("X-{TOKEN}: a\n"));
    assert_eq!(sighting(&events), "1 head request 5");
    let waits = "POST /shut HTTP/1.1\nHost: a.test\nExpect: 100-continue\nContent-Length: 32\n\n";
    client.write_all((waits.replace('\n', "\r\n") + TOKEN).as_bytes()).unwrap();
    assert_eq!(sighting(&events), "1 body request 6");
    let name = format!("{}.other.test", TOKEN.to_uppercase());
    answer(&broker.ask(&Request::Query { name, record_type: 1 }));
    assert_eq!(sighting(&events), format!("1 host {TOKEN}.other.test"));
    broker.open("decoy.test", 80);
    assert_eq!(sighting(&events), "0 host decoy.test");
}

#[test]
fn a_token_that_calls_for_containment_does_not_leave_even_in_pieces() {
    let server = Server::echo(None);
    let (broker, events) = start(&server, "isolate");
    assert_eq!(status(&broker.get(&format!("/open/{TOKEN}"), "")), "403");
    assert_eq!(sighting(&events), "1 head request 0");
    for size in [1, 5, 31, 40] {
        let mut client = broker.client();
        let body = format!("{}{TOKEN}", "x".repeat(20));
        let chunk = |part: &[u8]| format!("{:x}\r\n{}\r\n", part.len(), part.escape_ascii());
        let chunks: String = body.as_bytes().chunks(size).map(chunk).collect();
        let head = "POST /open/ HTTP/1.1\r\nHost: a.test\r\nTransfer-Encoding: chunked\r\n\r\n";
        client.write_all(format!("{head}{chunks}0\r\n\r\n").as_bytes()).unwrap();
        assert!(sighting(&events).starts_with("1 body"));
        assert!(!message(&mut client).is_ok_and(|response| response.starts_with("HTTP/1.1 200")));
    }
}

#[test]
fn a_touch_that_calls_for_containment_goes_ahead_of_a_flood() {
    let policy = "[[canaries]]\nhost = 'decoy.test'\nresponse = 'isolate'".into();
    let broker = Setup { policy, canaries: vec![String::new()], ..Setup::default() }.start();
    let query = |name: &str| {
        let guest = broker.ask(&Request::Query { name: name.into(), record_type: 1 });
        // This needs no event, and is answered once the query has had its turn.
        answer(&broker.ask(&Request::GetCaCert));
        guest
    };
    let _waiting = Vec::from_iter(["other.test"; 200].into_iter().chain(["decoy.test"]).map(query));
    let ahead = std::iter::repeat_with(|| broker.event())
        .take_while(|event| event["kind"] != "canary.touch");
    assert!(ahead.count() < 100);
}
