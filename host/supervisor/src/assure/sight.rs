//! What this host's kernel shows of a run now.

use std::net::{IpAddr, SocketAddr};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use casemate_jailer::{Descriptor, Stat};
use casemate_protocol::permit::Permit;
use casemate_record::{HostIdentity, JailRole};
use rustix::fs::{Mode, OFlags};
use sha2::{Digest, Sha256};

use super::history::History;
use crate::is_running;

/// How long the jails of a supervisor that has gone may take to follow it.
const SETTLING: Duration = Duration::from_secs(5);

pub(super) struct Sight {
    /// Why the run's processes cannot be seen from here, if they cannot.
    pub(super) blind: Option<String>,
    pub(super) has_rebooted: bool,
    pub(super) shares_network: bool,
    pub(super) has_supervisor: bool,
    /// The jails that are there.
    pub(super) jails: Vec<Seen>,
}

pub(super) struct Seen {
    pub(super) role: JailRole,
    pub(super) pid: u32,
    pub(super) is_frozen: bool,
}

/// A TCP socket of this network namespace.
pub(super) struct Socket {
    pub(super) local: SocketAddr,
    pub(super) peer: SocketAddr,
    pub(super) is_listening: bool,
    /// For one that no process holds, the bytes that the kernel is still trying to send.
    pub(super) orphaned_bytes: u64,
}

/// This process.
pub(crate) fn here() -> io::Result<HostIdentity> {
    let pid = std::process::id();
    let namespace = |name| fs::metadata(format!("/proc/self/ns/{name}"));
    if fs::read_link("/proc/self")? != Path::new(&pid.to_string()) {
        return Err(io::Error::other("/proc is that of another process id namespace"));
    }
    // machine-id(5) asks that the id itself be kept to the host.
    let machine = fs::read_to_string("/etc/machine-id").ok().filter(|id| id.trim().len() == 32);
    Ok(HostIdentity {
        hostname: rustix::system::uname().nodename().to_string_lossy().into(),
        machine: machine.map(|id| hex::encode(Sha256::digest(format!("casemate {}", id.trim())))),
        boot: fs::read_to_string("/proc/sys/kernel/random/boot_id")?.trim().into(),
        pid_namespace: namespace("pid")?.ino(),
        net_namespace: namespace("net")?.ino(),
        pid,
        started: Stat::of(pid)?.ok_or(io::ErrorKind::NotFound)?.started,
        uid: Some(rustix::process::geteuid().as_raw()),
    })
}

impl Sight {
    pub(super) fn look(directory: &Path, history: &History) -> Self {
        let start = Instant::now();
        loop {
            let mut sight = Self {
                blind: None,
                has_rebooted: false,
                shares_network: false,
                has_supervisor: is_running(directory),
                jails: Vec::new(),
            };
            sight.blind = sight.find(history).err().map(|error| error.to_string());
            if is_running(directory)
                || (sight.jails.is_empty() && !sight.has_supervisor)
                || start.elapsed() > SETTLING
            {
                return sight;
            }
            thread::sleep(Duration::from_millis(20));
        }
    }

    fn find(&mut self, history: &History) -> io::Result<()> {
        let unseen = |why: String| Err(io::Error::other(why));
        let (Some(then), now) = (&history.host, here()?) else {
            return unseen("the record does not say where it ran".into());
        };
        if then.boot != now.boot {
            if then.machine.is_none()
                || (&then.hostname, &then.machine) != (&now.hostname, &now.machine)
            {
                return unseen(format!("it ran on {}, which may not be this host", then.hostname));
            }
            self.has_rebooted = true;
            self.shares_network = true;
            return Ok(());
        }
        self.shares_network = then.net_namespace == now.net_namespace;
        if then.pid_namespace != now.pid_namespace {
            return unseen("it ran in another process id namespace".into());
        }
        // A supervisor that has sealed the record and let go of the directory has no more part in it.
        self.has_supervisor |= !history.has_ended && !threads(then.pid, then.started)?.is_empty();
        // The parser answers only the supervisor, so it counts as a part of that while there is one.
        let has_supervisor = self.has_supervisor;
        for jail in history.jails.iter().filter(|jail| jail.role != "parser" || !has_supervisor) {
            let threads = threads(jail.pid, jail.started)?;
            let is_frozen = threads.iter().all(|thread| thread.is_stopped());
            let seen = Seen { role: jail.role, pid: jail.pid, is_frozen };
            self.jails.extend((!threads.is_empty()).then_some(seen));
        }
        Ok(())
    }

