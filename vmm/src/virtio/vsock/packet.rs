//! The header of a vsock packet (5.10.6).

use casemate_protocol::{GUEST_CID, HOST_CID};

pub const HEADER_SIZE: usize = 44;
/// The most that Linux sends or takes in one packet.
pub const PAYLOAD_LIMIT: u32 = 64 << 10;
const TYPE_STREAM: u16 = 1;

pub const REQUEST: u16 = 1;
pub const RESPONSE: u16 = 2;
pub const RESET: u16 = 3;
pub const SHUTDOWN: u16 = 4;
pub const DATA: u16 = 5;
pub const CREDIT_UPDATE: u16 = 6;
pub const CREDIT_REQUEST: u16 = 7;

/// The flags of [`SHUTDOWN`]: what its sender will do no more.
pub const NO_RECEIVE: u32 = 1;
pub const NO_SEND: u32 = 2;
pub const NO_EITHER: u32 = NO_RECEIVE | NO_SEND;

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
        let word = |index: usize| u32::from_le_bytes(bytes.as_chunks().0[index]);
        let half = |index: usize| u16::from_le_bytes(bytes.as_chunks().0[index]);
        ([word(0), word(1), word(2), word(3)] == [GUEST_CID, 0, HOST_CID, 0]).then(|| Self {
            ports: Ports { guest: word(4), host: word(5) },
            len: word(6),
            op: if half(14) == TYPE_STREAM { half(15) } else { 0 },
            flags: word(8),
            buf_alloc: word(9),
            fwd_cnt: word(10),
        })
    }

    /// Writes a header from the host to the guest.
    pub fn encode(&self) -> [u8; HEADER_SIZE] {
        let Self { ports: Ports { host, guest }, op, len, flags, buf_alloc, fwd_cnt } = *self;
        let kind = u32::from(TYPE_STREAM) | u32::from(op) << 16;
        let words = [HOST_CID, 0, GUEST_CID, 0, host, guest, len, kind, flags, buf_alloc, fwd_cnt];
        let mut bytes = [0; HEADER_SIZE];
        bytes.copy_from_slice(words.map(u32::to_le_bytes).as_flattened());
        bytes
    }
}

/// Turns a header from the host into the same one from the guest, and back.
#[cfg(any(test, feature = "fuzzing"))]
pub fn mirror(mut bytes: [u8; HEADER_SIZE]) -> [u8; HEADER_SIZE] {
    bytes[..16].rotate_left(8);
    bytes[16..24].rotate_left(4);
    bytes
}
