//! Runs a bundle's hooks on the host.

use std::io::{Read, Seek, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use casemate_control::Bind;
use casemate_images::{SEARCH_PATHS, passes_through};
use casemate_state::printable;
use oci_spec::runtime::Hook;
use rustix::fs::MemfdFlags;

use crate::log;
use crate::state::{Handle, State};

pub fn run(hook: &Hook, state: &State) -> Result<()> {
    attempt(hook, state).with_context(|| format!("the hook {} failed", hook.path().display()))
}

/// Runs each, and only warns of those that fail.
pub fn run_lenient(all: &[Hook], state: &State) {
    all.iter().filter_map(|hook| run(hook, state).err()).for_each(|error| log::warn(&error));
}

/// What decides what a hook runs: its program, its script, and its search paths. An interpreter looks
/// beside its script too, so that directory is among them if it lies in a writable bind.
pub fn inputs(hook: &Hook, bundle: &Path, binds: &[Bind]) -> Vec<PathBuf> {
    let writable = binds.iter().filter(|bind| bind.is_writable);
    let roots = Vec::from_iter(writable.flat_map(|bind| bind.host.canonicalize()));
    let mut operands = hook.args().iter().flatten().skip(1).filter(|arg| !arg.starts_with('-'));
    let script = operands.next().map(|arg| bundle.join(arg)).filter(|path| path.is_file());
    let files = Vec::from_iter(script.into_iter().chain([hook.path().clone()]));
    let beside = files.iter().filter_map(|file| Some(file.canonicalize().ok()?.parent()?.into()));
    let variables = hook.env().iter().flatten().filter_map(|own| own.split_once('='));
    let searched = variables.filter(|(name, _)| SEARCH_PATHS.contains(name));
    let searched = searched.flat_map(|(_, value)| value.split(':')).map(|own| bundle.join(own));
    let directories = beside.chain(searched).filter(|path| passes_through(path, &roots));
    directories.chain(files.clone()).collect()
}

fn attempt(hook: &Hook, state: &State) -> Result<()> {
    // Files, so that a hook which reads nothing or leaves a child behind holds nothing up.
    let file = || rustix::fs::memfd_create("hook", MemfdFlags::CLOEXEC).map(std::fs::File::from);
    let mut input = file()?;
    let mut output = file()?;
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
    let status = child.wait()?;
    let mut said = Vec::new();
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
