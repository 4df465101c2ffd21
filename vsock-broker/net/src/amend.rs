//! The supervisor's dealings with the policy in force: it asks which that is, and sets another.

use std::future::poll_fn;
use std::io;
use std::sync::Arc;
use std::task::Poll;

use casemate_policy::Policy;
use casemate_protocol::broker::{Amendment, Objection};
use casemate_protocol::frame;
use casemate_record::BrokerEvent;
use sha2::{Digest, Sha256};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use crate::read_frame;
use crate::shared::Shared;
use crate::tls::Trust;

/// Answers each of the supervisor's bytes with the digest of the policy that decisions are made by.
pub async fn attest(shared: Arc<Shared>, mut supervisor: UnixStream) -> io::Result<()> {
    loop {
        supervisor.read_u8().await?;
        supervisor.write_all(&digest(&shared.policy.get())?).await?;
    }
}

/// Takes each [`Amendment`].
pub async fn amend(
    shared: Arc<Shared>,
    trust: Arc<Trust>,
    mut supervisor: UnixStream,
) -> io::Result<()> {
    loop {
        let Amendment::<Policy> { policy, authorities } = read_frame(&mut supervisor).await?;
        let objection = trust.add(authorities).err().map(|error| format!("{error:.1000}"));
        supervisor.write_all(&frame::encode(&Objection(objection.clone()))?).await?;
        if objection.is_some() {
            continue;
        }
        let event = BrokerEvent::PolicyApply {
            policy: format!("sha256:{}", hex::encode(digest(&policy)?)),
        };
        if supervisor.read_u8().await? == 0 {
            continue;
        }
        shared.policy.replace(policy);
        // The event takes its place in line now, behind all that the old policy decided. A guest can
        // make that line long, so the supervisor does not wait for its turn.
        let own = shared.clone();
        let mut recording = Box::pin(async move { own.recorder.record(event).await });
        if poll_fn(|context| Poll::Ready(recording.as_mut().poll(context))).await.is_pending() {
            shared.spawn(recording);
        }
        // What has lost its authorization ends first.
        tokio::task::yield_now().await;
        supervisor.write_u8(0).await?;
    }
}

fn digest(policy: &Policy) -> io::Result<[u8; 32]> {
    Ok(Sha256::digest(serde_json::to_vec(policy)?).into())
}
