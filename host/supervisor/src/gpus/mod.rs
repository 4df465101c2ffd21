//! The host's devices that a sandbox has leased, from their first reset to their release.

mod reset;

use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use casemate_gpus::{Access, Device, Host, Lease, LeaseOptions};
use casemate_jailer::Jail;
use casemate_protocol::machine::{self, Function, Passthrough};
use casemate_record::{Event, Reset};

use crate::jails::Jails;
use crate::lock;
use crate::spec::GpuRequest;

/// The layer that each vendor's GPUs need.
const DRIVERS: [(u16, &str); 2] = [(0x10de, "nvidia"), (0x1002, "amdgpu")];
/// What VFIO pins besides the guest's memory, with room to spare.
const PINNING_SLACK: u64 = 16 << 20;

/// One lease for each IOMMU group. With none, nothing here does anything.
#[derive(Default)]
pub struct Gpus {
    /// In the order of the guest's buses.
    pub leases: Vec<Lease>,
    /// Whether the record says that this sandbox has them.
    is_taken: bool,
    /// Whether all were reset, so that its guest may have had them.
    is_used: bool,
    /// The id of the run that has just scrubbed them.
    pub(crate) scrubbed_by: Option<String>,
    /// While this holds a reason, their release is a quarantine.
    pub(crate) fault: Arc<Mutex<Option<String>>>,
}

impl Gpus {
    /// Leases them all, or none.
    pub fn lease(request: &GpuRequest, holder: &str, allow_quarantined: bool) -> Result<Self> {
        if request.wants.is_empty() {
            return Ok(Self::default());
        }
        let terms = LeaseOptions {
            holder: holder.into(),
            allow_no_reset: request.allow_no_reset,
            allow_quarantined,
        };
        Ok(Self { leases: Host::system().lease(&request.wants, &terms)?, ..Self::default() })
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.leases.is_empty()
    }

    /// The name of the layer that its GPUs need.
    pub fn driver(&self) -> Option<String> {
        let mut gpus = self.devices().filter(|device| device.is_gpu);
        gpus.find_map(|gpu| DRIVERS.iter().find(|own| own.0 == gpu.vendor_id))
            .map(|own| own.1.into())
    }

    /// The sizes of all their BARs together.
    pub(crate) fn bar_mib(&self) -> u32 {
        (self.leases.iter().map(Lease::bar_bytes).sum::<u64>() >> 20).try_into().unwrap_or(u32::MAX)
    }

    /// Fails if the host no longer confines them.
    pub(crate) fn recheck(&self) -> Result<()> {
        Ok(self.leases.iter().try_for_each(Lease::recheck)?)
    }

    /// Records the leases, and resets the devices for their new tenant.
    pub(crate) fn acquire(&mut self, jails: &Jails) -> Result<()> {
        for lease in &self.leases {
            let history = lease.history();
            for device in lease.devices() {
                jails.recorder.record(&Event::GpuLease {
                    address: device.address.to_string(),
                    model: device.model.clone(),
                    iommu_group: device.iommu_group,
                    numa_node: device.numa_node,
                    reset_methods: device.reset_methods.clone(),
                    abandoned: history.abandoned,
                })?;
                jails.recorder.record(&Event::GpuScrub {
                    address: device.address.to_string(),
                    scrubbed: history.scrubbed,
                    by: self.scrubbed_by.clone(),
                })?;
            }
        }
        self.is_taken = true;
        self.leases.iter_mut().try_for_each(|lease| reset::reset(lease, Reset::Before, jails))?;
        self.is_used = true;
        Ok(self.leases.iter_mut().try_for_each(Lease::begin)?)
    }

    /// Gives the devices to the VMM that is to run the guest.
    pub(crate) fn pass(&self, jail: &mut Jail, memory_mib: u32) -> Result<Passthrough> {
        let first = self.devices().next().context("there is no device")?;
        jail.allow_vfio((u64::from(memory_mib) << 20) + PINNING_SLACK);
        if let Some(node) =
            first.numa_node.filter(|_| self.devices().all(|own| own.numa_node == first.numa_node))
        {
            jail.bind_to_numa_node(node, &Host::system().node_cpus(node)?);
        }
        let has_peers = self.devices().filter(|device| device.is_gpu).count() > 1;
        open(&self.leases, has_peers, jail)
    }

    /// Resets the devices once the guest has gone. Each gets its turn, whatever becomes of the others.
    pub(crate) fn release(&mut self, jails: &Jails) -> Result<()> {
        if !std::mem::take(&mut self.is_taken) {
            return Ok(());
        }
        let is_used = std::mem::take(&mut self.is_used);
        let fault = lock(&self.fault).take();
        let give_back = |lease: &mut Lease| {
            let quarantined = fault.as_ref().map_or(Ok(()), |reason| lease.quarantine(reason));
            let reset = match is_used {
                true => reset::reset(lease, Reset::After, jails).and_then(|()| Ok(lease.finish()?)),
                false => Ok(()),
            };
            let release = |device: &Device| {
                let address = device.address.to_string();
                let quarantined = device.quarantine.is_some();
                jails.recorder.record(&Event::GpuRelease { address, quarantined })
            };
            let recorded = lease.devices().iter().try_for_each(release);
            quarantined.map_err(Into::into).and(reset).and(recorded)
        };
        self.leases.iter_mut().map(give_back).fold(Ok(()), Result::and)
    }

    pub(crate) fn devices(&self) -> impl Iterator<Item = &Device> {
        self.leases.iter().flat_map(Lease::devices)
    }
}

/// Opens the devices, and passes their descriptors into a jail.
fn open(leases: &[Lease], peer_to_peer: bool, jail: &mut Jail) -> Result<Passthrough> {
    let mut iommu = None;
    let mut groups = Vec::new();
    let mut slots = Vec::new();
    for lease in leases {
        // iommufd cannot map one device's BARs for another.
        let access = if peer_to_peer { lease.open_group() } else { lease.open() }?;
        if iommu.is_none() {
            iommu = Some(jail.pass(Host::system().open_iommu(&access)?));
        }
        let ways = match access {
            Access::Iommufd(files) => Vec::from_iter(
                files.into_iter().map(|file| machine::Access::Device(jail.pass(file))),
            ),
            Access::Group(group) => {
                groups.push(jail.pass(group));
                vec![machine::Access::Group(groups.len() - 1); lease.devices().len()]
            }
        };
        let functions: Vec<_> = lease.devices().iter().zip(ways).collect();
        let function = |(device, access): &(&Device, machine::Access)| Function {
            address: device.address.to_string(),
            access: *access,
            can_reset: !device.reset_methods.is_empty(),
        };
        let by_slot = functions.chunk_by(|a, b| a.0.address.same_slot(b.0.address));
        slots.extend(by_slot.map(|slot| slot.iter().map(function).collect()));
    }
    Ok(Passthrough { iommu: iommu.context("there is no device")?, groups, slots, peer_to_peer })
}
