//! The guest's one way out. It decides each request by policy, has the supervisor record the
//! decision, and only then acts.
//!
//! Its standard input is a [`BrokerConfig`], as JSON.
#![forbid(unsafe_code)]

mod authorization;
mod canaries;
mod credentials;
mod dial;
mod egress;
#[cfg(any(test, feature = "fuzzing"))]
pub mod harness;
mod http;
mod ingress;
mod listener;
mod mutex;
mod peer;
mod policy_updates;
mod recorder;
mod refusal;
mod relay;
mod shared;
mod supervisor;
#[cfg(test)]
mod tests;
mod tls;

use std::io::{self, Read};
use std::os::fd::{OwnedFd, RawFd};
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Context, Result};
use casemate_jailer::inherited;
use casemate_policy::Policy;
use casemate_protocol::broker::BrokerConfig;
use casemate_protocol::handoff;
use casemate_protocol::permit::Permit;
use tokio::io::Interest;
use tokio::net::UnixStream;

use canaries::Canaries;
use credentials::CredentialStore;
use dial::{Dialer, HostResolver, Resolver};
use egress::Egress;
use http::HttpProxy;
use ingress::Ingress;
use listener::{CONNECTION_LIMIT, Listener};
use recorder::Recorder;
use shared::Shared;
use supervisor::Supervisor;
use tls::{Authority, Trust};

/// The most names that are being resolved at once. Each takes a thread.
const RESOLVER_THREADS: usize = 16;

/// The whole program.
pub fn main() -> ExitCode {
    let Err(error) = run() else { return ExitCode::SUCCESS };
    eprintln!("{error:#}");
    ExitCode::FAILURE
}

fn run() -> Result<()> {
    let mut config = Vec::new();
    io::stdin().read_to_end(&mut config)?;
    // The parser's own error could quote a secret.
    let config = serde_json::from_slice(&config).ok().context("cannot read its config")?;

    let mut builder = tokio::runtime::Builder::new_current_thread();
    let runtime = builder.enable_all().max_blocking_threads(RESOLVER_THREADS).build()?;
    let result =
        runtime.block_on(serve(config, inherited, Box::new(HostResolver), CONNECTION_LIMIT));
    runtime.shutdown_background();
    result
}

/// Returns when the VMM has gone. `take` gives each descriptor that the config names.
async fn serve(
    config: BrokerConfig<Policy>,
    mut take: impl FnMut(RawFd) -> io::Result<OwnedFd>,
    resolver: Box<dyn Resolver>,
    connection_limit: u16,
) -> Result<()> {
    let BrokerConfig { policy, guest, supervisor, permit, is_pod, .. } = config;
    let BrokerConfig { canaries, published, secrets, authorities, proxies, signer, .. } = config;
    let permit = Permit(take(permit)?);
    let listeners =
        published.into_iter().map(|(listener, port)| Ok((take(listener)?.into(), port)));
    let listeners = listeners.collect::<io::Result<_>>()?;
    let mut stream = |number| asynchronous(take(number)?.into());
    let (supervisor, inbox) = Supervisor::connect(stream(supervisor)?);
    let ingress = Ingress::new(listeners, inbox.listeners, is_pod)?;
    let shared = Arc::new(Shared::new(Recorder::new(supervisor.clone(), inbox.recorded), policy));
    let canaries = Canaries::new(&shared.policy.get(), &canaries, shared.clone());
    let dialer = Arc::new(Dialer::new(canaries, shared.clone(), resolver, &proxies)?);
    let trust = Arc::new(Trust::default());
    trust.add(authorities)?;
    let updates =
        policy_updates::serve(shared.clone(), trust.clone(), supervisor.clone(), inbox.policy);
    tokio::spawn(updates);
    let store = CredentialStore::new(secrets, permit, supervisor, inbox.renewed);
    let http_proxy = HttpProxy::new(dialer.clone(), Authority::new(signer)?, trust, store);
    let egress = Egress::new(dialer, http_proxy.into());
    let listener = Arc::new(Listener::new(shared.clone(), egress, ingress, connection_limit));

    // It is no stream, but tokio is only asked when it is readable.
    let channel = stream(guest)?;
    loop {
        let next = channel.async_io(Interest::READABLE, || handoff::accept(&channel));
        let Some((port, guest)) = next.await.context("cannot take a connection from the VMM")?
        else {
            shared.stop().await;
            return Ok(());
        };
        listener.admit(port, asynchronous(guest)?).await?;
    }
}

fn asynchronous(stream: std::os::unix::net::UnixStream) -> io::Result<UnixStream> {
    stream.set_nonblocking(true)?;
    UnixStream::from_std(stream)
}
