//! The broker's way into the record. The supervisor answers each event with one byte, once it is
//! in the log.

use std::io;

use casemate_evidence::Crossing;
use casemate_protocol::frame;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::sync::Mutex;

pub struct Recorder {
    /// Empty while an event is on its way, and for good if that was cut short. So an answer can
    /// never be taken for that of a later event.
    stream: Mutex<Option<UnixStream>>,
}

/// A permission whose decision is in the record. Only [`Recorder::permit`] makes one.
pub struct Recorded<T>(T);

impl<T> Recorded<T> {
    pub fn get(&self) -> &T {
        &self.0
    }
}

impl Recorder {
    pub fn new(stream: UnixStream) -> Self {
        Self { stream: Mutex::new(Some(stream)) }
    }

    /// Returns when the event is in the log.
    pub async fn record(&self, event: Crossing) -> io::Result<()> {
        let frame = frame::encode(&event)?;
        let mut slot = self.stream.lock().await;
        let mut stream = slot.take().ok_or_else(|| io::Error::other("the record is closed"))?;
        stream.write_all(&frame).await?;
        stream.read_u8().await?;
        *slot = Some(stream);
        Ok(())
    }

    /// Records the event that grants `permission`, which can then be acted on.
    pub async fn permit<T>(&self, permission: T, event: Crossing) -> io::Result<Recorded<T>> {
        self.record(event).await.map(|()| Recorded(permission))
    }
}
