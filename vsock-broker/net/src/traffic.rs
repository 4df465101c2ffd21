//! What all connections share: the policy, the record, their numbers, the count of bytes out, and
//! their end.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use casemate_policy::{Denial, Policy, QUIET};
use casemate_protocol::egress::Reply;
use casemate_protocol::frame;
use casemate_record::{BrokerEvent, Decision};
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::sync::{SetOnce, watch};

use crate::recorder::Recorder;
use crate::relay;
use crate::warrant::InForce;

pub struct Traffic {
    pub policy: InForce,
    pub recorder: Recorder,
    connections: AtomicU64,
    /// How many bytes have left.
    spent: AtomicU64,
    stopping: SetOnce<()>,
    senders: watch::Sender<()>,
    tasks: watch::Sender<()>,
}

/// Held by whatever has bytes of the guest's that have yet to reach their server.
pub type Sending = watch::Receiver<()>;

/// Why a request is denied.
#[derive(Clone, Debug)]
pub struct Refusal {
    /// A built-in rule's name, or a rule's source.
    pub rule: String,
    pub reason: String,
    pub remedy: Option<String>,
    /// Whether it is of a WebSocket, at a path where plain requests may go.
    pub has_fallback: bool,
}

impl Traffic {
    pub fn new(recorder: Recorder, policy: Policy) -> Self {
        Self {
            policy: InForce::new(policy),
            recorder,
            connections: AtomicU64::new(0),
            spent: AtomicU64::new(0),
            stopping: SetOnce::new(),
            senders: watch::Sender::new(()),
            tasks: watch::Sender::new(()),
        }
    }

    /// The number of a new connection.
    pub fn number(&self) -> u64 {
        self.connections.fetch_add(1, Ordering::Relaxed)
    }

    /// How many more bytes may leave.
    pub fn budget(&self) -> u64 {
        let limit = self.policy.get().limits().bytes_out.unwrap_or(u64::MAX);
        limit.saturating_sub(self.spent.load(Ordering::Relaxed))
    }

    /// One thread runs every connection, so nothing is spent between a look at the budget and this.
    pub fn spend(&self, bytes: u64) {
        self.spent.fetch_add(bytes, Ordering::Relaxed);
    }

    pub fn sending(&self) -> Sending {
        self.senders.subscribe()
    }

    /// Returns when the guest has no more to send on any connection.
    pub async fn flush(&self) {
        self.senders.closed().await;
    }

    /// Runs a task to its end, which [`Self::stop`] waits for.
    pub fn spawn(&self, task: impl Future<Output: Send> + Send + 'static) {
        let running = self.tasks.subscribe();
        tokio::spawn(async move {
            task.await;
            drop(running);
        });
    }

    /// Records the end of something that is being dropped. The supervisor sees to a failure.
    pub fn record_soon(self: &Arc<Self>, event: BrokerEvent) {
        let traffic = self.clone();
        self.spawn(async move { traffic.recorder.record(event).await });
    }

    /// Cuts the open connections, and returns when their totals are in the record.
    pub async fn stop(&self) {
        let _ = self.stopping.set(());
        self.tasks.closed().await;
    }

    pub async fn stopped(&self) {
        self.stopping.wait().await;
    }

    pub async fn unless_stopped<T>(
        &self,
        work: impl Future<Output = io::Result<T>>,
    ) -> io::Result<T> {
        tokio::select! {
            biased;
            () = self.stopped() => Err(relay::ended()),
            result = work => result,
        }
    }
}

impl Refusal {
    pub fn new(rule: &str, reason: impl Into<String>) -> Self {
        Self { rule: rule.into(), reason: reason.into(), remedy: None, has_fallback: false }
    }

    pub fn over_budget() -> Self {
        Self::new("limit", "the run would send more than its policy's limits.bytes_out")
    }

    /// Keeps it off the terminal if the policy expects it, unless a rule denies it outright.
    pub fn quiet_if(mut self, is_expected: bool) -> Self {
        if is_expected && (self.rule == "default" || self.has_fallback) {
            self.rule = QUIET.into();
        }
        self
    }

    pub fn decision(&self) -> Decision {
        let Self { rule, reason, remedy, .. } = self.clone();
        Decision::Deny { rule, reason, remedy }
    }
}

impl From<Denial> for Refusal {
    fn from(denial: Denial) -> Self {
        Self { remedy: denial.remedy(), ..Self::new(denial.rule(), denial.to_string()) }
    }
}

pub fn allow(rule: &str) -> Decision {
    Decision::Allow { rule: rule.into() }
}

/// A reply fits in an empty socket, so this never waits. A guest that has gone needs none.
pub async fn reply(guest: &mut UnixStream, reply: &Reply) {
    if let Ok(frame) = frame::encode(reply) {
        let _ = guest.write_all(&frame).await;
    }
}
