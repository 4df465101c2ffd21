//! Gets manifests and blobs from one repository, and tries again where that may help.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use futures_util::StreamExt;
use oci_client::client::BlobResponse;
use oci_client::manifest as media;
use oci_client::{Client, Reference};
use reqwest::header::ACCEPT;
use sha2::{Digest as _, Sha256};
use tokio::sync::Mutex;

use super::credentials::Credentials;
use super::failure::{Failure, bounded};
use super::login::{self, Session};
use super::transport::{self, Transport};
use crate::digest::Digest;
use crate::name::{Name, Version};
use crate::oci::Descriptor;
use crate::progress::Progress;

/// The pauses before each further try, in milliseconds.
const BACKOFF: [u64; 4] = [250, 1000, 2000, 4000];
const MANIFEST_TYPES: [&str; 4] = [
    media::OCI_IMAGE_INDEX_MEDIA_TYPE,
    media::OCI_IMAGE_MEDIA_TYPE,
    media::IMAGE_MANIFEST_LIST_MEDIA_TYPE,
    media::IMAGE_MANIFEST_MEDIA_TYPE,
];

pub(super) struct Registry {
    transport: Transport,
    credentials: Credentials,
    repository: Reference,
    session: Mutex<Option<Arc<Session>>>,
    progress: Arc<dyn Progress>,
}

/// A blob that is arriving.
#[derive(Default)]
struct Download {
    hasher: Sha256,
    length: u64,
}

/// The attempts at one request.
#[derive(Default)]
struct Attempts {
    failed: usize,
    renewed: bool,
}

impl Registry {
    pub(super) fn new(name: &Name, progress: Arc<dyn Progress>) -> Result<Self> {
        let transport = Transport::new(&name.registry)?;
        let repository =
            Reference::with_tag(transport.host.clone(), name.repository.clone(), String::new());
        let credentials = Credentials::find(&name.registry, &*progress);
        Ok(Self { transport, credentials, repository, session: Mutex::default(), progress })
    }

    pub(super) async fn manifest(self: Arc<Self>, version: Version) -> Result<Vec<u8>> {
        let version = match version {
            Version::Tag(tag) => tag,
            Version::Digest(digest) => digest.to_string(),
        };
        let path = format!("{}/manifests/{version}", self.repository.repository());
        let mut attempts = Attempts::default();
        loop {
            match self.try_manifest(&path).await {
                Ok(bytes) => return Ok(bytes),
                Err(failure) => self.recover(failure, &mut attempts).await?,
            }
        }
    }

    /// Not through oci-client, which has no limit on a manifest, and would log in again by itself.
    async fn try_manifest(&self, path: &str) -> Result<Vec<u8>, Failure> {
        let request = self.session().await?.get(&self.transport, path);
        let response = request.header(ACCEPT, MANIFEST_TYPES.join(", ")).send().await?;
        let claimed = response.headers().get("Docker-Content-Digest");
        let claimed =
            claimed.and_then(|text| Digest::try_from(text.to_str().ok()?.to_owned()).ok());
        let bytes = transport::document(response).await?;
        if let Some(claimed) = claimed {
            claimed.check(&Digest::of(&bytes)).map_err(Failure::Transient)?;
        }
        Ok(bytes)
    }

