//! Routes TCP for every address to loopback, over rtnetlink(7). Other protocols have no route, and
//! so fail at once.

#![expect(clippy::cast_possible_truncation, reason = "the bindings give small constants 32 bits")]

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::os::fd::OwnedFd;

use linux_raw_sys::netlink::{
    FR_ACT_TO_TBL, FRA_IP_PROTO, NLM_F_ACK, NLM_F_CREATE, NLM_F_REQUEST, NLMSG_ALIGNTO,
};
use linux_raw_sys::netlink::{
    fib_rule_hdr, ifaddrmsg, ifinfomsg, nlmsgerr, nlmsghdr, rtattr, rtmsg,
};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

use super::dns::RESOLVER;
use crate::abi::Plain;

/// The index of `lo`.
const LOOPBACK: u32 = 1;
const TCP_TABLE: u8 = 100;

pub fn install() -> io::Result<()> {
    let socket = socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)?;
    let up = libc::IFF_UP.cast_unsigned();
    let ifi_index = LOOPBACK.cast_signed();
    let link = ifinfomsg { ifi_index, ifi_flags: up, ifi_change: up, ..Plain::zeroed() };
    request(&socket, libc::RTM_SETLINK, link, &[])?;
    // With no address but 127.0.0.1, glibc's AI_ADDRCONFIG decides that there is no IPv4.
    let address = ifaddrmsg {
        ifa_family: libc::AF_INET as u8,
        ifa_prefixlen: 32,
        ifa_flags: 0,
        ifa_scope: libc::RT_SCOPE_HOST,
        ifa_index: LOOPBACK,
    };
    request(&socket, libc::RTM_NEWADDR, address, &[(libc::IFA_LOCAL, &RESOLVER.octets())])?;

    route_tcp(&socket, libc::AF_INET as u8, &Ipv4Addr::LOCALHOST.octets())?;
    // Names get IPv4 addresses, so a kernel without this loses only bare IPv6 ones.
    let _ = route_tcp(&socket, libc::AF_INET6 as u8, &Ipv6Addr::LOCALHOST.octets());
    Ok(())
}

/// `ip route add local default dev lo src SOURCE table 100`, `ip rule add ipproto tcp table 100`.
fn route_tcp(socket: &OwnedFd, family: u8, source: &[u8]) -> io::Result<()> {
    let route = rtmsg {
        rtm_family: family,
        rtm_table: TCP_TABLE,
        rtm_protocol: libc::RTPROT_BOOT,
        rtm_scope: libc::RT_SCOPE_HOST,
        rtm_type: libc::RTN_LOCAL,
        ..Plain::zeroed()
    };
    let attributes = [(libc::RTA_OIF, &LOOPBACK.to_ne_bytes()[..]), (libc::RTA_PREFSRC, source)];
    request(socket, libc::RTM_NEWROUTE, route, &attributes)?;
    let rule =
        fib_rule_hdr { family, table: TCP_TABLE, action: FR_ACT_TO_TBL as u8, ..Plain::zeroed() };
    request(socket, libc::RTM_NEWRULE, rule, &[(FRA_IP_PROTO as u16, &[libc::IPPROTO_TCP as u8])])
}

fn request(
    socket: &OwnedFd,
    nlmsg_type: u16,
    message: impl Plain,
    attributes: &[(u16, &[u8])],
) -> io::Result<()> {
    let mut body = message.as_bytes().to_vec();
    for &(rta_type, value) in attributes {
        let rta_len = (size_of::<rtattr>() + value.len()) as u16;
        body.extend(rtattr { rta_len, rta_type }.as_bytes());
        body.extend(value);
        body.resize(body.len().next_multiple_of(NLMSG_ALIGNTO as usize), 0);
    }
    let header = nlmsghdr {
        nlmsg_len: (size_of::<nlmsghdr>() + body.len()) as u32,
        nlmsg_type,
        nlmsg_flags: (NLM_F_REQUEST | NLM_F_ACK | NLM_F_CREATE) as u16,
        ..Plain::zeroed()
    };
    rustix::io::write(socket, &[header.as_bytes(), &body].concat())?;

    let mut reply = [0; 256];
    rustix::io::read(socket, &mut reply)?;
    let (ack, _) =
        nlmsgerr::split(&reply[size_of::<nlmsghdr>()..]).ok_or(io::ErrorKind::InvalidData)?;
    if ack.error == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(-ack.error)) }
}
