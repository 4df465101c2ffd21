//! Which host, boot and namespaces a process id belongs to.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::{fs, io};

use casemate_jailer::Stat;
use casemate_record::HostIdentity;
use sha2::{Digest, Sha256};

/// That of this process, as `run.host` records it.
pub fn host_identity() -> io::Result<HostIdentity> {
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
