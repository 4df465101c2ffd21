//! The collector's HTTPS server.

use std::collections::HashSet;
use std::convert::Infallible;
use std::fs::{DirBuilder, File};
use std::net::{SocketAddr, TcpListener};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use bytes::Bytes;
use casemate_record::{PublicKey, ReplicaError};
use casemate_uploader::{BODY_LIMIT, KEY_HEADER};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::{Body, Incoming};
use hyper::http::request::Parts;
use hyper::{Method, Request, Response, StatusCode, header};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use crate::identity;
use crate::store::{Operation, Store};

const CONNECTION_LIMIT: usize = 900;
/// The most bodies that are in memory at once.
const UPLOAD_LIMIT: usize = 32;
/// How long a client has for its handshake and for each head, and how long for a body.
const HEADER_TIMEOUT: Duration = Duration::from_secs(10);
const BODY_TIMEOUT: Duration = Duration::from_secs(120);

/// How to run a collector.
pub struct Settings {
    /// Where its keys, tokens and runs are.
    pub directory: PathBuf,
    /// Where it listens.
    pub address: SocketAddr,
    /// The names and addresses for its certificate, if that has to be made.
    pub names: Vec<String>,
    /// How long a run is kept after the last addition to it.
    pub retention: Duration,
}

/// A collector that is listening.
pub struct Collector {
    listener: TcpListener,
    tls: TlsAcceptor,
    service: Arc<Service>,
    retention: Duration,
    /// The file of its tokens.
    pub tokens: PathBuf,
    /// The file of its certificate.
    pub certificate: PathBuf,
    _lock: File,
}

struct Service {
    store: Store,
    owners: HashSet<String>,
    uploads: Semaphore,
}

type Answer = (StatusCode, String);

impl Collector {
    /// `note` gets what the operator should see, such as a second history of a run.
    pub fn open(settings: Settings, note: fn(&str)) -> Result<Self> {
        let Settings { directory, address, names, retention } = settings;
        let prepare = || {
            DirBuilder::new().recursive(true).mode(0o700).create(directory.join("runs"))?;
            let lock = File::open(&directory)?;
            lock.try_lock().ok().context("another collector is using it")?;
            let store =
                Store::new(directory.join("runs"), identity::cosigning_key(&directory)?, note);
            let owners = identity::owners(&directory)?;
            let uploads = Semaphore::new(UPLOAD_LIMIT);
            let tls = identity::tls(&directory, &names)?;
            anyhow::Ok((lock, Service { store, owners, uploads }, tls))
        };
        let (_lock, service, tls) =
            prepare().with_context(|| format!("cannot use {}", directory.display()))?;
        Ok(Self {
            listener: TcpListener::bind(address)
                .with_context(|| format!("cannot listen on {address}"))?,
            tls: tls.into(),
            service: service.into(),
            retention,
            tokens: directory.join(identity::TOKENS),
            certificate: directory.join(identity::CERTIFICATE),
            _lock,
        })
    }

    /// The key that checks its cosignatures.
    pub fn key(&self) -> &PublicKey {
        self.service.store.key.public()
    }

    /// Where it listens.
    pub fn address(&self) -> Result<SocketAddr> {
        Ok(self.listener.local_addr()?)
    }

    /// Serves until the process ends, which it may at any moment.
    pub fn serve(self) -> Result<Infallible> {
        let service = self.service.clone();
        let retention = self.retention;
        thread::Builder::new().spawn(move || {
            loop {
                service.store.expire(retention);
                thread::sleep((retention / 10).min(Duration::from_secs(3600)));
            }
        })?;
        self.listener.set_nonblocking(true)?;
        tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
            let listener = tokio::net::TcpListener::from_std(self.listener)?;
            let room = Arc::new(Semaphore::new(CONNECTION_LIMIT));
            loop {
                let place = room.clone().acquire_owned().await?;
                let Ok((client, _)) = listener.accept().await else {
                    // Out of descriptors, which time may fix.
                    tokio::time::sleep(Duration::from_millis(100)).await;
                    continue;
                };
                let _ = client.set_nodelay(true);
                let handshake = self.tls.accept(client);
                let service = self.service.clone();
                tokio::spawn(async move {
                    if let Ok(Ok(client)) = timeout(HEADER_TIMEOUT, handshake).await {
                        let handler =
                            hyper::service::service_fn(|request| service.respond(request));
                        let mut http = hyper::server::conn::http1::Builder::new();
                        http.timer(TokioTimer::new())
                            .header_read_timeout(HEADER_TIMEOUT)
                            .max_buf_size(64 << 10);
                        let _ = http.serve_connection(TokioIo::new(client), handler).await;
                    }
                    drop(place);
                });
            }
        })
    }
}

