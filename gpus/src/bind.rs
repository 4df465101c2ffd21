//! Moves whole IOMMU groups between the host's drivers and VFIO.

use std::os::unix::fs::{chown, fchown};

use anyhow::{Context, Result, bail, ensure};

use crate::device::{find, group};
use crate::state::Locked;
use crate::{Address, Device, Host, VFIO, linked, names};

impl Host {
    /// Gives a device's group to VFIO, and lets `user` lease it. Returns the group.
    pub fn bind(&self, address: Address, user: Option<u32>) -> Result<Vec<Address>> {
        let bind = || {
            let (devices, mut locks) = self.hold_group(address)?;
            let number = devices[0].iommu_group.filter(|number| self.is_real_group(*number));
            let number = number.context(
                "no IOMMU covers it. Turn it on in the firmware, and boot with intel_iommu=on",
            )?;
            let is_loaded = self.root.join("sys/bus/pci/drivers").join(VFIO).exists();
            ensure!(is_loaded, "{VFIO} is not loaded. Run: sudo modprobe {VFIO}");
            for (device, lock) in devices.iter().zip(&mut locks).filter(|own| !own.0.is_bound()) {
                self.refuse_if_used(device)?;
                // With no driver, it may be where a `bind` that was killed left it.
                lock.change(|state| {
                    state.host_driver = device.driver.clone().or(state.host_driver.take())
                })?;
            }
            self.move_all(&devices, &vec![Some(VFIO.into()); devices.len()])?;
            if user.is_some() {
                let own_files =
                    devices.iter().flat_map(|own| names(&self.sysfs(own.address).join("vfio-dev")));
                let nodes =
                    own_files.map(|name| format!("devices/{name}")).chain([number.to_string()]);
                for node in nodes
                    .map(|node| self.root.join("dev/vfio").join(node))
                    .filter(|node| node.exists())
                {
                    chown(&node, user, None)
                        .with_context(|| format!("cannot give {} away", node.display()))?;
                }
                locks.iter().try_for_each(|lock| fchown(&lock.file, user, None))?;
            }
            Ok(devices.iter().map(|device| device.address).collect())
        };
        bind().with_context(|| format!("cannot bind {address}"))
    }

    /// Gives a device's group back to the drivers that it had. Returns the group.
    pub fn release(&self, address: Address) -> Result<Vec<Address>> {
        let release = || {
            let (devices, mut locks) = self.hold_group(address)?;
            let mut drivers = Vec::new();
            for (device, lock) in devices.iter().zip(&locks) {
                if device.is_bound() {
                    self.refuse_if_used(device)?;
                }
                let is_hosts = device.driver.as_ref().filter(|_| !device.is_bound());
                // The state may be a user's to write, so its word counts only for a driver that is loaded.
                let loaded = names(&self.root.join("sys/bus/pci/drivers"));
                drivers.push(
                    is_hosts
                        .or(lock.state.host_driver.as_ref().filter(|name| loaded.contains(name)))
                        .cloned(),
                );
            }
            self.move_all(&devices, &drivers)?;
            for lock in &mut locks {
                // The host is a tenant too.
                lock.change(|state| (state.host_driver, state.scrubbed) = (None, false))?;
                fchown(&lock.file, Some(rustix::process::geteuid().as_raw()), None)?;
            }
            anyhow::Ok(devices.iter().map(|device| device.address).collect())
        };
        release().with_context(|| format!("cannot release {address}"))
    }

    fn hold_group(&self, address: Address) -> Result<(Vec<Device>, Vec<Locked>)> {
        let all = self.survey()?;
        let devices = Vec::from_iter(group(&all, find(&all, address)?).cloned());
        let mut locks = self.lock_all(&devices)?;
        locks.iter_mut().try_for_each(|lock| lock.change(|state| state.holder = None))?;
        Ok((devices, locks))
    }

    /// On a failure, each gets back the driver that it had.
    fn move_all(&self, devices: &[Device], drivers: &[Option<String>]) -> Result<()> {
        let Err(error) = self.try_moves(devices, drivers) else { return Ok(()) };
        match self.try_moves(devices, &Vec::from_iter(devices.iter().map(|own| own.driver.clone())))
        {
            Ok(()) => Err(error.context("nothing was changed")),
            Err(also) => bail!("{error:#}. It could not be undone: {also:#}"),
        }
    }

    /// All are unbound first, since a host's driver cannot join a group that VFIO has a part of.
    fn try_moves(&self, devices: &[Device], drivers: &[Option<String>]) -> Result<()> {
        let current = |address| linked(&self.sysfs(address).join("driver"));
        let moves = devices.iter().map(|device| device.address).zip(drivers);
        let moves = Vec::from_iter(moves.filter(|(address, driver)| current(*address) != **driver));
        for &(address, driver) in &moves {
            // An empty override is none. That of VFIO also keeps other drivers off from then on.
            let only = driver.as_deref().filter(|driver| *driver == VFIO).unwrap_or("\n");
            (self.tell)(&self.sysfs(address).join("driver_override"), only)
                .with_context(|| format!("cannot choose the driver of {address}"))?;
            if let Some(old) = current(address) {
                let unbind = self.root.join(format!("sys/bus/pci/drivers/{old}/unbind"));
                (self.tell)(&unbind, &address.to_string())
                    .with_context(|| format!("{old} does not let go of {address}"))?;
            }
        }
        for (address, driver) in
            moves.into_iter().filter_map(|(address, driver)| Some((address, driver.as_ref()?)))
        {
            let bound = (self.tell)(
                &self.root.join(format!("sys/bus/pci/drivers/{driver}/bind")),
                &address.to_string(),
            );
            let failed = || format!("{driver} does not take {address}");
            bound.with_context(failed)?;
            ensure!(current(address).as_ref() == Some(driver), failed());
        }
        Ok(())
    }
}
