//! Just enough of HTTP/1.1 to script both ends byte by byte.

use std::net::TcpStream;
use std::sync::atomic::{AtomicUsize, Ordering};

use rustls::pki_types::PrivateKeyDer;
use rustls::{ServerConfig, ServerConnection};

use super::*;

pub trait Duplex: Read + Write {}

impl<T: Read + Write> Duplex for T {}

pub struct Server {
    pub address: SocketAddr,
    /// With TLS, its certificate, which is its own CA.
    pub certificate: String,
    requests: Arc<Mutex<Vec<String>>>,
    connections: Arc<AtomicUsize>,
}

impl Server {
    /// `respond` gets each whole request. With a name the server speaks TLS.
    pub fn start(
        name: Option<&str>,
        respond: impl Fn(&str, &mut dyn Duplex) -> io::Result<()> + Send + Sync + 'static,
    ) -> Self {
        let mut params = rcgen::CertificateParams::new([name.unwrap_or("none").into()]).unwrap();
        params.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
        let key = rcgen::KeyPair::generate().unwrap();
        let certificate = params.self_signed(&key).unwrap();
        let config = ServerConfig::builder_with_provider(tls::provider())
            .with_safe_default_protocol_versions();
        let config = config.unwrap().with_no_client_auth().with_single_cert(
            vec![certificate.der().clone()],
            PrivateKeyDer::Pkcs8(key.serialize_der().into()),
        );
        let config = name.map(|_| Arc::new(config.unwrap()));

        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (requests, connections) = Default::default();
        let server = Self {
            address: listener.local_addr().unwrap(),
            certificate: certificate.pem(),
            requests,
            connections,
        };
        let requests = server.requests.clone();
        let connections = server.connections.clone();
        let converse = Arc::new(move |client: TcpStream| {
            let mut client: Box<dyn Duplex> = match config.clone() {
                Some(config) => {
                    Box::new(StreamOwned::new(ServerConnection::new(config).unwrap(), client))
                }
                None => Box::new(client),
            };
            while let Ok(request) = message(&mut client) {
                lock(&requests).push(request.clone());
                respond(&request, &mut client)?;
            }
            io::Result::Ok(())
        });
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                connections.fetch_add(1, Ordering::SeqCst);
                let converse = converse.clone();
                std::thread::spawn(move || converse(client));
            }
        });
        server
    }

    /// Answers each request with itself.
    pub fn echo(name: Option<&str>) -> Self {
        Self::start(name, |request, client| {
            write!(client, "HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{request}", request.len())
        })
    }

    /// Answers with `first`, and with `rest` once it has been told to. Only
    /// `/renew` gets a whole answer at once.
    pub fn pausing(first: String, rest: String) -> (Self, mpsc::Sender<()>) {
        let (go_on, wait) = mpsc::channel();
        let wait = Mutex::new(wait);
        let server = Self::start(None, move |request, client| {
            if request.starts_with("GET /renew") {
                return write!(client, "HTTP/1.1 204 No Content\r\n\r\n");
            }
            write!(client, "HTTP/1.1 200 OK\r\n{first}")?;
            lock(&wait).recv().map_err(io::Error::other)?;
            write!(client, "{rest}")
        });
        (server, go_on)
    }

    /// A rule that leads here, with more lines.
    pub fn rule(&self, host: &str, more: &str) -> String {
        format!(
            "[[egress]]\nhost = '{host}'\nports = [80, 443]\nconnect_to = '{}'\n{more}\n",
            self.address
        )
    }

    pub fn requests(&self) -> Vec<String> {
        lock(&self.requests).clone()
    }

    pub fn connections(&self) -> usize {
        self.connections.load(Ordering::SeqCst)
    }
}

pub fn until(from: &mut dyn Read, end: &str) -> io::Result<String> {
    let mut text = Vec::new();
    let mut byte = [0];
    while !text.ends_with(end.as_bytes()) {
        from.read_exact(&mut byte)?;
        text.push(byte[0]);
    }
    Ok(String::from_utf8_lossy(&text).into())
}

/// A request or a response, with its body out of its chunks.
pub fn message(from: &mut dyn Read) -> io::Result<String> {
    let mut text = until(from, "\r\n\r\n")?;
    let head = text.to_lowercase();
    let mut append = |from: &mut dyn Read, length| {
        let mut bytes = vec![0; length];
        from.read_exact(&mut bytes).map(|()| text += &String::from_utf8_lossy(&bytes))
    };
    if let Some(length) = head.lines().find_map(|line| line.strip_prefix("content-length: ")) {
        append(from, length.parse().unwrap())?;
    } else if head.contains("transfer-encoding: chunked") {
        while let length @ 1.. = usize::from_str_radix(until(from, "\r\n")?.trim(), 16).unwrap() {
            append(from, length).and_then(|()| until(from, "\r\n"))?;
        }
        until(from, "\r\n")?;
    }
    Ok(text)
}

/// Sends a request that is written with plain newlines, and gives the response.
pub fn exchange(client: &mut impl Duplex, request: &str) -> String {
    client.write_all(request.replace('\n', "\r\n").as_bytes()).unwrap();
    message(client).unwrap()
}

pub fn get(client: &mut impl Duplex, path: &str, more: &str) -> String {
    exchange(client, &format!("GET {path} HTTP/1.1\nHost: a.test\n{more}\n"))
}

pub fn status(response: &str) -> &str {
    &response[9..12]
}
