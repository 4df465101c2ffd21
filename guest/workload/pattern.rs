//! The bytes of every transfer. The harness includes this file too, for its end.

use std::io::{self, Read, Write};

/// The host's vsock port.
pub const PORT: u32 = 5000;
/// The size of each read and write.
pub const BLOCK: usize = 128 << 10;
/// The body of a small HTTP response is this much of the first block.
pub const SMALL: usize = 1 << 10;
/// Each block starts further into the same noise, so one that is lost or repeated shows.
const SHIFTS: usize = 251;
const STRIDE: usize = 64;

/// A stream of blocks that costs nothing to make, and one comparison to check.
pub struct Pattern {
    noise: Vec<u8>,
    buffer: Vec<u8>,
}

impl Pattern {
    pub fn new() -> Self {
        let mut state = 1_u64;
        let words = (0..(BLOCK + SHIFTS * STRIDE) / 8).flat_map(|_| {
            state ^= state << 13;
            state ^= state >> 7;
            state ^= state << 17;
            state.to_le_bytes()
        });
        Self { noise: words.collect(), buffer: vec![1; BLOCK] }
    }

    pub fn small(&self) -> &[u8] {
        &self.noise[..SMALL]
    }

    pub fn write(&self, mut to: impl Write, mib: u64) -> io::Result<()> {
        starts(mib).try_for_each(|start| to.write_all(&self.noise[start..][..BLOCK]))
    }

    /// Fails unless the next `mib` are what `write` gives.
    pub fn read(&mut self, mut from: impl Read, mib: u64) -> io::Result<()> {
        for start in starts(mib) {
            from.read_exact(&mut self.buffer)?;
            if self.buffer != self.noise[start..][..BLOCK] {
                return Err(io::Error::other("other bytes came than were sent"));
            }
        }
        Ok(())
    }
}

fn starts(mib: u64) -> impl Iterator<Item = usize> {
    let blocks = 0..(mib << 20) / BLOCK as u64;
    blocks.zip((0..SHIFTS).cycle()).map(|(_, shift)| shift * STRIDE)
}