    pub(super) async fn small_blob(self: Arc<Self>, blob: Descriptor) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        let mut write_at = |at, chunk: &[u8]| {
            bytes.truncate(usize::try_from(at)?);
            Ok(bytes.write_all(chunk)?)
        };
        self.blob(&blob, &mut write_at).await?;
        Ok(bytes)
    }

    pub(super) async fn layer(&self, blob: &Descriptor, file: File, label: &str) -> Result<File> {
        let meter = self.progress.step(label, Some(blob.size));
        let mut write_at = |at, chunk: &[u8]| {
            meter(at + chunk.len() as u64);
            file.write_all_at(chunk, at)
                .context("cannot write to the cache (CASEMATE_CACHE moves it)")
        };
        self.blob(blob, &mut write_at).await?;
        Ok(file)
    }

    /// Gives `write_at` each piece and its place. If this succeeds, their size and digest are right.
    async fn blob(&self, blob: &Descriptor, write_at: &mut WriteAt<'_>) -> Result<()> {
        let mut download = Download::default();
        let mut attempts = Attempts::default();
        let mut furthest = 0;
        loop {
            let attempt = async {
                let session = self.session().await?;
                self.resume(&session.client, blob, &mut download, write_at).await
            };
            let Err(failure) = attempt.await else { return Ok(()) };
            // A large layer may be interrupted any number of times, so long as it makes progress.
            if download.length >= furthest + (1 << 20) {
                attempts = Attempts::default();
                furthest = download.length;
            }
            self.recover(failure, &mut attempts).await?;
        }
    }

    async fn resume(
        &self,
        client: &Client,
        blob: &Descriptor,
        download: &mut Download,
        write_at: &mut WriteAt<'_>,
    ) -> Result<(), Failure> {
        // Given a digest and not a descriptor, oci-client has no foreign URLs to follow.
        let digest = blob.digest.to_string();
        let from = download.length;
        let answer = if from == 0 || from == blob.size {
            BlobResponse::Full(bounded(client.pull_blob_stream(&self.repository, &*digest)).await?)
        } else {
            bounded(client.pull_blob_stream_partial(&self.repository, &*digest, from, None)).await?
        };
        let mut body = match answer {
            BlobResponse::Partial(body) => body.stream,
            BlobResponse::Full(body) => {
                *download = Download::default();
                body.stream
            }
        };
        let mut ending = Ok(());
        while let Some(chunk) = body.next().await {
            let Ok(chunk) = chunk.map_err(|error| ending = Err(error)) else { break };
            let length = download.length + chunk.len() as u64;
            if length > blob.size {
                return blob.check_size(length).map_err(Failure::Permanent);
            }
            write_at(download.length, &chunk).map_err(Failure::Permanent)?;
            download.hasher.update(&chunk);
            download.length = length;
        }
        if download.length < blob.size {
            let cut = anyhow!("it ended after {} of {} bytes", download.length, blob.size);
            return Err(Failure::Transient(match ending {
                Ok(()) => cut,
                Err(error) => Failure::cause(&error).context(cut),
            }));
        }
        blob.digest.check(&std::mem::take(download).hasher.into()).map_err(Failure::Transient)
    }

    async fn session(&self) -> Result<Arc<Session>, Failure> {
        let mut session = self.session.lock().await;
        if let Some(session) = &*session {
            return Ok(session.clone());
        }
        let new = login::log_in(&self.transport, &self.credentials, &self.repository).await?;
        Ok(session.insert(Arc::new(new)).clone())
    }

    /// Gets ready for another try, or gives up.
    async fn recover(&self, failure: Failure, attempts: &mut Attempts) -> Result<()> {
        match failure {
            // A token may last only a minute.
            Failure::Unauthorized if !attempts.renewed => {
                tracing::debug!("the registry refused the token, so logging in again");
                attempts.renewed = true;
                *self.session.lock().await = None;
            }
            Failure::Unauthorized => return Err(self.credentials.refused()),
            Failure::Permanent(error) => return Err(error),
            Failure::Transient(error) => {
                let Some(pause) = BACKOFF.get(attempts.failed) else {
                    return Err(
                        error.context(format!("gave up after {} tries", attempts.failed + 1))
                    );
                };
                *attempts = Attempts { failed: attempts.failed + 1, renewed: false };
                self.progress.note(&format!("trying again: {error:#}"));
                tokio::time::sleep(Duration::from_millis(*pause)).await;
            }
        }
        Ok(())
    }
}

type WriteAt<'a> = dyn FnMut(u64, &[u8]) -> Result<()> + Send + 'a;
