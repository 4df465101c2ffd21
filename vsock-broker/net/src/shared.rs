//! What all connections share: the policy, the record, their numbers, the count of bytes out, and
//! their end.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use casemate_policy::Policy;
use casemate_protocol::egress::Reply;
use casemate_protocol::frame;
use casemate_record::{BrokerEvent, Decision};
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::sync::{SetOnce, watch};

use crate::authorization::CurrentPolicy;
use crate::recorder::Recorder;
use crate::refusal::Refusal;
use crate::relay;

pub struct Shared {
    pub policy: CurrentPolicy,
    pub recorder: Recorder,
    connections: AtomicU64,
    /// How many bytes have left.
    spent: AtomicU64,
    stopping: SetOnce<()>,
    senders: watch::Sender<()>,
    tasks: watch::Sender<()>,
}

impl Shared {
    pub fn new(recorder: Recorder, policy: Policy) -> Self {
        Self {
            policy: CurrentPolicy::new(policy),
            recorder,
            connections: AtomicU64::new(0),
            spent: AtomicU64::new(0),
            stopping: SetOnce::new(),
            senders: watch::Sender::new(()),
            tasks: watch::Sender::new(()),
        }
    }

    /// The number of a new connection.
    pub fn next_connection_id(&self) -> u64 {
        self.connections.fetch_add(1, Ordering::Relaxed)
    }

    /// How many more bytes may leave.
    pub fn budget(&self) -> u64 {
        let limit = self.policy.get().limits.bytes_out.unwrap_or(u64::MAX);
        limit.saturating_sub(self.spent.load(Ordering::Relaxed))
    }

    /// One thread runs every connection, so nothing is spent between a look at the budget and this.
    pub fn spend(&self, bytes: u64) {
        self.spent.fetch_add(bytes, Ordering::Relaxed);
    }

    /// Held by whatever has bytes of the guest's that have yet to reach their server.
    pub fn in_flight(&self) -> watch::Receiver<()> {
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
    pub fn spawn_record(self: &Arc<Self>, event: BrokerEvent) {
        let shared = self.clone();
        self.spawn(async move { shared.recorder.record(event).await });
    }

    /// The same for a refusal that belongs to no other event.
    pub fn spawn_refusal(self: &Arc<Self>, refusal: &Refusal) {
        self.spawn_record(BrokerEvent::Refuse { decision: refusal.decision() });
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

/// Runs hyper's tasks until the sandbox ends.
#[derive(Clone)]
pub struct TaskExecutor(pub Arc<Shared>);

impl<F: Future<Output: Send> + Send + 'static> hyper::rt::Executor<F> for TaskExecutor {
    fn execute(&self, task: F) {
        let shared = self.0.clone();
        self.0.spawn(async move { shared.unless_stopped(async { Ok(task.await) }).await });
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
