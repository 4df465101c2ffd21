//! HTTP, with or without TLS. The broker is the guest's server, and the real server's client.

mod admission;
mod body;
mod clipping;
mod content;
mod exchange;
mod framing;
mod head;
mod ledger;
mod pace;
mod prompt;
mod question;
mod refusal;
mod upstream;
mod websocket;

use std::convert::Infallible;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use casemate_policy::{Host, Policy};
use casemate_protocol::egress::Reply;
use casemate_record::BrokerEvent;
use hyper_util::rt::TokioIo;
use hyper_util::server::conn::auto;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWrite, BufReader, ReadBuf};
use tokio::net::UnixStream;
use tokio::sync::{Semaphore, watch};
use tokio_rustls::LazyConfigAcceptor;

use crate::credentials::Vault;
use crate::egress::Dialer;
use crate::relay;
use crate::tls::{self, Authority, Trust};
use crate::traffic::{Refusal, Traffic, reply};
use clipping::Album;
use content::Inspector;
use framing::{Heads, Watched};
use pace::Pace;
use upstream::Upstream;

/// The most requests at once, over all connections.
const REQUEST_LIMIT: usize = 2048;
/// The most bytes and fields in the head of a request or a response.
const HEAD_LIMIT: u32 = 256 << 10;
const FIELD_LIMIT: usize = 256;
/// How long a client has to say something, and how long one that is refused has.
const SILENCE: Duration = Duration::from_secs(120);
const REFUSED_SILENCE: Duration = Duration::from_secs(10);

pub struct Web {
    pub authority: Authority,
    dialer: Arc<Dialer>,
    vault: Arc<Vault>,
    upstream: Upstream,
    /// For HTTP/1.1 and for HTTP/2.
    servers: [auto::Builder<Tasks>; 2],
    requests: AtomicU64,
    room: Arc<Semaphore>,
    inspector: Inspector,
    album: Album,
    pace: Pace,
}

/// One connection from the guest.
struct Link {
    host: Host,
    port: u16,
    has_tls: bool,
    /// What every request on it gets, if the connection itself is refused.
    refusal: Option<Refusal>,
    heads: Heads,
    /// Closes when the guest has sent all that it will.
    guest_sending: watch::Receiver<()>,
}

impl Web {
    pub fn new(dialer: Arc<Dialer>, authority: Authority, trust: Arc<Trust>, vault: Vault) -> Self {
        let mut server = auto::Builder::new(Tasks(dialer.traffic.clone()));
        let mut http1 = server.http1();
        http1
            .half_close(true)
            .preserve_header_case(true)
            .title_case_headers(true)
            .auto_date_header(false);
        http1.max_buf_size(HEAD_LIMIT as usize).max_headers(FIELD_LIMIT);
        server.http2().max_header_list_size(HEAD_LIMIT).auto_date_header(false);
        Self {
            authority,
            vault: vault.into(),
            upstream: Upstream::new(&dialer, trust),
            servers: [server.clone(), server.http2_only()],
            requests: AtomicU64::new(0),
            room: Semaphore::new(REQUEST_LIMIT).into(),
            inspector: Inspector::new(),
            album: Album::default(),
            pace: Pace::new(),
            dialer,
        }
    }

    /// Serves one connection until it is over. No server is reached until a request is allowed.
    pub async fn serve(
        self: &Arc<Self>,
        mut guest: UnixStream,
        basis: Arc<Policy>,
        host: Host,
        port: u16,
        refusal: Option<Refusal>,
    ) -> io::Result<()> {
        let traffic = &self.dialer.traffic;
        let (near, far) = tokio::io::duplex(relay::BUFFER);
        let sending = traffic.sending();
        let broke = AtomicBool::new(false);
        // One that was refused is closed once it would not be, so that its client connects again.
        let own = host.clone();
        let was_allowed = basis.decide_connect(&host, port).is_ok();
        let warrant = traffic.policy.warrant(&basis, move |policy| {
            let is_allowed = policy.decide_connect(&own, port).is_ok();
            (is_allowed == was_allowed).then_some(()).ok_or_else(String::new)
        });
        drop(basis);
        reply(&mut guest, &Reply::Allowed).await;
        let (more, guest_sending) = watch::channel(());
        let link =
            Link { host, port, has_tls: false, refusal, heads: Heads::default(), guest_sending };
        let converse = async {
            broke.store(self.converse(far, link).await.is_none(), Ordering::Relaxed);
            std::future::pending().await
        };
        let (from_us, to_us) = tokio::io::split(near);
        let pipe = tokio::io::join(Breakable(from_us, &broke), to_us);
        tokio::select! {
            _ = relay::join(guest, pipe, None, (sending, more), traffic.stopped()) => Ok(()),
            never = converse => never,
            _ = warrant.revoked() => Ok(()),
        }
    }

