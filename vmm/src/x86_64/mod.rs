//! Everything that is particular to x86-64.

mod acpi;
mod boot;
mod cpu;
mod cpuid;
mod layout;
mod ports;

pub use acpi::describe;
pub use boot::load;
pub use cpu::create_vcpus;
pub use layout::{Slot, ram};
pub use ports::Ports;

/// Creates KVM's own local APICs and I/O APIC. There is no PIT: guests use kvmclock and the TSC
/// deadline timer.
pub fn create_interrupt_controller(vm: &kvm_ioctls::VmFd) -> Result<(), kvm_ioctls::Error> {
    vm.set_tss_address(layout::KVM_TSS)?;
    vm.create_irq_chip()
}
