//! The guest's one way out. It decides each request by policy, has the supervisor record the
//! decision, and only then acts.
//!
//! It reads the policy as JSON from standard input. Its arguments are inherited descriptors: the
//! channel on which the guest's connections arrive, the stream to the recorder, and then each
//! published port's listener with the guest's port for it.
#![forbid(unsafe_code)]

mod egress;
mod gate;
mod ingress;
mod recorder;
mod relay;
#[cfg(test)]
mod tests;
mod traffic;

use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use casemate_jailer::inherited;
use casemate_protocol::handoff;
use tokio::io::Interest;
use tokio::net::UnixStream;

use egress::{Egress, HostResolver};
use gate::{CONNECTION_LIMIT, Gate};
use ingress::Ingress;
use recorder::Recorder;
use traffic::Traffic;

/// The most names that are being resolved at once. Each takes a thread.
const RESOLVER_THREADS: usize = 16;

fn main() -> ExitCode {
    let Err(error) = run() else { return ExitCode::SUCCESS };
    eprintln!("{error:#}");
    ExitCode::FAILURE
}

fn run() -> Result<()> {
    let args: Vec<_> = std::env::args().collect();
    let [_, guest, recorder, published @ ..] = &args[..] else {
        bail!("usage: casemate-broker GUEST RECORDER [LISTENER PORT]...");
    };
    let (guest, recorder) = (inherited(guest.parse()?)?, inherited(recorder.parse()?)?);
    let mut listeners = Vec::new();
    for [listener, port] in published.as_chunks().0 {
        listeners.push((inherited(listener.parse()?)?.into(), port.parse()?));
    }
    let mut policy = Vec::new();
    io::stdin().read_to_end(&mut policy)?;
    let policy = serde_json::from_slice(&policy).context("cannot read the policy")?;

    let mut builder = tokio::runtime::Builder::new_current_thread();
    let runtime = builder.enable_all().max_blocking_threads(RESOLVER_THREADS).build()?;
    let result = runtime.block_on(async {
        let traffic = Arc::new(Traffic::new(Recorder::new(asynchronous(recorder.into())?)));
        let egress = Egress::new(policy, traffic.clone(), HostResolver);
        let gate = Gate::new(traffic, egress, Ingress::new(listeners)?, CONNECTION_LIMIT);
        accept(guest, Arc::new(gate)).await
    });
    runtime.shutdown_background();
    result
}

/// Returns when the VMM has gone.
async fn accept(channel: OwnedFd, gate: Arc<Gate<HostResolver>>) -> Result<()> {
    // It is no stream, but tokio is only asked when it is readable.
    let channel = asynchronous(channel.into())?;
    loop {
        let next = channel.async_io(Interest::READABLE, || handoff::accept(&channel));
        let Some((_, guest)) = next.await.context("cannot take a connection from the VMM")? else {
            gate.stop().await;
            return Ok(());
        };
        gate.admit(asynchronous(guest)?).await?;
    }
}

fn asynchronous(stream: std::os::unix::net::UnixStream) -> io::Result<UnixStream> {
    stream.set_nonblocking(true)?;
    UnixStream::from_std(stream)
}
