//! HTTP, with or without TLS. The broker is the guest's server, and the real server's client.

mod admission;
mod body;
mod capture;
mod content;
mod error_response;
mod exchange;
mod framing;
mod head;
mod policy_request;
mod prompt;
mod rate_limit;
mod response_record;
mod upstream;
mod websocket;

use std::convert::Infallible;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use casemate_policy::{Host, Policy};
use casemate_protocol::egress::Reply;
use hyper_util::rt::TokioIo;
use hyper_util::server::conn::auto;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWrite, BufReader, ReadBuf};
use tokio::net::UnixStream;
use tokio::sync::watch;
use tokio_rustls::LazyConfigAcceptor;
use tokio_util::io::InspectReader;

use crate::credentials::CredentialStore;
use crate::dial::Dialer;
use crate::refusal::Refusal;
use crate::relay;
use crate::shared::{TaskExecutor, reply};
use crate::tls::{self, Authority, Trust};
use error_response::error_response;
use exchange::Forwarder;
use framing::HeadScanner;
use head::{FIELD_LIMIT, GuestConnection, HEAD_LIMIT};

/// How long a client has to say something, and how long one that is refused has.
const FIRST_BYTE_TIMEOUT: Duration = Duration::from_secs(120);
const REFUSED_FIRST_BYTE_TIMEOUT: Duration = Duration::from_secs(10);

pub struct HttpProxy {
    pub authority: Authority,
    dialer: Arc<Dialer>,
    forwarder: Forwarder,
    /// For HTTP/1.1 and for HTTP/2.
    servers: [auto::Builder<TaskExecutor>; 2],
}

impl HttpProxy {
    pub fn new(
        dialer: Arc<Dialer>,
        authority: Authority,
        trust: Arc<Trust>,
        store: CredentialStore,
    ) -> Self {
        let mut server = auto::Builder::new(TaskExecutor(dialer.shared.clone()));
        let mut http1 = server.http1();
        http1.half_close(true).auto_date_header(false);
        http1.preserve_header_case(true).title_case_headers(true);
        http1.max_buf_size(HEAD_LIMIT as usize).max_headers(FIELD_LIMIT);
        server.http2().max_header_list_size(HEAD_LIMIT).auto_date_header(false);
        Self {
            authority,
            forwarder: Forwarder::new(dialer.clone(), trust, store.into()),
            servers: [server.clone(), server.http2_only()],
            dialer,
        }
    }

    /// Serves one connection until it is over. No server is reached until a request is allowed.
    pub async fn serve(
        self: &Arc<Self>,
        mut guest: UnixStream,
        decided_by: Arc<Policy>,
        host: Host,
        port: u16,
        refusal: Option<Refusal>,
    ) -> io::Result<()> {
        let shared = &self.dialer.shared;
        let (near, far) = tokio::io::duplex(relay::BUFFER);
        let in_flight = shared.in_flight();
        let broke = AtomicBool::new(false);
        // One that was refused is closed once it would not be, so that its client connects again.
        let own = host.clone();
        let was_allowed = decided_by.decide_connect(&host, port).is_ok();
        let authorization = shared.policy.authorization(&decided_by, move |policy| {
            let is_allowed = policy.decide_connect(&own, port).is_ok();
            (is_allowed == was_allowed).then_some(()).ok_or_else(|| Refusal::new("changed", ""))
        });
        drop(decided_by);
        reply(&mut guest, &Reply::Allowed).await;
        let (more, guest_sending) = watch::channel(());
        let connection = GuestConnection {
            host,
            port,
            has_tls: false,
            refusal,
            head_scanner: HeadScanner::default(),
            guest_sending,
        };
        let serve_client = async {
            broke.store(self.serve_client(far, connection).await.is_none(), Ordering::Relaxed);
            std::future::pending().await
        };
        let (from_us, to_us) = tokio::io::split(near);
        let pipe = tokio::io::join(ResetOnError(from_us, &broke), to_us);
        tokio::select! {
            _ = relay::join(guest, pipe, None, (in_flight, more), shared.stopped()) => Ok(()),
            never = serve_client => never,
            _ = authorization.revoked() => Ok(()),
        }
    }