    /// None if the client should be reset.
    async fn converse(
        self: &Arc<Self>,
        client: tokio::io::DuplexStream,
        mut link: Link,
    ) -> Option<()> {
        // Reads that are larger than this buffer go past it.
        let mut client = BufReader::with_capacity(64, client);
        let limit = if link.refusal.is_some() { REFUSED_SILENCE } else { SILENCE };
        let start =
            tokio::time::timeout(limit, client.fill_buf()).await.map(Result::unwrap_or_default);
        match start {
            Ok([]) => return Some(()),
            Ok([22, ..]) => link.has_tls = true,
            Ok(start) if framing::could_be_http(start) => {
                let is_http2 = start.starts_with(b"PRI ");
                return self.speak_http(client, link, is_http2).await;
            }
            _ => return self.misfit(&link, "does not speak HTTP"),
        }
        let hello = LazyConfigAcceptor::new(Default::default(), client).await.ok()?;
        let name = hello.client_hello().server_name().map(String::from);
        link.refusal = link.refusal.or_else(|| tls::mismatch(&link.host, name.as_deref()));
        // A client that names another host is answered as that host, so that it reads the refusal.
        let posed = name.and_then(|name| name.parse().ok()).unwrap_or_else(|| link.host.clone());
        match hello.into_stream(self.authority.pose_as(&posed).ok()?).await {
            Ok(client) => {
                let is_http2 = client.get_ref().1.alpn_protocol() == Some(tls::PROTOCOLS[0]);
                self.speak_http(client, link, is_http2).await
            }
            Err(error) if error.kind() == io::ErrorKind::InvalidData => self
                .misfit(&link, &format!("does not accept the broker's TLS ({error})"))
                .or(Some(())),
            Err(_) => None,
        }
    }

    async fn speak_http(
        self: &Arc<Self>,
        client: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        link: Link,
        is_http2: bool,
    ) -> Option<()> {
        let client = TokioIo::new(Watched::new(client, link.heads.clone()));
        let link = Arc::new(link);
        let service = hyper::service::service_fn(|request| {
            let web = self.clone();
            let link = link.clone();
            async move { Ok::<_, Infallible>(web.exchange(&link, request).await) }
        });
        let served = match is_http2 {
            true => self.servers[1].serve_connection(client, service).await,
            false => self.servers[0].serve_connection_with_upgrades(client, service).await,
        };
        let Err(error) = served else { return Some(()) };
        // hyper has answered these itself, and the answer must arrive.
        let error = error.downcast_ref::<hyper::Error>().filter(|error| error.is_parse())?;
        let refusal = Refusal::new(
            "malformed",
            format!("a request to {} cannot be read: {error}", link.host),
        );
        self.dialer.traffic.record_soon(BrokerEvent::Refuse { decision: refusal.decision() });
        Some(())
    }

    /// Records a client that an `http` rule cannot serve.
    fn misfit(&self, link: &Link, what: &str) -> Option<()> {
        let endpoint = link.host.with_port(link.port);
        let mut refusal = Refusal::new("malformed", format!("a client of {endpoint} {what}"));
        refusal.remedy =
            Some(format!("pass --allow {endpoint}/tcp, or give its rule protocol = \"tcp\""));
        if link.refusal.is_none() {
            self.dialer.traffic.record_soon(BrokerEvent::Refuse { decision: refusal.decision() });
        }
        None
    }
}

/// Runs hyper's tasks until the sandbox ends.
#[derive(Clone)]
struct Tasks(Arc<Traffic>);

impl<F: Future<Output: Send> + Send + 'static> hyper::rt::Executor<F> for Tasks {
    fn execute(&self, task: F) {
        let traffic = self.0.clone();
        self.0.spawn(async move { traffic.unless_stopped(async { Ok(task.await) }).await });
    }
}

/// What our server writes. If it broke off, its end is a reset: a client that reads until the end
/// must not take half an answer for a whole one.
struct Breakable<'a, R>(R, &'a AtomicBool);

impl<R: AsyncRead + Unpin> AsyncRead for Breakable<'_, R> {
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
