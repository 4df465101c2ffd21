//! What is noted of an allowed request while it runs, and recorded when it is over.

use std::sync::{Arc, Mutex};

use casemate_record::BrokerEvent;
use sha2::{Digest, Sha256};
use tokio::sync::OwnedSemaphorePermit;

use super::capture::BodyCapture;
use crate::authorization::Authorization;
use crate::mutex::lock;
use crate::shared::Shared;

/// Shared by the two bodies. The last to be dropped records it.
pub struct ResponseRecord {
    pub authorization: Arc<Authorization>,
    shared: Arc<Shared>,
    pub request: u64,
    notes: Mutex<Notes>,
    _permit: OwnedSemaphorePermit,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    Out,
    In,
}

#[derive(Default)]
struct Notes {
    status: Option<u16>,
    /// The size and digest of each [`Direction`].
    bodies: [(u64, Sha256); 2],
    error: Option<String>,
    capture: Option<BodyCapture>,
}

impl ResponseRecord {
    pub fn new(
        shared: Arc<Shared>,
        request: u64,
        authorization: Arc<Authorization>,
        _permit: OwnedSemaphorePermit,
    ) -> Self {
        Self { authorization, shared, request, notes: Mutex::default(), _permit }
    }

    /// Has the response's body kept.
    pub fn capture(&self, capture: BodyCapture) {
        lock(&self.notes).capture = Some(capture);
    }

    pub fn note_status(&self, status: hyper::StatusCode) {
        lock(&self.notes).status = Some(status.as_u16());
    }

    pub fn note_bytes(&self, direction: Direction, bytes: &[u8]) {
        let notes = &mut *lock(&self.notes);
        if let (Some(capture), Direction::In) = (&mut notes.capture, direction) {
            capture.add(bytes);
        }
        let (size, digest) = &mut notes.bodies[direction as usize];
        *size += bytes.len() as u64;
        digest.update(bytes);
    }

    /// Only the first is kept.
    pub fn note_error(&self, error: &str) {
        lock(&self.notes).error.get_or_insert_with(|| error.chars().take(1000).collect());
    }
}

impl Drop for ResponseRecord {
    fn drop(&mut self) {
        let Notes { status, bodies, error, capture } = std::mem::take(&mut *lock(&self.notes));
        let [(bytes_out, digest_out), (bytes_in, digest_in)] = bodies
            .map(|(size, digest)| (size, format!("sha256:{}", hex::encode(digest.finalize()))));
        let error = error.or_else(|| status.is_none().then(|| "it was given up".into()));
        let error = error.map(|error| self.authorization.reason().unwrap_or(error));
        let request = self.request;
        if let Some(capture) = capture {
            let shared = self.shared.clone();
            let evidence = capture.finish(request, &shared.policy.get());
            self.shared.spawn(async move { shared.recorder.evidence(evidence).await });
        }
        self.shared.spawn_record(BrokerEvent::HttpResponse {
            request,
            status,
            bytes_out,
            digest_out,
            bytes_in,
            digest_in,
            error,
        });
    }
}