    /// None if the client should be reset.
    async fn serve_client(
        self: &Arc<Self>,
        client: tokio::io::DuplexStream,
        mut connection: GuestConnection,
    ) -> Option<()> {
        // Reads that are larger than this buffer go past it.
        let mut client = BufReader::with_capacity(64, client);
        let limit =
            connection.refusal.as_ref().map_or(FIRST_BYTE_TIMEOUT, |_| REFUSED_FIRST_BYTE_TIMEOUT);
        let start =
            tokio::time::timeout(limit, client.fill_buf()).await.map(Result::unwrap_or_default);
        match start {
            Ok([]) => return Some(()),
            Ok([22, ..]) => connection.has_tls = true,
            Ok(start) if could_be_http(start) => {
                let is_http2 = start.starts_with(b"PRI ");
                return self.serve_http(client, connection, is_http2).await;
            }
            _ => return self.refuse_protocol(&connection, "does not speak HTTP"),
        }
        let hello = LazyConfigAcceptor::new(Default::default(), client).await.ok()?;
        let name = hello.client_hello().server_name().map(String::from);
        connection.refusal =
            connection.refusal.or_else(|| tls::mismatch(&connection.host, name.as_deref()));
        // A client that names another host is answered as that host, so that it reads the refusal.
        let server_name =
            name.and_then(|name| name.parse().ok()).unwrap_or_else(|| connection.host.clone());
        match hello.into_stream(self.authority.server_config(&server_name).ok()?).await {
            Ok(client) => {
                let is_http2 = client.get_ref().1.alpn_protocol() == Some(tls::PROTOCOLS[0]);
                self.serve_http(client, connection, is_http2).await
            }
            Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                self.refuse_protocol(
                    &connection,
                    &format!("does not accept the broker's TLS ({error})"),
                );
                Some(())
            }
            Err(_) => None,
        }
    }

    async fn serve_http(
        self: &Arc<Self>,
        client: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        connection: GuestConnection,
        is_http2: bool,
    ) -> Option<()> {
        let head_scanner = connection.head_scanner.clone();
        let client =
            TokioIo::new(InspectReader::new(client, move |bytes| head_scanner.feed(bytes)));
        let connection = Arc::new(connection);
        let service = hyper::service::service_fn(|request| {
            let http_proxy = self.clone();
            let connection = connection.clone();
            async move {
                let response = http_proxy.forwarder.exchange(&connection, request).await;
                connection.head_scanner.reset();
                Ok::<_, Infallible>(response.unwrap_or_else(error_response))
            }
        });
        let served = match is_http2 {
            true => self.servers[1].serve_connection(client, service).await,
            false => self.servers[0].serve_connection_with_upgrades(client, service).await,
        };
        let Err(error) = served else { return Some(()) };
        // hyper has answered these itself, and the answer must arrive.
        let error = error.downcast_ref::<hyper::Error>().filter(|error| error.is_parse())?;
        let reason = format!("a request to {} cannot be read: {error}", connection.host);
        self.dialer.shared.spawn_refusal(&Refusal::new("malformed", reason));
        Some(())
    }

    /// Records a client that an `http` rule cannot serve.
    fn refuse_protocol(&self, connection: &GuestConnection, what: &str) -> Option<()> {
        let endpoint = connection.host.with_port(connection.port);
        let refusal = Refusal::new("malformed", format!("a client of {endpoint} {what}"));
        let remedy = format!("pass --allow {endpoint}/tcp, or give its rule protocol = \"tcp\"");
        if connection.refusal.is_none() {
            self.dialer.shared.spawn_refusal(&refusal.with_remedy(remedy));
        }
        None
    }
}

/// Whether these could be the first bytes of a request: a method, and a space.
fn could_be_http(start: &[u8]) -> bool {
    let method = start.split(|byte| *byte == b' ').next().unwrap_or_default();
    !method.is_empty() && method.iter().all(|byte| byte.is_ascii_alphabetic() || *byte == b'-')
}

/// What our server writes. If it broke off, its end is a reset: a client that reads until the end
/// must not take half an answer for a whole one.
struct ResetOnError<'a, R>(R, &'a AtomicBool);

impl<R: AsyncRead + Unpin> AsyncRead for ResetOnError<'_, R> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.0).poll_read(context, buffer))?;
        let broke_off = buffer.filled().len() == before && self.1.load(Ordering::Relaxed);
        Poll::Ready(if broke_off { Err(io::ErrorKind::ConnectionReset.into()) } else { Ok(()) })
    }
}