impl Service {
    async fn respond(
        self: &Arc<Self>,
        request: Request<Incoming>,
    ) -> hyper::http::Result<Response<Full<Bytes>>> {
        let (status, text) = match self.answer(request).await {
            Ok(text) => (StatusCode::OK, text),
            Err(answer) => answer,
        };
        let mut response = Response::builder().status(status);
        if status == StatusCode::UNAUTHORIZED {
            response = response
                .header(header::WWW_AUTHENTICATE, "Bearer")
                .header(header::CONNECTION, "close");
        }
        response.header(header::CONTENT_TYPE, "text/plain; charset=utf-8").body(text.into())
    }

    async fn answer(self: &Arc<Self>, request: Request<Incoming>) -> Result<String, Answer> {
        let (head, body) = request.into_parts();
        let token = head.headers.get(header::AUTHORIZATION);
        let token = token.and_then(|value| value.as_bytes().split_at_checked(7));
        let token = token.filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"bearer "));
        let owner =
            token.map(|(_, token)| identity::owner(token)).filter(|own| self.owners.contains(own));
        let owner =
            owner.ok_or((StatusCode::UNAUTHORIZED, "it does not know that token".into()))?;
        let (run, operation) =
            route(&head).ok_or((StatusCode::NOT_FOUND, "it has no such request".into()))?;
        if body.size_hint().lower() > BODY_LIMIT as u64 {
            return Err((StatusCode::PAYLOAD_TOO_LARGE, "a body has at most 16 MiB".into()));
        }
        let _place = self.uploads.acquire().await;
        let body = timeout(BODY_TIMEOUT, Limited::new(body, BODY_LIMIT).collect()).await;
        let Ok(Ok(body)) = body else {
            let why = "the body was cut off, slow or too long";
            return Err((StatusCode::REQUEST_TIMEOUT, why.into()));
        };
        let service = self.clone();
        let work = move || service.store.serve(&run, &owner, operation, &body.to_bytes());
        let served = tokio::task::spawn_blocking(work).await;
        served.unwrap_or_else(|error| Err(std::io::Error::from(error).into())).map_err(|error| {
            match error {
                ReplicaError::MissingBlobs(blobs) => {
                    (StatusCode::FAILED_DEPENDENCY, Vec::from_iter(blobs).join("\n"))
                }
                ReplicaError::OutOfSync(why) => (StatusCode::PRECONDITION_FAILED, why.into()),
                ReplicaError::Rejected(why) => (StatusCode::CONFLICT, why),
                ReplicaError::Io(_) => {
                    (StatusCode::INTERNAL_SERVER_ERROR, "it cannot store the run".into())
                }
            }
        })
    }
}

fn route(head: &Parts) -> Option<(String, Operation)> {
    let parts: Vec<_> = head.uri.path().strip_prefix("/v1/runs/")?.split('/').collect();
    let operation = match (&head.method, &parts[1..]) {
        (&Method::GET, ["length"]) => Operation::Length,
        (&Method::PUT, ["events", offset]) => Operation::Events { offset: offset.parse().ok()? },
        (&Method::POST, ["blobs"]) => Operation::Blob,
        (&Method::PUT, ["checkpoint"]) => Operation::Checkpoint(Box::new(
            head.headers.get(KEY_HEADER)?.to_str().ok()?.parse().ok()?,
        )),
        _ => return None,
    };
    let is_id = |id: &&str| {
        (1..=64).contains(&id.len()) && id.bytes().all(|c| matches!(c, b'0'..=b'9' | b'a'..=b'f'))
    };
    parts.first().copied().filter(is_id).map(|id| (id.into(), operation))
}
