//! Connections from the host to published ports. The supervisor binds the listeners.

use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::Poll;

use casemate_protocol::egress::Reply;
use casemate_record::BrokerEvent;
use tokio::net::{TcpListener, TcpStream, UnixStream};
use tokio::sync::{Mutex, mpsc};

use crate::peer::Peer;
use crate::shared::{Shared, allow, reply};

pub struct Ingress {
    /// Each with the guest's port for it, and the queue on which a pod's arrive.
    listeners: Mutex<(Vec<(TcpListener, u16)>, Arrivals)>,
    is_pod: bool,
}

type Arrivals = mpsc::Receiver<(std::net::TcpListener, u16)>;

impl Ingress {
    pub fn new(
        listeners: Vec<(std::net::TcpListener, u16)>,
        arrivals: Arrivals,
        is_pod: bool,
    ) -> io::Result<Self> {
        let listeners = listeners.into_iter().map(adopt).collect::<Result<_, _>>()?;
        Ok(Self { listeners: Mutex::new((listeners, arrivals)), is_pod })
    }

    /// Joins `guest` to the next client, once that is in the record.
    pub async fn accept(&self, shared: &Arc<Shared>, mut guest: UnixStream) -> io::Result<()> {
        let connect = async {
            let (client, peer, port) = self.next().await?;
            Ok((peer, client.local_addr()?, port, client))
        };
        let (peer, address, port, client) = match shared.unless_stopped(connect).await {
            Ok(arrival) => arrival,
            Err(error) => {
                reply(&mut guest, &Reply::Failed(error.to_string())).await;
                return Ok(());
            }
        };
        let connection = shared.next_connection_id();
        let decision = allow(if self.is_pod { "ports" } else { "--publish" });
        let event = BrokerEvent::NetAccept { connection, peer, address, port, decision };
        shared.recorder.record(event).await?;
        let client = Peer::new(client, shared.clone(), connection, None);
        client.relay(guest, &Reply::Incoming(port), None).await;
        Ok(())
    }

    async fn next(&self) -> io::Result<(TcpStream, SocketAddr, u16)> {
        // A listener wakes only the last task that asked it.
        let (listeners, arrivals) = &mut *self.listeners.lock().await;
        // So that a busy port does not starve the others.
        let turn = listeners.len().min(1);
        listeners.rotate_left(turn);
        loop {
            let client = poll_fn(|context| {
                let mut polls = (0..).zip(listeners.iter()).map(|(index, (listener, _))| {
                    listener.poll_accept(context).map(|accepted| (index, accepted))
                });
                polls.find(Poll::is_ready).unwrap_or(Poll::Pending)
            });
            tokio::select! {
                (index, accepted) = client => match accepted {
                    Err(error) if error.kind() == io::ErrorKind::InvalidInput => drop(listeners.remove(index)),
                    accepted => return accepted.map(|(client, peer)| (client, peer, listeners[index].1)),
                },
                Some(arrival) = arrivals.recv() => listeners.push(adopt(arrival)?),
            }
        }
    }
}

fn adopt((listener, port): (std::net::TcpListener, u16)) -> io::Result<(TcpListener, u16)> {
    listener.set_nonblocking(true)?;
    Ok((TcpListener::from_std(listener)?, port))
}
