//! The ACPI tables that tell the guest its CPUs and devices. The platform is hardware-reduced
//! (ACPI 6.5, 4.1), so the guest looks for no PIC, PIT or power management block.

use acpi_tables::fadt::{FADTBuilder, Flags};
use acpi_tables::gas::{AccessSize, AddressSpace, GAS};
use acpi_tables::madt::{
    EnabledStatus, IoApic, LocalInterruptController, MADT, ProcessorLocalApic,
};
use acpi_tables::{Aml, aml, rsdp::Rsdp, sdt::Sdt, xsdt::XSDT};
use anyhow::Result;
use vm_memory::{Bytes, GuestAddress};

use super::layout::{self, Slot};
use crate::memory::Memory;

const OEM: [u8; 6] = *b"CASEMT";
const TABLE: [u8; 8] = *b"CASEMATE";
/// IAPC_BOOT_ARCH (5.2.9.3): no VGA and no CMOS clock. The unset bits mean no keyboard controller.
const ABSENT_HARDWARE: u16 = 1 << 2 | 1 << 5;

/// Writes the tables for `cpus` vCPUs and the first `devices` slots.
pub fn describe(memory: &Memory, cpus: u8, devices: usize) -> Result<()> {
    let mut next = layout::ACPI_TABLES + Rsdp::len() as u64;
    let mut place = |table: &dyn Aml| {
        let (address, bytes) = (next.next_multiple_of(16), encode(table));
        next = address + bytes.len() as u64;
        memory.write_slice(&bytes, GuestAddress(address)).map(|()| address)
    };
    let dsdt = place(&dsdt(devices)?)?;
    let mut xsdt = XSDT::new(OEM, TABLE, 1);
    xsdt.add_entry(place(&fadt(dsdt).finalize())?);
    xsdt.add_entry(place(&madt(cpus))?);
    let rsdp = Rsdp::new(OEM, place(&xsdt)?);
    Ok(memory.write_slice(&encode(&rsdp), GuestAddress(layout::ACPI_TABLES))?)
}

fn fadt(dsdt: u64) -> FADTBuilder {
    let port =
        |port: u16| GAS::new(AddressSpace::SystemIo, 8, 0, AccessSize::ByteAccess, port.into());
    let flags = [Flags::HwReducedAcpi, Flags::ResetRegSup, Flags::PwrButton, Flags::SlpButton];
    let mut fadt = flags.into_iter().fold(FADTBuilder::new(OEM, TABLE, 1), FADTBuilder::flag);
    fadt.iapc_boot_arch = ABSENT_HARDWARE.into();
    fadt.reset_reg = port(layout::RESET_PORT);
    fadt.sleep_control_reg = port(layout::SLEEP_PORT);
    fadt.sleep_status_reg = port(layout::SLEEP_PORT);
    fadt.dsdt_64(dsdt)
}

fn madt(cpus: u8) -> MADT {
    let mut madt = MADT::new(OEM, TABLE, 1, LocalInterruptController::Address(layout::LOCAL_APIC));
    for cpu in 0..cpus {
        madt.add_structure(ProcessorLocalApic::new(cpu, cpu, EnabledStatus::Enabled));
    }
    madt.add_structure(IoApic::new(0, layout::IO_APIC, 0));
    madt
}

fn dsdt(devices: usize) -> Result<Sdt> {
    let mut dsdt = Sdt::new(*b"DSDT", 36, 6, OEM, TABLE, 1);
    let ports = aml::IO::new(layout::SERIAL_PORT, layout::SERIAL_PORT, 1, 8);
    let mut code = device("COM1", &aml::EISAName::new("PNP0501"), 0, &ports, layout::SERIAL_IRQ);
    for index in 0..devices {
        let Slot { address, irq } = Slot::new(index)?;
        let registers = aml::Memory32Fixed::new(true, address, Slot::SIZE);
        code.extend(device(&format!("V{index:03}"), &"LNRO0005", index, &registers, irq));
    }
    code.extend(encode(&aml::Name::new("_S5_".into(), &aml::Package::new(vec![&5u8]))));
    dsdt.append_slice(&code);
    Ok(dsdt)
}

fn device(name: &str, id: &dyn Aml, unit: usize, registers: &dyn Aml, irq: u32) -> Vec<u8> {
    let (consumer, edge, active_low, shared) = (true, true, false, false);
    let interrupt = aml::Interrupt::new(consumer, edge, active_low, shared, irq);
    encode(&aml::Device::new(
        format!("_SB_.{name}").as_str().into(),
        vec![
            &aml::Name::new("_HID".into(), id),
            &aml::Name::new("_UID".into(), &unit),
            &aml::Name::new(
                "_CRS".into(),
                &aml::ResourceTemplate::new(vec![registers, &interrupt]),
            ),
        ],
    ))
}

fn encode(item: &dyn Aml) -> Vec<u8> {
    let mut bytes = Vec::new();
    item.to_aml_bytes(&mut bytes);
    bytes
}
