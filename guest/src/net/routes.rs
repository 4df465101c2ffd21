//! Routes TCP for every address to loopback, over rtnetlink(7). Other protocols have no route, and
//! so fail at once.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::os::fd::OwnedFd;

use rustix::net::{AddressFamily, SocketFlags, SocketType};

use super::RESOLVER;

const LOOPBACK: [u8; 4] = 1u32.to_ne_bytes();
const TCP_TABLE: u8 = 100;
const INET: u8 = 2;
const INET6: u8 = 10;
/// From linux/fib_rules.h.
const FR_ACT_TO_TBL: u8 = 1;
const FRA_IP_PROTO: u16 = 22;
const TCP: u8 = 6;

pub fn install() -> io::Result<()> {
    let family = AddressFamily::NETLINK;
    let kind = SocketType::RAW;
    let socket = rustix::net::socket_with(family, kind, SocketFlags::CLOEXEC, None)?;

    let up = libc::IFF_UP.to_ne_bytes();
    request(&socket, libc::RTM_SETLINK, [[0; 4], LOOPBACK, up, up].as_flattened(), &[])?;
    // With no address but 127.0.0.1, glibc's AI_ADDRCONFIG decides that there is no IPv4.
    let address = [[INET, 32, 0, libc::RT_SCOPE_HOST], LOOPBACK];
    request(
        &socket,
        libc::RTM_NEWADDR,
        address.as_flattened(),
        &[(libc::IFA_LOCAL, &RESOLVER.octets())],
    )?;

    route_tcp(&socket, INET, &Ipv4Addr::LOCALHOST.octets())?;
    // Names get IPv4 addresses, so a kernel without this loses only bare IPv6 ones.
    let _ = route_tcp(&socket, INET6, &Ipv6Addr::LOCALHOST.octets());
    Ok(())
}

/// `ip route add local default dev lo src SOURCE table 100`, `ip rule add ipproto tcp table 100`.
fn route_tcp(socket: &OwnedFd, family: u8, source: &[u8]) -> io::Result<()> {
    let route = [
        [family, 0, 0, 0],
        [TCP_TABLE, libc::RTPROT_BOOT, libc::RT_SCOPE_HOST, libc::RTN_LOCAL],
        [0; 4],
    ];
    let attributes = [(libc::RTA_OIF, &LOOPBACK[..]), (libc::RTA_PREFSRC, source)];
    request(socket, libc::RTM_NEWROUTE, route.as_flattened(), &attributes)?;
    let rule = [[family, 0, 0, 0], [TCP_TABLE, 0, 0, FR_ACT_TO_TBL], [0; 4]];
    request(socket, libc::RTM_NEWRULE, rule.as_flattened(), &[(FRA_IP_PROTO, &[TCP])])
}

fn request(
    socket: &OwnedFd,
    kind: u16,
    body: &[u8],
    attributes: &[(u16, &[u8])],
) -> io::Result<()> {
    let half = |length: usize| u16::try_from(length).map_err(io::Error::other);
    let flags = u16::try_from(libc::NLM_F_REQUEST | libc::NLM_F_ACK | libc::NLM_F_CREATE);
    let flags = flags.map_err(io::Error::other)?;
    let mut message =
        [&[0; 4][..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], body].concat();
    for (kind, value) in attributes {
        message.extend(
            [&half(4 + value.len())?.to_ne_bytes()[..], &kind.to_ne_bytes(), value].concat(),
        );
        message.resize(message.len().next_multiple_of(4), 0);
    }
    let length = u32::from(half(message.len())?);
    message[..4].copy_from_slice(&length.to_ne_bytes());
    rustix::io::write(socket, &message)?;

    // The acknowledgement is a 16-byte header and a negated error number.
    let mut reply = [0; 256];
    rustix::io::read(socket, &mut reply)?;
    match i32::from_ne_bytes(reply.as_chunks().0[4]) {
        0 => Ok(()),
        negated => Err(io::Error::from_raw_os_error(-negated)),
    }
}
