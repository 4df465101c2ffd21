//! A guest's view of GPUs that are laid out as NVIDIA's are.

use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use proptest::prelude::*;
use vmm_sys_util::eventfd::EventFd;

use super::config::Layout;
use super::placement::Space;
use super::vectors::{Controller, Message};
use super::{CONFIG, Hardware, Pci, Signal};
use crate::arch;

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;
const TABLE: u64 = 0xb9_0000;
const PENDING: u64 = 0xba_0000;

/// Each register that is not zero, and the sizes of the BARs.
type Model = (&'static [(usize, u32)], [u64; 6]);

/// Power, a null capability, Express and MSI-X. Then error reporting, resizable BARs, SR-IOV and ARI.
#[rustfmt::skip]
const A100: Model = (&[
    (0, 0x20b0_10de), (4, 1 << 20), (8, 0x0302_00a1), (0x10, 0xfa00_0000), (0x14, 0xc), (0x1c, 0xc),
    (0x34, 0x60), (0x3c, 0x1ff), (0x60, 0x6801), (0x68, 0x7800), (0x78, 0x0002_c810), (0x84, 0x104),
    (0xc8, 0x0005_0011), (0xcc, 0xb9_0000), (0xd0, 0xba_0000),
    (0x100, 0xbb01_0001), (0xbb0, 0xbcc1_0015), (0xbb4, 0xfff0), (0xbcc, 0xc141_0010), (0xbf0, 0xc),
    (0xc14, 0x0001_000e),
], [16 * MIB, 64 * GIB, 0, 32 * MIB, 0, 0]);

/// Power, MSI, Express, the vendor's own and MSI-X. Then latency reporting, resizable BARs, error
/// reporting, ARI, SR-IOV, data objects and a serial number.
#[rustfmt::skip]
const H100: Model = (&[
    (0, 0x2330_10de), (4, 1 << 20), (8, 0x0302_00a1), (0x10, 0xc), (0x18, 0xc), (0x20, 0xc),
    (0x34, 0x40), (0x40, 0x4801), (0x48, 0x0188_6005), (0x60, 0x0002_9c10), (0x9c, 0x0014_b009),
    (0xb0, 0x0008_0011), (0xb4, 0xb9_0000), (0xb8, 0xba_0000),
    (0x100, 0x12c1_0019), (0x12c, 0x1341_0018), (0x134, 0x1b81_0015), (0x1b8, 0x2482_0001),
    (0x248, 0x2501_000e), (0x250, 0x2c81_0010), (0x2c8, 0x2f01_002e), (0x2f0, 0x0001_0003),
], [16 * MIB, 0, 128 * GIB, 0, 32 * MIB, 0]);

/// Both the device and KVM.
#[derive(Default)]
struct State {
    config: Vec<u8>,
    bar_writes: Vec<(usize, u64)>,
    signals: Option<(Signal, Vec<EventFd>)>,
    routes: Vec<Message>,
    connected: Vec<u32>,
}

#[derive(Clone, Default)]
struct Host(Arc<Mutex<State>>);

impl Host {
    fn state(&self) -> std::sync::MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }

    /// The messages that an interrupt would now send.
    fn live(&self) -> Vec<Message> {
        let state = self.state();
        state.connected.iter().map(|line| state.routes[*line as usize]).collect()
    }
}

impl Hardware for Host {
    fn read(&self, region: usize, offset: u64, data: &mut [u8]) -> io::Result<()> {
        match region {
            CONFIG => data.copy_from_slice(
                &self.state().config[usize::try_from(offset).unwrap()..][..data.len()],
            ),
            _ => data.fill(0x5a),
        }
        Ok(())
    }

    fn write(&self, region: usize, offset: u64, data: &[u8]) -> io::Result<()> {
        match region {
            CONFIG => self.state().config[usize::try_from(offset).unwrap()..][..data.len()]
                .copy_from_slice(data),
            _ => self.state().bar_writes.push((region, offset)),
        }
        Ok(())
    }

    fn signal(&self, kind: Signal, events: &[&EventFd]) -> io::Result<()> {
        let events = Vec::from_iter(events.iter().map(|event| event.try_clone().unwrap()));
        let old = std::mem::replace(
            &mut self.state().signals,
            (!events.is_empty()).then_some((kind, events)),
        );
        assert_ne!(old.is_some(), self.state().signals.is_some(), "VFIO would refuse that");
        Ok(())
    }
}

