//! The supervisor's requests about the policy in force: it asks which that is, and sets another.

use std::future::poll_fn;
use std::io;
use std::sync::Arc;
use std::task::Poll;

use casemate_policy::Policy;
use casemate_protocol::broker::{FromBroker, ToBroker};
use casemate_record::BrokerEvent;
use sha2::{Digest, Sha256};
use tokio::sync::mpsc::UnboundedReceiver;

use crate::shared::Shared;
use crate::supervisor::Supervisor;
use crate::tls::Trust;

pub async fn serve(
    shared: Arc<Shared>,
    trust: Arc<Trust>,
    supervisor: Supervisor,
    mut requests: UnboundedReceiver<ToBroker<Policy>>,
) -> io::Result<()> {
    let mut offered = None;
    while let Some(request) = requests.recv().await {
        let answer = match request {
            ToBroker::GetPolicyDigest => FromBroker::PolicyDigest(digest(&shared.policy.get())?),
            ToBroker::OfferPolicy(update) => {
                let checked = trust.add(update.authorities);
                offered = checked.is_ok().then_some(update.policy);
                FromBroker::PolicyChecked(checked.err().map(|error| format!("{error:.1000}")))
            }
            ToBroker::CommitPolicy if let Some(policy) = offered.take() => {
                apply(&shared, policy).await?;
                FromBroker::PolicyApplied
            }
            _ => return Err(io::ErrorKind::InvalidData.into()),
        };
        supervisor.send(answer).await?;
    }
    Ok(())
}

async fn apply(shared: &Arc<Shared>, policy: Policy) -> io::Result<()> {
    let event =
        BrokerEvent::PolicyApply { policy: format!("sha256:{}", hex::encode(digest(&policy)?)) };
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
    Ok(())
}

fn digest(policy: &Policy) -> io::Result<[u8; 32]> {
    Ok(Sha256::digest(serde_json::to_vec(policy)?).into())
}
