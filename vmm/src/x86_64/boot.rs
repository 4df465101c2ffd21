//! Loads a kernel, its initramfs and its command line, by Xen's PVH protocol or by Linux's 64-bit
//! one (Documentation/arch/x86/boot.rst).

use std::fs::File;
use std::io::Seek;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, ensure};
use linux_loader::bootparam::{XLF_KERNEL_64, boot_e820_entry, boot_params, setup_header};
use linux_loader::loader::{BzImage, Elf, KernelLoader, PvhBootCapability};
use linux_loader::start_info::{hvm_memmap_table_entry, hvm_modlist_entry, hvm_start_info};
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryRegion};

use super::layout;
use crate::memory::Memory;

/// x86's COMMAND_LINE_SIZE, with the closing zero.
const CMDLINE_LIMIT: usize = 2048;
const E820_RAM: u32 = 1;
const PVH_MAGIC: u32 = 0x336e_c578;
/// How far into a loaded bzImage its 64-bit entry is.
const BZIMAGE_ENTRY: u64 = 0x200;

/// Where and how the first vCPU starts.
pub enum Entry {
    /// In 32-bit protected mode.
    Pvh(u64),
    /// In 64-bit mode.
    Linux(u64),
}

struct Kernel {
    entry: Entry,
    header: setup_header,
    /// The end of the memory that it uses before it reads the memory map.
    end: u64,
}

/// The initramfs's place, which is below 4 GiB.
struct Initramfs {
    address: u32,
    size: u32,
}

pub fn load(
    memory: &Memory,
    kernel: &mut File,
    initramfs: &mut File,
    cmdline: &str,
) -> Result<Entry> {
    ensure!(cmdline.len() < CMDLINE_LIMIT, "the kernel's command line is too long");
    let kernel = load_kernel(memory, kernel)
        .context("cannot load the kernel: it is damaged, or the guest has too little memory")?;
    let initramfs = load_initramfs(memory, initramfs, &kernel)?;
    memory.write_slice(cmdline.as_bytes(), GuestAddress(layout::CMDLINE.into()))?;
    match kernel.entry {
        Entry::Pvh(_) => write_start_info(memory, &initramfs)?,
        Entry::Linux(_) => write_zero_page(memory, &initramfs, kernel.header)?,
    }
    Ok(kernel.entry)
}

fn load_kernel(memory: &Memory, file: &mut File) -> Result<Kernel> {
    let mut magic = [0; 4];
    let lowest = Some(GuestAddress(layout::KERNEL));
    file.read_exact_at(&mut magic, 0)?;
    if magic == *b"\x7fELF" {
        let loaded = Elf::load(memory, None, file, lowest).map_err(flatten)?;
        let entry = match loaded.pvh_boot_cap {
            PvhBootCapability::PvhEntryPresent(entry) => Entry::Pvh(entry.0),
            _ => Entry::Linux(loaded.kernel_load.0),
        };
        let header = setup_header {
            boot_flag: 0xaa55,
            header: u32::from_le_bytes(*b"HdrS"),
            initrd_addr_max: u32::MAX,
            ..Default::default()
        };
        return Ok(Kernel { entry, header, end: loaded.kernel_end });
    }
    let loaded = BzImage::load(memory, None, file, lowest).map_err(flatten)?;
    let header = loaded.setup_header.context("it has no header")?;
    ensure!(header.xloadflags & XLF_KERNEL_64 != 0, "it is not a 64-bit kernel");
    let unpacked_end = header.pref_address.saturating_add(header.init_size.into());
    let entry = Entry::Linux(loaded.kernel_load.0 + BZIMAGE_ENTRY);
    Ok(Kernel { entry, header, end: loaded.kernel_end.max(unpacked_end) })
}

/// The loader's errors repeat their sources in their own text.
fn flatten(error: linux_loader::loader::Error) -> anyhow::Error {
    anyhow::anyhow!("{}", error.to_string().rsplit(": ").next().unwrap_or_default())
}

