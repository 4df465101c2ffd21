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
use casemate_jailer::ioctl::*;
use casemate_protocol::machine::{Access, Passthrough};
use iommufd_bindings::*;
use vfio_bindings::bindings::vfio::*;

pub use device::{CONFIG_REGION, Device, HostFunction, IrqIndex};
use ioctl::CAPABILITY_SPACE;

/// The devices of a guest, and the one address space that they share for DMA.
pub struct Domain {
    iommu: OwnedFd,
    /// With iommufd, the address space's id. Without, `iommu` is a container.
    ioas_id: Option<u32>,
    /// What KVM is to be told of: each group, or with iommufd each device.
    pub files: Vec<OwnedFd>,
}

impl Domain {
    /// Also gives the functions of each slot.
    pub fn open(passthrough: &Passthrough) -> Result<(Self, Vec<Vec<Device>>)> {
        let mut domain =
            Self { iommu: inherited(passthrough.iommu)?, ioas_id: None, files: Vec::new() };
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
        let range = |first, last: u64| first..last.saturating_add(1);
        if let Some(ioas_id) = self.ioas_id {
            let mut ranges = [iommu_iova_range::default(); 64];
            let request = iommu_ioas_iova_ranges {
                ioas_id,
                num_iovas: ranges.len().try_into()?,
                allowed_iovas: ranges.as_mut_ptr() as u64,
                ..Default::default()
            };
            // SAFETY: the kernel writes at most `num_iovas` entries to `ranges`.
            let reply = unsafe {
                ioctl::call_unchecked(&self.iommu, IOMMU_IOAS_IOVA_RANGES, request, &[])
            }?;
            let ranges = ranges.iter().take(reply.fields.num_iovas as usize);
            return Ok(ranges.map(|iovas| range(iovas.start, iovas.last)).collect());
        }
        let info = ioctl::call(&self.iommu, vfio_iommu_type1_info::default(), CAPABILITY_SPACE)?;
        let (list, ranges): (vfio_iommu_type1_info_cap_iova_range, _) = info
            .capability(info.fields.cap_offset, VFIO_IOMMU_TYPE1_INFO_CAP_IOVA_RANGE)
            .context("the IOMMU gives no address ranges")?;
        let ranges = ioctl::array::<vfio_iova_range>(ranges, list.nr_iovas);
        Ok(ranges.map(|iovas| range(iovas.start, iovas.end)).collect())
    }

    /// Lets the devices reach `size` bytes of this process at `iova`, and pins them.
    ///
    /// # Safety
    /// The devices, and so the guest, may write there at any time. It must be the guest's alone.
    pub unsafe fn map(&self, iova: u64, host: *mut u8, size: u64) -> std::io::Result<()> {
        if let Some(ioas_id) = self.ioas_id {
            let flags = iommufd_ioas_map_flags_IOMMU_IOAS_MAP_FIXED_IOVA
                | iommufd_ioas_map_flags_IOMMU_IOAS_MAP_READABLE
                | iommufd_ioas_map_flags_IOMMU_IOAS_MAP_WRITEABLE;
            let request = iommu_ioas_map {
                flags,
                ioas_id,
                user_va: host as u64,
                length: size,
                iova,
                ..Default::default()
            };
            // SAFETY: the caller vouches for the memory.
            return unsafe { ioctl::call_unchecked(&self.iommu, IOMMU_IOAS_MAP, request, &[]) }
                .map(drop);
        }
        let flags = VFIO_DMA_MAP_FLAG_READ | VFIO_DMA_MAP_FLAG_WRITE;
        let request = vfio_iommu_type1_dma_map { argsz: 0, flags, vaddr: host as u64, iova, size };
        // SAFETY: the caller vouches for the memory.
        unsafe { ioctl::call_unchecked(&self.iommu, VFIO_IOMMU_MAP_DMA, request, &[]) }.map(drop)
    }

    fn add_group(&mut self, group: OwnedFd) -> Result<()> {
        let status = ioctl::call(&group, vfio_group_status::default(), &[])?.fields;
        ensure!(
            status.flags & VFIO_GROUP_FLAGS_VIABLE != 0,
            "a driver of the host holds part of its IOMMU group"
        );
        let container = self.iommu.as_raw_fd();
        // SAFETY: the call only reads the number.
        unsafe { ioctl::raw(&group, VFIO_GROUP_SET_CONTAINER, &raw const container as usize) }
            .context("cannot attach its IOMMU group. Has the host interrupt remapping?")?;
        if self.files.is_empty() {
            // SAFETY: the call takes no pointer.
            unsafe { ioctl::raw(&self.iommu, VFIO_SET_IOMMU, VFIO_TYPE1v2_IOMMU as usize) }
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
            OwnedFd::from_raw_fd(ioctl::raw(
                group,
                VFIO_GROUP_GET_DEVICE_FD,
                name.as_ptr() as usize,
            )?)
        })
    }

    fn attach(&mut self, device: OwnedFd) -> Result<OwnedFd> {
        let request =
            vfio_device_bind_iommufd { iommufd: self.iommu.as_raw_fd(), ..Default::default() };
        // SAFETY: its one address is null, and with no flag set it is not read.
        unsafe { ioctl::call_unchecked(&device, VFIO_DEVICE_BIND_IOMMUFD, request, &[]) }
            .context("iommufd refuses it. Has the host interrupt remapping?")?;
        let pt_id = match self.ioas_id {
            Some(id) => id,
            None => ioctl::call(&self.iommu, iommu_ioas_alloc::default(), &[])?.fields.out_ioas_id,
        };
        self.ioas_id = Some(pt_id);
        ioctl::call(&device, vfio_device_attach_iommufd_pt { pt_id, ..Default::default() }, &[])?;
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
        .filter(|(_, function)| function.can_reset);
    Ok(devices.try_for_each(|(device, _)| {
        device.reset().with_context(|| format!("cannot reset {}", device.name))
    }))
}