impl Controller for Host {
    fn route(&self, line: Option<u32>, message: Message) -> anyhow::Result<u32> {
        let routes = &mut self.state().routes;
        let line = line.unwrap_or(routes.len().try_into()?);
        routes.resize(routes.len().max(line as usize + 1), message);
        routes[line as usize] = message;
        Ok(line)
    }

    fn connect(&self, _: &EventFd, line: u32, is_connected: bool) -> anyhow::Result<()> {
        let connected = &mut self.state().connected;
        assert_ne!(connected.contains(&line), is_connected, "KVM would refuse that");
        connected.retain(|own| *own != line);
        connected.extend(is_connected.then_some(line));
        Ok(())
    }
}

fn layout((registers, sizes): Model) -> (Vec<u8>, Layout) {
    let mut raw = vec![0; 4096];
    registers.iter().for_each(|(at, value)| raw[*at..][..4].copy_from_slice(&value.to_le_bytes()));
    raw[4] = 2;
    (raw.clone(), Layout::new(raw, &sizes))
}

struct Guest {
    pci: Pci,
    /// That of the first function.
    host: Host,
}

impl Guest {
    /// With 64 GiB of RAM.
    fn new(slots: &[&[Model]], width: u32) -> anyhow::Result<Self> {
        let (mut pci, first) = (Pci::new(), Host::default());
        let mut spaces = [[arch::LOW_BARS].into(), arch::high_bars(65 * GIB, width)].map(Space);
        let mut hosts = [first.clone()].into_iter().chain(std::iter::repeat_with(Host::default));
        for models in slots {
            let (raws, mut layouts): (Vec<_>, Vec<_>) = models.iter().copied().map(layout).unzip();
            pci.add_port(&mut spaces, &mut layouts, 3)?;
            let devices = raws.into_iter().zip(&mut hosts).map(|(raw, host)| {
                host.state().config = raw;
                Box::new(host) as Box<dyn Hardware>
            });
            pci.add_functions(
                devices.zip(layouts).collect(),
                Arc::new(first.clone()),
                slots.len() > 1,
            );
        }
        Ok(Self { pci, host: first })
    }

    fn with(model: Model) -> Self {
        Self::new(&[&[model]], 46).unwrap()
    }

    fn read(&self, address: u64) -> u32 {
        let mut data = [0; 4];
        self.pci.read(address, &mut data);
        u32::from_le_bytes(data)
    }

    fn write(&self, address: u64, value: u32) {
        self.pci.write(address, &value.to_le_bytes()).unwrap();
    }

    /// As Linux finds it, by writing all ones.
    fn bar(&self, bus: u64, index: u64) -> Range<u64> {
        let at = config(bus, 0x10 + 4 * index);
        let is_wide = self.read(at) & 4 != 0;
        let both = || {
            u64::from(self.read(at) & !15)
                | if is_wide { u64::from(self.read(at + 4)) << 32 } else { 0 }
        };
        let (start, saved) = (both(), [self.read(at), self.read(at + 4)]);
        [at, at + 4].iter().for_each(|at| self.write(*at, u32::MAX));
        let size = 1 << both().trailing_zeros();
        [at, at + 4].iter().zip(saved).for_each(|(at, value)| self.write(*at, value));
        assert_eq!(both(), start);
        start..start + size
    }

    fn capabilities(&self, bus: u64) -> Vec<u32> {
        let next =
            |at: &u32| Some(self.read(config(bus, (*at).into())) >> 8 & 0xff).filter(|to| *to > 0);
        std::iter::successors(Some(self.read(config(bus, 0x34))), next).collect()
    }
}

/// A register of a slot's first function.
fn config(bus: u64, at: u64) -> u64 {
    arch::ECAM.start + (bus << 20) + at
}

fn port(bus: u64, at: u64) -> u64 {
    arch::ECAM.start + (bus << 15) + at
}

