//! Runs one vCPU, and routes its accesses to devices.

use std::sync::Mutex;

use anyhow::{Context, Result, bail};
use kvm_ioctls::{VcpuExit, VcpuFd};

use crate::pci::Pci;
use crate::virtio::Transport;
use crate::{arch, lock};

/// What a vCPU can address besides RAM. Elsewhere reads give all ones and writes are lost.
pub struct Bus {
    pub ports: Mutex<arch::Ports>,
    /// By their [`arch::Slot`].
    pub transports: Vec<&'static Mutex<Transport>>,
    pub pci: Option<Pci>,
}

impl Bus {
    fn transport(&self, address: u64) -> Option<(&Mutex<Transport>, u32)> {
        let (index, offset) = arch::Slot::locate(address)?;
        Some((self.transports.get(index)?, offset))
    }
}

/// Returns when the guest powers off, resets or triple-faults.
pub fn run(vcpu: &mut VcpuFd, bus: &Bus) -> Result<()> {
    loop {
        match vcpu.run() {
            Ok(VcpuExit::IoIn(port, data)) => lock(&bus.ports).read(port, data),
            Ok(VcpuExit::IoOut(port, data)) => {
                if lock(&bus.ports).write(port, data).is_break() {
                    return Ok(());
                }
            }
            Ok(VcpuExit::MmioRead(address, data)) => match (bus.transport(address), &bus.pci) {
                (Some((transport, offset)), _) => lock(transport).read(offset, data),
                (None, Some(pci)) => pci.read(address, data),
                (None, None) => data.fill(0xff),
            },
            Ok(VcpuExit::MmioWrite(address, data)) => match (bus.transport(address), &bus.pci) {
                (Some((transport, offset)), _) => lock(transport).write(offset, data),
                (None, Some(pci)) => pci.write(address, data)?,
                (None, None) => {}
            },
            Ok(VcpuExit::Shutdown | VcpuExit::SystemEvent(..)) => return Ok(()),
            Ok(exit) => bail!("KVM cannot run the guest: {exit:?}"),
            // EAGAIN is how a secondary vCPU comes back from waiting to be started.
            Err(error) if [libc::EINTR, libc::EAGAIN].contains(&error.errno()) => {}
            Err(error) => return Err(error).context("KVM cannot run the guest"),
        }
    }
}
