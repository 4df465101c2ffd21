//! Small servers on loopback: reverse proxies for a registry, and token servers.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::sync::{Arc, Mutex};

use crate::registry::Registry;

#[derive(Clone)]
pub struct Request {
    pub target: String,
    /// All its lines, without the empty one.
    head: Vec<String>,
    pub body: String,
    /// How many for the same target came before it.
    pub earlier: usize,
}

impl Request {
    pub fn header(&self, wanted: &str) -> Option<&str> {
        let mut headers = self.head.iter().filter_map(|line| line.split_once(": "));
        headers.find(|(name, _)| name.eq_ignore_ascii_case(wanted)).map(|(_, value)| value)
    }

    pub fn with_header(&self, line: &str) -> Self {
        Self { head: [&self.head[..], &[line.into()]].concat(), ..self.clone() }
    }

    pub fn without_header(&self, name: &str) -> Self {
        let kept = self.head.iter().filter(|line| !line.to_lowercase().starts_with(name));
        Self { head: kept.cloned().collect(), ..self.clone() }
    }

    /// The whole answer of the server at `address`.
    pub fn forward(&self, address: &str) -> io::Result<Vec<u8>> {
        let mut server = TcpStream::connect(address)?;
        let mut answer = Vec::new();
        write!(server, "{}\r\nConnection: close\r\n\r\n", self.head.join("\r\n"))?;
        server.read_to_end(&mut answer).map(|_| answer)
    }
}

pub struct Server {
    pub address: String,
    requests: Arc<Mutex<Vec<Request>>>,
}

impl Server {
    /// Each connection has one request, and a thread of its own.
    pub fn start(
        answer: impl Fn(&Request, &TcpStream) -> io::Result<()> + Send + Sync + 'static,
    ) -> Self {
        let requests = Arc::<Mutex<Vec<Request>>>::default();
        let seen = requests.clone();
        let server = casemate_tests::Server::tcp(move |client| {
            let Ok(mut request) = read(&client) else { return };
            let mut all = seen.lock().unwrap();
            request.earlier = all.iter().filter(|old| old.target == request.target).count();
            all.push(request.clone());
            drop(all);
            let _ = answer(&request, &client);
        });
        Self { address: format!("127.0.0.1:{}", server.port), requests }
    }

    /// Passes requests to the registry. `send` gets each answer, to do with as it likes.
    pub fn proxy(
        registry: &Registry,
        send: impl Fn(&Request, Vec<u8>, &TcpStream) -> io::Result<()> + Send + Sync + 'static,
    ) -> Self {
        let address = registry.address.clone();
        Self::start(move |request, client| send(request, request.forward(&address)?, client))
    }

    pub fn name(&self, repository: &str) -> String {
        format!("{}/{repository}", self.address)
    }

    /// Those so far whose target holds `text`.
    pub fn requests(&self, text: &str) -> Vec<Request> {
        let all = self.requests.lock().unwrap();
        all.iter().filter(|request| request.target.contains(text)).cloned().collect()
    }
}

/// `head` is the status, and any headers.
pub fn respond(mut client: &TcpStream, head: &str, body: &str) -> io::Result<()> {
    let length = body.len();
    write!(client, "HTTP/1.1 {head}\r\nContent-Length: {length}\r\nConnection: close\r\n\r\n{body}")
}

/// Whether an answer holds one of a sample's layers, or most of one.
pub fn is_layer(answer: &[u8]) -> bool {
    answer.len() > 50_000
}

pub fn body(answer: &[u8]) -> &[u8] {
    &answer[answer.windows(4).position(|four| four == b"\r\n\r\n").unwrap() + 4..]
}

fn read(client: &TcpStream) -> io::Result<Request> {
    let mut reader = BufReader::new(client);
    if !reader.fill_buf()?.first().is_some_and(u8::is_ascii_uppercase) {
        return Err(io::Error::other("the client tried TLS"));
    }
    let lines = reader.by_ref().lines().map_while(Result::ok);
    let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let target = head[0].split(' ').nth(1).unwrap().into();
    let mut request = Request { target, head, body: String::new(), earlier: 0 };
    let length = request.header("content-length").map_or(0, |length| length.parse().unwrap());
    reader.take(length).read_to_string(&mut request.body)?;
    Ok(request)
}