#[test]
fn an_a100_keeps_its_first_bar_below_4_gib_and_each_bars_kind() {
    let guest = Guest::with(A100);
    assert_eq!(guest.bar(1, 0), 0xc000_0000..0xc100_0000);
    assert_eq!(guest.bar(1, 1), 128 * GIB..192 * GIB);
    assert_eq!(guest.bar(1, 3), 192 * GIB..192 * GIB + 32 * MIB);
    assert_eq!([0x10, 0x14, 0x1c].map(|at| guest.read(config(1, at)) & 15), [0, 0xc, 0xc]);
    assert_eq!(
        [0x18, 0x20, 0x24, 0x28, 0x2c].map(|at| guest.read(port(1, at))),
        [0x0001_0100, 0xc0f0_c000, 0x01f1_0001, 0x20, 0x30]
    );
    // A link of 16 lanes at 16 GT/s, and atomic operations of 32 and 64 bits.
    assert_eq!((guest.read(port(1, 0x4c)) & 0x3ff, guest.read(port(1, 0x64))), (0x104, 3 << 7));
}

#[test]
fn eight_h100s_get_aligned_bars_that_avoid_each_other_and_amds_hole() {
    let guest = Guest::new(&[&[H100][..]; 8], 46).unwrap();
    let mut bars =
        Vec::from_iter((1..=8).flat_map(|bus| [0, 2, 4].map(|index| guest.bar(bus, index))));
    assert!(bars.iter().all(|bar| bar.start % (bar.end - bar.start) == 0 && bar.start >= 65 * GIB));
    assert!(bars.iter().all(|bar| {
        guest.pci.windows.iter().any(|own| own.start <= bar.start && bar.end <= own.end)
    }));
    assert_eq!(bars.iter().filter(|bar| bar.end - bar.start == 128 * GIB).count(), 8);
    bars.push(0xfd_0000_0000..1 << 40);
    bars.sort_by_key(|bar| bar.start);
    assert!(bars.windows(2).all(|pair| pair[0].end <= pair[1].start));
}

#[test]
fn bars_that_the_cpu_or_the_iommu_cannot_reach_are_refused() {
    let error = Guest::new(&[&[H100][..]; 2], 39).err().unwrap();
    assert!(error.to_string().contains("131120 MiB"), "{error}");
    let mut space = Space(arch::high_bars(0, 46));
    space.restrict(&[0..0xfee0_0000, 0xfef0_0000..1 << 38]);
    assert!(space.place(layout(H100).1.bars.iter_mut()).is_err());
}

#[test]
fn sr_iov_ari_and_resizable_bars_are_hidden_and_the_rest_of_the_list_is_not() {
    for (model, expected) in [(A100, &[1, 0, 0, 0][..]), (H100, &[0x19, 0x18, 0, 1, 0, 0, 0x2e, 3])]
    {
        let guest = Guest::with(model);
        let header = |at: u32| guest.read(config(1, at.into()));
        let list =
            std::iter::successors(Some(0x100), |at| Some(header(*at) >> 20).filter(|to| *to > 0));
        assert_eq!(Vec::from_iter(list.map(|at| header(at) & 0xffff)), expected);
    }
    let guest = Guest::with(A100);
    guest.write(config(1, 0xbd4), 1);
    assert_eq!((guest.read(config(1, 0xbf0)), guest.host.state().config[0xbd4]), (0, 0));
}

#[test]
fn several_gpus_form_a_clique_and_one_does_not() {
    assert_eq!(Guest::with(A100).capabilities(1), [0x60, 0x68, 0x78, 0xc8]);
    let guest = Guest::new(&[&[A100], &[H100]], 46).unwrap();
    assert_eq!(guest.capabilities(1), [0x60, 0x68, 0x78, 0xc8, 0xd4]);
    assert_eq!(guest.capabilities(2), [0x40, 0x48, 0x60, 0x9c, 0xb0, 0xd4]);
    let bytes = [0xd4, 0xd8].map(|at| guest.read(config(2, at)).to_le_bytes());
    assert_eq!(bytes.as_flattened(), b"\x09\0\x08P2P\0\0");
}

#[test]
fn functions_share_a_slot_and_nothing_else_answers() {
    let guest = Guest::new(&[&[A100, H100]], 46).unwrap();
    assert_eq!(
        [0, 0x1000, 0x2000, 0x8000].map(|at| guest.read(config(1, at))),
        [0x20b0_10de, 0x2330_10de, !0, !0]
    );
    assert_eq!(
        [config(1, 0x0c), port(2, 0), config(2, 0)].map(|at| guest.read(at)),
        [1 << 23, !0, !0]
    );
}

