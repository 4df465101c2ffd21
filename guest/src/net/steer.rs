//! Hands every TCP connection that is not for loopback to one listener, whatever its address and
//! port (Documentation/bpf/prog_sk_lookup.rst). Unlike netfilter, this needs no kernel module.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, RawFd};

use socket2::Socket;

// From linux/bpf.h.
const MAP_CREATE: u32 = 0;
const MAP_UPDATE_ELEM: u32 = 2;
const PROG_LOAD: u32 = 5;
const LINK_CREATE: u32 = 28;
const MAP_TYPE_SOCKMAP: u32 = 15;
const PROG_TYPE_SK_LOOKUP: u32 = 30;
const ATTACH_SK_LOOKUP: u32 = 36;

/// The descriptors made here are never closed: the program lasts as long as the guest.
pub fn all_to(listener: &Socket) -> io::Result<()> {
    let key = 0u32;
    let value = u64::from(listener.as_raw_fd().cast_unsigned());
    let map = bpf(MAP_CREATE, &[pair(MAP_TYPE_SOCKMAP, 4), pair(8, 1)])?;
    bpf(MAP_UPDATE_ELEM, &[pair(map, 0), address(&key), address(&value)])?;

    let code = program(map.cast_signed());
    let mut load = [0; 9];
    load[0] = pair(PROG_TYPE_SK_LOOKUP, code.len().try_into().map_err(io::Error::other)?);
    (load[1], load[2], load[8]) =
        (address(&code), address(c"Apache-2.0"), pair(0, ATTACH_SK_LOOKUP));
    let program = bpf(PROG_LOAD, &load)?;

    let namespace = File::open("/proc/self/ns/net")?;
    let target = namespace.as_raw_fd().cast_unsigned();
    bpf(LINK_CREATE, &[pair(program, target), pair(ATTACH_SK_LOOKUP, 0)]).map(drop)
}

/// Opcode, destination and source registers, offset, immediate (RFC 9669, section 3).
#[repr(C)]
struct Instruction(u8, u8, i16, i32);

#[rustfmt::skip]
fn program(map: RawFd) -> [Instruction; 29] {
    const LOAD: u8 = 0x61; const STORE_CONST: u8 = 0x62; const LOAD_WIDE: u8 = 0x18;
    const MOVE: u8 = 0xbf; const SET: u8 = 0xb7; const ADD: u8 = 0x07; const AND: u8 = 0x57;
    const OR: u8 = 0x4f; const IF_EQUAL: u8 = 0x15; const IF_NOT: u8 = 0x55; const JUMP: u8 = 0x05;
    const CALL: u8 = 0x85; const EXIT: u8 = 0x95;
    // Offsets in `struct bpf_sk_lookup`.
    const FAMILY: i16 = 8; const PROTOCOL: i16 = 12; const IPV4: i16 = 40; const IPV6: i16 = 44;
    let op = |code, to: u8, from: u8, offset, value| Instruction(code, from << 4 | to, offset, value);
    [
        op(MOVE, 6, 1, 0, 0),
        op(LOAD, 2, 6, PROTOCOL, 0),
        op(IF_NOT, 2, 0, 24, libc::IPPROTO_TCP),    // Pass.
        op(LOAD, 2, 6, FAMILY, 0),
        op(IF_EQUAL, 2, 0, 5, libc::AF_INET),       // To the IPv4 test.
        op(LOAD, 2, 6, IPV6, 0),
        op(LOAD, 3, 6, IPV6 + 4, 0),
        op(OR, 2, 3, 0, 0),
        op(IF_EQUAL, 2, 0, 18, 0),                  // ::/64 holds ::1. Pass.
        op(JUMP, 0, 0, 3, 0),                       // Steer.
        op(LOAD, 2, 6, IPV4, 0),
        op(AND, 2, 0, 0, 0xff),
        op(IF_EQUAL, 2, 0, 14, 127),                // Pass.
        // Steer.
        op(STORE_CONST, 10, 0, -4, 0),
        op(LOAD_WIDE, 1, 1, 0, map),
        op(0, 0, 0, 0, 0),
        op(MOVE, 2, 10, 0, 0),
        op(ADD, 2, 0, 0, -4),
        op(CALL, 0, 0, 0, 1),                       // bpf_map_lookup_elem
        op(IF_EQUAL, 0, 0, 7, 0),                   // Pass.
        op(MOVE, 7, 0, 0, 0),
        op(MOVE, 1, 6, 0, 0),
        op(MOVE, 2, 7, 0, 0),
        op(SET, 3, 0, 0, 0),
        op(CALL, 0, 0, 0, 124),                     // bpf_sk_assign
        op(MOVE, 1, 7, 0, 0),
        op(CALL, 0, 0, 0, 86),                      // bpf_sk_release
        // Pass.
        op(SET, 0, 0, 0, 1),
        op(EXIT, 0, 0, 0, 0),
    ]
}

/// Two neighbouring 32-bit fields of `union bpf_attr`.
fn pair(first: u32, second: u32) -> u64 {
    u64::from(second) << 32 | u64::from(first)
}

fn address<T: ?Sized>(value: &T) -> u64 {
    std::ptr::from_ref(value).expose_provenance() as u64
}

fn bpf(command: u32, attributes: &[u64]) -> io::Result<u32> {
    // SAFETY: the four commands used here only read the attributes and what they point to, and
    // are given no log buffer to write.
    let result = unsafe {
        libc::syscall(libc::SYS_bpf, command, attributes.as_ptr(), size_of_val(attributes))
    };
    result.try_into().map_err(|_| io::Error::last_os_error())
}
