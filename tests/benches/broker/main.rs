//! The broker beside socat and mitmproxy, turn by turn, on loopback. Both must be on PATH.
#![allow(clippy::unwrap_used)]

mod harness;

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fs, thread};

use casemate_protocol::broker::{BrokeredSecret, Secret};
use casemate_protocol::egress::{Reply, Request};
use casemate_tests::Server;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{
    ClientConfig, ClientConnection, RootCertStore, ServerConfig, ServerConnection, StreamOwned,
};

use harness::{Broker, Killed};

const TURNS: usize = 5;
const PIECE: usize = 64 << 10;
const TRANSFER: u64 = 1 << 30;
const CLIENTS: usize = 8;

fn main() {
    let own = rcgen::generate_simple_self_signed(["localhost".into()]).unwrap();
    let key = PrivateKeyDer::Pkcs8(own.signing_key.serialize_der().into());
    let config =
        ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
    let config = config.unwrap().with_no_client_auth();
    let config = Arc::new(config.with_single_cert(vec![own.cert.der().clone()], key).unwrap());
    let https = listen(move |client| {
        serve_http(StreamOwned::new(ServerConnection::new(config.clone()).unwrap(), client))
    });
    let raw = listen(|mut client| {
        let mut way = [0];
        client.read_exact(&mut way)?;
        if way == *b"<" {
            send(client, TRANSFER)
        } else {
            receive(&client, TRANSFER, || ()).and(client.write_all(b"."))
        }
    });
    let rule = |port| {
        format!(
            "[[egress]]\nhost = 'localhost'\nports = [{port}]\nconnect_to = '127.0.0.1:{port}'\n"
        )
    };
    let policy = format!(
        "version = 1\n{}protocol = 'tcp'\n{}ca = 'ca.pem'\nallow = ['GET /*']",
        rule(raw),
        rule(https)
    );
    let start = |secrets| Broker::start(&policy, &own.cert.pem(), secrets);
    let broker = start(Vec::new());
    let directory = tempfile::tempdir().unwrap();

    let secret = Secret::new(format!("sk-{}", "Ab0_".repeat(26)));
    let placeholder = "p".repeat(secret.expose().len());
    let searching =
        start(vec![BrokeredSecret { name: "key".into(), placeholder, secret, lifetime: None }]);
    let client = |broker: &Broker| {
        let (Reply::CaCert(pem), _) = broker.ask(&Request::GetCaCert) else { panic!("no CA") };
        tls_client(broker.connect(https), &pem)
    };
    let rates =
        [&searching, &broker].map(|own| move || own.efficiency(|| request_count(|| client(own))));
    compare(
        "HTTPS searched for a secret, requests per CPU second",
        "unsearched",
        rates[0],
        rates[1],
    );
    let speeds = [&searching, &broker].map(|own| move || own.efficiency(|| fetch(client(own))));
    compare("HTTPS searched for a secret, MiB per CPU second", "unsearched", speeds[0], speeds[1]);

    let socket = directory.path().join("socat");
    let mut socat = Command::new("socat");
    socat.args([
        format!("-b{PIECE}"),
        format!("UNIX-LISTEN:{},fork", socket.display()),
        format!("TCP:127.0.0.1:{raw},nodelay"),
    ]);
    let _socat = Killed(socat.spawn().expect("cannot run socat"));
    let through_socat = || retry(|| UnixStream::connect(&socket));
    compare(
        "TCP in, MiB/s",
        "socat",
        || download(broker.connect(raw)),
        || download(through_socat()),
    );
    compare("TCP out, MiB/s", "socat", || upload(broker.connect(raw)), || upload(through_socat()));

    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    fs::write(directory.path().join("server.pem"), own.cert.pem()).unwrap();
    let options = format!(
        "-q --listen-host 127.0.0.1 -p {port} --mode reverse:https://localhost:{https} \
         --set confdir=. --set ssl_verify_upstream_trusted_ca=server.pem"
    );
    let mut mitmproxy = Command::new("mitmdump");
    mitmproxy.args(options.split_whitespace()).current_dir(&directory).stdin(Stdio::null());
    let _mitmproxy = Killed(mitmproxy.spawn().expect("cannot run mitmdump"));
    let through_mitmproxy = || {
        retry(|| {
            TcpStream::connect(("127.0.0.1", port)).inspect(|tcp| tcp.set_nodelay(true).unwrap())
        })
    };
    through_mitmproxy();
    let theirs = fs::read_to_string(directory.path().join("mitmproxy-ca-cert.pem")).unwrap();
    compare(
        "HTTPS, requests/s",
        "mitmproxy",
        || requests(|| client(&broker)),
        || requests(|| tls_client(through_mitmproxy(), &theirs)),
    );

    let mut client = BufReader::new(client(&broker));
    let mut resident = Vec::new();
    ask(&mut client, 5 << 30).unwrap();
    let slowly = || {
        resident.push(broker.resident_kib());
        thread::sleep(Duration::from_millis(100));
    };
    receive(client, 5 << 30, slowly).unwrap();
    let first = resident[1];
    let most = resident.iter().max().unwrap();
    println!(
        "5 GiB of HTTPS to a slow reader: the broker held {first} KiB at the start, and {most} KiB at most"
    );
}

