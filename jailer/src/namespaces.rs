//! Other namespaces than our own.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd};

use anyhow::{Context, Result};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space};

/// Does `work` on this thread, whose new sockets and children meanwhile belong to `namespace`.
pub fn within_network<T>(namespace: Option<&File>, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let Some(namespace) = namespace else { return work() };
    let enter =
        |file: &File| move_into_link_name_space(file.as_fd(), Some(LinkNameSpaceType::Network));
    let own = File::open("/proc/thread-self/ns/net").context("cannot read /proc")?;
    enter(namespace).context("cannot enter the container's network namespace")?;
    let result = work();
    enter(&own).context("cannot leave the container's network namespace").and(result)
}

/// Moves this process, which must have one thread, into new namespaces.
pub fn unshare(namespaces: UnshareFlags) -> std::io::Result<()> {
    // SAFETY: only unsharing the descriptor table is unsafe, and that is left out.
    Ok(unsafe { rustix::thread::unshare_unsafe(namespaces - UnshareFlags::FILES) }?)
}

/// In this thread's network namespace (netdevice(7)).
pub fn raise_loopback() -> std::io::Result<()> {
    let socket = std::net::UdpSocket::bind((std::net::Ipv4Addr::UNSPECIFIED, 0))?;
    // `struct ifreq`: the name, and then the flags.
    let mut request = [0u8; size_of::<libc::ifreq>()];
    request[..2].copy_from_slice(b"lo");
    request[libc::IFNAMSIZ..][..4].copy_from_slice(&libc::IFF_UP.to_le_bytes());
    // SAFETY: the call reads one `ifreq`, which is the size of `request`.
    let result = unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS, request.as_ptr()) };
    if result < 0 { Err(std::io::Error::last_os_error()) } else { Ok(()) }
}

/// Leaves this process, which must have one thread, with an empty root that cannot be written.
pub fn leave_files() -> Result<()> {
    unshare(UnshareFlags::NEWNS).context("cannot make a mount namespace")?;
    crate::child::change_root(|_| Ok(()))
        .map_err(|(action, errno)| anyhow::Error::from(errno).context(format!("cannot {action}")))
}
