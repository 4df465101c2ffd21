//! A sandbox's host processes: starting them on the record, and watching for their end.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, PipeReader, Read, Seek, Write};
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::process::ExitStatus;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use casemate_evidence::{Event, JailCheck};
use casemate_jailer::{Identity, Jail, Jailed, Role};
use rustix::fs::MemfdFlags;
use serde::Serialize;

use crate::recorder::Recorder;

/// How much is kept of the guest's console, and of each jail's standard error.
const TAIL_LIMIT: usize = 64 << 10;
/// How long the broker has to record its last connections, once the guest is gone.
const BROKER_GRACE: Duration = Duration::from_secs(1);
/// How long a share's server has to record what was changed.
const FILES_GRACE: Duration = casemate_shares::DIGEST_TIME.saturating_mul(2);

/// A jail that is yet to start.
pub(crate) struct Launch {
    pub(crate) jail: Jail,
    /// The user and group whose files it serves.
    pub(crate) serves_for: Option<(u32, u32)>,
    role: Role,
    stderr: PipeReader,
}

impl Launch {
    pub(crate) fn new(
        role: Role,
        program: PathBuf,
        stdin: OwnedFd,
        stdout: OwnedFd,
    ) -> Result<Self> {
        let (stderr, far_end) = io::pipe()?;
        let jail = Jail::new(role, program, [stdin, stdout, far_end.into()]);
        Ok(Self { jail, serves_for: None, role, stderr })
    }

    /// With what `brief` gives on its standard input, as JSON.
    pub(crate) fn briefed<B: Serialize>(
        role: Role,
        program: PathBuf,
        brief: impl FnOnce(&mut Jail) -> B,
    ) -> Result<Self> {
        let mut input = File::from(rustix::fs::memfd_create("briefing", MemfdFlags::CLOEXEC)?);
        let mut launch = Self::new(role, program, input.try_clone()?.into(), null()?)?;
        input.write_all(&serde_json::to_vec(&brief(&mut launch.jail))?)?;
        input.rewind()?;
        Ok(launch)
    }
}

pub(crate) fn null() -> Result<OwnedFd> {
    Ok(File::options()
        .read(true)
        .write(true)
        .open("/dev/null")
        .context("cannot open /dev/null")?
        .into())
}

/// A jail has ended.
pub(crate) struct Death {
    pub(crate) role: Role,
    pub(crate) status: io::Result<ExitStatus>,
    pub(crate) stderr: Vec<u8>,
}

/// Dropping it ends them all.
pub(crate) struct Jails {
    running: Vec<(Role, Arc<Jailed>)>,
    /// Those that end by themselves after the guest: how long each may take, and what disconnects then.
    finishing: Vec<(Duration, mpsc::Receiver<()>)>,
    identity: Identity,
}

impl Jails {
    pub(crate) fn new() -> Result<Self> {
        Ok(Self { running: Vec::new(), finishing: Vec::new(), identity: Identity::acquire()? })
    }

    pub(crate) fn identity(&self) -> &Identity {
        &self.identity
    }

    /// Builds and checks a jail, records it, and only then runs its program.
    pub(crate) fn start(
        &mut self,
        Launch { jail, serves_for, role, stderr }: Launch,
        recorder: &Recorder,
        on_death: impl FnOnce(Death) + Send + 'static,
    ) -> Result<()> {
        let server = serves_for.map(|(uid, gid)| self.identity.for_files_of(uid, gid));
        let identity = server.as_ref().unwrap_or(&self.identity);
        let ready =
            jail.build(identity).map_err(|error| anyhow!("{error:#}. Run: casemate doctor"))?;
        let checks =
            ready.checks().iter().map(|check| JailCheck { control: check.control, by: check.by });
        let (pid, uid) = (ready.pid(), identity.uid());
        recorder.record(&Event::JailStart {
            role: role.name(),
            pid,
            uid,
            checks: checks.collect(),
            landlock_abi: casemate_jailer::landlock_abi(),
        })?;
        let process =
            Arc::new(ready.start().with_context(|| format!("cannot start the {}", role.name()))?);
        self.running.push((role, process.clone()));

        let (alive, ended) = mpsc::channel();
        self.finishing.extend(grace(role).map(|grace| (grace, ended)));
        let stderr = tail(stderr)?;
        thread::Builder::new().spawn(move || {
            let status = process.wait();
            drop((process, alive));
            on_death(Death { role, status, stderr: stderr.join().unwrap_or_default() });
        })?;
        Ok(())
    }

    /// Stops them all and this process too, until it is continued. A guest must not run unwatched.
    pub(crate) fn suspend(&self) {
        self.running.iter().for_each(|(_, process)| process.pause(true));
        let _ = signal_hook::low_level::raise(signal_hook::consts::SIGSTOP);
        self.running.iter().for_each(|(_, process)| process.pause(false));
    }

    /// Returns when every process has ended.
    pub(crate) fn end(&mut self) {
        for (_, process) in self.running.iter().filter(|(role, _)| grace(*role).is_none()) {
            process.kill();
        }
        let start = Instant::now();
        for (grace, alive) in self.finishing.drain(..) {
            let _ = alive.recv_timeout(grace.saturating_sub(start.elapsed()));
        }
        for (_, process) in self.running.drain(..) {
            process.kill();
            let _ = process.wait();
        }
    }
}

fn grace(role: Role) -> Option<Duration> {
    match role {
        Role::Broker => Some(BROKER_GRACE),
        Role::Files => Some(FILES_GRACE),
        Role::Vmm | Role::Qemu => None,
    }
}

impl Drop for Jails {
    fn drop(&mut self) {
        self.end();
    }
}

/// Reads a stream to its end, and keeps only the last of it.
pub(crate) fn tail(mut from: impl Read + Send + 'static) -> io::Result<JoinHandle<Vec<u8>>> {
    thread::Builder::new().spawn(move || {
        let (mut kept, mut buffer) = (VecDeque::new(), [0; 4096]);
        while let Ok(length @ 1..) = from.read(&mut buffer) {
            kept.drain(..(kept.len() + length).saturating_sub(TAIL_LIMIT));
            kept.extend(&buffer[..length]);
        }
        kept.into()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_leaves_only_its_end() {
        let flood = io::repeat(b'x').take(10 << 20).chain(&b"the end"[..]);
        let kept = tail(flood).unwrap().join().unwrap();
        assert!(kept.len() == TAIL_LIMIT && kept.ends_with(b"the end"));
    }
}
