//! A policy that changes under open connections.

use casemate_protocol::broker::PolicyUpdate;

use super::*;

impl Broker {
    fn propose(&self, rules: &str, authority: Option<&str>) -> Option<String> {
        let policy = Policy::parse("q", format!("version = 1\n{rules}").as_bytes()).unwrap();
        let authorities = authority.iter().map(|pem| ("new.pem".into(), (*pem).into())).collect();
        self.send(&ToBroker::OfferPolicy(PolicyUpdate { policy, authorities }.into()));
        let FromBroker::PolicyChecked(error) = self.message() else { panic!() };
        error
    }

    fn confirm(&self) {
        self.send(&ToBroker::CommitPolicy);
        assert!(matches!(self.message(), FromBroker::PolicyApplied));
    }

    fn set(&self, rules: &str) {
        assert_eq!(self.propose(rules, None), None);
        self.confirm();
    }
}

fn slow_server() -> (Server, mpsc::Sender<()>) {
    Server::pausing("Content-Length: 2\r\n\r\n<".into(), ">".into())
}

fn is_cut(client: &mut Chunked) -> bool {
    !matches!(client.read(&mut [0]), Ok(1))
}

#[test]
fn the_next_request_on_an_open_connection_is_decided_by_the_new_policy() {
    let server = Server::echo(None);
    let (broker, events) = server.behind_broker("allow = ['GET /old']");
    let mut client = broker.client();
    assert_eq!(status(&get(&mut client, "/old", "")), "200");
    broker.set(&server.rule("a.test", "allow = ['GET /new']"));
    assert_eq!(status(&get(&mut client, "/new", "")), "200");
    assert_eq!(status(&get(&mut client, "/old", "")), "403");
    events.next("policy.apply");
    assert_eq!(events.next("http.request")["rule"], "q:2");
    assert_eq!(server.requests().len(), 2);
}

#[test]
fn an_answer_under_way_is_cut_only_if_its_request_is_no_longer_allowed() {
    for (allowed, is_kept) in [("GET /slow", true), ("GET /other", false)] {
        let (server, go) = slow_server();
        let (broker, events) = server.behind_broker("");
        let mut client = broker.client();
        client.write_all(b"GET /slow HTTP/1.1\r\nHost: a.test\r\n\r\n").unwrap();
        until(&mut client, "<").unwrap();
        broker.set(&server.rule("a.test", &format!("allow = ['{allowed}']")));
        go.send(()).unwrap();
        assert_eq!(is_cut(&mut client), !is_kept);
        let error = events.next("http.response")["error"].to_string();
        assert_eq!(error.contains("the policy has changed"), !is_kept, "{error}");
    }
}

#[test]
fn a_stream_is_closed_when_its_rule_goes_or_turns_to_http_or_leads_elsewhere() {
    let server = Server::echo(None);
    let other = Server::echo(None);
    let tcp = "protocol = 'tcp'";
    for next in
        [String::new(), server.rule("a.test", "allow = ['GET /']"), other.rule("a.test", tcp)]
    {
        let kept = server.rule("b.test", tcp);
        let (broker, events) = Setup::new(server.rule("a.test", tcp) + &kept).run();
        let mut clients = ["a.test", "b.test"].map(|host| broker.open(host, 80));
        clients.iter_mut().for_each(|own| assert_eq!(status(&get(own, "/", "")), "200"));
        broker.set(&(next + &kept));
        let error = events.next("net.close")["error"].to_string();
        assert!(error.contains("the policy has changed"), "{error}");
        assert!(is_cut(&mut clients[0]));
        assert_eq!(status(&get(&mut clients[1], "/", "")), "200");
    }
}

#[test]
fn a_connection_to_an_address_that_is_no_longer_listed_is_not_used_again() {
    let server = Server::echo(None);
    let port = server.address.port();
    let rule = format!("[[egress]]\nhost = 'a.test'\nports = [{port}]\n");
    let (broker, _events) = Setup::new(format!("{rule}addresses = ['127.0.0.1/32']")).run();
    let request = format!("GET / HTTP/1.1\r\nHost: a.test:{port}\r\n\r\n");
    let mut client = broker.open("a.test", port);
    let mut ask = || client.write_all(request.as_bytes()).and_then(|()| message(&mut client));
    assert_eq!(status(&ask().unwrap()), "200");
    broker.set(&rule);
    assert!(!ask().is_ok_and(|answer| status(&answer) == "200"));
    assert_eq!(server.requests().len(), 1);
}

