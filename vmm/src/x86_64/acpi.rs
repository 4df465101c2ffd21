//! The ACPI tables that tell the guest its CPUs and devices. The platform is hardware-reduced
//! (ACPI 6.5, 4.1), so the guest looks for no PIC, PIT or power management block.

use std::ops::Range;

use acpi_tables::fadt::{FADTBuilder, Flags};
use acpi_tables::gas::{AccessSize, AddressSpace, GAS};
use acpi_tables::madt::{
    EnabledStatus, IoApic, LocalInterruptController, MADT, ProcessorLocalApic,
};
use acpi_tables::{Aml, aml, mcfg::MCFG, rsdp::Rsdp, sdt::Sdt, xsdt::XSDT};
use anyhow::Result;
use vm_memory::{Bytes, GuestAddress};

use super::layout::{self, Slot};
use crate::memory::Memory;

const OEM: [u8; 6] = *b"CASEMT";
const TABLE: [u8; 8] = *b"CASEMATE";
/// IAPC_BOOT_ARCH (5.2.9.3): no VGA and no CMOS clock. The unset bits mean no keyboard controller.
const ABSENT_HARDWARE: u16 = 1 << 2 | 1 << 5;

/// What the tables say of the PCI host bridge.
#[derive(Clone, Copy)]
pub struct PciRoot<'a> {
    pub last_bus: u8,
    /// What it passes on above 4 GiB.
    pub windows: &'a [Range<u64>],
}

/// Writes the tables for `cpus` vCPUs, the first `devices` slots, and PCI if there is any.
pub fn write_acpi_tables(
    memory: &Memory,
    cpus: u8,
    devices: usize,
    pci: Option<PciRoot>,
) -> Result<()> {
    let mut next = layout::ACPI_TABLES + Rsdp::len() as u64;
    let mut place = |table: &dyn Aml| {
        let address = next.next_multiple_of(16);
        let bytes = encode(table);
        next = address + bytes.len() as u64;
        memory.write_slice(&bytes, GuestAddress(address)).map(|()| address)
    };
    let dsdt = place(&dsdt(devices, pci)?)?;
    let mut xsdt = XSDT::new(OEM, TABLE, 1);
    xsdt.add_entry(place(&fadt(dsdt).finalize())?);
    xsdt.add_entry(place(&madt(cpus))?);
    if let Some(pci) = pci {
        let mut mcfg = MCFG::new(OEM, TABLE, 1);
        mcfg.add_ecam(layout::ECAM.start, 0, 0, pci.last_bus);
        xsdt.add_entry(place(&mcfg)?);
    }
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

fn dsdt(devices: usize, pci: Option<PciRoot>) -> Result<Sdt> {
    let mut dsdt = Sdt::new(*b"DSDT", 36, 6, OEM, TABLE, 1);
    let ports = aml::IO::new(layout::SERIAL_PORT, layout::SERIAL_PORT, 1, 8);
    let mut code = device("COM1", &aml::EISAName::new("PNP0501"), 0, &ports, layout::SERIAL_IRQ);
    for index in 0..devices {
        let Slot { address, irq } = Slot::new(index)?;
        let registers = aml::Memory32Fixed::new(true, address, Slot::SIZE);
        code.extend(device(&format!("V{index:03}"), &"LNRO0005", index, &registers, irq));
    }
    code.extend(pci.into_iter().flat_map(host_bridge));
    code.extend(encode(&aml::Name::new("_S5_".into(), &aml::Package::new(vec![&5u8]))));
    dsdt.append_slice(&code);
    Ok(dsdt)
}

/// The bridge with its windows, and the reservation without which Linux would not use ECAM.
fn host_bridge(pci: PciRoot) -> Vec<u8> {
    let memory = |kind, range: &Range<u64>| {
        aml::AddressSpace::new_memory(kind, true, range.start, range.end - 1, None)
    };
    let plain = aml::AddressSpaceCacheable::NotCacheable;
    let prefetchable = aml::AddressSpaceCacheable::PreFetchable;
    let buses = aml::AddressSpace::new_bus_number(0, u16::from(pci.last_bus));
    let low = memory(plain, &layout::LOW_BARS);
    let high: Vec<_> = pci.windows.iter().map(|window| memory(prefetchable, window)).collect();
    let mut windows: Vec<&dyn Aml> = vec![&buses, &low];
    windows.extend(high.iter().map(|window| window as &dyn Aml));
    let device = |name: &str, [id, compatible]: [&str; 2], resources| {
        let id = aml::Name::new("_HID".into(), &aml::EISAName::new(id));
        let compatible = aml::Name::new("_CID".into(), &aml::EISAName::new(compatible));
        let resources = aml::Name::new("_CRS".into(), &aml::ResourceTemplate::new(resources));
        encode(&aml::Device::new(name.into(), vec![&id, &compatible, &resources]))
    };
    let ecam = memory(plain, &layout::ECAM);
    [
        device("_SB_.PCI0", ["PNP0A08", "PNP0A03"], windows),
        device("_SB_.ECAM", ["PNP0C02", "PNP0C01"], vec![&ecam]),
    ]
    .concat()
}

fn device(name: &str, id: &dyn Aml, unit: usize, registers: &dyn Aml, irq: u32) -> Vec<u8> {
    let consumer = true;
    let edge = true;
    let active_low = false;
    let shared = false;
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