fn load_initramfs(memory: &Memory, file: &mut File, kernel: &Kernel) -> Result<Initramfs> {
    let size = file.metadata()?.len();
    let low_ram = memory.iter().next().map_or(0, GuestMemoryRegion::len);
    let top = low_ram.min(u64::from(kernel.header.initrd_addr_max) + 1);
    let address = top.saturating_sub(size) & !0xfff;
    ensure!(
        address >= kernel.end,
        "the guest has too little memory: its kernel and initramfs alone take {} MiB",
        kernel.end.saturating_add(size).div_ceil(1 << 20)
    );
    file.rewind()?;
    memory.read_exact_volatile_from(GuestAddress(address), file, size.try_into()?)?;
    Ok(Initramfs { address: address.try_into()?, size: size.try_into()? })
}

/// The start and size of each range that the guest may use.
fn usable_ram(memory: &Memory) -> impl Iterator<Item = (u64, u64)> {
    let above_bios = memory.iter().map(|region| {
        let start = region.start_addr().0.max(layout::KERNEL);
        (start, region.last_addr().0 + 1 - start)
    });
    [(0, layout::BASE_RAM_END)].into_iter().chain(above_bios)
}

fn write_start_info(memory: &Memory, initramfs: &Initramfs) -> Result<()> {
    let mut memmap_entries = 0;
    for (addr, size) in usable_ram(memory) {
        let entry = hvm_memmap_table_entry { addr, size, type_: E820_RAM, reserved: 0 };
        let offset = u64::from(memmap_entries) * size_of_val(&entry) as u64;
        memory.write_obj(entry, GuestAddress(layout::PVH_MEMORY_MAP + offset))?;
        memmap_entries += 1;
    }
    let paddr = initramfs.address.into();
    let size = initramfs.size.into();
    let module = hvm_modlist_entry { paddr, size, ..Default::default() };
    memory.write_obj(module, GuestAddress(layout::PVH_MODULES))?;
    let info = hvm_start_info {
        magic: PVH_MAGIC,
        version: 1,
        nr_modules: 1,
        modlist_paddr: layout::PVH_MODULES,
        cmdline_paddr: layout::CMDLINE.into(),
        rsdp_paddr: layout::ACPI_TABLES,
        memmap_paddr: layout::PVH_MEMORY_MAP,
        memmap_entries,
        ..Default::default()
    };
    Ok(memory.write_obj(info, GuestAddress(layout::BOOT_INFO))?)
}

fn write_zero_page(memory: &Memory, initramfs: &Initramfs, header: setup_header) -> Result<()> {
    let hdr = setup_header {
        type_of_loader: 0xff, // One with no assigned number.
        cmd_line_ptr: layout::CMDLINE,
        ramdisk_image: initramfs.address,
        ramdisk_size: initramfs.size,
        ..header
    };
    let mut page = boot_params { hdr, acpi_rsdp_addr: layout::ACPI_TABLES, ..Default::default() };
    for (addr, size) in usable_ram(memory) {
        page.e820_table[usize::from(page.e820_entries)] =
            boot_e820_entry { addr, size, r#type: E820_RAM };
        page.e820_entries += 1;
    }
    Ok(memory.write_obj(page, GuestAddress(layout::BOOT_INFO))?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kernel_whose_notes_or_code_run_past_its_end_is_refused() {
        let memory = Memory::from_ranges(&[(GuestAddress(0), 32 << 20)]).unwrap();
        let load = |kind: u64, size: u64| {
            let start = 16 << 20;
            let header =
                [0x01_0102_464c_457f, 0, 0x1_003e_0002, start, 64, 0, 0x38_0040_0000_0000, 1];
            let words = [&header[..], &[kind, 120, start, start, size, size, 4], &[0; 3]].concat();
            let mut file = tempfile::tempfile().unwrap();
            file.write_all_at(&Vec::from_iter(words.iter().flat_map(|word| word.to_le_bytes())), 0)
                .unwrap();
            load_kernel(&memory, &mut file).is_ok()
        };
        let code = 1;
        let notes = 4;
        assert!(load(code, 24) && load(notes, 24));
        assert!(!load(code, 4096) && !load(notes, 4096) && !load(notes, u64::MAX));
    }
}
