//! What the guest sees of a function's configuration space (PCI Express 5.0, chapter 7).
//!
//! This makes the device usable, and is no security boundary: a GPU mirrors these registers in a BAR.
//! The IOMMU and VFIO's own filter are what hold.

use std::ops::Range;

use super::PAGE;
use super::registers::{Registers, dword, halves};

pub const COMMAND: usize = 4;
pub const MEMORY_ENABLE: u8 = 2;
pub const BARS: usize = 0x10;
const FIRST_CAPABILITY: usize = 0x34;
const EXTENDED: usize = 0x100;

const POWER: u8 = 1;
const MSI: u8 = 5;
const EXPRESS: u8 = 0x10;
const MSI_X: u8 = 0x11;
/// The id and length of each that would have the guest look for what it does not have: ARI, SR-IOV, and
/// resizable BARs of the function and of virtual ones.
const HIDDEN: [(u32, usize); 4] = [(0x0e, 8), (0x10, 0x40), (0x15, 0x34), (0x24, 0x34)];
const NVIDIA: u32 = 0x10de;
/// Where NVIDIA keeps room for its peer-to-peer capability, on newer and on older GPUs.
const CLIQUE_PLACES: [usize; 2] = [0xd4, 0xc8];

/// A BAR of memory. Those of I/O ports are not passed on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bar {
    pub index: usize,
    pub size: u64,
    /// Its register's low four bits: its width, and whether it is prefetchable.
    pub kind: u32,
    pub address: u64,
}

impl Bar {
    /// Only such a BAR can lie above 4 GiB, behind a bridge.
    pub fn is_high(&self) -> bool {
        self.kind == 0b1100
    }

    /// Each of its registers: its place, its value, and what it reads as when it is being sized.
    pub fn registers(&self) -> impl Iterator<Item = (usize, u32, u32)> + use<> {
        let kind = u64::from(self.kind);
        let first = BARS + 4 * self.index;
        let value = halves(self.address | kind);
        let size = halves(self.size.wrapping_neg() & !15 | kind);
        (0..if self.kind & 4 == 0 { 1 } else { 2 })
            .map(move |half| (first + 4 * half, value[half], size[half]))
    }
}

#[derive(Clone, Copy)]
pub struct Msi {
    pub at: usize,
    pub count: usize,
    /// Where its data register is. The mask follows it, if it has one.
    pub data: usize,
    pub can_mask: bool,
}

#[derive(Clone)]
pub struct MsiX {
    pub at: usize,
    pub count: usize,
    /// A BAR, and the bytes within it.
    pub table: (usize, Range<u64>),
    pub pending: (usize, Range<u64>),
}

/// A function as the host has it.
pub struct Layout {
    raw: Vec<u8>,
    pub bars: Vec<Bar>,
    /// The id and place of each, in the order of the list.
    capabilities: Vec<(u8, usize)>,
}

impl Layout {
    /// `sizes` are those of the six BARs.
    pub fn new(raw: Vec<u8>, sizes: &[u64]) -> Self {
        let bar = |(index, &size): (usize, &u64)| {
            let kind = dword(&raw, BARS + 4 * index) & 15;
            (size > 0 && kind & 1 == 0).then_some(Bar { index, size, kind, address: 0 })
        };
        let bars = sizes.iter().take(6).enumerate().filter_map(bar).collect();
        let pointer = |at: usize| Some(usize::from(raw.get(at)? & 0xfc)).filter(|to| *to >= 0x40);
        let has_list = dword(&raw, COMMAND) & 1 << 20 != 0;
        let list = std::iter::successors(pointer(FIRST_CAPABILITY).filter(|_| has_list), |at| {
            pointer(at + 1)
        });
        // No more fit, so a list that loops ends there.
        let capabilities =
            list.take(48).map(|at| (raw.get(at).copied().unwrap_or(0), at)).collect();
        Self { raw, bars, capabilities }
    }

    pub fn msi(&self) -> Option<Msi> {
        let at = self.find(MSI)?;
        let control = dword(&self.raw, at) >> 16;
        let data = at + if control & 1 << 7 == 0 { 8 } else { 12 };
        Some(Msi {
            at,
            count: 1 << (control >> 1 & 7).min(5),
            data,
            can_mask: control & 1 << 8 != 0,
        })
    }

    pub fn msi_x(&self) -> Option<MsiX> {
        let at = self.find(MSI_X)?;
        let count = (dword(&self.raw, at) >> 16 & 0x7ff) as usize + 1;
        let place = |register, length: usize| {
            let register = dword(&self.raw, at + register);
            let start = u64::from(register & !7);
            (register as usize & 7, start..start + length as u64)
        };
        Some(MsiX {
            at,
            count,
            table: place(4, 16 * count),
            pending: place(8, 8 * count.div_ceil(64)),
        })
    }

