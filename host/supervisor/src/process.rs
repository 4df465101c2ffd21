//! Starts a process in the guest, on the record, and connects its streams.

use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};
use std::thread;

use anyhow::{Context, Result};
use casemate_control::stream;
use casemate_programs::null;
use casemate_protocol::control::{
    Attach, Command, ContainerId, Output, ProcessId, Request, Stream,
};
use casemate_record::Event;
use casemate_state::OutputWriter;

use crate::inbox::Inbox;
use crate::lock;
use crate::machine::{ClientId, Input, MAIN};
use crate::run::Run;
use crate::vm::Vm;

pub(crate) fn spawn(
    run: &Run,
    vm: &Vm,
    process: ProcessId,
    container: ContainerId,
    mut command: Command,
) -> Result<()> {
    run.prepare(&mut command);
    let args = command.args.iter().flat_map(|arg| arg.as_bytes().iter().chain(&[0]));
    let brief = |text: &str| text.chars().take(4096).collect();
    run.record(&Event::ProcessStart {
        process: process.0,
        container: container.0,
        args: run.recorder.blob(&args.copied().collect::<Vec<_>>())?,
        command: summary(&command),
        user: brief(&command.user),
        workdir: brief(&command.workdir.to_string_lossy()),
        terminal: matches!(command.output, Output::Terminal(_)),
    })?;
    vm.send(Request::Spawn { process, container, command });
    Ok(())
}

/// The start of a command line, for people.
pub(crate) fn summary(command: &Command) -> String {
    let words = Vec::from_iter(command.args.iter().map(|arg| arg.to_string_lossy()));
    words.join(" ").chars().take(200).collect()
}

/// A client gets the guest's own sockets, unless their output is kept. With no client, this gives the
/// process's stdin, which is to stay open and silent.
pub(crate) fn attach(
    run: &Run,
    vm: &Vm,
    process: ProcessId,
    command: &Command,
    client: Option<ClientId>,
) -> Result<Vec<UnixStream>> {
    // A detached sandbox's output can be read only from the log.
    let is_logged = process == MAIN && (client.is_none() || !run.spec.remove);
    let log = is_logged.then(|| OutputWriter::create(&run.directory.path)).transpose();
    let log = Arc::new(Mutex::new(log.context("cannot keep the command's output")?));
    let drained = client.is_none().then(|| Arc::new(Drained(run.inbox.clone(), process)));
    let tap =
        |stream| (stream, run.capture.as_ref().and_then(|capture| capture.tap(process, stream)));
    let mut streams = Vec::new();
    for (stream, tap) in Vec::from_iter(command.streams().into_iter().map(tap)) {
        let guest = vm.attach(&Attach::Stream(process, stream))?;
        if stream == Stream::Stdin || (tap.is_none() && !is_logged) {
            streams.push(guest);
            continue;
        }
        let (ours, theirs) = client.map(|_| UnixStream::pair()).transpose()?.unzip();
        let sink = ours.map_or_else(null, |own| Ok(own.into()))?;
        streams.extend(theirs);
        let log = log.clone();
        let note = run.home.note;
        let keep = move |bytes: &[u8]| {
            tap.iter().for_each(|tap| tap.add(bytes));
            let mut log = lock(&log);
            if let Some(Err(error)) = log.as_mut().map(|log| log.append(stream, bytes)) {
                note(&format!("`casemate logs` will lack the rest of the output: {error}"));
                *log = None;
            }
        };
        let drained = drained.clone();
        // The tap goes before the sink, so what it kept is in the record when the stream ends.
        thread::Builder::new().spawn(move || drop((stream::copy(guest, &sink, keep), drained)))?;
    }
    if let Some(client) = client {
        run.clients.send_streams(client, &std::mem::take(&mut streams));
    }
    Ok(streams)
}

/// Tells the loop when the last of a process's output streams has let go of it.
struct Drained(Inbox, ProcessId);

impl Drop for Drained {
    fn drop(&mut self) {
        let inbox = self.0.clone();
        let process = self.1;
        // This may be the loop's own thread, which must not wait for its inbox.
        let _ = thread::Builder::new().spawn(move || inbox.send(Input::Drained(process)));
    }
}
