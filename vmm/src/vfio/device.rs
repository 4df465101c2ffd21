//! One PCI function of the host.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::FileExt;

use anyhow::{Result, ensure};
use vmm_sys_util::eventfd::EventFd;

use super::ioctl::{self, Argument};
use crate::pci::{CONFIG, Hardware, Signal};

/// A mapping that agrees with its BAR modulo this can use the largest pages.
const ALIGNMENT: usize = 1 << 30;

pub struct Device {
    pub name: String,
    file: File,
    /// The sizes of atomic operation that the host completes for it: bits for 32, 64 and 128.
    pub atomics: u32,
    /// By VFIO's index: the six BARs, the ROM, and configuration space.
    pub regions: Vec<Region>,
}

pub struct Region {
    offset: u64,
    pub size: u64,
    /// The parts that can be mapped.
    pub areas: Vec<Range<u64>>,
}

impl Device {
    pub(super) fn new(name: &str, file: OwnedFd) -> Result<Self> {
        const ATOMICS: u16 = 5;
        let info = Argument::new(&[0; 5], &[]).ask(&file, ioctl::DEVICE_GET_INFO)?;
        let atomics = info.capability(16, ATOMICS).map_or(0, |at| info.u32(at + 8));
        let regions = (0..8).map(|index| region(&file, index)).collect::<Result<_>>()?;
        Ok(Self { name: name.into(), file: file.into(), atomics, regions })
    }

    pub(super) fn reset(&self) -> Result<()> {
        // SAFETY: the call takes no argument.
        unsafe { ioctl::call(&self.file, ioctl::DEVICE_RESET, 0) }?;
        // Its class, since VFIO answers for the vendor's id itself.
        let mut class = [0; 4];
        self.read(CONFIG, 8, &mut class)?;
        ensure!(class != [0xff; 4], "it no longer answers");
        Ok(())
    }

    /// Maps part of a BAR for good.
    pub fn map(&self, bar: usize, area: &Range<u64>) -> Result<*mut u8> {
        let start = usize::try_from(area.start)?;
        let size = usize::try_from(area.end - area.start)?;
        let offset = i64::try_from(self.regions[bar].offset + area.start)?;
        let check = |address| match address {
            libc::MAP_FAILED => Err(io::Error::last_os_error()),
            address => Ok(address),
        };
        let empty = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        let access = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: the first mapping is new, and the second lies within it.
        unsafe {
            let room = size + 2 * ALIGNMENT;
            let outer =
                check(libc::mmap(std::ptr::null_mut(), room, libc::PROT_NONE, empty, -1, 0))?;
            let at = outer.map_addr(|at| at.next_multiple_of(ALIGNMENT) + start % ALIGNMENT);
            let flags = libc::MAP_SHARED | libc::MAP_FIXED;
            let file = self.file.as_raw_fd();
            Ok(check(libc::mmap(at, size, access, flags, file, offset))?.cast())
        }
    }

    /// Regions lie side by side in the file, so an access must stay within its own.
    fn position(&self, region: usize, offset: u64, length: usize) -> io::Result<u64> {
        let fits =
            |own: &&Region| offset.checked_add(length as u64).is_some_and(|end| end <= own.size);
        let region = self.regions.get(region).filter(fits).ok_or(io::ErrorKind::InvalidInput)?;
        Ok(region.offset + offset)
    }
}

impl Hardware for Device {
    fn read(&self, region: usize, offset: u64, data: &mut [u8]) -> io::Result<()> {
        self.file.read_exact_at(data, self.position(region, offset, data.len())?)
    }

    fn write(&self, region: usize, offset: u64, data: &[u8]) -> io::Result<()> {
        self.file.write_all_at(data, self.position(region, offset, data.len())?)
    }

    fn signal(&self, kind: Signal, events: &[&EventFd]) -> io::Result<()> {
        const NO_DATA: u32 = 1;
        const EVENTS: u32 = 1 << 2;
        const TRIGGER: u32 = 1 << 5;
        let flags = TRIGGER | if events.is_empty() { NO_DATA } else { EVENTS };
        let mut fields = vec![flags, kind as u32, 0, events.len().try_into().unwrap_or(0)];
        fields.extend(events.iter().map(|event| event.as_raw_fd().cast_unsigned()));
        Argument::new(&fields, &[]).tell(&self.file, ioctl::DEVICE_SET_IRQS).map(drop)
    }
}

fn region(device: &OwnedFd, index: u32) -> Result<Region> {
    const CAN_MAP: u32 = 1 << 2;
    const HAS_CAPABILITIES: u32 = 1 << 3;
    const SPARSE: u16 = 1;
    let info = Argument::new(&[0, index, 0], &[0, 0]).ask(device, ioctl::DEVICE_GET_REGION_INFO)?;
    let flags = info.u32(4);
    let size = info.u64(16);
    let offset = info.u64(24);
    // Otherwise the list of what may be mapped could be missed.
    ensure!(
        flags & HAS_CAPABILITIES == 0 || info.u32(12) != 0,
        "its region {index} is too intricate"
    );
    let area = |at| info.u64(at)..info.u64(at).saturating_add(info.u64(at + 8));
    let areas = match info.capability(12, SPARSE) {
        _ if flags & CAN_MAP == 0 => Vec::new(),
        Some(at) => (0..info.u32(at + 8) as usize).map(|n| area(at + 16 + 16 * n)).collect(),
        None => std::iter::once(0..size).collect(),
    };
    Ok(Region { offset, size, areas })
}