    /// A register of its PCI Express capability.
    pub fn express(&self, register: usize) -> Option<u32> {
        self.find(EXPRESS).map(|at| dword(&self.raw, at + register))
    }

    /// The whole pages of `areas` that the guest can be given: all but those of MSI-X.
    pub fn direct(&self, bar: &Bar, areas: &[Range<u64>]) -> Vec<Range<u64>> {
        let whole = |area: &Range<u64>| {
            area.start.next_multiple_of(PAGE)..area.end.min(bar.size) / PAGE * PAGE
        };
        let mut direct: Vec<_> = areas.iter().map(whole).collect();
        let trapped = self.msi_x().into_iter().flat_map(|own| [own.table, own.pending]);
        for (_, bytes) in trapped.filter(|(index, _)| *index == bar.index) {
            direct = super::placement::without(
                &direct,
                &(bytes.start / PAGE * PAGE..bytes.end.next_multiple_of(PAGE)),
            );
        }
        direct.retain(|area| !area.is_empty());
        direct
    }

    /// The BARs must have been placed. `has_peers` puts an NVIDIA GPU in a clique with the others.
    pub fn filter(&self, is_multifunction: bool, has_peers: bool) -> Registers {
        let mut view = Registers::transparent();
        // The device itself always decodes memory and stays in D0, so that its mappings never fault.
        view.take(COMMAND, 3, MEMORY_ENABLE.into(), MEMORY_ENABLE.into());
        self.find(POWER).inspect(|at| view.take(at + 4, 3, 0, 3));
        view.take(0x0c, 1 << 23, u32::from(is_multifunction) << 23, 0);
        // It has no ROM and no interrupt pin.
        (BARS..BARS + 24).step_by(4).chain([0x30, 0x3c]).for_each(|at| view.set(at, 0, 0));
        self.bars.iter().flat_map(Bar::registers).for_each(|(at, value, _)| view.set(at, value, 0));

        if let Some(Msi { at, data, can_mask, .. }) = self.msi() {
            view.set(at, dword(&self.raw, at) & 0x018e_ffff, 0x71 << 16);
            (at + 4..data).step_by(4).for_each(|at| view.set(at, 0, u32::MAX));
            view.set(data, 0, 0xffff);
            if can_mask {
                view.set(data + 4, 0, u32::MAX);
                view.set(data + 8, 0, 0);
            }
        }
        if let Some(MsiX { at, .. }) = self.msi_x() {
            view.set(at, dword(&self.raw, at) & 0x07ff_ffff, 3 << 30);
        }
        // One that is integrated in the host's root complex is now an endpoint below a port.
        if let Some(at) = self.find(EXPRESS).filter(|at| dword(&self.raw, *at) >> 20 & 15 == 9) {
            view.take(at, 15 << 20, 0, 0);
        }
        self.hide_extended(&mut view);
        if has_peers && dword(&self.raw, 0) & 0xffff == NVIDIA {
            self.add_clique(&mut view);
        }
        view
    }

    fn find(&self, id: u8) -> Option<usize> {
        self.capabilities.iter().find(|own| own.0 == id).map(|own| own.1)
    }

    /// A hidden one keeps its place in the list, as a null capability.
    fn hide_extended(&self, view: &mut Registers) {
        let next = |at: &usize| {
            Some(dword(&self.raw, *at) as usize >> 20 & !3).filter(|to| *to >= EXTENDED)
        };
        let list: Vec<_> = std::iter::successors(Some(EXTENDED), next).take(960).collect();
        for &at in &list {
            let header = dword(&self.raw, at);
            let Some((_, length)) = HIDDEN.iter().find(|own| own.0 == header & 0xffff) else {
                continue;
            };
            let end =
                list.iter().copied().filter(|other| *other > at).fold(at + length, usize::min);
            (at..end).step_by(4).for_each(|at| view.set(at, 0, 0));
            view.set(at, header & 0xfff0_0000, 0);
        }
    }

    /// A vendor's capability of 8 bytes, "P2P", version 0, clique 0.
    fn add_clique(&self, view: &mut Registers) {
        let is_free = |place: &usize| {
            let is_clear = |(_, at): &(u8, usize)| !(place - 11..place + 8).contains(at);
            self.capabilities.iter().all(is_clear)
                && [0, 4].iter().all(|n| dword(&self.raw, place + n) == 0)
        };
        let (Some(place), Some((_, last))) =
            (CLIQUE_PLACES.into_iter().find(is_free), self.capabilities.last())
        else {
            return;
        };
        view.take(*last, 0xff00, u32::try_from(place << 8).unwrap_or(0), 0);
        view.set(place, u32::from_le_bytes([9, 0, 8, b'P']), 0);
        view.set(place + 4, u32::from_le_bytes([b'2', b'P', 0, 0]), 0);
    }
}