#[test]
fn all_of_a_bar_is_mapped_but_the_pages_of_msi_x() {
    let layout = layout(H100).1;
    let direct = |index, size| layout.direct(&layout.bars[index], std::slice::from_ref(&(0..size)));
    assert_eq!(direct(0, 16 * MIB), [0..TABLE, TABLE + 4096..PENDING, PENDING + 4096..16 * MIB]);
    assert_eq!(direct(1, 128 * GIB), std::slice::from_ref(&(0..128 * GIB)));
    assert_eq!(direct(2, 256), []);

    let guest = Guest::with(H100);
    let table = guest.bar(1, 0).start + TABLE;
    [table, table + 9 * 16].iter().for_each(|at| guest.write(*at, 7));
    assert_eq!([table, table + 9 * 16].map(|at| guest.read(at)), [7, 0x5a5a_5a5a]);
    assert_eq!(guest.host.state().bar_writes, [(0, TABLE + 9 * 16)]);
}

#[test]
fn msi_x_is_enabled_by_a_write_of_any_width_and_a_masked_vector_waits() {
    for (at, data) in [(0xb3, &[0x80][..]), (0xb2, &[0, 0x80]), (0xb0, &[0, 0, 0, 0x80])] {
        let guest = Guest::with(H100);
        let bar = guest.bar(1, 0).start;
        guest.pci.write(config(1, at), data).unwrap();
        assert_eq!(guest.read(config(1, 0xb0)), 0x8008_0011);
        guest.host.state().signals.as_ref().unwrap().1[8].write(1).unwrap();
        guest.pci.write(bar + TABLE + 128, &0xfee0_0000u64.to_le_bytes()).unwrap();
        guest.write(bar + TABLE + 136, 0x41);
        assert_eq!((guest.host.live(), guest.read(bar + PENDING)), (vec![], 1 << 8));
        guest.write(bar + TABLE + 140, 0);
        assert_eq!(
            (guest.host.live(), guest.read(bar + PENDING)),
            (vec![[0xfee0_0000, 0, 0x41]], 0)
        );
        assert_eq!(guest.host.state().signals.as_ref().unwrap().1[8].read().unwrap(), 1);
        guest.write(config(1, 0xb0), 3 << 30);
        assert!(guest.host.live().is_empty());
        guest.write(config(1, 0xb0), 0);
        assert!(guest.host.state().signals.is_none());
    }
}

#[test]
fn msi_gives_each_vector_its_own_data_and_no_more_vectors_than_the_device_has() {
    let guest = Guest::with(H100);
    for (at, value) in [(0x4c, 0xfee0_0000), (0x54, 0x40), (0x58, 0b10), (0x48, 0x21 << 16)] {
        guest.write(config(1, at), value);
    }
    assert_eq!(Vec::from_iter(guest.host.live().iter().map(|own| own[2])), [0x40, 0x42, 0x43]);
    guest.write(config(1, 0x48), 0x71 << 16);
    assert_eq!(
        guest.host.state().signals.as_ref().map(|own| (own.0, own.1.len())),
        Some((Signal::Msi, 16))
    );
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(6), failure_persistence: None, ..ProptestConfig::with_cases(64) })]

    #[test]
    fn no_write_moves_a_bar_stops_decoding_or_reaches_the_devices_own_interrupts(
        writes in prop::collection::vec((0..3usize, 0..0xe0u64, prop::collection::vec(any::<u8>(), 1..=8)), 200)
    ) {
        let guest = Guest::with(H100);
        let (bar, before) = (guest.bar(1, 0), guest.host.state().config.clone());
        for (base, at, mut data) in writes {
            let address = [config(1, 0), bar.start + TABLE - 8, port(1, 0)][base] + at;
            guest.pci.write(address, &data).unwrap();
            guest.pci.read(address, &mut data);
        }
        let state = guest.host.state();
        for ours in [0x10..0x28, 0x30..0x34, 0x48..0x60, 0xb0..0xb4] {
            prop_assert_eq!(&state.config[ours.clone()], &before[ours]);
        }
        prop_assert_eq!((state.config[4] & 3, state.config[0x44] & 3), (2, 0));
        prop_assert!(state.bar_writes.iter().all(|(_, at)| !(TABLE..TABLE + 9 * 16).contains(at)));
        prop_assert!(state.routes.len() <= 16);
    }
}
