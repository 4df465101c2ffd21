//! A TCP connection on the host. It counts its bytes, keeps to the run's budget and to its authorization,
//! and records its end.

use std::io::{self, ErrorKind};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use casemate_protocol::egress::Reply;
use casemate_record::BrokerEvent;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpStream, UnixStream};

use crate::authorization::Authorization;
use crate::refusal::Refusal;
use crate::relay::{self, StartCheck};
use crate::shared::{Shared, reply};

pub struct Peer {
    tcp: TcpStream,
    shared: Arc<Shared>,
    connection: u64,
    /// A client of a published port needs none: no policy lets that in.
    authorization: Option<Arc<Authorization>>,
    bytes_out: u64,
    bytes_in: u64,
    /// The first thing that went wrong.
    error: Option<String>,
}

impl Peer {
    pub fn new(
        tcp: TcpStream,
        shared: Arc<Shared>,
        connection: u64,
        authorization: Option<Arc<Authorization>>,
    ) -> Self {
        // It fails only if the connection has gone, which its first use will show.
        let _ = tcp.set_nodelay(true);
        Self { tcp, shared, connection, authorization, bytes_out: 0, bytes_in: 0, error: None }
    }

    /// Answers the guest, and relays its bytes unread until the connection is over.
    pub async fn relay(
        mut self,
        mut guest: UnixStream,
        answer: &Reply,
        check_start: Option<StartCheck<'_>>,
    ) {
        let shared = self.shared.clone();
        let authorization = self.authorization.clone();
        let in_flight = shared.in_flight();
        reply(&mut guest, answer).await;
        let stop = shared.unless_stopped::<()>(async {
            match authorization {
                Some(authorization) => Err(authorization.revoked().await),
                None => std::future::pending().await,
            }
        });
        let end = relay::join(guest, &mut self, check_start, in_flight, stop).await;
        if !end.is_whole {
            let _ = self.tcp.set_zero_linger();
        }
        end.error.inspect(|error| self.set_error(error));
    }

    fn poll_revoked(&self, context: &Context) -> io::Result<()> {
        self.authorization.as_ref().map_or(Ok(()), |own| own.poll_revoked(context))
    }

    pub fn set_error(&mut self, error: &io::Error) {
        self.error.get_or_insert_with(|| error.to_string());
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        let Self { connection, bytes_out, bytes_in, .. } = *self;
        let revoked = self.authorization.as_ref().and_then(|own| own.reason());
        if revoked.is_some() {
            // What the kernel has yet to send is dropped too.
            let _ = self.tcp.set_zero_linger();
        }
        let error = revoked.or(self.error.take());
        self.shared.spawn_record(BrokerEvent::NetClose { connection, bytes_out, bytes_in, error });
    }
}

impl AsyncRead for Peer {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        self.poll_revoked(context)?;
        let before = buffer.filled().len();
        let result = ready!(Pin::new(&mut self.tcp).poll_read(context, buffer));
        self.bytes_in += (buffer.filled().len() - before) as u64;
        Poll::Ready(result.inspect_err(|error| self.set_error(error)))
    }
}

impl AsyncWrite for Peer {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_revoked(context)?;
        let result = if bytes.len() as u64 > self.shared.budget() {
            let refusal = Refusal::over_budget();
            if self.error.is_none() {
                self.shared.spawn_refusal(&refusal);
            }
            Err(io::Error::new(ErrorKind::QuotaExceeded, refusal.reason))
        } else {
            ready!(Pin::new(&mut self.tcp).poll_write(context, bytes))
        };
        let written = *result.as_ref().unwrap_or(&0) as u64;
        self.bytes_out += written;
        self.shared.spend(written);
        Poll::Ready(result.inspect_err(|error| self.set_error(error)))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.tcp).poll_shutdown(context)
    }
}
