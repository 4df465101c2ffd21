//! Connections from the host to published ports. The supervisor binds the listeners.

use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::Poll;

use casemate_evidence::Crossing;
use casemate_protocol::egress::Reply;
use tokio::net::{TcpListener, TcpStream, UnixStream};
use tokio::sync::Mutex;

use crate::peer::Peer;
use crate::traffic::{Traffic, allow, reply};

/// Each listener, with the guest's port for it.
pub struct Ingress(Mutex<Vec<(TcpListener, u16)>>);

impl Ingress {
    pub fn new(listeners: Vec<(std::net::TcpListener, u16)>) -> io::Result<Self> {
        let adopt = |(listener, port): (std::net::TcpListener, u16)| {
            listener.set_nonblocking(true)?;
            io::Result::Ok((TcpListener::from_std(listener)?, port))
        };
        Ok(Self(Mutex::new(listeners.into_iter().map(adopt).collect::<Result<_, _>>()?)))
    }

    /// Joins `guest` to the next client, once that is in the record.
    pub async fn accept(&self, traffic: &Arc<Traffic>, mut guest: UnixStream) -> io::Result<()> {
        let connect = async {
            let (client, peer, port) = self.next().await?;
            Ok((peer, client.local_addr()?, port, client))
        };
        let (peer, address, port, client) = match traffic.unless_stopped(connect).await {
            Ok(arrival) => arrival,
            Err(error) => {
                reply(&mut guest, &Reply::Failed(error.to_string())).await;
                return Ok(());
            }
        };
        let (connection, decision) = (traffic.number(), allow("--publish"));
        traffic
            .recorder
            .record(Crossing::Accept { connection, peer, address, port, decision })
            .await?;
        Peer::new(client, traffic.clone(), connection)
            .carry(guest, &Reply::Incoming(port), None)
            .await;
        Ok(())
    }

    async fn next(&self) -> io::Result<(TcpStream, SocketAddr, u16)> {
        // A listener wakes only the last task that asked it.
        let mut listeners = self.0.lock().await;
        // So that a busy port does not starve the others.
        let turn = listeners.len().min(1);
        listeners.rotate_left(turn);
        poll_fn(|context| {
            let mut polls = listeners.iter().map(|(listener, port)| {
                listener.poll_accept(context).map_ok(|(client, peer)| (client, peer, *port))
            });
            polls.find(Poll::is_ready).unwrap_or(Poll::Pending)
        })
        .await
    }
}
