//! An IOMMU group, and whether it is fit to lease.

use crate::drivers::VFIO;
use crate::refusal::Refusal;
use crate::{Address, Device, Host, LeaseOptions, sysfs};

/// Drivers that may keep a bridge while VFIO has its group: they set `driver_managed_dma`.
const HARMLESS_DRIVERS: [&str; 2] = ["pcieport", "pci-stub"];

/// Devices that the IOMMU cannot keep apart.
pub struct Group {
    pub id: u32,
    /// What a guest would get, sorted.
    pub functions: Vec<Device>,
    /// The name and host driver of a member that vfio-pci cannot take: a bridge, or no PCI device.
    immovable: Option<(String, String)>,
}

impl Group {
    pub fn addresses(&self) -> impl Iterator<Item = Address> {
        self.functions.iter().map(|device| device.address)
    }

    /// Refuses a group that binding would not free from the host.
    pub fn check_movable(&self) -> Result<(), Refusal> {
        match self.immovable.clone() {
            Some((other, driver)) => Err(Refusal::Immovable { group: self.id, other, driver }),
            None => Ok(()),
        }
    }
}

impl Host {
    pub(crate) fn group_of(&self, device: &Device) -> Result<Group, Refusal> {
        let id = device.iommu_group.ok_or(Refusal::NoIommu)?;
        let members = self.path(format!("sys/kernel/iommu_groups/{id}/devices"));
        let mut group = Group { id, functions: Vec::new(), immovable: None };
        for name in sysfs::names(&members) {
            match name.parse().ok().and_then(|address| self.function(address)) {
                Some(member) if !member.is_bridge() => group.functions.push(member),
                _ => {
                    let driver = sysfs::link_name(members.join(&name).join("driver"));
                    if let Some(driver) = driver.filter(|d| !HARMLESS_DRIVERS.contains(&&**d)) {
                        group.immovable = Some((name, driver));
                    }
                }
            }
        }
        group.functions.sort_by_key(|member| member.address);
        // It may have been unplugged meanwhile.
        let present = group.addresses().any(|address| address == device.address);
        if present { Ok(group) } else { Err(Refusal::Missing) }
    }

    /// Refuses a group that has not been bound for this user. `asked` is the member that was named.
    pub(crate) fn check_ready(&self, group: &Group, asked: Address) -> Result<(), Refusal> {
        group.check_movable()?;
        let unbound = group.functions.iter().filter(|f| f.driver.as_deref() != Some(VFIO));
        if let Some(function) = unbound.min_by_key(|function| function.address != asked) {
            let other = function.address;
            let driver = function.driver.clone();
            if other == asked {
                return Err(Refusal::NotBound(driver));
            }
            return Err(Refusal::Shared { group: group.id, other, driver });
        }
        if !self.may_open(group) || !group.addresses().all(|a| self.store.may_lock(a)) {
            return Err(Refusal::NoPermission(rustix::process::geteuid().as_raw()));
        }
        Ok(())
    }

    /// Refuses a group that may carry something from one tenant to the next.
    pub(crate) fn check_condition(
        &self,
        group: &Group,
        options: &LeaseOptions,
    ) -> Result<(), Refusal> {
        for address in group.addresses().filter(|_| !options.allow_quarantined) {
            if let Some(reason) = self.store.state(address).quarantine {
                return Err(Refusal::Quarantined(address, reason));
            }
        }
        match group.functions.iter().find(|function| function.reset_methods.is_empty()) {
            Some(function) if !options.allow_no_reset => Err(Refusal::NoReset(function.address)),
            _ => Ok(()),
        }
    }
}
