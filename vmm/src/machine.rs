//! Puts a virtual machine together and runs it.

use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd, IntoRawFd};
use std::sync::{Arc, Mutex};
use std::thread;

use anyhow::{Context, Result, ensure};
use casemate_jailer::inherited;
use casemate_protocol::machine::{MAX_CPUS, MAX_MEMORY_MIB, Machine};
use event_manager::{EventManager, EventOps, EventSet, Events, MutEventSubscriber, SubscriberOps};
use kvm_ioctls::{IoEventAddress, Kvm, NoDatamatch, VmFd};
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use crate::memory::{self, Memory};
use crate::vcpu::{self, Bus};
use crate::virtio::{Balloon, Block, Device, Entropy, Transport, Vsock};
use crate::{arch, finish, lock, pci};

/// Returns only with an error. Otherwise the vCPU that sees the guest stop ends the process.
pub fn run(machine: &Machine) -> Result<()> {
    ensure!((1..=MAX_CPUS).contains(&machine.cpus), "a guest has 1 to {MAX_CPUS} vCPUs");
    ensure!((2..=MAX_MEMORY_MIB).contains(&machine.memory_mib), "no guest has that much memory");
    // SAFETY: the descriptor is open, and its ownership moves to `Kvm`.
    let kvm = unsafe { Kvm::from_raw_fd(inherited(machine.kvm)?.into_raw_fd()) };
    let (mut kernel, mut initramfs): (File, File) =
        (inherited(machine.kernel)?.into(), inherited(machine.initramfs)?.into());
    let devices = devices(machine)?;

    let vm = Arc::new(kvm.create_vm().context("cannot create a KVM virtual machine")?);
    // Memory goes first: each slot waits out a grace period, which is slow once the VM has more.
    let memory = memory::create(&vm, &arch::ram(u64::from(machine.memory_mib) << 20))?;
    arch::create_interrupt_controller(&vm).context("cannot create the interrupt controller")?;
    let entry = arch::load(memory, &mut kernel, &mut initramfs, &machine.cmdline)?;
    drop((kernel, initramfs));
    let pci =
        machine.passthrough.as_ref().map(|own| pci::build(&kvm, &vm, memory, own)).transpose()?;
    arch::describe(memory, machine.cpus, devices.len(), pci.as_ref())?;
    let vcpus = arch::create_vcpus(&kvm, &vm, memory, machine.cpus, &entry)?;

    let mut events = EventManager::new()?;
    let mut transports = Vec::new();
    for (index, device) in devices.into_iter().enumerate() {
        let attached = attach(&vm, memory, index, device)?;
        transports.push(attached.transport);
        events.add_subscriber(attached);
    }
    let ports = Mutex::new(arch::Ports::new(&vm)?);
    let bus: &Bus = Box::leak(Box::new(Bus { ports, transports, pci }));
    // Each keeps its descriptor until the process ends: the supervisor counts them.
    for (index, mut vcpu) in vcpus.into_iter().enumerate().rev() {
        let thread = thread::Builder::new().name(format!("vcpu{index}"));
        thread.spawn(move || finish(vcpu::run(&mut vcpu, bus))).context("cannot start a vCPU")?;
    }
    loop {
        events.run()?;
    }
}

fn devices(machine: &Machine) -> Result<Vec<Box<dyn Device>>> {
    let mut devices: Vec<Box<dyn Device>> = Vec::new();
    for disk in &machine.disks {
        devices.push(Box::new(Block::new(inherited(disk.file)?.into(), &disk.serial)?));
    }
    if let Some(vsock) = &machine.vsock {
        devices.push(Box::new(Vsock::inherit(vsock)?));
    }
    if machine.entropy {
        devices.push(Box::new(Entropy));
    }
    if machine.balloon {
        // The devices would keep the pages that the guest gave back, and it would get new ones.
        ensure!(machine.passthrough.is_none(), "a guest with devices can have no balloon");
        devices.push(Box::new(Balloon));
    }
    Ok(devices)
}

/// A device on the event loop. Its kicks and interrupts pass through KVM, and stop no vCPU.
struct Attached {
    transport: &'static Mutex<Transport>,
    kick: EventFd,
}

fn attach(
    vm: &VmFd,
    memory: &'static Memory,
    index: usize,
    device: Box<dyn Device>,
) -> Result<Attached> {
    let slot = arch::Slot::new(index)?;
    let new_event = || EventFd::new(EFD_NONBLOCK | EFD_CLOEXEC);
    let (kick, interrupt) = (new_event()?, new_event()?);
    // One for all of its queues, since each registration is slow.
    let doorbell = IoEventAddress::Mmio(u64::from(slot.address) + Transport::DOORBELL);
    vm.register_ioevent(&kick, &doorbell, NoDatamatch)?;
    vm.register_irqfd(&interrupt, slot.irq)?;
    let transport = Transport::new(device, memory, interrupt)?;
    Ok(Attached { transport: Box::leak(Box::new(Mutex::new(transport))), kick })
}

impl MutEventSubscriber for Attached {
    fn init(&mut self, ops: &mut EventOps) {
        // On edges, so that a device that the guest has stopped does not spin the loop, and a
        // kick needs no read.
        let sources = [Some(self.kick.as_raw_fd()), lock(self.transport).host_events()];
        for source in sources.into_iter().flatten() {
            if let Err(error) =
                ops.add(Events::new_raw(source, EventSet::IN | EventSet::EDGE_TRIGGERED))
            {
                finish(Err(error).context("cannot watch a device"));
            }
        }
    }

    fn process(&mut self, _: Events, _: &mut EventOps) {
        lock(self.transport).work();
    }
}
