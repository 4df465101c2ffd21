//! Servers on loopback.

use std::io::{BufRead, BufReader, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream, UdpSocket};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;

use simple_dns::{CLASS, Packet, PacketFlag, QTYPE, ResourceRecord, TYPE, rdata::RData};

/// A server with a thread for each client, which lasts as long as the suite.
pub struct Server {
    /// Where it listens.
    pub port: u16,
    connections: Arc<AtomicUsize>,
}

impl Server {
    /// Gives each connection to `serve`.
    pub fn tcp(serve: impl Fn(TcpStream) + Send + Sync + 'static) -> Self {
        Self::tcp_at("127.0.0.1", serve)
    }

    fn tcp_at(address: &str, serve: impl Fn(TcpStream) + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind((address, 0)).unwrap();
        let server =
            Self { port: listener.local_addr().unwrap().port(), connections: Arc::default() };
        let connections = server.connections.clone();
        let serve = Arc::new(serve);
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                connections.fetch_add(1, Ordering::SeqCst);
                let serve = serve.clone();
                thread::spawn(move || serve(client));
            }
        });
        server
    }

    /// Hands each connection to the test.
    pub fn accepting() -> (Self, mpsc::Receiver<TcpStream>) {
        let (clients, accepted) = mpsc::channel();
        (Self::tcp(move |client| clients.send(client).unwrap()), accepted)
    }

    /// Answers any request with `body`.
    pub fn http(body: impl Into<Vec<u8>>) -> Self {
        Self::at("127.0.0.1", body)
    }

    /// HTTP at any address, which must be one of a test's own namespace.
    pub fn at(address: &str, body: impl Into<Vec<u8>>) -> Self {
        let body = body.into();
        Self::tcp_at(address, move |mut client| {
            BufReader::new(&client).lines().map_while(Result::ok).find(String::is_empty);
            let head = format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n", body.len());
            let _ = client.write_all(head.as_bytes()).and_then(|()| client.write_all(&body));
        })
    }

    /// Gives each request's head and body to `answer`, which gives a status and a body.
    pub fn answering(
        answer: impl Fn(&str, &str) -> (u16, Vec<u8>) + Send + Sync + 'static,
    ) -> Self {
        Self::tcp(move |client| {
            let mut request = BufReader::new(&client);
            let mut head = String::new();
            while !head.ends_with("\r\n\r\n") && request.read_line(&mut head).is_ok_and(|n| n > 0) {
            }
            let lower = head.to_lowercase();
            let length = lower.lines().find_map(|line| line.strip_prefix("content-length: "));
            let length = length.map_or(0, |own| own.parse().unwrap());
            let body = std::io::read_to_string(std::io::Read::take(request, length)).unwrap();
            let (status, body) = answer(&head, &body);
            let head = format!(
                "HTTP/1.1 {status} X\r\nConnection: close\r\nContent-Length: {}\r\n\r\n",
                body.len()
            );
            let _ = (&client).write_all(&[head.as_bytes(), &body].concat());
        })
    }

    /// How many connections it has accepted.
    pub fn connections(&self) -> usize {
        self.connections.load(Ordering::SeqCst)
    }

    /// The demo's policy, which allows `allowed.test:80`, pointed at this server.
    pub fn policy(&self) -> String {
        include_str!("../../examples/demo.toml").replace("18080", &self.port.to_string())
    }
}

/// A name server on port 53 that gives 127.0.0.1 for every name. Returns the names of the address
/// questions that it gets.
pub fn name_server() -> Arc<Mutex<Vec<String>>> {
    let socket = UdpSocket::bind("127.0.0.1:53").unwrap();
    let asked = Arc::new(Mutex::new(Vec::new()));
    let names = asked.clone();
    thread::spawn(move || {
        let mut buffer = [0; 1500];
        while let Ok((length, client)) = socket.recv_from(&mut buffer) {
            let query = Packet::parse(&buffer[..length]).unwrap();
            let question = &query.questions[0];
            let mut reply = Packet::new_reply(query.id());
            reply.set_flags(PacketFlag::RECURSION_AVAILABLE);
            reply.questions.push(question.clone());
            if question.qtype == QTYPE::TYPE(TYPE::A) {
                names.lock().unwrap().push(question.qname.to_string());
                let address = RData::A(Ipv4Addr::LOCALHOST.into());
                let name = question.qname.clone();
                reply.answers.push(ResourceRecord::new(name, CLASS::IN, 0, address));
            }
            socket.send_to(&reply.build_bytes_vec().unwrap(), client).unwrap();
        }
    });
    asked
}
