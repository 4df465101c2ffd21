//! The host's PCI devices, through VFIO (linux/vfio.h and linux/iommufd.h).
//!
//! The `vfio-ioctls` crate opens its files by path, which a jailed VMM cannot, and drops the result
//! of a reset. So the few requests that we need are made here.

mod device;
mod ioctl;

use std::ffi::CString;
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use anyhow::{Context, Result, ensure};
use casemate_jailer::inherited;
use casemate_protocol::machine::{Access, Passthrough};

pub use device::Device;
use ioctl::{Argument, call};

/// The devices of a guest, and the one address space that they share for DMA.
pub struct Domain {
    iommu: OwnedFd,
    /// With iommufd, the address space's id. Without, `iommu` is a container.
    space: Option<u32>,
    /// What KVM is to be told of: each group, or with iommufd each device.
    pub files: Vec<OwnedFd>,
}

impl Domain {
    /// Also gives the functions of each slot.
    pub fn open(passthrough: &Passthrough) -> Result<(Self, Vec<Vec<Device>>)> {
        let mut domain =
            Self { iommu: inherited(passthrough.iommu)?, space: None, files: Vec::new() };
        for group in &passthrough.groups {
            domain.add_group(inherited(*group)?)?;
        }
        let mut open = |name: &str, access| {
            let file = match access {
                Access::Group(index) => domain.open_in_group(index, name),
                Access::Device(file) => domain.attach(inherited(file)?),
            };
            file.and_then(|file| Device::new(name, file))
                .with_context(|| format!("cannot open {name}"))
        };
        let slots = passthrough.slots.iter().map(|slot| {
            slot.iter()
                .map(|function| open(&function.address, function.access))
                .collect::<Result<_>>()
        });
        let slots = slots.collect::<Result<_>>()?;
        Ok((domain, slots))
    }

    /// The addresses that the IOMMU can translate.
    pub fn ranges(&self) -> Result<Vec<Range<u64>>> {
        const CAPABILITY: u16 = 1;
        const MOST: u32 = 64;
        let mut pairs = [[0u64; 2]; MOST as usize];
        let count = if let Some(space) = self.space {
            let list = pairs.as_mut_ptr() as u64;
            let mut query = Argument::new(&[space, MOST, 0], &[list, 0]);
            // SAFETY: the kernel writes at most `MOST` pairs to `list`.
            unsafe { query.pass(&self.iommu, ioctl::IOAS_IOVA_RANGES) }?;
            query.u32(8)
        } else {
            let info = Argument::new(&[0; 5], &[]).ask(&self.iommu, ioctl::IOMMU_GET_INFO)?;
            let at =
                info.capability(16, CAPABILITY).context("the IOMMU gives no address ranges")?;
            for (index, pair) in pairs.iter_mut().enumerate() {
                *pair = [16, 24].map(|field| info.u64(at + field + 16 * index));
            }
            info.u32(at + 8)
        };
        let ranges = pairs.iter().take(count as usize);
        Ok(ranges.map(|[first, last]| *first..last.saturating_add(1)).collect())
    }

    /// Lets the devices reach `size` bytes of this process at `address`, and pins them.
    ///
    /// # Safety
    /// The devices, and so the guest, may write there at any time. It must be the guest's alone.
    pub unsafe fn map(&self, address: u64, host: *mut u8, size: u64) -> std::io::Result<()> {
        const READ_WRITE: u32 = 3;
        const FIXED_READ_WRITE: u32 = 7;
        let (mut argument, request) = match self.space {
            Some(space) => {
                let wide = [host as u64, size, address];
                (Argument::new(&[FIXED_READ_WRITE, space, 0], &wide), ioctl::IOAS_MAP)
            }
            None => {
                (Argument::new(&[READ_WRITE], &[host as u64, address, size]), ioctl::IOMMU_MAP_DMA)
            }
        };
        // SAFETY: the caller vouches for the memory.
        unsafe { argument.pass(&self.iommu, request) }
    }

    fn add_group(&mut self, group: OwnedFd) -> Result<()> {
        const VIABLE: u32 = 1;
        const TYPE_1_V2: usize = 3;
        let status = Argument::new(&[0], &[]).ask(&group, ioctl::GROUP_GET_STATUS)?;
        ensure!(status.u32(4) & VIABLE != 0, "a driver of the host holds part of its IOMMU group");
        let container = self.iommu.as_raw_fd();
        // SAFETY: the call only reads the number.
        unsafe { call(&group, ioctl::GROUP_SET_CONTAINER, &raw const container as usize) }
            .context("cannot attach its IOMMU group. Has the host interrupt remapping?")?;
        if self.files.is_empty() {
            // SAFETY: the call takes no pointer.
            unsafe { call(&self.iommu, ioctl::SET_IOMMU, TYPE_1_V2) }
                .context("VFIO refuses the IOMMU. Has the host interrupt remapping?")?;
        }
        self.files.push(group);
        Ok(())
    }

    fn open_in_group(&self, index: usize, name: &str) -> Result<OwnedFd> {
        let group = self.files.get(index).context("it has no group")?;
        let name = CString::new(name)?;
        // SAFETY: the call only reads the name, and returns a new descriptor that is ours.
        Ok(unsafe {
            OwnedFd::from_raw_fd(call(group, ioctl::GROUP_GET_DEVICE_FD, name.as_ptr() as usize)?)
        })
    }

    fn attach(&mut self, device: OwnedFd) -> Result<OwnedFd> {
        let iommu = self.iommu.as_raw_fd().cast_unsigned();
        let bound = Argument::new(&[0, iommu, 0], &[]).tell(&device, ioctl::DEVICE_BIND_IOMMUFD);
        bound.context("iommufd refuses it. Has the host interrupt remapping?")?;
        let space = match self.space {
            Some(space) => space,
            None => Argument::new(&[0, 0], &[]).tell(&self.iommu, ioctl::IOAS_ALLOC)?.u32(8),
        };
        self.space = Some(space);
        Argument::new(&[0, space], &[]).tell(&device, ioctl::DEVICE_ATTACH_IOMMUFD_PT)?;
        self.files.push(device.try_clone()?);
        Ok(device)
    }
}

/// Resets each device that can be, and checks that it answers afterwards. The outer error is one of
/// opening them.
pub fn reset(passthrough: &Passthrough) -> Result<Result<()>> {
    let (_domain, slots) = Domain::open(passthrough)?;
    let mut devices = slots
        .iter()
        .flatten()
        .zip(passthrough.slots.iter().flatten())
        .filter(|own| own.1.can_reset);
    Ok(devices.try_for_each(|(device, _)| {
        device.reset().with_context(|| format!("cannot reset {}", device.name))
    }))
}
