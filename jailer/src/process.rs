//! The parent's side: makes the child, leads it into the jail, and holds it.

use std::fs;
use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use anyhow::{Context, Result, bail};
use rustix::io::retry_on_intr;
use rustix::net::{AddressFamily, SendFlags, SocketFlags, SocketType};
use rustix::process::{Pid, Resource, Rlimit, Signal, WaitId, WaitIdOptions};

use crate::inspect::{self, Check};
use crate::plan::Plan;
use crate::{Identity, Jail, child};

/// From linux/sched.h. The `libc` crate's is cut to 32 bits.
const CLONE_INTO_CGROUP: u64 = 1 << 33;

/// A jail that has passed its checks, and waits to run its program.
pub struct Ready {
    process: Jailed,
    link: OwnedFd,
    checks: Vec<Check>,
}

/// A jailed process. Dropping it kills it and waits for its end.
pub struct Jailed {
    pub(crate) pid: u32,
    pidfd: OwnedFd,
    /// From when it has passed its checks.
    pub(crate) expected: Option<inspect::Expected>,
    /// Its `cgroup` file in /proc at that time.
    pub(crate) cgroups: String,
}

impl Ready {
    /// Its process id on the host.
    pub fn pid(&self) -> u32 {
        self.process.pid
    }

    /// The controls that were found in force.
    pub fn checks(&self) -> &[Check] {
        &self.checks
    }

    /// Runs the program.
    pub fn start(self) -> Result<Jailed> {
        advance(&self.link)?;
        Ok(self.process)
    }
}

impl Jailed {
    /// Waits for its end. Any number of threads may.
    pub fn wait(&self) -> io::Result<ExitStatus> {
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
        let status = retry_on_intr(|| rustix::process::waitid(self.id(), options))?;
        let code = |status: rustix::process::WaitIdStatus| {
            status.exit_status().map(|code| code << 8).or(status.terminating_signal())
        };
        status.and_then(code).map(ExitStatus::from_raw).ok_or(io::ErrorKind::InvalidData.into())
    }

    /// Kills it, and with it everything in its process id namespace.
    pub fn kill(&self) {
        // The only failure is that it has ended already.
        let _ = rustix::process::pidfd_send_signal(&self.pidfd, Signal::KILL);
    }

    /// Stops it, or lets it go on.
    pub fn pause(&self, paused: bool) {
        let _ = rustix::process::pidfd_send_signal(
            &self.pidfd,
            if paused { Signal::STOP } else { Signal::CONT },
        );
    }

    fn id(&self) -> WaitId<'_> {
        WaitId::PidFd(self.pidfd.as_fd())
    }
}

impl Drop for Jailed {
    fn drop(&mut self) {
        self.kill();
        let _ = retry_on_intr(|| rustix::process::waitid(self.id(), WaitIdOptions::EXITED));
    }
}

pub(crate) fn build(mut jail: Jail, identity: &Identity) -> Result<Ready> {
    let family = AddressFamily::UNIX;
    let kind = SocketType::SEQPACKET;
    let (link, far_end) = rustix::net::socketpair(family, kind, SocketFlags::CLOEXEC, None)?;
    let pinned = jail.pinned;
    let cradle = jail.cradle.take();
    let mut plan = Plan::new(jail, identity, far_end)?;
    let (mut process, link) = clone(&mut plan, link, cradle).context("cannot make namespaces")?;
    // With the parent's copy of the far end gone, the child's end shows as the link's.
    let expected = inspect::Expected::of(plan, identity)?;
    pinned.map_or(Ok(()), |bytes| allow_pinning(process.pid, bytes))?;
    map_ids(process.pid, identity).context("cannot map its user id")?;
    if !advance(&link)? {
        bail!("it ended while it was being set up");
    }
    let checks = expected.check(process.pid)?;
    process.cgroups =
        fs::read_to_string(format!("/proc/{}/cgroup", process.pid)).unwrap_or_default();
    process.expected = Some(expected);
    Ok(Ready { process, link, checks })
}

fn clone(plan: &mut Plan, link: OwnedFd, cradle: Option<OwnedFd>) -> io::Result<(Jailed, OwnedFd)> {
    let namespaces = inspect::namespaces(plan.role).fold(0, |flags, (_, flag)| flags | flag);
    let flags = u64::from((namespaces | libc::CLONE_PIDFD).unsigned_abs());
    let signal = u64::from(libc::SIGCHLD.unsigned_abs());
    let mut pidfd: RawFd = -1;
    // SAFETY: with no stack and no CLONE_VM this is `fork`. The child runs only `child::run`,
    // which neither allocates nor locks, and never returns. `clone_args` is plain numbers.
    let pid = unsafe {
        match cradle {
            None => libc::syscall(
                libc::SYS_clone,
                flags | signal,
                0usize,
                &raw mut pidfd,
                0usize,
                0usize,
            ),
            Some(ref cradle) => {
                let args = libc::clone_args {
                    flags: flags | CLONE_INTO_CGROUP,
                    pidfd: (&raw mut pidfd).expose_provenance() as u64,
                    exit_signal: signal,
                    cgroup: cradle.as_raw_fd().unsigned_abs().into(),
                    ..std::mem::zeroed()
                };
                libc::syscall(libc::SYS_clone3, &raw const args, size_of_val(&args))
            }
        }
    };
    match u32::try_from(pid) {
        Err(_) => Err(io::Error::last_os_error()),
        Ok(0) => {
            drop(link);
            child::run(plan)
        }
        Ok(pid) => {
            // SAFETY: the kernel has just made this descriptor for us.
            let pidfd = unsafe { OwnedFd::from_raw_fd(pidfd) };
            Ok((Jailed { pid, pidfd, expected: None, cgroups: String::new() }, link))
        }
    }
}

/// The child could not raise the limit itself. iommufd counts all of a user's processes against it, so
/// a higher one that the user has already is kept.
fn allow_pinning(pid: u32, bytes: u64) -> Result<()> {
    let limit = rustix::process::getrlimit(Resource::Memlock).maximum.map(|own| own.max(bytes));
    let pid = Pid::from_raw(pid.try_into()?);
    let both = Rlimit { current: limit, maximum: limit };
    rustix::process::prlimit(pid, Resource::Memlock, both).map(drop).with_context(|| {
        let mib = bytes >> 20;
        let fix = "raise `memlock` in /etc/security/limits.conf";
        format!("devices need {mib} MiB of locked memory, which is past your limit: {fix}")
    })
}

fn map_ids(pid: u32, identity: &Identity) -> io::Result<()> {
    if !identity.is_assigned {
        fs::write(format!("/proc/{pid}/setgroups"), "deny")?;
    }
    let [users, groups] = identity.maps();
    fs::write(format!("/proc/{pid}/gid_map"), groups)?;
    fs::write(format!("/proc/{pid}/uid_map"), users)
}

/// Lets the child go on, and says whether it is waiting again, as opposed to gone or running.
fn advance(link: &OwnedFd) -> Result<bool> {
    // If the child has failed already, its reason is still there to be read.
    let _ = rustix::net::send(link, &[0], SendFlags::NOSIGNAL);
    let mut reply = [0; 128];
    let length = retry_on_intr(|| rustix::io::read(link, &mut reply))?;
    match &reply[..length] {
        [] => Ok(false),
        [0] => Ok(true),
        [errno, action @ ..] => Err(io::Error::from_raw_os_error((*errno).into()))
            .context(format!("cannot {}", String::from_utf8_lossy(action))),
    }
}
