//! Starts the supervisor of `casemate run`, in this process or in one that outlives it.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::process::Command;
use std::{env, thread};

use anyhow::{Context, Result, anyhow};
use casemate_control::{Client, ExitStatus};
use casemate_state::Home;
use casemate_supervisor::{Root, Spec, supervise};
use rustix::process::Signal;

use crate::note;
use crate::process::conclude;

/// Unless the command is detached, a second thread is the client that starts the command, attaches to it and waits.
pub fn in_this_process(home: &Home, spec: Spec) -> Result<u8> {
    let process = spec.main.clone().unwrap_or_default().process;
    let is_builtin = spec.root == Root::Builtin;
    let mut client = None;
    let status = supervise(home, spec, |directory| {
        if !process.detach {
            let mut connection = Client::connect(directory)?.context("the sandbox has ended")?;
            connection.note = note;
            client = Some(thread::Builder::new().spawn(move || connection.run(&process))?);
        }
        Ok(())
    });
    let attached =
        client.map(|client| client.join().map_err(|_| anyhow!("a thread panicked"))).transpose()?;
    let status = status?;
    // The sandbox may have ended before it heard from the client.
    if let Some(Err(
        error @ (casemate_control::Error::Io { .. } | casemate_control::Error::Other(_)),
    )) = attached
    {
        return Err(error.into());
    }
    let code = conclude(&status);
    if is_builtin && matches!(status, ExitStatus::NotStarted { status: 127, .. }) {
        note("that was in the built-in image. To use your own: casemate run --image REF -- CMD");
    }
    Ok(code)
}

/// The child prints the run's id and closes its stdout once the command has started. Until then it
/// shares our terminal, for its messages and for Ctrl-C.
pub fn in_background(spec: &Spec) -> Result<u8> {
    // Not closed on exec, and out of other users' sight, unlike an argument.
    let mut file = File::from(rustix::fs::memfd_create("spec", rustix::fs::MemfdFlags::empty())?);
    file.write_all(&serde_json::to_vec(spec).context("cannot hand the sandbox to a supervisor")?)?;
    file.rewind()?;
    let mut child = Command::new(env::current_exe()?);
    child.args(["supervise", &file.as_raw_fd().to_string()]).stdout(std::process::Stdio::piped());
    child.args(tracing::enabled!(tracing::Level::DEBUG).then_some("--debug"));
    let mut child = child.spawn().context("cannot start a supervisor")?;
    let id = io::read_to_string(child.stdout.take().context("no pipe")?)?;
    if !id.is_empty() {
        return Ok(io::stdout().write_all(id.as_bytes()).map(|()| 0)?);
    }
    let status = child.wait()?;
    Ok(u8::try_from(
        status.code().with_context(|| format!("the supervisor was ended by {status}"))?,
    )?)
}

/// That child, whose specification is in the descriptor `spec`.
pub fn child(home: &Home, spec: RawFd) -> Result<u8> {
    // Until it detaches, it ends with the process that waits for it.
    rustix::process::set_parent_process_death_signal(Some(Signal::TERM))?;
    let mut json = Vec::new();
    File::from(casemate_jailer::inherited(spec)?).read_to_end(&mut json)?;
    let mut spec: Spec = serde_json::from_slice(&json)?;
    // A policy's JSON has its directory as UTF-8, which loses any other bytes.
    let mut directories = spec.policy_files.iter().filter_map(|file| file.path().parent());
    if let Some(exact) = directories.find(|own| *own.to_string_lossy() == *spec.policy.directory) {
        spec.policy.directory = exact.into();
    }
    in_this_process(home, spec)
}
