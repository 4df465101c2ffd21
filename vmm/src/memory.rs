//! Guest RAM.

use anyhow::{Context, Result};
use kvm_bindings::kvm_userspace_memory_region;
use kvm_ioctls::VmFd;
use vm_memory::{GuestAddress, GuestMemoryMmap, GuestRegionMmap, MmapRegion};

/// All of a guest's RAM.
pub type Memory = GuestMemoryMmap<()>;

/// KVM can use a huge page only where guest and host addresses agree modulo its size.
const HUGE_PAGE: usize = 2 << 20;

/// Maps RAM for `ranges` and gives it to `vm`. The host backs a page when it is first touched.
pub fn create(vm: &VmFd, ranges: &[(u64, u64)]) -> Result<&'static Memory> {
    let mut regions = Vec::new();
    for (slot, &(start, size)) in (0..).zip(ranges) {
        let mapping = map(size.try_into()?, start == 0).context("cannot map the guest's memory")?;
        let slot = kvm_userspace_memory_region {
            slot,
            flags: 0,
            guest_phys_addr: start,
            memory_size: size,
            userspace_addr: mapping.as_ptr() as u64,
        };
        // SAFETY: the mapping is as long as the slot, and is never unmapped.
        unsafe { vm.set_user_memory_region(slot) }.context("KVM refuses the guest's memory")?;
        regions
            .push(GuestRegionMmap::new(mapping, GuestAddress(start)).context("too much memory")?);
    }
    Ok(Box::leak(Box::new(Memory::from_regions(regions)?)))
}

/// Maps `size` bytes at a huge page boundary, between pages that cannot be touched.
///
/// The bottom of RAM holds a few boot structures and is the last that a guest allocates from, so
/// it gets small pages: clearing a huge one for it would be wasted.
fn map(size: usize, is_bottom: bool) -> Result<MmapRegion> {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    let access = libc::PROT_READ | libc::PROT_WRITE;
    let outer = MmapRegion::<()>::build(None, size + 2 * HUGE_PAGE, libc::PROT_NONE, flags)?;
    let start = outer.as_ptr().map_addr(|address| (address + 1).next_multiple_of(HUGE_PAGE));
    std::mem::forget(outer);
    // SAFETY: `start` and `size` lie within `outer`, which nothing else uses and nothing unmaps.
    unsafe {
        if libc::mprotect(start.cast(), size, access) != 0 {
            return Err(std::io::Error::last_os_error().into());
        }
        // These are advice, which a kernel may lack.
        libc::madvise(start.cast(), size, libc::MADV_HUGEPAGE);
        if is_bottom {
            libc::madvise(start.cast(), size.min(HUGE_PAGE), libc::MADV_NOHUGEPAGE);
        }
        libc::madvise(start.cast(), size, libc::MADV_DONTDUMP);
        Ok(MmapRegion::build_raw(start, size, access, flags)?)
    }
}
