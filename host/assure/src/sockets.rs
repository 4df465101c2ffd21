//! The TCP sockets of this network namespace.

use std::net::{IpAddr, SocketAddr};
use std::{fs, io};

pub(crate) struct Socket {
    pub(crate) local: SocketAddr,
    pub(crate) peer: SocketAddr,
    pub(crate) is_listening: bool,
    /// For one that no process holds, the bytes that the kernel is still trying to send.
    pub(crate) orphaned_bytes: u64,
}

/// By proc_net_tcp in the kernel's documentation.
pub(crate) fn list() -> io::Result<Vec<Socket>> {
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
