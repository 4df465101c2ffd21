//! Any bytes from a client, under rules for HTTP.

use std::collections::HashMap;
use std::net::TcpListener;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use casemate_broker::harness::READ_TIMEOUT;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::http::request::Parts;
use hyper::{Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;

use super::{Fixture, has_secret, read_all};

const RULES: [&str; 2] = ["allow = ['GET /**']\ncredential = 'key'", "allow = ['POST /**']"];

/// The server gets only what is allowed and recorded, and the guest never gets the secret.
pub fn run(data: &[u8]) {
    thread_local! {
        static CHECKER: std::cell::RefCell<Checker> = Checker::new().into();
    }
    // The fuzzer learns it from comparisons, as no guest could.
    if !has_secret(data) {
        CHECKER.with_borrow_mut(|checker| checker.attempt(data));
    }
}

struct Checker {
    fixture: Fixture,
    arrivals: Receiver<Parts>,
    /// How many of each method and URL have been recorded as allowed, and have not arrived.
    awaited: HashMap<(String, String), usize>,
}

impl Checker {
    fn new() -> Self {
        let fixture = Fixture::new(&RULES);
        let (sender, arrivals) = mpsc::channel();
        let listener = fixture.server.try_clone().unwrap();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap();
        std::thread::spawn(move || runtime.block_on(serve(listener, sender)));
        let mut checker = Self { fixture, arrivals, awaited: HashMap::new() };
        checker.expect_allowed(include_bytes!("../../inputs/requests/credential"));
        checker.expect_allowed(include_bytes!("../../inputs/requests/http2"));
        checker
    }

    /// A broker that refused everything would pass all other checks. `data` has two allowed requests,
    /// and one of them gets the secret.
    fn expect_allowed(&mut self, data: &[u8]) {
        let guest = self.fixture.send([data]);
        let arrivals = [(); 2].map(|()| self.arrivals.recv_timeout(READ_TIMEOUT.unwrap()).unwrap());
        assert!(arrivals.iter().any(has_credential));
        assert!(!has_secret(&read_all(guest)));
        self.account_for(arrivals.into());
    }

    fn attempt(&mut self, data: &[u8]) {
        let guest = self.fixture.send([data]);
        // In HTTP/2 a half-close ends all streams, and nothing says whether any input will get an answer.
        // The pause lets some get further. No check depends on it.
        if data.starts_with(b"PRI * HTTP/2.0") {
            std::thread::sleep(Duration::from_millis(2));
        }
        assert!(!has_secret(&read_all(guest)));
        self.account_for(Vec::from_iter(self.arrivals.try_iter()));
    }

    fn account_for(&mut self, arrivals: Vec<Parts>) {
        for event in self.fixture.events.0.try_iter() {
            assert!(!has_secret(event.to_string().as_bytes()), "{event}");
            if event["kind"] == "http.request" && event["decision"] == "allow" {
                let text = |field: &str| event[field].as_str().unwrap().to_owned();
                *self.awaited.entry((text("method"), text("url"))).or_default() += 1;
            }
        }
        for head in arrivals {
            check(&head);
            let url = format!("http://a.test{}", head.uri.path_and_query().unwrap());
            let key = (head.method.to_string(), url);
            let count = self.awaited.remove(&key).expect("a request arrived unrecorded");
            self.awaited.extend((count > 1).then_some((key, count - 1)));
        }
    }
}

/// Holds a request that arrived against a plain reading of [`RULES`].
fn check(head: &Parts) {
    let values = |name| head.headers.get_all(name).iter().map(|value| value.as_bytes());
    let hosts = values("host").chain(head.uri.authority().map(|own| own.as_str().as_bytes()));
    assert!(matches!(Vec::from_iter(hosts)[..], [b"a.test" | b"a.test:80"]), "{head:?}");
    assert!(values("upgrade").all(|protocol| protocol == b"websocket"), "{head:?}");
    assert!(!head.headers.contains_key("proxy-authorization"), "{head:?}");

    let overrides = values("x-http-method-override").chain(values("x_http_method_override"));
    let methods = overrides.flat_map(|list| list.split(|byte| *byte == b','));
    for method in methods.chain([head.method.as_str().as_bytes()]) {
        let method = method.trim_ascii().to_ascii_uppercase();
        assert!(method == b"GET" || (method == b"POST" && !has_credential(head)), "{head:?}");
    }
}

fn has_credential(head: &Parts) -> bool {
    head.headers.values().any(|value| has_secret(value.as_bytes()))
}

/// Speaks either version, and answers each request with the values of its headers.
async fn serve(listener: TcpListener, arrivals: Sender<Parts>) {
    listener.set_nonblocking(true).unwrap();
    let listener = tokio::net::TcpListener::from_std(listener).unwrap();
    loop {
        let client = listener.accept().await.unwrap().0;
        let arrivals = arrivals.clone();
        client.set_nodelay(true).unwrap();
        let service = hyper::service::service_fn(move |request: Request<Incoming>| {
            let (head, body) = request.into_parts();
            let values = head.headers.values().map(|own| String::from_utf8_lossy(own.as_bytes()));
            let echo = Response::new(String::from_iter(values));
            let _ = arrivals.send(head);
            async { body.collect().await.map(|_| echo) }
        });
        tokio::spawn(async {
            let server = auto::Builder::new(TokioExecutor::new());
            let _ = server.serve_connection(TokioIo::new(client), service).await;
        });
    }
}
