//! The guest's one way out. It decides each request by policy, has the supervisor record the
//! decision, and only then acts.
//!
//! It reads the policy as JSON from standard input. Its arguments are two inherited descriptors:
//! the channel on which the guest's connections arrive, and the stream to the recorder.
#![forbid(unsafe_code)]

mod egress;
mod recorder;

use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Context, Result};
use casemate_jailer::inherited;
use casemate_protocol::handoff;
use tokio::io::Interest;
use tokio::net::UnixStream;

use egress::{Egress, HostResolver};
use recorder::Recorder;

/// The most names that are being resolved at once. Each takes a thread.
const RESOLVER_THREADS: usize = 16;

fn main() -> ExitCode {
    let Err(error) = run() else { return ExitCode::SUCCESS };
    eprintln!("{error:#}");
    ExitCode::FAILURE
}

fn run() -> Result<()> {
    let descriptor = |position| -> Result<OwnedFd> {
        let number =
            std::env::args().nth(position).context("usage: casemate-broker GUEST RECORDER")?;
        Ok(inherited(number.parse()?)?)
    };
    let (guest, recorder) = (descriptor(1)?, descriptor(2)?);
    let mut policy = Vec::new();
    io::stdin().read_to_end(&mut policy)?;
    let policy = serde_json::from_slice(&policy).context("cannot read the policy")?;

    let mut builder = tokio::runtime::Builder::new_current_thread();
    let runtime = builder.enable_all().max_blocking_threads(RESOLVER_THREADS).build()?;
    let result = runtime.block_on(async {
        let recorder = Recorder::new(asynchronous(recorder.into())?);
        accept(guest, Arc::new(Egress::new(policy, recorder, HostResolver))).await
    });
    runtime.shutdown_background();
    result
}

/// Returns when the VMM has gone.
async fn accept(channel: OwnedFd, egress: Arc<Egress<HostResolver>>) -> Result<()> {
    // It is no stream, but tokio is only asked when it is readable.
    let channel = asynchronous(channel.into())?;
    loop {
        let next = channel.async_io(Interest::READABLE, || handoff::accept(&channel));
        let Some((_, guest)) = next.await.context("cannot take a connection from the VMM")? else {
            egress.stop().await;
            return Ok(());
        };
        egress.admit(asynchronous(guest)?).await?;
    }
}

fn asynchronous(stream: std::os::unix::net::UnixStream) -> io::Result<UnixStream> {
    stream.set_nonblocking(true)?;
    UnixStream::from_std(stream)
}