    pub(super) fn with_role<'a>(&'a self, roles: &'a [JailRole]) -> impl Iterator<Item = &'a Seen> {
        self.jails.iter().filter(|jail| roles.contains(&jail.role))
    }
}

impl Seen {
    /// Whether the permit that it holds, which is the one pipe that it can read, has been revoked.
    pub(super) fn is_restricted(&self) -> bool {
        let is_permit = |own: &&Descriptor| {
            own.target.starts_with("pipe:")
                && own.path.symlink_metadata().is_ok_and(|link| link.mode() & 0o600 == 0o400)
        };
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let all = Descriptor::all(self.pid).unwrap_or_default();
        let pipe =
            all.iter().find(is_permit).map(|own| rustix::fs::open(&own.path, flags, Mode::empty()));
        pipe.is_some_and(|pipe| pipe.is_ok_and(|pipe| !Permit(pipe).stands()))
    }
}

/// None if the id has passed to another process.
fn threads(pid: u32, started: u64) -> io::Result<Vec<Stat>> {
    match Stat::of(pid)? {
        Some(stat) if stat.started == started => Stat::of_threads(pid),
        _ => Ok(Vec::new()),
    }
}

pub(super) fn processes() -> Vec<u32> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

/// The live processes of a sandbox's user that are no jail. A later sandbox may have the user by now,
/// and each of its jails is the first process of a namespace.
pub(super) fn strays(uid: u32) -> Vec<u32> {
    let is_stray = |pid: &u32| {
        let status = fs::read(format!("/proc/{pid}/status")).unwrap_or_default();
        let status = String::from_utf8_lossy(&status);
        let field =
            |name| status.lines().find_map(|line| line.strip_prefix(name)).unwrap_or_default();
        field("Uid:").split_whitespace().any(|own| own.parse() == Ok(uid))
            && !field("NSpid:").ends_with("\t1")
            && Stat::of_threads(*pid).is_ok_and(|threads| !threads.is_empty())
    };
    processes().into_iter().filter(is_stray).collect()
}

/// By proc_net_tcp in the kernel's documentation.
pub(super) fn sockets() -> io::Result<Vec<Socket>> {
    let tables = fs::read_to_string("/proc/net/tcp")?
        + &fs::read_to_string("/proc/net/tcp6").unwrap_or_default();
    let socket = |line: &str| {
        let fields: Vec<_> = line.split_whitespace().collect();
        let [_, local, peer, state, queues, _, _, _, _, inode, ..] = fields[..] else {
            return None;
        };
        let unsent = u64::from_str_radix(queues.split_once(':')?.0, 16).ok()?;
        Some(Socket {
            local: address(local)?,
            peer: address(peer)?,
            is_listening: state == "0A",
            // The FIN counts as one.
            orphaned_bytes: if inode == "0" { unsent.saturating_sub(1) } else { 0 },
        })
    };
    Ok(tables.lines().filter_map(socket).collect())
}

fn address(text: &str) -> Option<SocketAddr> {
    let (ip, port) = text.split_once(':')?;
    let mut bytes = hex::decode(ip).ok()?;
    bytes.chunks_mut(4).for_each(<[u8]>::reverse);
    let ip = <[u8; 4]>::try_from(&bytes[..])
        .map(IpAddr::from)
        .or(<[u8; 16]>::try_from(&bytes[..]).map(IpAddr::from));
    Some(SocketAddr::new(ip.ok()?.to_canonical(), u16::from_str_radix(port, 16).ok()?))
}
