//! Runs a bundle's hooks on the host.

use std::io::{Read, Seek, Write};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use casemate_runtime::printable;
use oci_spec::runtime::Hook;
use rustix::fs::MemfdFlags;

use crate::State;
use crate::state::Handle;

pub fn run(hook: &Hook, state: &State) -> Result<()> {
    attempt(hook, state).with_context(|| format!("the hook {} failed", hook.path().display()))
}

fn attempt(hook: &Hook, state: &State) -> Result<()> {
    // Files, so that a hook which reads nothing or leaves a child behind holds nothing up.
    let file = || rustix::fs::memfd_create("hook", MemfdFlags::CLOEXEC).map(std::fs::File::from);
    let (mut input, mut output) = (file()?, file()?);
    input.write_all(state.to_json().to_string().as_bytes())?;
    input.rewind()?;
    let mut command = Command::new(hook.path());
    if let Some([name, args @ ..]) = hook.args().as_deref() {
        command.arg0(name).args(args);
    }
    command.env_clear().envs(hook.env().iter().flatten().filter_map(|own| own.split_once('=')));
    command.current_dir(if state.bundle.is_dir() { state.bundle.as_path() } else { "/".as_ref() });
    let mut child =
        command.stdin(input).stdout(output.try_clone()?).stderr(output.try_clone()?).spawn()?;
    let limit =
        hook.timeout().and_then(|seconds| seconds.try_into().ok()).filter(|seconds| *seconds > 0);
    let is_in_time = Handle::of(child.id())?.wait(limit.map(Duration::from_secs));
    if !is_in_time {
        child.kill()?;
    }
    let (status, mut said) = (child.wait()?, Vec::new());
    ensure!(is_in_time, "it took more than {} s", limit.unwrap_or_default());
    output.rewind()?;
    output.take(2000).read_to_end(&mut said)?;
    ensure!(
        status.success(),
        "it ended with {status}: {}",
        printable(String::from_utf8_lossy(&said).trim())
    );
    Ok(())
}
