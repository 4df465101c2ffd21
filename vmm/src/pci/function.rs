//! One function that is passed through: its configuration space, and what is trapped of its BARs.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result};

use super::config::{Bar, Layout, Msi, MsiX};
use super::registers::{Registers, dword};
use super::vectors::{Controller, Message, Vector};
use super::{CONFIG, Hardware, Signal};

/// An entry of the MSI-X table after a reset: masked.
const MASKED_ENTRY: [u8; 16] = (1u128 << 96).to_le_bytes();

pub struct Function {
    hardware: Box<dyn Hardware>,
    controller: Arc<dyn Controller>,
    view: Registers,
    bars: Vec<Bar>,
    msi: Option<Msi>,
    msi_x: Option<MsiX>,
    table: Vec<u8>,
    /// The kind that is on, and how many vectors it has.
    active: Option<(Signal, usize)>,
    vectors: Vec<Vector>,
}

impl Function {
    pub fn new(
        hardware: Box<dyn Hardware>,
        controller: Arc<dyn Controller>,
        layout: &Layout,
        view: Registers,
    ) -> Self {
        let bars = layout.bars.clone();
        let msi = layout.msi();
        let msi_x = layout.msi_x();
        let table = MASKED_ENTRY.repeat(msi_x.as_ref().map_or(0, |own| own.count));
        Self {
            hardware,
            controller,
            view,
            bars,
            msi,
            msi_x,
            table,
            active: None,
            vectors: Vec::new(),
        }
    }

    /// `data` comes as all ones, and stays so where the device does not answer.
    pub fn read_config(&self, at: usize, data: &mut [u8]) {
        if !self.view.is_ours(at, data.len()) {
            let _ = self.hardware.read(CONFIG, at as u64, data);
        }
        self.view.read(at, data);
    }

    pub fn write_config(&mut self, at: usize, data: &[u8]) -> Result<()> {
        if !self.view.is_ours(at, data.len()) {
            let current = &mut [0; 4][..data.len()];
            // A write that the device refuses is lost, as on a bus.
            let _ = self.hardware.read(CONFIG, at as u64, current).and_then(|()| {
                self.view.pass(at, data, current);
                self.hardware.write(CONFIG, at as u64, current)
            });
        }
        self.view.write(at, data);
        if let Some((_, value, size)) =
            self.bars.iter().flat_map(Bar::registers).find(|own| own.0 == at & !3)
        {
            self.view.set(at & !3, if dword(data, 0) | 15 == u32::MAX { size } else { value }, 0);
        }
        self.update_interrupts(0..usize::MAX)
    }

    pub fn read_bar(&self, bar: usize, at: u64, data: &mut [u8]) {
        for (byte, at) in data.iter_mut().zip(at..) {
            if let Some(at) = self.within(|own| &own.table, bar, at) {
                *byte = self.table[at];
            } else if let Some(at) = self.within(|own| &own.pending, bar, at) {
                let bits = self.vectors.iter().skip(8 * at).take(8).rev();
                *byte = bits.fold(0, |byte, vector| byte << 1 | u8::from(vector.is_pending()));
            }
        }
        if !self.touches_msi_x(bar, at, data.len()) {
            let _ = self.hardware.read(bar, at, data);
        }
    }

    pub fn write_bar(&mut self, bar: usize, at: u64, data: &[u8]) -> Result<()> {
        if !self.touches_msi_x(bar, at, data.len()) {
            let _ = self.hardware.write(bar, at, data);
        }
        let Some(start) = self.within(|own| &own.table, bar, at) else { return Ok(()) };
        self.table[start..].iter_mut().zip(data).for_each(|(own, byte)| *own = *byte);
        self.update_interrupts(start / 16..(start + data.len()).div_ceil(16))
    }

    /// The offset of a byte within the MSI-X table or its pending bits.
    fn within(
        &self,
        part: fn(&MsiX) -> &(usize, Range<u64>),
        bar: usize,
        at: u64,
    ) -> Option<usize> {
        let (_, bytes) =
            self.msi_x.as_ref().map(part).filter(|own| own.0 == bar && own.1.contains(&at))?;
        (at - bytes.start).try_into().ok()
    }

    fn touches_msi_x(&self, bar: usize, at: u64, length: usize) -> bool {
        let is_msi_x = |at| {
            self.within(|own| &own.table, bar, at).or(self.within(|own| &own.pending, bar, at))
        };
        (at..).take(length).any(|at| is_msi_x(at).is_some())
    }

    /// Makes the host agree with the registers, for the vectors in `changed` or for a change of kind.
    fn update_interrupts(&mut self, changed: Range<usize>) -> Result<()> {
        let wanted = self.wanted();
        if wanted != self.active {
            if let Some((kind, _)) = self.active.take() {
                self.hardware.signal(kind, &[]).context("cannot turn a device's interrupts off")?;
            }
            for vector in &mut self.vectors {
                vector.set(&*self.controller, None)?;
                let _ = vector.event.read();
            }
            if let Some((kind, count)) = wanted {
                while self.vectors.len() < count {
                    self.vectors.push(Vector::new()?);
                }
                let events: Vec<_> = self.vectors[..count].iter().map(|own| &own.event).collect();
                self.hardware.signal(kind, &events).with_context(|| {
                    format!("the host cannot give a device its {count} interrupts")
                })?;
            }
            self.active = wanted;
        }
        let Some((kind, count)) = self.active else { return Ok(()) };
        for index in changed.take_while(|index| *index < count) {
            let message =
                if kind == Signal::MsiX { self.entry(index) } else { self.message(index, count) };
            self.vectors[index].set(&*self.controller, message)?;
        }
        Ok(())
    }

    /// With both kinds enabled, which is undefined, MSI-X wins.
    fn wanted(&self) -> Option<(Signal, usize)> {
        if let Some(msi_x) = self.msi_x.as_ref().filter(|own| self.view.get(own.at) >> 31 == 1) {
            return Some((Signal::MsiX, msi_x.count));
        }
        let (msi, control) = self.msi.map(|own| (own, self.view.get(own.at) >> 16))?;
        (control & 1 == 1).then(|| (Signal::Msi, msi.count.min(1 << (control >> 4 & 7))))
    }

    /// What an MSI-X vector sends, unless it or its function is masked.
    fn entry(&self, index: usize) -> Option<Message> {
        let [low, high, data, control] =
            [0, 4, 8, 12].map(|field| dword(&self.table, 16 * index + field));
        let is_masked = control & 1 == 1 || self.view.get(self.msi_x.as_ref()?.at) & 1 << 30 != 0;
        (!is_masked).then_some([low, high, data])
    }

    /// The same for MSI, whose vectors differ in the low bits of their data.
    fn message(&self, index: usize, count: usize) -> Option<Message> {
        let Msi { at, data, can_mask, .. } = self.msi?;
        let high = if data == at + 12 { self.view.get(at + 8) } else { 0 };
        let index = u32::try_from(index).ok()?;
        let low_bits = u32::try_from(count - 1).ok()?;
        let is_masked = can_mask && self.view.get(data + 4) >> index & 1 == 1;
        (!is_masked)
            .then(|| [self.view.get(at + 4) & !3, high, self.view.get(data) & !low_bits | index])
    }
}
