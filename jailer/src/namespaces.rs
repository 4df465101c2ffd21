//! Other namespaces than our own.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd};

use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space};

use crate::error::{Error, IoContext, Result};

/// Does `work` on this thread, whose new sockets and children meanwhile belong to `namespace`.
pub fn in_network_namespace<T, E: From<Error>>(
    namespace: Option<&File>,
    work: impl FnOnce() -> Result<T, E>,
) -> Result<T, E> {
    let Some(namespace) = namespace else { return work() };
    let enter =
        |file: &File| move_into_link_name_space(file.as_fd(), Some(LinkNameSpaceType::Network));
    let own =
        File::open("/proc/thread-self/ns/net").action("open this thread's network namespace")?;
    enter(namespace).action("enter the container's network namespace")?;
    let result = work();
    enter(&own).action("leave the container's network namespace")?;
    result
}

/// Moves this process, which must have one thread, into new namespaces.
pub fn unshare(namespaces: UnshareFlags) -> std::io::Result<()> {
    // SAFETY: only unsharing the descriptor table is unsafe, and that is left out.
    Ok(unsafe { rustix::thread::unshare_unsafe(namespaces - UnshareFlags::FILES) }?)
}

/// `ip link set lo up`, in this thread's network namespace (netdevice(7)).
#[expect(clippy::cast_possible_truncation, reason = "IFF_UP is 1")]
pub fn bring_up_loopback() -> std::io::Result<()> {
    let socket = std::net::UdpSocket::bind((std::net::Ipv4Addr::UNSPECIFIED, 0))?;
    let mut request = libc::ifreq {
        ifr_name: [0; libc::IFNAMSIZ],
        ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_flags: libc::IFF_UP as libc::c_short },
    };
    request.ifr_name[..2].copy_from_slice(&b"lo".map(u8::cast_signed));
    // SAFETY: the call only reads `request`.
    let result = unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS, &raw const request) };
    if result < 0 { Err(std::io::Error::last_os_error()) } else { Ok(()) }
}

/// Leaves this process, which must have one thread, with an empty root that cannot be written.
pub fn pivot_to_empty_root() -> Result<()> {
    unshare(UnshareFlags::NEWNS).action("make a mount namespace")?;
    crate::child::change_root(|_| Ok(())).or_else(|(action, errno)| Err(errno).action(action))
}
