//! Gives each IOMMU group to one run at a time.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, bail};

use crate::device::{find, group};
use crate::state::{Locked, State};
use crate::{Device, Host, Want, names};

/// On what terms devices are leased.
#[derive(Default)]
pub struct Terms {
    /// The run's id.
    pub holder: String,
    /// Whether to take a device that cannot be reset.
    pub allow_no_reset: bool,
    /// Whether to take one that is quarantined.
    pub allow_quarantined: bool,
}

/// One IOMMU group. The kernel ends the lease with its process, however that ends.
pub struct Lease {
    root: PathBuf,
    holder: String,
    devices: Vec<Device>,
    locks: Vec<Locked>,
}

/// What became of a group before now.
pub struct History {
    /// Whether its last tenant's supervisor ended without resetting it.
    pub abandoned: bool,
    /// Whether it has been scrubbed since its last tenant.
    pub scrubbed: bool,
}

/// The way to a group's functions.
pub enum Access {
    /// A file for each, for iommufd.
    Iommufd(Vec<File>),
    /// The group's, for a container.
    Group(File),
}

impl Host {
    /// Leases all that is wanted, or nothing.
    pub fn lease(&self, wants: &[Want], terms: &Terms) -> Result<Vec<Lease>> {
        let (all, mut leases, mut count) = (self.survey()?, Vec::new(), 0);
        for want in wants {
            match *want {
                Want::Count(more) => count += usize::from(more),
                Want::Device(address) if has(&leases, find(&all, address)?) => {}
                Want::Device(address) => {
                    let lease = self.lease_group(find(&all, address)?, &all, terms);
                    leases.push(lease.with_context(|| format!("cannot pass {address} through"))?);
                }
            }
        }
        let (mut taken, mut refusal) = (0, None);
        for gpu in self.by_preference(&all, count, terms) {
            if taken < count && !has(&leases, gpu) {
                match self.lease_group(gpu, &all, terms) {
                    Ok(lease) => {
                        taken += lease.devices.iter().filter(|device| device.is_gpu).count();
                        leases.push(lease);
                    }
                    Err(error) => {
                        refusal = refusal.or(Some(format!("of {}: {error:#}", gpu.address)))
                    }
                }
            }
        }
        if taken < count {
            let why = refusal.map_or("this host has no more".into(), |why| format!("and {why}"));
            bail!(
                "cannot lease {count} GPU{}: {taken} can be had, {why}",
                if count > 1 { "s" } else { "" }
            );
        }
        Ok(leases)
    }

    /// `/dev/iommu` or `/dev/vfio/vfio`, whichever goes with `access`.
    pub fn open_iommu(&self, access: &Access) -> Result<File> {
        open(self.root.join(if matches!(access, Access::Group(_)) {
            "dev/vfio/vfio"
        } else {
            "dev/iommu"
        }))
    }

    /// The GPUs, first those of the fullest node that still has `count` free, so that others stay whole.
    fn by_preference<'a>(&self, all: &'a [Device], count: usize, terms: &Terms) -> Vec<&'a Device> {
        let (mut gpus, mut free) =
            (Vec::from_iter(all.iter().filter(|own| own.is_gpu && count > 0)), BTreeMap::new());
        for gpu in &gpus {
            let is_free =
                self.objection(gpu, all, terms).is_none() && self.holder(gpu.address).is_none();
            *free.entry(gpu.numa_node).or_insert(0) += usize::from(is_free);
        }
        gpus.sort_by_key(|gpu| {
            (free[&gpu.numa_node] < count, free[&gpu.numa_node].abs_diff(count), gpu.numa_node)
        });
        gpus
    }

    fn lease_group(&self, device: &Device, all: &[Device], terms: &Terms) -> Result<Lease> {
        let refuse = |device, all| {
            self.objection(device, all, terms).map_or(Ok(()), |why| Err(anyhow!(why)))
        };
        refuse(device, all)?;
        let mut devices = Vec::from_iter(group(all, device).filter(|own| own.is_bound()).cloned());
        let mut locks = self.lock_all(&devices)?;
        // Its last holder may have quarantined it since the survey.
        devices
            .iter_mut()
            .zip(&locks)
            .for_each(|(own, lock)| own.quarantine = lock.state.quarantine.clone());
        refuse(find(&devices, device.address)?, &devices)?;
        for lock in &mut locks {
            lock.change(|state| state.holder = Some(terms.holder.clone()))?;
        }
        Ok(Lease { root: self.root.clone(), holder: terms.holder.clone(), devices, locks })
    }

    /// In order, so that of two who want a group, one gets all of it.
    pub(crate) fn lock_all(&self, devices: &[Device]) -> Result<Vec<Locked>> {
        let lock = |Device { address, .. }: &Device| {
            let holder = || {
                self.holder(*address).map_or("another process".into(), |run| format!("run {run}"))
            };
            self.lock(*address)?.with_context(|| format!("{} holds it", holder()))
        };
        devices.iter().map(lock).collect()
    }
}

impl Lease {
    /// The group's functions that VFIO holds, in order.
    pub fn devices(&self) -> &[Device] {
        &self.devices
    }

    /// As it stands.
    pub fn history(&self) -> History {
        let states = || self.locks.iter().map(|lock| &lock.state);
        History {
            abandoned: states().any(|own| own.tenant.is_some()),
            scrubbed: states().all(|own| own.scrubbed),
        }
    }

    /// By iommufd if the host has it, and otherwise by the group.
    pub fn open(&self) -> Result<Access> {
        let own_file = |device: &Device| {
            let name =
                names(&self.root.join(format!("sys/bus/pci/devices/{}/vfio-dev", device.address)))
                    .pop()?;
            open(self.root.join("dev/vfio/devices").join(name)).ok()
        };
        let files = open(self.root.join("dev/iommu"))
            .ok()
            .and_then(|_| self.devices.iter().map(own_file).collect());
        files.map_or_else(|| self.open_group(), |files| Ok(Access::Iommufd(files)))
    }

    /// By the group, whatever else the host has.
    pub fn open_group(&self) -> Result<Access> {
        let number = self
            .devices
            .first()
            .and_then(|device| device.iommu_group)
            .context("it has no group")?;
        open(self.root.join(format!("dev/vfio/{number}"))).map(Access::Group)
    }

    /// Stores that a tenant is about to have it.
    pub fn begin(&mut self) -> Result<()> {
        let tenant = Some(self.holder.clone());
        self.change(|state| (state.tenant, state.scrubbed) = (tenant.clone(), false))
    }

    /// Stores that it has been reset since.
    pub fn finish(&mut self) -> Result<()> {
        self.change(|state| state.tenant = None)
    }

    /// Stores that it has been scrubbed.
    pub fn mark_scrubbed(&mut self) -> Result<()> {
        self.change(|state| state.scrubbed = true)
    }

    /// Keeps it from further tenants.
    pub fn quarantine(&mut self, reason: &str) -> Result<()> {
        self.change(|state| state.quarantine = Some(reason.into()))
    }

    /// Undoes that.
    pub fn lift_quarantine(&mut self) -> Result<()> {
        self.change(|state| state.quarantine = None)
    }

    fn change(&mut self, change: impl Fn(&mut State)) -> Result<()> {
        self.locks.iter_mut().try_for_each(|lock| lock.change(&change))
    }
}

fn has(leases: &[Lease], device: &Device) -> bool {
    leases.iter().flat_map(Lease::devices).any(|own| own.address == device.address)
}

fn open(path: PathBuf) -> Result<File> {
    File::options()
        .read(true)
        .write(true)
        .open(&path)
        .with_context(|| format!("cannot open {}", path.display()))
}
