//! Receive buffers that one read fills. Linux offers them a page at a time, and a system call for
//! each would cost more than its copy.

use super::packet::{HEADER_SIZE, Header, PAYLOAD_LIMIT};
use crate::virtio::buffers::Buffers;
use crate::virtio::ring::Request;
use crate::virtio::{DriverError, Ring};

/// The most buffers in a batch, however small they are.
const BUFFER_LIMIT: usize = 32;

#[derive(Default)]
pub struct Batch<'a> {
    /// Each buffer, the place for its header, and the size of its part of `room`.
    buffers: Vec<(Request<'a>, Buffers<'a>, usize)>,
    /// The places for their payloads, end to end.
    pub room: Buffers<'a>,
}

impl<'a> Batch<'a> {
    /// One buffer, or `many`. `None` if the driver has offered none.
    pub fn gather(ring: &mut Ring<'a>, many: bool) -> Result<Option<Self>, DriverError> {
        let mut batch = Self::default();
        let mut total = 0;
        batch.buffers.reserve_exact(if many { BUFFER_LIMIT } else { 1 });
        while let Some(mut request) = ring.pop()? {
            let front = request.writable.take(HEADER_SIZE).ok_or(DriverError)?;
            // An empty read would look like the end of a stream.
            let size = Some(request.writable.len()).filter(|size| *size > 0).ok_or(DriverError)?;
            batch.room.append(&request.writable);
            batch.buffers.push((request, front, size));
            total += size;
            if !many || total >= PAYLOAD_LIMIT as usize || batch.buffers.len() == BUFFER_LIMIT {
                break;
            }
        }
        Ok((total > 0).then_some(batch))
    }

    /// Makes a packet of each buffer that the payload reached, and leaves the others for later.
    /// Says whether more is likely to be waiting.
    pub fn finish(self, ring: &mut Ring, mut packet: Option<Header>) -> Result<bool, DriverError> {
        let is_longest = packet.is_some_and(|header| header.len == PAYLOAD_LIMIT);
        let mut is_full = false;
        for (request, mut front, size) in self.buffers {
            let Some(rest) = packet else {
                ring.put_back(request);
                continue;
            };
            let len = rest.len.min(size.try_into().unwrap_or(u32::MAX));
            front.write(&Header { len, ..rest }.encode()).ok_or(DriverError)?;
            ring.complete(request, HEADER_SIZE + len as usize)?;
            packet = (len < rest.len).then_some(Header { len: rest.len - len, ..rest });
            is_full = len as usize == size;
        }
        Ok(is_longest || is_full)
    }
}
