//! A sandbox's host processes: starting them on the record, and watching for their end.

use std::collections::VecDeque;
use std::io::{self, PipeReader, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::process::ExitStatus;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use casemate_images::Cache;
use casemate_jailer::{Identity, Jailed, Role, Stat, in_network_namespace};
use casemate_programs::{FileOwners, Launch};
use casemate_protocol::permit::Revoker;
use casemate_record::{Event, JailCheck, JailRole};
use rustix::event::{PollFd, PollFlags, Timespec};

use crate::failure::diagnose;
use crate::inbox::Inbox;
use crate::recorder::Recorder;

/// How much is kept of the guest's console, and of each jail's standard error.
const TAIL_LIMIT: usize = 64 << 10;
/// How long the broker has to record its last connections, once the guest is gone.
const BROKER_GRACE: Duration = Duration::from_secs(5);
/// How long a share's server has to record what was changed.
const FILES_GRACE: Duration = casemate_shares::DIGEST_TIME.saturating_mul(2);
/// How long a jail has to stop, before that is left for a later check to see.
const STOP_LIMIT: Duration = Duration::from_secs(5);
/// How long it has in all.
const FREEZE_LIMIT: Duration = Duration::from_secs(60);

/// Dropping it ends them all.
pub(crate) struct Jails {
    running: Vec<Running>,
    /// The broker's and the file servers' ends of their ways to the guest.
    guest_sockets: Vec<OwnedFd>,
    /// While the guest is to be frozen: since when, and whether it has been seen to be.
    frozen: Option<(Instant, bool)>,
    /// Whether it is frozen for good.
    pub(crate) is_isolated: bool,
    /// The right to use credentials and to change shares.
    pub(crate) revoker: Revoker,
    pub(crate) identity: Identity,
    pub(crate) recorder: Recorder,
    /// Where their programs are.
    pub(crate) cache: Cache,
    inbox: Inbox,
    /// The jail in which the guest runs.
    engine: Role,
    /// The cgroup in which they are born, where that can be chosen.
    pub(crate) cgroup_fd: Option<OwnedFd>,
}

struct Running {
    role: Role,
    process: Arc<Jailed>,
    /// Disconnects when it has ended.
    alive: mpsc::Receiver<()>,
    /// Whether its end is our doing, and so no reason to end the rest.
    is_dismissed: Arc<AtomicBool>,
}

impl Jails {
    pub(crate) fn new(
        identity: Identity,
        recorder: Recorder,
        cache: Cache,
        inbox: Inbox,
        engine: Role,
    ) -> Result<Self> {
        Ok(Self {
            running: Vec::new(),
            guest_sockets: Vec::new(),
            frozen: None,
            is_isolated: false,
            revoker: Revoker::new()?,
            identity,
            recorder,
            cache,
            inbox,
            engine,
            cgroup_fd: None,
        })
    }

    /// Builds and checks a jail, records it, and only then runs its program.
    pub(crate) fn spawn(&self, launch: Launch) -> Result<(Jailed, PipeReader)> {
        let Launch { mut jail, serves_for, network, role, stderr } = launch;
        if let Some(cgroup_fd) = &self.cgroup_fd {
            jail.clone_into_cgroup(cgroup_fd.try_clone()?);
        }
        let server = serves_for.map(|served| match served {
            FileOwners::Owner(uid, gid) => Ok(self.identity.for_file_owner(uid, gid)),
            FileOwners::All(owners) => self.identity.with_id_mappings(owners),
        });
        let server = server.transpose()?;
        let identity = server.as_ref().unwrap_or(&self.identity);
        let ready = in_network_namespace(network.as_ref(), || anyhow::Ok(jail.build(identity)?))
            .map_err(|error| anyhow!("{error:#}. Run: casemate doctor"))?;
        let checks = ready
            .checks()
            .iter()
            .map(|check| JailCheck { control: check.control.into(), by: check.by.into() });
        let pid = ready.pid();
        let uid = identity.uid();
        self.recorder.record(&Event::JailStart {
            role: match role {
                Role::Vmm => JailRole::Vmm,
                Role::Qemu => JailRole::Qemu,
                Role::Broker => JailRole::Broker,
                Role::Files => JailRole::Files,
                Role::Parser => JailRole::Parser,
            },
            pid,
            started: Some(Stat::of(pid)?.context("a jail has vanished")?.started),
            uid,
            checks: checks.collect(),
            landlock_abi: Some(casemate_jailer::landlock_abi()),
        })?;
        Ok((ready.start().with_context(|| format!("cannot start the {}", role.name()))?, stderr))
    }

    /// The same, and watches it. Its failure is the sandbox's.
    pub(crate) fn start(&mut self, launch: Launch) -> Result<()> {
        let role = launch.role;
        let (process, stderr) = self.spawn(launch)?;
        let process = Arc::new(process);
        let (lives, alive) = mpsc::channel();
        let is_dismissed = Arc::<AtomicBool>::default();
        self.running.push(Running {
            role,
            process: process.clone(),
            alive,
            is_dismissed: is_dismissed.clone(),
        });

        let stderr = tail(stderr)?;
        let inbox = self.inbox.clone();
        let engine = self.engine;
        thread::Builder::new().spawn(move || {
            let status = process.wait();
            drop((process, lives));
            let stderr = stderr.join().unwrap_or_default();
            tracing::debug!(?status, stderr = ?String::from_utf8_lossy(&stderr), "the {} has ended", role.name());
            if !is_dismissed.load(Ordering::SeqCst) {
                diagnose(role, engine, &status, &stderr).map(|input| inbox.send(input));
            }
        })?;
        Ok(())
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = (Role, &Jailed)> {
        self.running.iter().map(|jail| (jail.role, &*jail.process))
    }

    pub(crate) fn is_alive(&self, role: Role) -> bool {
        self.all().any(|(own, jail)| own == role && !jail.is_ending())
    }

    /// Keeps a hold on a jail's socket to the guest, by which [`Self::isolate`] can close it.
    pub(crate) fn add_guest_socket(&mut self, socket: impl AsFd) -> io::Result<()> {
        socket.as_fd().try_clone_to_owned().map(|socket| self.guest_sockets.push(socket))
    }

    /// Lets go of the file servers that have finished their work, and of the ways that led to them.
    pub(crate) fn reap(&mut self) {
        self.running.retain(|jail| {
            let has_ended = jail.alive.try_recv() == Err(mpsc::TryRecvError::Disconnected);
            !(jail.role == Role::Files
                && has_ended
                && jail.process.wait().is_ok_and(|end| end.success()))
        });
        self.guest_sockets.retain(|socket| {
            let hung_up = &mut [PollFd::new(socket, PollFlags::empty())];
            rustix::event::poll(hung_up, Some(&Timespec::default())) != Ok(1)
        });
    }

    /// Freezes the guest for good, and has the broker and the file servers end, as they do when it has
    /// gone. Returns when the broker has, and with it each connection.
    pub(crate) fn isolate(&mut self) {
        self.is_isolated = true;
        self.freeze(true);
        self.recorder.stop_throttling();
        self.shut_down(&self.guest_sockets);
    }

    /// Has the broker alone end. Its socket is the first.
    pub(crate) fn cut_network(&mut self) {
        self.shut_down(self.guest_sockets.get(..1).unwrap_or_default());
    }

    fn shut_down(&self, guest_sockets: &[OwnedFd]) {
        let brokers = || self.running.iter().filter(|jail| jail.role == Role::Broker);
        let lives = |jail: &&Running| !jail.process.is_ending();
        brokers().filter(lives).for_each(|jail| jail.is_dismissed.store(true, Ordering::SeqCst));
        for socket in guest_sockets {
            let _ = rustix::net::shutdown(socket, rustix::net::Shutdown::Both);
        }
        for broker in brokers() {
            broker.finish(BROKER_GRACE);
        }
    }

    /// Stops what runs the guest, or lets it go on.
    pub(crate) fn freeze(&mut self, frozen: bool) {
        self.engine().for_each(|jail| jail.pause(frozen));
        self.frozen = frozen.then(|| (Instant::now(), self.await_stop()));
    }

    pub(crate) fn is_frozen(&self) -> bool {
        self.frozen.is_some()
    }

    /// `None` unless the guest is to be frozen, and while it is still coming to a stop.
    pub(crate) fn check_freeze(&mut self) -> Option<Result<()>> {
        let (since, had_stopped) = self.frozen?;
        let mut check = || {
            let is_stopped = self.is_stopped()?;
            if !is_stopped && had_stopped && !self.engine().any(Jailed::is_ending) {
                bail!("something has let the frozen guest go on");
            }
            // A thread may have been waiting for a disk, or the signal may have been cancelled.
            self.engine().filter(|_| !is_stopped).for_each(|jail| jail.pause(true));
            self.frozen = Some((since, had_stopped || is_stopped));
            if !had_stopped && !is_stopped && since.elapsed() > FREEZE_LIMIT {
                return Err(io::Error::other("the guest has not come to a stop").into());
            }
            Ok(is_stopped.then_some(()))
        };
        check().transpose()
    }

    /// Stops them all and this process too, until it is continued. A guest must not run unwatched,
    /// and this says whether it is still stopped then.
    pub(crate) fn suspend(&self) -> bool {
        self.all().for_each(|(_, jail)| jail.pause(true));
        self.await_stop();
        let _ = signal_hook::low_level::raise(signal_hook::consts::SIGSTOP);
        let stayed = self.is_stopped().unwrap_or(false);
        let thawed = self.all().filter(|(role, _)| !self.is_frozen() || !runs_guest(*role));
        thawed.for_each(|(_, jail)| jail.pause(false));
        stayed
    }

    /// Returns when every process has ended, with those that had failed by themselves.
    pub(crate) fn end(&mut self) -> Vec<(Role, ExitStatus)> {
        // One's death makes the other fail, so both are looked at first.
        let engine = self.running.iter().filter(|jail| runs_guest(jail.role));
        let doomed: Vec<_> = engine.filter(|jail| !jail.process.is_ending()).collect();
        doomed.iter().for_each(|jail| jail.is_dismissed.store(true, Ordering::SeqCst));
        doomed.iter().for_each(|jail| jail.process.kill());
        let start = Instant::now();
        let finish = |jail: Running| {
            let left = grace(jail.role).saturating_sub(start.elapsed());
            jail.finish(left).map(|status| (jail.role, status))
        };
        self.running.drain(..).filter_map(finish).collect()
    }

    fn engine(&self) -> impl Iterator<Item = &Jailed> {
        self.all().filter(|(role, _)| runs_guest(*role)).map(|(_, jail)| jail)
    }

    fn is_stopped(&self) -> Result<bool> {
        self.engine().try_fold(true, |all, jail| Ok(all && jail.is_stopped()?))
    }

    fn await_stop(&self) -> bool {
        let start = Instant::now();
        while !self.is_stopped().unwrap_or(false) {
            if start.elapsed() > STOP_LIMIT {
                return false;
            }
            thread::sleep(Duration::from_millis(1));
        }
        true
    }
}

impl Running {
    /// Gives it this long, and then kills it. Gives its status if that is a failure.
    fn finish(&self, grace: Duration) -> Option<ExitStatus> {
        let _ = self.alive.recv_timeout(grace);
        if !self.process.is_ending() {
            self.is_dismissed.store(true, Ordering::SeqCst);
            self.process.kill();
        }
        let status = self.process.wait().ok()?;
        // A broker that did not finish may have taken events with it, whoever ended it.
        let counts = self.role == Role::Broker || !self.is_dismissed.load(Ordering::SeqCst);
        (counts && !status.success()).then_some(status)
    }
}

pub(crate) fn runs_guest(role: Role) -> bool {
    matches!(role, Role::Vmm | Role::Qemu)
}

fn grace(role: Role) -> Duration {
    match role {
        Role::Broker => BROKER_GRACE,
        Role::Files => FILES_GRACE,
        Role::Vmm | Role::Qemu | Role::Parser => Duration::ZERO,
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
        let mut kept = VecDeque::new();
        let mut buffer = [0; 4096];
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
