//! What connections in both directions share: their numbers, the record, and how they end.

use std::io;
use std::sync::atomic::{AtomicU64, Ordering};

use casemate_evidence::{Crossing, Decision};
use casemate_protocol::egress::Reply;
use casemate_protocol::frame;
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpStream, UnixStream};
use tokio::sync::{SetOnce, watch};

use crate::recorder::Recorder;
use crate::relay::{self, Totals};

pub struct Traffic {
    pub recorder: Recorder,
    connections: AtomicU64,
    stopping: SetOnce<()>,
    /// Each connection on which the guest may have more to send holds a receiver of this.
    senders: watch::Sender<()>,
}

/// The built-in rule that denies a request, and the reason.
pub struct Refusal(pub &'static str, pub String);

impl Traffic {
    pub fn new(recorder: Recorder) -> Self {
        let (connections, stopping) = (AtomicU64::new(0), SetOnce::new());
        Self { recorder, connections, stopping, senders: watch::Sender::new(()) }
    }

    /// The number of a new connection.
    pub fn number(&self) -> u64 {
        self.connections.fetch_add(1, Ordering::Relaxed)
    }

    /// Answers the guest, relays until the connection is over, and records its end.
    pub async fn carry(
        &self,
        connection: u64,
        mut guest: UnixStream,
        answer: &Reply,
        peer: TcpStream,
    ) -> io::Result<()> {
        let sending = self.senders.subscribe();
        reply(&mut guest, answer).await;
        self.close(connection, relay::join(guest, peer, sending, self.stopping.wait()).await).await
    }

    pub async fn close(&self, connection: u64, totals: Totals) -> io::Result<()> {
        let Totals { bytes_out, bytes_in, error } = totals;
        let error = error.map(|error| error.to_string());
        self.recorder.record(Crossing::Close { connection, bytes_out, bytes_in, error }).await
    }

    /// Returns when the guest has no more to send on any connection.
    pub async fn flush(&self) {
        self.senders.closed().await;
    }

    pub fn stop(&self) {
        let _ = self.stopping.set(());
    }

    pub async fn unless_stopped<T>(
        &self,
        work: impl Future<Output = io::Result<T>>,
    ) -> io::Result<T> {
        tokio::select! {
            biased;
            _ = self.stopping.wait() => Err(relay::ended()),
            result = work => result,
        }
    }
}

impl Refusal {
    pub fn decision(&self) -> Decision {
        Decision::Deny { rule: self.0.into(), reason: self.1.clone() }
    }
}

/// A reply fits in an empty socket, so this never waits. A guest that has gone needs none.
pub async fn reply(guest: &mut UnixStream, reply: &Reply) {
    if let Ok(frame) = frame::encode(reply) {
        let _ = guest.write_all(&frame).await;
    }
}
