//! The one channel to the supervisor.

use std::io;
use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use casemate_policy::Policy;
use casemate_protocol::broker::{FromBroker, Secret, ToBroker};
use casemate_protocol::frame::{self, Message};
use casemate_protocol::handoff;
use casemate_record::BrokerEvent;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::UnixStream;
use tokio::net::unix::OwnedWriteHalf;
use tokio::sync::Mutex;
use tokio::sync::mpsc::{self, Receiver, UnboundedReceiver};

/// The most listeners that wait for a guest to take connections. Later ones are not served.
const LISTENER_LIMIT: usize = 1024;

/// The sending side. Only a task that is never cancelled may use it, or half a frame could be left.
#[derive(Clone)]
pub struct Supervisor(Arc<Mutex<OwnedWriteHalf>>);

/// The supervisor's messages, by who takes them. Each queue ends with the channel.
pub struct Inbox {
    pub recorded: UnboundedReceiver<usize>,
    pub renewed: UnboundedReceiver<Option<Secret>>,
    pub listeners: Receiver<(TcpListener, u16)>,
    pub policy: UnboundedReceiver<ToBroker<Policy>>,
}

impl Supervisor {
    pub fn connect(stream: UnixStream) -> (Self, Inbox) {
        let (mut reader, writer) = stream.into_split();
        let (to_recorded, recorded) = mpsc::unbounded_channel();
        let (to_renewed, renewed) = mpsc::unbounded_channel();
        let (to_listeners, listeners) = mpsc::channel(LISTENER_LIMIT);
        let (to_policy, policy) = mpsc::unbounded_channel();
        tokio::spawn(async move {
            // Unbuffered, since a plain read past a frame would lose the descriptor that follows it.
            while let Ok(message) = read_frame(&mut reader).await {
                match message {
                    ToBroker::Recorded(count) => to_recorded.send(count).unwrap_or(()),
                    ToBroker::Renewed(secret) => drop(to_renewed.send(secret)),
                    ToBroker::Listen(port) => {
                        let stream = reader.as_ref();
                        let next = stream.async_io(Interest::READABLE, || handoff::accept(stream));
                        let Ok(Some((_, socket))) = next.await else { break };
                        let _ = to_listeners.try_send((OwnedFd::from(socket).into(), port));
                    }
                    message => drop(to_policy.send(message)),
                }
            }
        });
        (Self(Arc::new(Mutex::new(writer))), Inbox { recorded, renewed, listeners, policy })
    }

    pub async fn send(&self, message: FromBroker<BrokerEvent>) -> io::Result<()> {
        self.write(&frame::encode(&message)?).await
    }

    pub async fn write(&self, frames: &[u8]) -> io::Result<()> {
        self.0.lock().await.write_all(frames).await
    }
}

pub async fn read_frame<M: Message>(from: &mut (impl AsyncRead + Unpin)) -> io::Result<M> {
    let mut prefix = [0; 4];
    from.read_exact(&mut prefix).await?;
    let mut body = vec![0; frame::length::<M>(prefix)?];
    from.read_exact(&mut body).await?;
    frame::decode(&body)
}
