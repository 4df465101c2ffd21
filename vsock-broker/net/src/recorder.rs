//! The broker's way into the record. The supervisor acknowledges each event once it is in the log.

use std::io;

use casemate_policy::Lookup;
use casemate_protocol::broker::FromBroker;
use casemate_protocol::evidence::Evidence;
use casemate_protocol::frame;
use casemate_record::{BrokerEvent, Decision};
use tokio::sync::{mpsc, oneshot};

use crate::supervisor::Supervisor;

/// The most events that are sent before their answers are read, and so the most that the channel's other
/// messages wait behind.
const BATCH: usize = 64;

/// An event's frame, and who waits for its answer.
type Entry = (Vec<u8>, oneshot::Sender<()>);

/// A task of its own holds the stream, so a request that is dropped half way leaves it in step.
pub struct Recorder {
    usual: mpsc::Sender<Entry>,
    urgent: mpsc::Sender<Entry>,
}

/// A type that has values only for what the policy has allowed.
pub trait Allowed {
    /// The source of the rule that allows it.
    fn rule(&self) -> &str;
}

impl Allowed for Lookup<'_> {
    fn rule(&self) -> &str {
        Lookup::rule(self)
    }
}

/// Something that is allowed, and in the record as that. Only [`Recorder::allow`] makes one.
pub struct Recorded<T: Allowed>(T);

impl<T: Allowed> Recorded<T> {
    pub fn get(&self) -> &T {
        &self.0
    }

    pub fn into_inner(self) -> T {
        self.0
    }
}

impl Recorder {
    pub fn new(supervisor: Supervisor, recorded: mpsc::UnboundedReceiver<usize>) -> Self {
        let usual = mpsc::channel(BATCH);
        let urgent = mpsc::channel(BATCH);
        tokio::spawn(deliver(usual.1, urgent.1, supervisor, recorded));
        Self { usual: usual.0, urgent: urgent.0 }
    }

    /// Returns when the event is in the log.
    pub async fn record(&self, event: BrokerEvent) -> io::Result<()> {
        self.submit(event, false).await
    }

    /// The same. An urgent event goes ahead of those that are waiting, which a guest can pile up.
    pub async fn submit(&self, event: BrokerEvent, is_urgent: bool) -> io::Result<()> {
        self.send(frame::encode(&FromBroker::Event(event))?, is_urgent).await
    }

    /// Returns when the evidence is in the record.
    pub async fn evidence(&self, evidence: Evidence) -> io::Result<()> {
        self.send(evidence.encode()?, false).await
    }

    async fn send(&self, frame: Vec<u8>, is_urgent: bool) -> io::Result<()> {
        let queue = if is_urgent { &self.urgent } else { &self.usual };
        let (done, answer) = oneshot::channel();
        let closed = || io::Error::other("the record is closed");
        queue.send((frame, done)).await.map_err(|_| closed())?;
        answer.await.map_err(|_| closed())
    }

    /// Records the `event` that carries the decision for `allowed`, which can then be acted on.
    pub async fn allow<T: Allowed>(
        &self,
        allowed: T,
        event: impl FnOnce(Decision) -> BrokerEvent,
    ) -> io::Result<Recorded<T>> {
        let event = event(Decision::Allow { rule: allowed.rule().into() });
        self.record(event).await.map(|()| Recorded(allowed))
    }
}

/// After an error no event is answered again.
async fn deliver(
    mut usual: mpsc::Receiver<Entry>,
    mut urgent: mpsc::Receiver<Entry>,
    supervisor: Supervisor,
    mut recorded: mpsc::UnboundedReceiver<usize>,
) -> io::Result<()> {
    let mut batch = Vec::new();
    loop {
        tokio::select! {
            biased;
            Some(entry) = urgent.recv() => batch.push(entry),
            1.. = usual.recv_many(&mut batch, BATCH) => {}
            else => return Ok(()),
        }
        let (frames, mut waiting): (Vec<_>, Vec<_>) = batch.drain(..).unzip();
        supervisor.write(&frames.concat()).await?;
        while !waiting.is_empty() {
            let answers = recorded.recv().await.filter(|count| *count <= waiting.len());
            let answers = answers.ok_or(io::ErrorKind::UnexpectedEof)?;
            waiting.drain(..answers).for_each(|done| done.send(()).unwrap_or(()));
        }
    }
}
