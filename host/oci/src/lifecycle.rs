//! What is done to a container that exists.

use std::io::ErrorKind;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use casemate_control::{Client, Error, Request, Response};
use casemate_protocol::bundle::{ContainerOp, Usage};
use rustix::process::Signal;

use crate::hooks;
use crate::state::{LockedState, Missing, Runtime, State, Status};

/// Orchestrators know these words.
const NOT_RUNNING: &str = "container not running";
/// How long a container has to end in good order, before its proxy process is killed.
const KILL_LIMIT: Duration = Duration::from_secs(30);
/// How long the last processes have to leave its cgroups.
const LINGER: Duration = Duration::from_secs(5);

impl Runtime {
    /// Returns when its process runs.
    pub fn start(&self, id: &str) -> Result<()> {
        let mut own = self.lock(id)?;
        ensure!(
            own.state.status == Status::Created,
            "cannot start a container that is not in the created state"
        );
        if !own.state.is_pause {
            let start = Request::Start { attach: false };
            own.state.connect()?.perform(start).context("its process cannot start")?;
        }
        own.state.status = Status::Running;
        own.save()?;
        // A hook may call on us.
        let LockedState { state, .. } = { own };
        hooks::run_lenient(&state.poststart, &state);
        Ok(())
    }

    /// Signals its process, or with `all` each of its processes.
    pub fn kill(&self, id: &str, signal: i32, all: bool) -> Result<()> {
        let state = self.state(id)?;
        if matches!(state.status, Status::Stopped | Status::Creating) {
            ensure!(all && state.status == Status::Stopped, NOT_RUNNING);
        } else if state.is_pause {
            Signal::from_named_raw(signal).inspect(|signal| state.proxy.signal(*signal));
        } else {
            state.connect()?.call(Request::Kill { signal, all }).context(NOT_RUNNING)?;
        }
        Ok(())
    }

    /// Its record stays.
    pub fn delete(&self, id: &str, force: bool) -> Result<()> {
        if force {
            // A `create` or `start` that waits for the guest lets go of the container when this ends.
            let _ = self.state(id).map(|state| state.end());
        }
        let own = match self.lock(id) {
            Err(error) if force && error.is::<Missing>() => return Ok(()),
            own => own?,
        };
        let is_idle = !matches!(own.state.status, Status::Running | Status::Paused);
        ensure!(
            force || is_idle,
            "cannot delete a container that is running: stop it, or pass --force"
        );
        self.destroy(own)
    }

    /// Has the guest stop its processes, or let them go on.
    pub fn freeze(&self, id: &str, frozen: bool) -> Result<()> {
        let mut own = self.lock(id)?;
        match frozen {
            true => ensure!(own.state.status == Status::Running, NOT_RUNNING),
            false => ensure!(own.state.status == Status::Paused, "container not paused"),
        }
        self.cgroup(id, ContainerOp::Freeze(frozen))?;
        own.state.status = if frozen { Status::Paused } else { Status::Running };
        own.save()
    }

    /// Gives what the guest says that it takes.
    pub fn cgroup(&self, id: &str, op: ContainerOp) -> Result<Usage> {
        let state = self.state(id)?;
        ensure!(state.status != Status::Stopped, NOT_RUNNING);
        if state.is_pause {
            return Ok(Usage::default());
        }
        let Response::Usage(usage) = state.connect()?.call(Request::Cgroup { op })? else {
            return Err(Error::Unexpected.into());
        };
        Ok(usage)
    }

    pub fn destroy(&self, mut own: LockedState) -> Result<()> {
        own.state.end()?;
        if let (Some(_), Some(client)) = (&own.state.vm, own.state.client()?) {
            client.stop(Duration::ZERO)?;
        }
        let start = Instant::now();
        for group in &own.state.cgroups {
            // A supervisor that was killed has left its own beneath.
            let beneath =
                fs::read_dir(group).into_iter().flatten().flatten().map(|entry| entry.path());
            for directory in beneath.filter(|path| path.is_dir()).chain([group.clone()]) {
                let is_busy = || {
                    fs::remove_dir(&directory)
                        .is_err_and(|error| error.kind() == ErrorKind::ResourceBusy)
                };
                while is_busy() && start.elapsed() < LINGER {
                    thread::sleep(Duration::from_millis(10));
                }
            }
        }
        let state = State { status: Status::Stopped, ..std::mem::take(&mut own.state) };
        own.remove()?;
        hooks::run_lenient(&state.poststop, &state);
        Ok(())
    }
}

impl State {
    fn connect(&self) -> Result<Client> {
        let mut client = self.client()?.context(NOT_RUNNING)?;
        client.container = Some(self.id.clone());
        Ok(client)
    }

    /// Returns when its proxy process has ended.
    fn end(&self) -> Result<()> {
        let is_in_guest =
            !self.is_pause && !matches!(self.status, Status::Creating | Status::Stopped);
        if is_in_guest && let Ok(client) = self.connect() {
            let kill = Request::Kill { signal: Signal::KILL.as_raw(), all: false };
            thread::Builder::new().spawn(move || client.perform(kill).is_ok())?;
            self.proxy.wait(Some(KILL_LIMIT));
        }
        self.proxy.signal(Signal::KILL);
        ensure!(
            self.proxy.wait(Some(KILL_LIMIT)),
            "its proxy process has been killed, and has not ended"
        );
        Ok(())
    }
}
