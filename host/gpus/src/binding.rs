//! Taking a whole group from the host, and giving it back.

use std::fs;
use std::os::unix::fs::{MetadataExt, lchown};

use crate::drivers::{Binding, Target, VFIO};
use crate::error::{Error, Result, cannot, require};
use crate::group::Group;
use crate::lock::Lock;
use crate::{Address, Host};

impl Host {
    /// Moves the device's whole group to vfio-pci, or none of it, and returns the group's functions.
    /// With `user`, that uid is given the group's nodes and state. Without, their owner stays.
    pub fn bind(&self, address: Address, user: Option<u32>) -> Result<Vec<Address>> {
        self.bind_group(address, user).map_err(|error| Error::Bind(address, error.into()))
    }

    /// Gives the device's whole group back to the drivers that it had, or none of it, and returns
    /// the group's functions. History and quarantine are kept.
    pub fn release(&self, address: Address) -> Result<Vec<Address>> {
        self.release_group(address).map_err(|error| Error::Release(address, error.into()))
    }

    fn bind_group(&self, address: Address, user: Option<u32>) -> Result<Vec<Address>> {
        // To chown(2), it means "no change".
        require!(user != Some(u32::MAX), NotFound, "{} is not a user's id", u32::MAX);
        let group = self.isolated_group(address, self.interrupts())?;
        group.check_movable()?;
        self.check_loaded(VFIO)?;
        let locks = self.lock_for_moving(&group)?;
        let moving: Vec<_> = group.addresses().filter(|a| !self.binding(*a).is_vfio()).collect();
        self.check_idle(&group, &moving, address)?;
        for &function in &moving {
            let mut now = self.binding(function);
            // Unless it is settled, it may be where a crash left it, and the record knows better.
            if now.is_on_host_driver() || self.store.saved_binding(function)?.is_none() {
                now.driver_override.take_if(|driver| driver == VFIO);
                self.store.save_binding(function, now)?;
            }
        }
        let moves: Vec<_> = moving.iter().map(|a| (*a, Target::Exactly(Binding::vfio()))).collect();
        self.move_all(&moves, || user.map_or(Ok(()), |uid| self.chown(&group, &locks, uid)))?;
        Ok(group.addresses().collect())
    }

    fn release_group(&self, address: Address) -> Result<Vec<Address>> {
        let group = self.group_of(address)?;
        let locks = self.lock_for_moving(&group)?;
        self.check_idle(&group, &[], address)?;
        let mut moves = Vec::new();
        for function in group.addresses() {
            let now = self.binding(function);
            if now.is_on_host_driver() {
                // It was never taken, or a reboot has given it back.
                continue;
            }
            if now.driver.is_some() && !now.is_vfio() {
                // Only its override has changed. Its driver may be in use, and stays.
                let saved = self.store.saved_binding(function)?.unwrap_or_default();
                moves.push((function, Target::Exactly(Binding { driver: now.driver, ..saved })));
            } else if let Some(saved) = self.store.saved_binding(function)? {
                saved.driver.iter().try_for_each(|driver| self.check_loaded(driver))?;
                moves.push((function, Target::Exactly(saved)));
            } else if now.names_vfio() {
                moves.push((function, Target::Probe));
            }
        }
        let us = rustix::process::geteuid().as_raw();
        self.move_all(&moves, || locks.iter().try_for_each(|lock| self.store.chown(lock, us)))?;
        group.addresses().try_for_each(|function| self.store.remove_binding(function))?;
        Ok(group.addresses().collect())
    }

    fn lock_for_moving(&self, group: &Group) -> Result<Vec<Lock>> {
        let owner = fs::metadata(self.path("sys/bus/pci/drivers")).map_or(0, |m| m.uid());
        let us = rustix::process::geteuid();
        let is_allowed = us.is_root() || us.as_raw() == owner;
        require!(is_allowed, PermissionDenied, "only root can change drivers. Use sudo");
        let _directory_lock = self.store.lock_directory();
        self.store.lock(group)
    }

    fn chown(&self, group: &Group, locks: &[Lock], uid: u32) -> Result<()> {
        let nodes = self.vfio_nodes(group);
        require!(
            !nodes.is_empty(),
            NotFound,
            "its nodes are not in /dev/vfio. Mount devtmpfs on /dev"
        );
        locks.iter().try_for_each(|lock| self.store.chown(lock, uid))?;
        nodes.iter().try_for_each(|node| {
            let action = format!("give {} to {uid}", node.display());
            lchown(node, Some(uid), None).map_err(cannot(action))
        })
    }
}