fn compare(what: &str, peer: &str, ours: impl Fn() -> f64, theirs: impl Fn() -> f64) {
    let (mut ours, mut theirs): (Vec<_>, Vec<_>) = (0..TURNS).map(|_| (ours(), theirs())).unzip();
    let [ours, theirs] = [&mut ours, &mut theirs].map(|all| {
        all.sort_by(f64::total_cmp);
        (all[TURNS / 2], format!("{:.0} ({:.0} to {:.0})", all[TURNS / 2], all[0], all[TURNS - 1]))
    });
    println!("{what}: broker {}, {peer} {}, ratio {:.2}", ours.1, theirs.1, ours.0 / theirs.0);
}

fn download(mut server: impl Read + Write) -> f64 {
    let start = Instant::now();
    server.write_all(b"<").and_then(|()| receive(server, TRANSFER, || ())).unwrap();
    1024.0 / start.elapsed().as_secs_f64()
}

/// Gives the MiB fetched.
fn fetch(server: impl Read + Write) -> f64 {
    let mut server = BufReader::new(server);
    ask(&mut server, TRANSFER).and_then(|()| receive(server, TRANSFER, || ())).unwrap();
    1024.0
}

fn upload(mut server: impl Read + Write) -> f64 {
    let start = Instant::now();
    server
        .write_all(b">")
        .and_then(|()| send(&mut server, TRANSFER))
        .and_then(|()| server.read_exact(&mut [0]))
        .unwrap();
    1024.0 / start.elapsed().as_secs_f64()
}

fn requests<T: Read + Write>(connect: impl Fn() -> T + Sync) -> f64 {
    let start = Instant::now();
    request_count(connect) / start.elapsed().as_secs_f64()
}

/// Each client keeps its connection, and fetches 1 KiB again and again for two seconds.
fn request_count<T: Read + Write>(connect: impl Fn() -> T + Sync) -> f64 {
    let start = Instant::now();
    let client = || {
        let mut server = BufReader::new(connect());
        let fetch =
            || ask(&mut server, 1024).and_then(|()| server.read_exact(&mut [0; 1024])).unwrap();
        std::iter::repeat_with(fetch).take_while(|()| start.elapsed().as_secs() < 2).count()
    };
    let count: usize = thread::scope(|scope| {
        [(); CLIENTS].map(|()| scope.spawn(client)).map(|own| own.join().unwrap()).iter().sum()
    });
    count as f64
}

fn ask(server: &mut BufReader<impl Read + Write>, size: u64) -> io::Result<()> {
    server
        .get_mut()
        .write_all(format!("GET /{size} HTTP/1.1\r\nHost: localhost\r\n\r\n").as_bytes())?;
    assert!(head(server)?.starts_with("HTTP/1.1 200"));
    Ok(())
}

fn serve_http(client: impl Read + Write) -> io::Result<()> {
    let mut client = BufReader::new(client);
    loop {
        let size = head(&mut client)?.split(['/', ' ']).nth(2).unwrap().parse().unwrap();
        let mut out = io::BufWriter::new(client.get_mut());
        write!(out, "HTTP/1.1 200 OK\r\nContent-Length: {size}\r\n\r\n")?;
        send(&mut out, size).and(out.flush())?;
    }
}

fn head(from: &mut impl BufRead) -> io::Result<String> {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        (from.read_line(&mut head)? > 0).then_some(()).ok_or(io::ErrorKind::UnexpectedEof)?;
    }
    Ok(head)
}

fn send(mut to: impl Write, size: u64) -> io::Result<()> {
    static BYTES: [u8; PIECE] = [b'x'; PIECE];
    let piece = |start| &BYTES[..usize::try_from(size - start).unwrap().min(PIECE)];
    (0..size).step_by(PIECE).try_for_each(|start| to.write_all(piece(start)))
}

/// Calls `pause` after each 32 MiB.
fn receive(mut from: impl Read, size: u64, mut pause: impl FnMut()) -> io::Result<()> {
    let mut buffer = vec![0; PIECE];
    (0..size).step_by(PIECE).try_for_each(|done| {
        done.is_multiple_of(32 << 20).then(&mut pause);
        from.read_exact(&mut buffer)
    })
}

fn tls_client<T: Read + Write>(stream: T, authority: &str) -> StreamOwned<ClientConnection, T> {
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_slice(authority.as_bytes()).unwrap()).unwrap();
    let config =
        ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
    let config = config.unwrap().with_root_certificates(roots).with_no_client_auth();
    StreamOwned::new(
        ClientConnection::new(config.into(), "localhost".try_into().unwrap()).unwrap(),
        stream,
    )
}

fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    #[allow(deprecated, reason = "it is the broker's")]
    Arc::new(rustls::crypto::ring::default_provider())
}

fn listen(serve: impl Fn(TcpStream) -> io::Result<()> + Send + Sync + 'static) -> u16 {
    Server::tcp(move |client| drop(client.set_nodelay(true).and_then(|()| serve(client)))).port
}

fn retry<T>(connect: impl Fn() -> io::Result<T>) -> T {
    (0..600)
        .find_map(|_| connect().inspect_err(|_| thread::sleep(Duration::from_millis(50))).ok())
        .expect("a peer did not start")
}
