//! Hands every TCP connection that is not for loopback to one listener, whatever its address and
//! port (Documentation/bpf/prog_sk_lookup.rst). Unlike netfilter, this needs no kernel module.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, RawFd};

use libc::{
    BPF_ADD, BPF_AND, BPF_IMM, BPF_JA, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_LDX, BPF_MEM, BPF_OR,
    BPF_ST, BPF_W, BPF_X,
};
use socket2::Socket;

// From linux/bpf.h. `libc` has only classic BPF, and the crates that have the rest are ELF loaders.
const BPF_MAP_CREATE: u32 = 0;
const BPF_MAP_UPDATE_ELEM: u32 = 2;
const BPF_PROG_LOAD: u32 = 5;
const BPF_LINK_CREATE: u32 = 28;
const BPF_MAP_TYPE_SOCKMAP: u32 = 15;
const BPF_PROG_TYPE_SK_LOOKUP: u32 = 30;
const BPF_SK_LOOKUP: u32 = 36;
const BPF_ALU64: u32 = 0x07;
const BPF_DW: u32 = 0x18;
const BPF_JNE: u32 = 0x50;
const BPF_CALL: u32 = 0x80;
const BPF_EXIT: u32 = 0x90;
const BPF_MOV: u32 = 0xb0;
const BPF_PSEUDO_MAP_FD: u8 = 1;
const BPF_FUNC_MAP_LOOKUP_ELEM: i32 = 1;
const BPF_FUNC_SK_RELEASE: i32 = 86;
const BPF_FUNC_SK_ASSIGN: i32 = 124;
const SK_PASS: i32 = 1;

// The members of `union bpf_attr` for those four commands, up to the last field that we set.
#[repr(C)]
struct MapCreate {
    map_type: u32,
    key_size: u32,
    value_size: u32,
    max_entries: u32,
}

#[repr(C)]
struct MapUpdate {
    map_fd: u32,
    padding: u32,
    key: u64,
    value: u64,
}

#[repr(C)]
struct ProgLoad {
    prog_type: u32,
    insn_cnt: u32,
    insns: u64,
    license: u64,
    /// From `log_level` to `prog_ifindex`.
    unused: [u32; 11],
    expected_attach_type: u32,
}

#[repr(C)]
struct LinkCreate {
    prog_fd: u32,
    target_fd: u32,
    attach_type: u32,
}

/// The descriptors made here are never closed: the program lasts as long as the guest.
pub fn redirect_all_to(listener: &Socket) -> io::Result<()> {
    let map =
        MapCreate { map_type: BPF_MAP_TYPE_SOCKMAP, key_size: 4, value_size: 8, max_entries: 1 };
    let map_fd = bpf(BPF_MAP_CREATE, &map)?;
    let key = 0u32;
    let value = u64::from(listener.as_raw_fd().cast_unsigned());
    let entry = MapUpdate { map_fd, padding: 0, key: address(&key), value: address(&value) };
    bpf(BPF_MAP_UPDATE_ELEM, &entry)?;

    let code = program(map_fd.cast_signed());
    let load = ProgLoad {
        prog_type: BPF_PROG_TYPE_SK_LOOKUP,
        insn_cnt: code.len().try_into().map_err(io::Error::other)?,
        insns: address(&code),
        license: address(c"Apache-2.0"),
        unused: [0; 11],
        expected_attach_type: BPF_SK_LOOKUP,
    };
    let prog_fd = bpf(BPF_PROG_LOAD, &load)?;

    let namespace = File::open("/proc/self/ns/net")?;
    let target_fd = namespace.as_raw_fd().cast_unsigned();
    bpf(BPF_LINK_CREATE, &LinkCreate { prog_fd, target_fd, attach_type: BPF_SK_LOOKUP }).map(drop)
}

/// `struct bpf_insn`: opcode, destination and source registers, offset, immediate (RFC 9669, section 3).
#[repr(C)]
struct Instruction(u8, u8, i16, i32);

