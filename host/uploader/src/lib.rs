//! Takes a record to a collector. It keeps no state, so it resumes after anything.
#![forbid(unsafe_code)]

use std::error::Error;
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;
use std::time::Duration;

use casemate_record::{
    CHECKPOINT_FILE, CosignatureError, EVENTS_FILE, KEY_FILE, PublicKey, store_cosignature,
};
use reqwest::{Certificate, Client, RequestBuilder, StatusCode};

/// The largest body of a request.
pub const BODY_LIMIT: usize = 16 << 20;
/// The header in which a checkpoint's public key goes.
pub const KEY_HEADER: &str = "casemate-key";
/// The most bytes of events in one request, and of any answer.
const CHUNK_SIZE: u64 = 1 << 20;
const ANSWER_LIMIT: usize = 64 << 10;
const CONNECT_LIMIT: Duration = Duration::from_secs(10);
const REQUEST_LIMIT: Duration = Duration::from_secs(120);

/// The client of one collector.
pub struct Uploader {
    url: String,
    key: PublicKey,
    token: String,
    client: Client,
    runtime: tokio::runtime::Runtime,
}

/// Why a policy's collector cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    /// Its key is not a collector's.
    #[error("`key` is not what `casemate collect` prints")]
    Key,
    /// Its URL is malformed.
    #[error("`url` is not a URL")]
    Url(#[source] Box<dyn Error + Send + Sync>),
    /// Its certificate authorities are malformed.
    #[error("`ca` is not in PEM form")]
    Ca,
    /// TLS cannot be set up.
    #[error(transparent)]
    Client(#[from] reqwest::Error),
    /// The async runtime cannot be started.
    #[error(transparent)]
    Runtime(#[from] io::Error),
}

/// Why a record has not been cosigned.
#[derive(Debug, thiserror::Error)]
pub enum UploadError {
    /// The record cannot be read.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// No response came. Only the innermost cause is shown, as the rest just name layers.
    #[error("{}", root_cause(.0))]
    Connection(reqwest::Error),
    /// The response was an error, with this first line.
    #[error("{1:.200} ({0})")]
    Status(StatusCode, String),
    /// The server does not speak the protocol.
    #[error("it is no collector")]
    NotACollector,
    /// The cosignature is wrong, or cannot be stored.
    #[error(transparent)]
    Cosignature(#[from] CosignatureError),
}

impl UploadError {
    /// Whether the collector will not take the record. If not, it is an outage, and another try may work.
    pub fn is_refusal(&self) -> bool {
        // Other statuses may come from something on the way, and pass.
        matches!(
            self,
            Self::NotACollector
                | Self::Cosignature(CosignatureError::Invalid)
                | Self::Status(
                    StatusCode::UNAUTHORIZED | StatusCode::CONFLICT | StatusCode::FAILED_DEPENDENCY,
                    _
                )
        )
    }
}

impl Uploader {
    /// With `authorities`, as PEM, those alone are trusted for TLS. Nothing is sent yet.
    pub fn new(
        url: &str,
        key: &str,
        token: &str,
        authorities: Option<&[u8]>,
    ) -> Result<Self, ConfigError> {
        let key = key.parse().ok().filter(PublicKey::is_cosigner);
        let key = key.ok_or(ConfigError::Key)?;
        reqwest::Url::parse(url).map_err(|error| ConfigError::Url(error.into()))?;
        // This fails only if there is a provider already.
        let _ = provider().install_default();
        let mut client =
            Client::builder().https_only(true).redirect(reqwest::redirect::Policy::none());
        if let Some(pem) = authorities {
            let all = Certificate::from_pem_bundle(pem).ok().filter(|all| !all.is_empty());
            client = client.tls_certs_only(all.ok_or(ConfigError::Ca)?);
        }
        Ok(Self {
            url: url.into(),
            key,
            token: token.into(),
            client: client.connect_timeout(CONNECT_LIMIT).timeout(REQUEST_LIMIT).build()?,
            runtime: tokio::runtime::Builder::new_current_thread().enable_all().build()?,
        })
    }

    /// Has the directory's checkpoint cosigned, stores that beside it, and gives its number of events.
    pub fn deliver(&self, directory: &Path, run: &str) -> Result<u64, UploadError> {
        match self.attempt(directory, run) {
            // The copy may have been cut back, or a connection that was kept may have gone.
            Err(error) if !error.is_refusal() => self.attempt(directory, run),
            result => result,
        }
    }

    fn attempt(&self, directory: &Path, run: &str) -> Result<u64, UploadError> {
        // First, so that the events then hold all that it covers.
        let checkpoint = fs::read_to_string(directory.join(CHECKPOINT_FILE))?;
        let runner = fs::read_to_string(directory.join(KEY_FILE))?;
        let url = |rest: &str| format!("{}/v1/runs/{run}/{rest}", self.url);

        let held = self.expect(self.client.get(url("length")))?;
        let mut offset: u64 = held.parse().map_err(|_| UploadError::NotACollector)?;
        let mut events = File::open(directory.join(EVENTS_FILE))?;
        let end = events.metadata()?.len();
        events.seek(SeekFrom::Start(offset.min(end)))?;
        while offset < end {
            let mut chunk =
                vec![0; usize::try_from(CHUNK_SIZE.min(end - offset)).unwrap_or_default()];
            events.read_exact(&mut chunk)?;
            let request = self.client.put(url(&format!("events/{offset}")));
            offset += chunk.len() as u64;
            self.expect(request.body(chunk))?;
        }
        let mut wanted = String::new();
        loop {
            let request = self.client.put(url("checkpoint")).header(KEY_HEADER, runner.trim());
            let (status, answer) = self.send(request.body(checkpoint.clone()))?;
            if status != StatusCode::FAILED_DEPENDENCY || answer == wanted {
                let cosigned = accepted(status, answer)?;
                return Ok(store_cosignature(directory, &checkpoint, &cosigned, &self.key)?);
            }
            wanted = answer;
            for name in wanted.lines() {
                let mut blob = Vec::new();
                casemate_record::blob(directory, name)?
                    .take(BODY_LIMIT as u64)
                    .read_to_end(&mut blob)?;
                self.expect(self.client.post(url("blobs")).body(blob))?;
            }
        }
    }

    fn expect(&self, request: RequestBuilder) -> Result<String, UploadError> {
        self.send(request).and_then(|(status, answer)| accepted(status, answer))
    }

    fn send(&self, request: RequestBuilder) -> Result<(StatusCode, String), UploadError> {
        let exchange = async {
            let mut response = request.bearer_auth(&self.token).send().await?;
            let mut body = Vec::new();
            while let Some(chunk) = response.chunk().await?.filter(|_| body.len() < ANSWER_LIMIT) {
                body.extend(chunk);
            }
            reqwest::Result::Ok((response.status(), String::from_utf8_lossy(&body).into_owned()))
        };
        self.runtime.block_on(exchange).map_err(UploadError::Connection)
    }
}

fn accepted(status: StatusCode, answer: String) -> Result<String, UploadError> {
    match status {
        StatusCode::OK => Ok(answer),
        _ => Err(UploadError::Status(status, answer.lines().next().unwrap_or_default().into())),
    }
}

fn root_cause(error: &dyn Error) -> &dyn Error {
    error.source().map_or(error, |source| root_cause(source))
}

/// The cryptography that Casemate's own clients and servers use.
pub fn provider() -> rustls::crypto::CryptoProvider {
    #[allow(deprecated, reason = "ring has no post-quantum keys, but builds far sooner")]
    rustls::crypto::ring::default_provider()
}