#[test]
fn a_request_that_waits_for_the_record_is_not_sent_once_its_rule_has_gone() {
    let server = Server::echo(None);
    let broker = Setup::new(server.rule("a.test", "")).start();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let mut client = broker.client();
            client.write_all(b"GET / HTTP/1.1\r\nHost: a.test\r\n\r\n").unwrap();
            assert!(!message(&mut client).is_ok_and(|answer| status(&answer) == "200"));
        });
        while broker.unanswered_event()["kind"] != "http.request" {
            broker.send(&ToBroker::Recorded(1));
        }
        broker.set(&server.rule("a.test", "allow = []"));
        broker.send(&ToBroker::Recorded(1));
        broker.record_all().next("policy.apply");
    });
    assert_eq!(server.requests(), [""; 0]);
}

#[test]
fn a_policy_is_in_force_only_once_it_is_confirmed() {
    let server = Server::echo(Some("a.test"));
    let (broker, _events) = server.behind_broker("allow = ['GET /old']");
    let next = server.rule("a.test", "ca = 'new.pem'");
    let ask = || status(&get(&mut broker.open_tls("a.test", "a.test"), "/new", "")).to_owned();
    assert!(broker.propose(&next, Some("no CA")).unwrap().contains("new.pem"));
    assert_eq!(broker.propose(&next, Some(&server.certificate)), None);
    assert_eq!(ask(), "403");
    assert_eq!(broker.propose(&next, None), None);
    assert_eq!(ask(), "403");
    broker.confirm();
    assert_eq!(ask(), "200");
}

#[test]
fn a_budget_that_is_set_later_counts_what_was_sent_before() {
    let server = Server::echo(None);
    let (broker, _events) = server.behind_broker("");
    let padding = format!("X: {}\n", "x".repeat(2000));
    assert_eq!(status(&broker.get("/", &padding)), "200");
    broker.set(&format!("limits.bytes_out = '1K'\n{}", server.rule("a.test", "")));
    let guest = broker.ask(&Request::Connect { host: "a.test".into(), port: 80 });
    if answer(&guest) == Some(Reply::Allowed) {
        assert_ne!(status(&get(&mut Chunked { guest, left: 0 }, "/", "")), "200");
    }
    assert_eq!(server.requests().len(), 1);
}

#[test]
fn a_connection_verified_by_a_dropped_ca_is_not_used_again() {
    let server = Server::echo(Some("a.test"));
    let (broker, _events) = server.behind_broker("ca = 'ca.pem'");
    let mut client = broker.open_tls("a.test", "a.test");
    assert_eq!(status(&get(&mut client, "/", "")), "200");
    broker.set(&server.rule("a.test", ""));
    assert_eq!(status(&get(&mut client, "/", "")), "502");
}

#[test]
fn an_answer_is_cut_if_its_credential_is_withdrawn_or_if_it_could_now_hold_one_unsearched() {
    let credential_rule = "credential = 'key'";
    for (before, after) in [(credential_rule, ""), ("", credential_rule)] {
        let (server, go) = slow_server();
        let (broker, events) = Setup::with_secret(&server.rule("a.test", before), SECRET).run();
        let mut client = broker.client();
        let request = format!("GET / HTTP/1.1\r\nHost: a.test\r\nX-Key: {PLACEHOLDER}\r\n\r\n");
        client.write_all(request.as_bytes()).unwrap();
        until(&mut client, "<").unwrap();
        broker.set(&format!("[credentials.key]\n{}", server.rule("a.test", after)));
        go.send(()).unwrap();
        let error = events.next("http.response")["error"].to_string();
        assert!(error.contains("the policy has changed"), "{error}");
        assert!(error.contains("credential"), "{error}");
    }
}
