//! The requests of VFIO and iommufd. Each takes a structure that starts with its own size.

use std::io;
use std::os::fd::{AsFd, AsRawFd};

pub const SET_IOMMU: u8 = 102;
pub const GROUP_GET_STATUS: u8 = 103;
pub const GROUP_SET_CONTAINER: u8 = 104;
pub const GROUP_GET_DEVICE_FD: u8 = 106;
pub const DEVICE_GET_INFO: u8 = 107;
pub const DEVICE_GET_REGION_INFO: u8 = 108;
pub const DEVICE_SET_IRQS: u8 = 110;
pub const DEVICE_RESET: u8 = 111;
pub const IOMMU_GET_INFO: u8 = 112;
pub const IOMMU_MAP_DMA: u8 = 113;
pub const DEVICE_BIND_IOMMUFD: u8 = 118;
pub const DEVICE_ATTACH_IOMMUFD_PT: u8 = 119;
pub const IOAS_ALLOC: u8 = 0x81;
pub const IOAS_IOVA_RANGES: u8 = 0x84;
pub const IOAS_MAP: u8 = 0x85;

/// Room for a structure and the chain of capabilities after it.
const ANSWER_SIZE: u32 = 4096;

/// # Safety
/// `argument` must be what `request` takes.
pub unsafe fn call(file: impl AsFd, request: u8, argument: usize) -> io::Result<i32> {
    let request = libc::Ioctl::from(u16::from_be_bytes([b';', request]));
    // SAFETY: the caller vouches for the argument.
    let result = unsafe { libc::ioctl(file.as_fd().as_raw_fd(), request, argument) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// The structure, as bytes. Reading past its end gives zeros.
pub struct Argument(Vec<u8>);

impl Argument {
    /// Its size, then the 32-bit fields, and then the 64-bit ones.
    pub fn new(narrow: &[u32], wide: &[u64]) -> Self {
        let size = u32::try_from(4 + size_of_val(narrow) + size_of_val(wide)).unwrap_or(0);
        let narrow = [&size].into_iter().chain(narrow).flat_map(|field| field.to_le_bytes());
        Self(narrow.chain(wide.iter().flat_map(|field| field.to_le_bytes())).collect())
    }

    /// # Safety
    /// Each address in it must be fit for what `request` does there.
    pub unsafe fn pass(&mut self, file: impl AsFd, request: u8) -> io::Result<()> {
        // SAFETY: the kernel keeps within the size that the structure gives, and the caller vouches
        // for the rest.
        match unsafe { call(file, request, self.0.as_mut_ptr() as usize) }? {
            0 => Ok(()),
            // Only `DEVICE_SET_IRQS` does this, and has then set up none.
            available => Err(io::Error::other(format!("it has only {available}"))),
        }
    }

    /// Makes a request whose structure holds no address.
    pub fn tell(mut self, file: impl AsFd, request: u8) -> io::Result<Self> {
        assert!(![IOMMU_MAP_DMA, IOAS_MAP, IOAS_IOVA_RANGES].contains(&request));
        // SAFETY: those are the only ones that hold any.
        unsafe { self.pass(file, request) }.map(|()| self)
    }

    /// The same, with room for capabilities in the answer.
    pub fn ask(mut self, file: impl AsFd, request: u8) -> io::Result<Self> {
        self.0.resize(ANSWER_SIZE as usize, 0);
        self.0[..4].copy_from_slice(&ANSWER_SIZE.to_le_bytes());
        self.tell(file, request)
    }

    pub fn u32(&self, at: usize) -> u32 {
        self.0.get(at..).and_then(<[u8]>::first_chunk).map_or(0, |own| u32::from_le_bytes(*own))
    }

    pub fn u64(&self, at: usize) -> u64 {
        u64::from(self.u32(at)) | u64::from(self.u32(at + 4)) << 32
    }

    /// Where a capability is, in the chain whose start is in the field at `head`.
    pub fn capability(&self, head: usize, id: u16) -> Option<usize> {
        let chain = std::iter::successors(Some(self.u32(head) as usize), |at| {
            Some(self.u32(at + 4) as usize).filter(|next| next > at)
        });
        chain.take_while(|at| *at != 0).find(|at| self.u32(*at) & 0xffff == u32::from(id))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_chain_of_capabilities_ends_at_a_loop_or_past_the_answer() {
        // The head, and then two capabilities: an id with a version, and the place of the next.
        let chain = |last| Argument::new(&[8, 0x1_0003, 16, 0x1_0005, last], &[]);
        for last in [0, 8, 16, u32::MAX] {
            let found = [3, 5, 1].map(|id| chain(last).capability(4, id));
            assert_eq!(found, [Some(8), Some(16), None]);
        }
    }
}
