//! The host bridge and the root ports. They describe the hierarchy, and route nothing themselves.

use std::ops::Range;

use super::config::{COMMAND, Layout};
use super::registers::{Registers, halves};

/// The ids of QEMU's generic bridge and port, which guests' drivers know to expect nothing of.
const HOST_BRIDGE: u32 = 0x0008_1b36;
const ROOT_PORT: u32 = 0x000c_1b36;
const EXPRESS: usize = 0x40;

pub fn host_bridge() -> Registers {
    let mut bridge = Registers::blank();
    bridge.set(0, HOST_BRIDGE, 0);
    bridge.set(8, 0x0600_0000, 0);
    bridge
}

/// A type 1 header (PCI Express 5.0, 7.5.1.3), and a link that is up and is like the device's own.
/// `atomics` are the sizes that the host completes.
pub fn root_port(
    bus: u8,
    [low, high]: &[Range<u64>; 2],
    device: &Layout,
    atomics: u32,
) -> Registers {
    let mut port = Registers::blank();
    port.set(0, ROOT_PORT, 0);
    port.set(COMMAND, 1 << 20 | 6, 0x0546);
    port.set(8, 0x0604_0000, 0);
    port.set(0x0c, 1 << 16, 0xff);
    port.set(0x18, u32::from_le_bytes([0, bus, bus, 0]), 0);
    let [low, high] = [low, high].map(bounds);
    let packed = |[base, limit]: [[u32; 2]; 2]| base[0] >> 16 & 0xfff0 | limit[0] & 0xfff0_0000;
    port.set(0x20, packed(low), 0);
    // The low bits say that this window has 64. Linux checks that by writing to the upper half.
    port.set(0x24, packed(high) | 0x0001_0001, 0);
    port.set(0x28, high[0][1], u32::MAX);
    port.set(0x2c, high[1][1], 0);
    port.set(0x34, 0x40, 0);
    port.set(0x3c, 0, 0x007f_00ff);

    let own = |register, bits: u32, otherwise| {
        device.express(register).map_or(otherwise, |value| value & bits)
    };
    // Speed and width, or else 2.5 GT/s on one lane.
    let most = own(0x0c, 0x3ff, 0x11);
    let now = own(0x10, 0x3ff << 16, 0x11 << 16);
    port.set(EXPRESS, 0x0042_0010, 0);
    port.set(EXPRESS + 4, own(4, 7, 0), 0);
    port.set(EXPRESS + 8, own(8, 7 << 5, 0), 0x7fff);
    port.set(EXPRESS + 0x0c, most | 1 << 20, 0);
    port.set(EXPRESS + 0x10, now | 1 << 29, 0xdb);
    port.set(EXPRESS + 0x24, (atomics & 7) << 7, 0);
    port.set(EXPRESS + 0x2c, own(0x2c, 0xfe, 0), 0);
    port
}

/// Its first and last address. A window is closed if the first is the higher.
fn bounds(window: &Range<u64>) -> [[u32; 2]; 2] {
    if window.is_empty() { [0xfff0_0000, 0] } else { [window.start, window.end - 1] }.map(halves)
}
