//! The header of a vsock packet (5.10.6).

use casemate_protocol::{GUEST_CID, HOST_CID};
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, IntoBytes, transmute};

pub const HEADER_SIZE: usize = size_of::<RawHeader>();
/// The most that Linux sends or takes in one packet.
pub const PAYLOAD_LIMIT: u32 = 64 << 10;
const TYPE_STREAM: u16 = 1;

// `VIRTIO_VSOCK_OP_*`. `virtio-bindings` has nothing for this device.
pub const OP_REQUEST: u16 = 1;
pub const OP_RESPONSE: u16 = 2;
pub const OP_RST: u16 = 3;
pub const OP_SHUTDOWN: u16 = 4;
pub const OP_RW: u16 = 5;
pub const OP_CREDIT_UPDATE: u16 = 6;
pub const OP_CREDIT_REQUEST: u16 = 7;

/// The flags of [`OP_SHUTDOWN`]: what its sender will do no more.
pub const SHUTDOWN_RCV: u32 = 1;
pub const SHUTDOWN_SEND: u32 = 2;
pub const SHUTDOWN_BOTH: u32 = SHUTDOWN_RCV | SHUTDOWN_SEND;

/// `struct virtio_vsock_hdr`.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct RawHeader {
    src_cid: U64,
    dst_cid: U64,
    src_port: U32,
    dst_port: U32,
    len: U32,
    type_: U16,
    op: U16,
    flags: U32,
    buf_alloc: U32,
    fwd_cnt: U32,
}

/// What names a connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Ports {
    pub host: u32,
    pub guest: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Header {
    pub ports: Ports,
    pub op: u16,
    pub len: u32,
    pub flags: u32,
    /// The size of the sender's receive buffer.
    pub buf_alloc: u32,
    /// How many bytes the sender has taken out of that buffer, ever, modulo 2^32.
    pub fwd_cnt: u32,
}

impl Header {
    /// Reads a header that the guest sent. `None` if it is not from this guest to the host. A
    /// socket type other than stream gets the operation 0, which is invalid and so draws a reset.
    pub fn decode(bytes: &[u8; HEADER_SIZE]) -> Option<Self> {
        let raw: RawHeader = transmute!(*bytes);
        (raw.src_cid == u64::from(GUEST_CID) && raw.dst_cid == u64::from(HOST_CID)).then(|| Self {
            ports: Ports { guest: raw.src_port.get(), host: raw.dst_port.get() },
            len: raw.len.get(),
            op: if raw.type_ == TYPE_STREAM { raw.op.get() } else { 0 },
            flags: raw.flags.get(),
            buf_alloc: raw.buf_alloc.get(),
            fwd_cnt: raw.fwd_cnt.get(),
        })
    }

    /// Writes a header from the host to the guest.
    pub fn encode(&self) -> [u8; HEADER_SIZE] {
        let raw = RawHeader {
            src_cid: U64::new(HOST_CID.into()),
            dst_cid: U64::new(GUEST_CID.into()),
            src_port: self.ports.host.into(),
            dst_port: self.ports.guest.into(),
            len: self.len.into(),
            type_: TYPE_STREAM.into(),
            op: self.op.into(),
            flags: self.flags.into(),
            buf_alloc: self.buf_alloc.into(),
            fwd_cnt: self.fwd_cnt.into(),
        };
        transmute!(raw)
    }
}

/// Turns a header from the host into the same one from the guest, and back.
#[cfg(any(test, feature = "fuzzing"))]
pub fn mirror(mut bytes: [u8; HEADER_SIZE]) -> [u8; HEADER_SIZE] {
    bytes[..16].rotate_left(8);
    bytes[16..24].rotate_left(4);
    bytes
}
