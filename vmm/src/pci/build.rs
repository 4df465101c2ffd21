//! Opens the host's devices, and puts them in a guest.

use std::os::fd::AsRawFd;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use casemate_protocol::machine::{MAX_SLOTS, Passthrough};
use kvm_bindings::{KVM_DEV_VFIO_FILE, KVM_DEV_VFIO_FILE_ADD, kvm_create_device, kvm_device_attr};
use kvm_bindings::{kvm_device_type_KVM_DEV_TYPE_VFIO, kvm_userspace_memory_region};
use kvm_ioctls::{Kvm, VmFd};
use vm_memory::{GuestMemoryBackend, GuestMemoryRegion};

use super::config::Layout;
use super::function::Function;
use super::pci_regs::{PCI_COMMAND, PCI_COMMAND_MEMORY};
use super::placement::AddressAllocator;
use super::vectors::{InterruptController, Routes};
use super::{Pci, port};
use crate::arch;
use crate::memory::Memory;
use crate::vfio::{CONFIG_REGION, Device, Domain, HostFunction};

pub fn build(
    kvm: &Kvm,
    vm: &Arc<VmFd>,
    memory: &'static Memory,
    passthrough: &Passthrough,
) -> Result<Pci> {
    let (domain, slots) = Domain::open(passthrough)?;
    add_to_kvm(vm, &domain).context("cannot tell KVM of the devices")?;
    for region in memory.iter() {
        // SAFETY: it is the guest's RAM, which is never unmapped.
        unsafe { domain.map(region.start_addr().0, region.as_ptr(), region.len()) }
            .context("cannot pin the guest's memory for DMA")?;
    }
    let mut spaces = arch::bar_spaces(kvm, memory)?.map(AddressAllocator);
    if passthrough.peer_to_peer {
        let reachable = domain.ranges()?;
        spaces.iter_mut().for_each(|space| space.restrict(&reachable));
    }

    let mut pci = Pci::new();
    let routes = Arc::new(Routes::new(vm.clone()));
    let mut memory_slots = u32::try_from(memory.num_regions())?..;
    for devices in slots {
        let name = devices.first().context("a slot has no device")?.name.clone();
        let add = || {
            let mut layouts = devices.iter().map(layout).collect::<Result<Vec<_>>>()?;
            pci.add_port(&mut spaces, &mut layouts, devices[0].atomics)?;
            for (device, layout) in devices.iter().zip(&layouts) {
                enable(device)?;
                let peers = passthrough.peer_to_peer.then_some(&domain);
                map_bars(vm, &mut memory_slots, device, layout, peers)?;
            }
            let devices =
                devices.into_iter().map(|device| Box::new(device) as Box<dyn HostFunction>);
            pci.add_functions(
                devices.zip(layouts).collect(),
                routes.clone(),
                passthrough.peer_to_peer,
            );
            anyhow::Ok(())
        };
        add().with_context(|| format!("cannot pass {name} through"))?;
    }
    // Its mappings last as long as its descriptors do.
    std::mem::forget(domain);
    Ok(pci)
}

impl Pci {
    pub(super) fn new() -> Self {
        Self {
            bridges: vec![Mutex::new(port::host_bridge())],
            slots: Vec::new(),
            bars: Vec::new(),
            windows: Vec::new(),
        }
    }

    /// Places the BARs of one slot, below 4 GiB and above, and adds the port that holds them.
    pub(super) fn add_port(
        &mut self,
        [low, high]: &mut [AddressAllocator; 2],
        layouts: &mut [Layout],
        atomics: u32,
    ) -> Result<()> {
        ensure!(self.slots.len() < MAX_SLOTS, "a guest has at most {MAX_SLOTS} devices");
        ensure!((1..=8).contains(&layouts.len()), "a device has 1 to 8 functions");
        let mut place = |space: &mut AddressAllocator, is_high| {
            space.place(
                layouts
                    .iter_mut()
                    .flat_map(|layout| &mut layout.bars)
                    .filter(|bar| bar.is_high() == is_high),
            )
        };
        let windows = [place(low, false)?, place(high, true)?];
        let port = port::root_port(self.last_bus() + 1, &windows, &layouts[0], atomics);
        self.bridges.push(Mutex::new(port));
        let [_, high] = windows;
        self.windows.extend((!high.is_empty()).then_some(high));
        Ok(())
    }

