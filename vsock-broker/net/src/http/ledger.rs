//! What is noted of an allowed request while it runs, and recorded when it is over.

use std::sync::{Arc, Mutex};

use casemate_record::BrokerEvent;
use sha2::{Digest, Sha256};
use tokio::sync::OwnedSemaphorePermit;

use super::clipping::Clipping;
use crate::lock;
use crate::traffic::Traffic;
use crate::warrant::Warrant;

/// Shared by the two bodies. The last to be dropped records it.
pub struct Ledger {
    pub warrant: Arc<Warrant>,
    traffic: Arc<Traffic>,
    request: u64,
    notes: Mutex<Notes>,
    _place: OwnedSemaphorePermit,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Way {
    Out,
    In,
}

#[derive(Default)]
struct Notes {
    status: Option<u16>,
    /// The size and digest of each [`Way`].
    bodies: [(u64, Sha256); 2],
    error: Option<String>,
    clipping: Option<Clipping>,
}

impl Ledger {
    pub fn new(
        traffic: Arc<Traffic>,
        request: u64,
        warrant: Arc<Warrant>,
        _place: OwnedSemaphorePermit,
    ) -> Self {
        Self { warrant, traffic, request, notes: Mutex::default(), _place }
    }

    /// Has the response's body kept.
    pub fn clip(&self, clipping: Clipping) {
        lock(&self.notes).clipping = Some(clipping);
    }

    pub fn note_status(&self, status: hyper::StatusCode) {
        lock(&self.notes).status = Some(status.as_u16());
    }

    pub fn note_bytes(&self, way: Way, bytes: &[u8]) {
        let notes = &mut *lock(&self.notes);
        if let (Some(clipping), Way::In) = (&mut notes.clipping, way) {
            clipping.add(bytes);
        }
        let (size, digest) = &mut notes.bodies[way as usize];
        *size += bytes.len() as u64;
        digest.update(bytes);
    }

    /// Only the first is kept.
    pub fn note_error(&self, error: &str) {
        lock(&self.notes).error.get_or_insert_with(|| error.chars().take(1000).collect());
    }
}

impl Drop for Ledger {
    fn drop(&mut self) {
        let Notes { status, bodies, error, clipping } = std::mem::take(&mut *lock(&self.notes));
        let [(bytes_out, digest_out), (bytes_in, digest_in)] = bodies
            .map(|(size, digest)| (size, format!("sha256:{}", hex::encode(digest.finalize()))));
        let error = error.or_else(|| status.is_none().then(|| "it was given up".into()));
        let error = error.map(|error| self.warrant.reason().unwrap_or(error));
        let request = self.request;
        if let Some(clipping) = clipping {
            let traffic = self.traffic.clone();
            let evidence = clipping.finish(request, &traffic.policy.get());
            self.traffic.spawn(async move { traffic.recorder.evidence(evidence).await });
        }
        self.traffic.record_soon(BrokerEvent::HttpResponse {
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
