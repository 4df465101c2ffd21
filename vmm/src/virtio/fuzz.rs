//! A driver that does anything at all to a device's registers, rings and buffers.
#![allow(clippy::unwrap_used)]

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::LazyLock;

use arbitrary::{Result, Unstructured};
use casemate_protocol::handoff;
use rustix::fs::{MemfdFlags, memfd_create};
use virtio_bindings::virtio_mmio::*;
use vm_memory::{Bytes, GuestAddress, GuestRegionMmap};
use vmm_sys_util::eventfd::{EFD_NONBLOCK, EventFd};

use super::{Balloon, Block, Device, Entropy, Image, Transport, Vsock};
use crate::memory::{self, Memory};
use crate::state::{Reader, Writer};

const REGION: usize = 0x4000;
/// Two regions that touch, and one beyond a hole.
const STARTS: [u64; 3] = [0, 0x4000, 0xc000];
const DISK: [u8; 8192] = [7; 8192];
const QUEUES: u32 = 3;
const SLOTS: u16 = 8;

/// A step past any region's end is a fault.
static MEMORY: LazyLock<Memory> = LazyLock::new(|| {
    let region = |start| GuestRegionMmap::new(memory::map(REGION, REGION).unwrap(), start).unwrap();
    Memory::from_regions(STARTS.map(GuestAddress).map(region).into()).unwrap()
});

/// No device may crash or hang, change its disk's size or its base, or save what it cannot restore.
pub fn virtqueues(data: &[u8]) {
    STARTS.iter().for_each(|start| poke(*start, &[0; REGION]));
    let [disk, base] = [(); 2].map(|()| {
        let file = File::from(memfd_create("disk", MemfdFlags::CLOEXEC).unwrap());
        file.write_all_at(&DISK, 0).map(|()| file).unwrap()
    });
    let listener = handoff::channel().unwrap();
    let dialer = handoff::channel().unwrap();
    let input = &mut Unstructured::new(data);
    let kind = input.int_in_range(0..=4).unwrap_or(0);
    let attach = || {
        let device: Box<dyn Device> = match kind {
            0 => Box::new(Entropy),
            1 => Box::new(Balloon),
            2 => {
                let listeners = vec![(0, listener.1.try_clone().unwrap())];
                Box::new(Vsock::new(listeners, dialer.1.try_clone().unwrap()).unwrap())
            }
            _ => {
                let base = (kind == 4).then(|| base.try_clone().unwrap());
                let image = Image::new(disk.try_clone().unwrap(), base).unwrap();
                Box::new(Block::new(image, "disk").unwrap())
            }
        };
        Transport::new(device, &MEMORY, EventFd::new(EFD_NONBLOCK).unwrap()).unwrap()
    };
    let mut transport = attach();
    while !input.is_empty() && step(&mut transport, input).is_ok() {}

    let mut state = Writer::new();
    transport.save(&mut state);
    attach().restore(&mut Reader::new(state.bytes()).unwrap()).unwrap();
    let mut found = [0; DISK.len()];
    base.read_exact_at(&mut found, 0).unwrap();
    assert!(found == DISK && disk.metadata().unwrap().len() == DISK.len() as u64);
}

fn step(transport: &mut Transport, input: &mut Unstructured) -> Result<()> {
    let mut set = |register, value: u32| transport.write(register, &value.to_le_bytes());
    let [table, available, _] = rings(input.int_in_range(0..=QUEUES - 1)?).map(u64::from);
    match input.int_in_range(0..=8)? {
        0 => {
            set(VIRTIO_MMIO_DRIVER_FEATURES, input.int_in_range(0..=3)? << 28);
            set(VIRTIO_MMIO_DRIVER_FEATURES_SEL, 1);
            set(VIRTIO_MMIO_DRIVER_FEATURES, 1);
            for queue in 0..QUEUES {
                let [table, available, used] = rings(queue);
                set(VIRTIO_MMIO_QUEUE_SEL, queue);
                set(VIRTIO_MMIO_QUEUE_NUM, SLOTS.into());
                set(VIRTIO_MMIO_QUEUE_DESC_LOW, table);
                set(VIRTIO_MMIO_QUEUE_AVAIL_LOW, available);
                set(VIRTIO_MMIO_QUEUE_USED_LOW, used);
                set(VIRTIO_MMIO_QUEUE_READY, 1);
            }
        }
        1 => set(VIRTIO_MMIO_STATUS, 15),
        2 => set(4 * input.int_in_range(0..=0x48)?, number(input)?.try_into().unwrap_or(u32::MAX)),
        3 => {
            let offset = input.int_in_range(0..=0xfff)?;
            let width = input.int_in_range(0..=8)?;
            transport.write(offset, input.bytes(width)?);
            transport.read(offset, &mut [0; 8][..width]);
        }
        4 => {
            let at = table + 16 * input.int_in_range(0..=15)?;
            poke(at, &number(input)?.to_le_bytes());
            poke(at + 8, &number(input)?.to_le_bytes());
            poke(at + 12, &[input.int_in_range(0..=7)?, 0, input.int_in_range(0..=9)?, 0]);
        }
        5 => {
            let count: u16 = MEMORY.read_obj(GuestAddress(available + 2)).unwrap();
            poke(available + 4 + 2 * u64::from(count % SLOTS), &[input.int_in_range(0..=9)?, 0]);
            poke(available + 2, &count.wrapping_add(1).to_le_bytes());
        }
        6 => {
            let at = number(input)?;
            let length = input.int_in_range(0..=64)?;
            poke(at, input.bytes(length)?);
        }
        _ => _ = transport.work(),
    }
    Ok(())
}

/// Where a well-behaved driver has a queue's three parts.
fn rings(queue: u32) -> [u32; 3] {
    [0, 0x100, 0x180].map(|part| 0x200 * queue + part)
}

/// Most are small, or near the guest's memory.
fn number(input: &mut Unstructured) -> Result<u64> {
    Ok(match input.int_in_range(0..=3)? {
        0 => input.arbitrary::<u8>()?.into(),
        1 => u64::from(input.arbitrary::<u8>()?) << 8,
        2 => input.arbitrary::<u16>()?.into(),
        _ => input.arbitrary()?,
    })
}

fn poke(address: u64, bytes: &[u8]) {
    let _ = MEMORY.write(bytes, GuestAddress(address));
}