    /// Puts functions below the last port.
    pub(super) fn add_functions(
        &mut self,
        functions: Vec<(Box<dyn HostFunction>, Layout)>,
        controller: Arc<dyn InterruptController>,
        has_peers: bool,
    ) {
        let slot = self.slots.len();
        let is_multifunction = functions.len() > 1;
        let mut added = Vec::new();
        for (host, layout) in functions {
            for bar in &layout.bars {
                self.bars
                    .push((bar.address..bar.address + bar.size, [slot, added.len(), bar.index]));
            }
            let view = layout.filter(is_multifunction, has_peers);
            added.push(Mutex::new(Function::new(host, controller.clone(), &layout, view)));
        }
        self.slots.push(added);
    }
}

/// KVM must know of devices whose DMA may bypass the CPU's caches.
fn add_to_kvm(vm: &VmFd, domain: &Domain) -> Result<()> {
    let mut wanted =
        kvm_create_device { type_: kvm_device_type_KVM_DEV_TYPE_VFIO, fd: 0, flags: 0 };
    let kvm_device = vm.create_device(&mut wanted)?;
    for file in domain.files.iter().map(AsRawFd::as_raw_fd) {
        let group = KVM_DEV_VFIO_FILE;
        let attr = KVM_DEV_VFIO_FILE_ADD.into();
        kvm_device.set_device_attr(&kvm_device_attr {
            flags: 0,
            group,
            attr,
            addr: &raw const file as u64,
        })?;
    }
    std::mem::forget(kvm_device);
    Ok(())
}

fn layout(device: &Device) -> Result<Layout> {
    let mut raw = vec![0; device.regions[CONFIG_REGION].size.try_into()?];
    device.read(CONFIG_REGION, 0, &mut raw).context("cannot read its configuration")?;
    Ok(Layout::new(raw, &Vec::from_iter(device.regions.iter().map(|region| region.size))))
}

/// Its BARs can be mapped only while it decodes memory.
fn enable(device: &Device) -> Result<()> {
    device
        .write(CONFIG_REGION, PCI_COMMAND as u64, &PCI_COMMAND_MEMORY.to_le_bytes()[..1])
        .context("cannot enable it")
}

/// With `peers`, the other devices can reach the BARs too.
fn map_bars(
    vm: &VmFd,
    memory_slots: &mut impl Iterator<Item = u32>,
    device: &Device,
    layout: &Layout,
    peers: Option<&Domain>,
) -> Result<()> {
    for bar in &layout.bars {
        for (area, slot) in
            layout.direct(bar, &device.regions[bar.index].areas).iter().zip(&mut *memory_slots)
        {
            let failed = |how| format!("cannot map its BAR {} {how}", bar.index);
            let host = device.map(bar.index, area).with_context(|| failed("from VFIO"))?;
            let guest_phys_addr = bar.address + area.start;
            let memory_size = area.end - area.start;
            let region = kvm_userspace_memory_region {
                slot,
                flags: 0,
                guest_phys_addr,
                memory_size,
                userspace_addr: host as u64,
            };
            // SAFETY: the mapping is as long as the slot, is the guest's device, and is never unmapped.
            unsafe {
                vm.set_user_memory_region(region).with_context(|| failed("into the guest"))?;
                let mapped = peers.map(|domain| domain.map(guest_phys_addr, host, memory_size));
                mapped.transpose().with_context(|| failed("for its peers"))?;
            }
        }
    }
    Ok(())
}