#[rustfmt::skip]
fn program(map: RawFd) -> [Instruction; 29] {
    const LOAD: u32 = BPF_LDX | BPF_W | BPF_MEM;
    const LOAD_WIDE: u32 = BPF_LD | BPF_DW | BPF_IMM;
    const STORE_CONST: u32 = BPF_ST | BPF_W | BPF_MEM;
    const MOVE: u32 = BPF_ALU64 | BPF_MOV | BPF_X;
    const SET: u32 = BPF_ALU64 | BPF_MOV | BPF_K;
    const IF_EQUAL: u32 = BPF_JMP | BPF_JEQ | BPF_K;
    const CALL: u32 = BPF_JMP | BPF_CALL;
    // Offsets in `struct bpf_sk_lookup`.
    const FAMILY: i16 = 8; const PROTOCOL: i16 = 12; const IPV4: i16 = 40; const IPV6: i16 = 44;
    let op = |code: u32, to: u8, from: u8, offset, value| {
        Instruction(code.to_le_bytes()[0], from << 4 | to, offset, value)
    };
    [
        op(MOVE, 6, 1, 0, 0),
        op(LOAD, 2, 6, PROTOCOL, 0),
        op(BPF_JMP | BPF_JNE | BPF_K, 2, 0, 24, libc::IPPROTO_TCP), // Pass.
        op(LOAD, 2, 6, FAMILY, 0),
        op(IF_EQUAL, 2, 0, 5, libc::AF_INET),       // To the IPv4 test.
        op(LOAD, 2, 6, IPV6, 0),
        op(LOAD, 3, 6, IPV6 + 4, 0),
        op(BPF_ALU64 | BPF_OR | BPF_X, 2, 3, 0, 0),
        op(IF_EQUAL, 2, 0, 18, 0),                  // ::/64 holds ::1. Pass.
        op(BPF_JMP | BPF_JA, 0, 0, 3, 0),           // Redirect.
        op(LOAD, 2, 6, IPV4, 0),
        op(BPF_ALU64 | BPF_AND | BPF_K, 2, 0, 0, 0xff),
        op(IF_EQUAL, 2, 0, 14, 127),                // Pass.
        // Redirect.
        op(STORE_CONST, 10, 0, -4, 0),
        op(LOAD_WIDE, 1, BPF_PSEUDO_MAP_FD, 0, map),
        op(0, 0, 0, 0, 0),
        op(MOVE, 2, 10, 0, 0),
        op(BPF_ALU64 | BPF_ADD | BPF_K, 2, 0, 0, -4),
        op(CALL, 0, 0, 0, BPF_FUNC_MAP_LOOKUP_ELEM),
        op(IF_EQUAL, 0, 0, 7, 0),                   // Pass.
        op(MOVE, 7, 0, 0, 0),
        op(MOVE, 1, 6, 0, 0),
        op(MOVE, 2, 7, 0, 0),
        op(SET, 3, 0, 0, 0),
        op(CALL, 0, 0, 0, BPF_FUNC_SK_ASSIGN),
        op(MOVE, 1, 7, 0, 0),
        op(CALL, 0, 0, 0, BPF_FUNC_SK_RELEASE),
        // Pass.
        op(SET, 0, 0, 0, SK_PASS),
        op(BPF_JMP | BPF_EXIT, 0, 0, 0, 0),
    ]
}

fn address<T: ?Sized>(value: &T) -> u64 {
    std::ptr::from_ref(value).expose_provenance() as u64
}

fn bpf<T>(command: u32, attributes: &T) -> io::Result<u32> {
    // SAFETY: the four commands used here only read the attributes and what they point to, and
    // are given no log buffer to write.
    let result = unsafe {
        libc::syscall(libc::SYS_bpf, command, address(attributes), size_of_val(attributes))
    };
    result.try_into().map_err(|_| io::Error::last_os_error())
}
