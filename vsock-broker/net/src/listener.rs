//! Takes the guest's connections, reads each one's request, and keeps their number within a limit.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use casemate_protocol::EGRESS_PORT;
use casemate_protocol::egress::{Reply, Request};
use casemate_record::BrokerEvent;
use tokio::net::UnixStream;
use tokio::sync::Semaphore;

use crate::egress::Egress;
use crate::ingress::Ingress;
use crate::refusal::Refusal;
use crate::shared::{Shared, reply};
use crate::supervisor::read_frame;

/// The most requests and connections at once.
pub const CONNECTION_LIMIT: u16 = 1024;
/// How long the guest has to send its request.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Listener {
    shared: Arc<Shared>,
    egress: Egress,
    ingress: Ingress,
    limit: u16,
    semaphore: Arc<Semaphore>,
}

impl Listener {
    pub fn new(shared: Arc<Shared>, egress: Egress, ingress: Ingress, limit: u16) -> Self {
        Self { shared, egress, ingress, limit, semaphore: Arc::new(Semaphore::new(limit.into())) }
    }

    /// Serves a connection from the guest in a task of its own, or refuses it if there are too
    /// many. Refusing in line slows a flood down to the speed of the record.
    pub async fn admit(self: &Arc<Self>, port: u32, mut guest: UnixStream) -> io::Result<()> {
        if port != EGRESS_PORT {
            let reason = format!("the guest dialled vsock port {port}, where nothing listens");
            return self.refuse(&mut guest, Refusal::new("port", reason)).await;
        }
        let Ok(permit) = self.semaphore.clone().try_acquire_owned() else {
            let reason = format!("a sandbox may have {} connections at once", self.limit);
            return self.refuse(&mut guest, Refusal::new("limit", reason)).await;
        };
        let listener = self.clone();
        self.shared.spawn(async move {
            // The only failure is the record's, and the supervisor ends the sandbox for that.
            let _ = listener.serve(guest).await;
            drop(permit);
        });
        Ok(())
    }

    async fn serve(&self, mut guest: UnixStream) -> io::Result<()> {
        let request = tokio::select! {
            biased;
            request = tokio::time::timeout(REQUEST_TIMEOUT, read_frame(&mut guest)) => request,
            // A frozen guest would keep it open.
            () = self.shared.stopped() => return Ok(()),
        };
        match request.unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into())) {
            Ok(Request::Query { name, record_type }) => {
                self.egress.query(guest, &name, record_type).await
            }
            Ok(Request::Connect { host, port }) => self.egress.connect(guest, &host, port).await,
            Ok(Request::Accept) => self.ingress.accept(&self.shared, guest).await,
            Ok(Request::GetCaCert) => {
                reply(&mut guest, &Reply::CaCert(self.egress.http_proxy.authority.pem.clone()))
                    .await;
                Ok(())
            }
            Ok(Request::Flush) => {
                self.shared.flush().await;
                reply(&mut guest, &Reply::Allowed).await;
                Ok(())
            }
            Err(error) => {
                let reason = format!("the guest sent no valid request: {}", error.kind());
                self.refuse(&mut guest, Refusal::new("malformed", reason)).await
            }
        }
    }

    async fn refuse(&self, guest: &mut UnixStream, refusal: Refusal) -> io::Result<()> {
        self.shared.recorder.record(BrokerEvent::Refuse { decision: refusal.decision() }).await?;
        reply(guest, &Reply::Denied(refusal.reason)).await;
        Ok(())
    }
}
