//! Saves and restores what KVM holds: the vCPUs, the interrupt controllers and the clock.
//!
//! The order of the calls matters (Linux's Documentation/virt/kvm/api.rst, and arch/x86/kvm/x86.c).

use anyhow::{Context, Result, ensure};
use kvm_bindings::{KVM_IRQCHIP_IOAPIC, KVM_IRQCHIP_PIC_MASTER, KVM_IRQCHIP_PIC_SLAVE};
use kvm_bindings::{Msrs, kvm_clock_data, kvm_irqchip, kvm_msr_entry};
use kvm_ioctls::{VcpuFd, VmFd};

use super::Model;
use crate::state::{Reader, Writer};

const CHIPS: [u32; 3] = [KVM_IRQCHIP_PIC_MASTER, KVM_IRQCHIP_PIC_SLAVE, KVM_IRQCHIP_IOAPIC];

const TSC: u32 = 0x10;

/// Each that this guest can set, in the order in which they are restored. A CPU has only some.
#[rustfmt::skip]
const MSRS: &[u32] = &[
    TSC, 0x3b, 0xc000_0103,                             // The TSC, its adjustment and TSC_AUX.
    0x174, 0x175, 0x176,                                // SYSENTER.
    0xc000_0081, 0xc000_0082, 0xc000_0083, 0xc000_0084, // SYSCALL.
    0xc000_0102,                                        // KERNEL_GS_BASE.
    0x277, 0x2ff,                                       // PAT, and the default memory type.
    0x1a0, 0x140, 0xc001_0015, 0xe1,                    // Features that are switched on, and UMWAIT.
    0x48, 0x122, 0xc001_011f, 0xc001_1029,              // Controls of speculation.
    0xda0, 0x1c4, 0x1c5, 0xd90,                         // XSS, XFD and MPX.
    0x6a0, 0x6a2, 0x6a4, 0x6a5, 0x6a6, 0x6a7, 0x6a8,    // Shadow stacks.
    0x4b56_4d01, 0x4b56_4d03, 0x4b56_4d04, 0x4b56_4d05, // kvmclock, stolen time, EOI and polling.
    0x4b56_4d06, 0x4b56_4d02,                           // Asynchronous page faults: the vector first.
    0x6e0,                                              // The timer's deadline, after the TSC.
];

/// No vCPU may be running.
pub fn save<'a>(
    vm: &VmFd,
    model: &Model,
    vcpus: impl Iterator<Item = &'a VcpuFd>,
    state: &mut Writer,
) -> Result<()> {
    state.put_list(&model.features());
    for vcpu in vcpus {
        save_vcpu(vcpu, state).context("cannot save a vCPU")?;
    }
    for chip_id in CHIPS {
        let mut chip = kvm_irqchip { chip_id, ..Default::default() };
        vm.get_irqchip(&mut chip).context("cannot save an interrupt controller")?;
        state.put(&chip);
    }
    state.put(&vm.get_clock().context("cannot save the clock")?.clock);
    Ok(())
}

pub fn restore(vm: &VmFd, model: &Model, vcpus: &[VcpuFd], state: &mut Reader) -> Result<()> {
    ensure!(
        state.get_list::<[u32; 6]>()? == model.features(),
        "the snapshot is from a CPU with other features, or from another KVM: make it again"
    );
    // KVM takes a TSC within a second of the present one as a wish to keep that, and only recent
    // versions exempt the first write. This puts every real value far from it.
    let distant = kvm_msr_entry { index: TSC, data: 1 << 62, ..Default::default() };
    vcpus[0].set_msrs(&Msrs::from_entries(&[distant])?)?;
    for vcpu in vcpus {
        restore_vcpu(vcpu, state).context("cannot restore a vCPU")?;
    }
    for _ in CHIPS {
        vm.set_irqchip(&state.get()?).context("cannot restore an interrupt controller")?;
    }
    let clock = kvm_clock_data { clock: state.get()?, ..Default::default() };
    vm.set_clock(&clock).context("cannot restore the clock")
}

fn save_vcpu(vcpu: &VcpuFd, state: &mut Writer) -> Result<()> {
    state.put(&vcpu.get_tsc_khz()?);
    // First, since it takes a pending INIT or SIPI, which changes the rest.
    state.put(&vcpu.get_mp_state()?);
    state.put(&vcpu.get_regs()?);
    state.put(&vcpu.get_sregs()?);
    state.put(&vcpu.get_xsave()?);
    state.put(&vcpu.get_xcrs()?);
    state.put(&vcpu.get_debug_regs()?);
    state.put(&vcpu.get_lapic()?);
    let mut found = Vec::new();
    for &index in MSRS {
        let mut one = Msrs::from_entries(&[kvm_msr_entry { index, ..Default::default() }])?;
        let count = vcpu.get_msrs(&mut one)?;
        found.extend_from_slice(&one.as_slice()[..count]);
    }
    state.put_list(&found);
    state.put(&vcpu.get_vcpu_events()?);
    // Tells the guest's watchdogs of the pause. It fails if the guest does not use kvmclock.
    let _ = vcpu.kvmclock_ctrl();
    Ok(())
}

fn restore_vcpu(vcpu: &VcpuFd, state: &mut Reader) -> Result<()> {
    // The host measures the rate anew at each of its boots.
    let khz = state.get()?;
    if khz != vcpu.get_tsc_khz()? {
        vcpu.set_tsc_khz(khz).context("the snapshot is from a CPU with another clock rate")?;
    }
    vcpu.set_mp_state(state.get()?)?;
    vcpu.set_regs(&state.get()?)?;
    // Before the APIC, whose base and mode it holds.
    vcpu.set_sregs(&state.get()?)?;
    // SAFETY: KVM reads past `kvm_xsave` only if the process has asked for larger state with
    // `arch_prctl`, and this one never does.
    unsafe { vcpu.set_xsave(&state.get()?) }?;
    vcpu.set_xcrs(&state.get()?)?;
    vcpu.set_debug_regs(&state.get()?)?;
    // Before the MSRs, since the deadline is taken only in that mode of the timer.
    vcpu.set_lapic(&state.get()?)?;
    let msrs: Vec<kvm_msr_entry> = state.get_list()?;
    let mut rest = &msrs[..];
    while let [refused, later @ ..] = &rest[vcpu.set_msrs(&Msrs::from_entries(rest)?)?..] {
        // KVM reads some that the guest's CPU lacks as zero, and will not write them.
        ensure!(refused.data == 0, "KVM refuses the MSR {:#x}", refused.index);
        rest = later;
    }
    // The clone's clock, too, has run on during the snapshot.
    let _ = vcpu.kvmclock_ctrl();
    // Last, since setting the registers drops a pending exception.
    Ok(vcpu.set_vcpu_events(&state.get()?)?)
}
