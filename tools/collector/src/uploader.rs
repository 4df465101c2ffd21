//! Takes a record to a collector. It keeps no state, so it resumes after anything.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use casemate_record::{CHECKPOINT_FILE, EVENTS_FILE, KEY_FILE, PublicKey};
use reqwest::{Certificate, Client, RequestBuilder, StatusCode};

use crate::{BODY_LIMIT, KEY_HEADER};

/// The most bytes of events in one request, and of any answer.
const PIECE: u64 = 1 << 20;
const ANSWER_LIMIT: usize = 64 << 10;
const CONNECT_LIMIT: Duration = Duration::from_secs(10);
const REQUEST_LIMIT: Duration = Duration::from_secs(120);

/// The way to one collector.
pub struct Uploader {
    url: String,
    key: PublicKey,
    token: String,
    client: Client,
    runtime: tokio::runtime::Runtime,
}

/// Why a record has not been cosigned.
#[derive(Debug)]
pub enum UploadError {
    /// Another try may work.
    Outage(anyhow::Error),
    /// The collector will not take it.
    Refused(anyhow::Error),
}

impl From<io::Error> for UploadError {
    fn from(error: io::Error) -> Self {
        Self::Outage(error.into())
    }
}

impl Uploader {
    /// With `authorities`, as PEM, those alone are trusted for TLS. Nothing is sent yet.
    pub fn new(url: &str, key: &str, token: &str, authorities: Option<&[u8]>) -> Result<Self> {
        let key = key.parse().ok().filter(PublicKey::is_cosigner);
        let key = key.context("`key` is not what `casemate collect` prints")?;
        reqwest::Url::parse(url).context("`url` is not a URL")?;
        // This fails only if there is a provider already.
        let _ = crate::provider().install_default();
        let mut client =
            Client::builder().https_only(true).redirect(reqwest::redirect::Policy::none());
        if let Some(pem) = authorities {
            let all = Certificate::from_pem_bundle(pem).ok().filter(|all| !all.is_empty());
            client = client.tls_certs_only(all.context("`ca` is not in PEM form")?);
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
            Err(UploadError::Outage(_)) => self.attempt(directory, run),
            result => result,
        }
    }

    fn attempt(&self, directory: &Path, run: &str) -> Result<u64, UploadError> {
        // First, so that the events then hold all that it covers.
        let checkpoint = fs::read_to_string(directory.join(CHECKPOINT_FILE))?;
        let runner = fs::read_to_string(directory.join(KEY_FILE))?;
        let url = |rest: &str| format!("{}/v1/runs/{run}/{rest}", self.url);

        let held = self.expect(self.client.get(url("length")))?;
        let mut offset: u64 =
            held.parse().map_err(|_| UploadError::Refused(anyhow!("it is no collector")))?;
        let mut events = File::open(directory.join(EVENTS_FILE))?;
        let end = events.metadata()?.len();
        events.seek(SeekFrom::Start(offset.min(end)))?;
        while offset < end {
            let mut piece = vec![0; usize::try_from(PIECE.min(end - offset)).unwrap_or_default()];
            events.read_exact(&mut piece)?;
            let request = self.client.put(url(&format!("events/{offset}")));
            offset += piece.len() as u64;
            self.expect(request.body(piece))?;
        }
        let mut wanted = String::new();
        loop {
            let request = self.client.put(url("checkpoint")).header(KEY_HEADER, runner.trim());
            let (status, answer) = self.send(request.body(checkpoint.clone()))?;
            if status != StatusCode::FAILED_DEPENDENCY || answer == wanted {
                let cosigned = accepted(status, answer)?;
                let kept =
                    casemate_record::keep_cosigned(directory, &checkpoint, &cosigned, &self.key);
                return kept.map_err(|error| match error.kind() {
                    io::ErrorKind::InvalidData => UploadError::Refused(error.into()),
                    _ => error.into(),
                });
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
            while let Some(piece) = response.chunk().await?.filter(|_| body.len() < ANSWER_LIMIT) {
                body.extend(piece);
            }
            reqwest::Result::Ok((response.status(), String::from_utf8_lossy(&body).into_owned()))
        };
        let explain = |error| anyhow!(anyhow::Error::from(error).root_cause().to_string());
        self.runtime.block_on(exchange).map_err(|error| UploadError::Outage(explain(error)))
    }
}

/// Other answers may come from something on the way, and pass.
fn accepted(status: StatusCode, answer: String) -> Result<String, UploadError> {
    let error = || anyhow!("{:.200} ({status})", answer.lines().next().unwrap_or_default());
    match status {
        StatusCode::OK => Ok(answer),
        StatusCode::UNAUTHORIZED | StatusCode::CONFLICT | StatusCode::FAILED_DEPENDENCY => {
            Err(UploadError::Refused(error()))
        }
        _ => Err(UploadError::Outage(error())),
    }
}
