//! The guest's side of split virtqueues, for tests and fuzzing.
#![allow(clippy::unwrap_used)]

use std::collections::VecDeque;

use virtio_queue::{Queue, QueueT, desc::split::Descriptor};
use vm_memory::{Bytes, GuestAddress};

use super::{Device, DriverError, QUEUE_SIZE, Ring};
use crate::memory::Memory;

pub const RAM: u64 = 64 << 20;
pub const NEXT: u16 = 1;
pub const WRITE: u16 = 2;

pub struct Driver {
    pub memory: &'static Memory,
    pub queues: Vec<Queue>,
    states: Vec<State>,
    free_memory: u64,
}

#[derive(Default)]
struct State {
    next_descriptor: u16,
    offered: u16,
    seen: u16,
    /// Where each outstanding request's writable buffers start. They lie end to end.
    outstanding: VecDeque<u64>,
}

impl Driver {
    /// Drivers of one thread share their memory, which the next one takes over.
    pub fn new(count: u32) -> Self {
        thread_local!(static MEMORY: &'static Memory = Box::leak(Box::new(
            Memory::from_ranges(&[(GuestAddress(0), RAM.try_into().unwrap())]).unwrap()
        )));
        let memory = MEMORY.with(|memory| *memory);
        let queue = |index: u32| {
            let mut queue = Queue::new(QUEUE_SIZE).unwrap();
            let base = (index + 1) << 16;
            memory.write_slice(&[0; 0x3000], GuestAddress(base.into())).unwrap();
            queue.set_desc_table_address(Some(base), None);
            queue.set_avail_ring_address(Some(base + 0x1000), None);
            queue.set_used_ring_address(Some(base + 0x2000), None);
            queue.set_ready(true);
            queue
        };
        Self {
            memory,
            queues: (0..count).map(queue).collect(),
            states: (0..count).map(|_| State::default()).collect(),
            free_memory: 1 << 20,
        }
    }

    pub fn set_descriptor(&self, queue: usize, index: u16, fields: (u64, u32, u16, u16)) {
        let at = GuestAddress(self.queues[queue].desc_table() + u64::from(index) * 16);
        self.memory.write_obj(Descriptor::new(fields.0, fields.1, fields.2, fields.3), at).unwrap();
    }

    pub fn offer(&mut self, queue: usize, head: u16) {
        let ring = self.queues[queue].avail_ring();
        let state = &mut self.states[queue];
        let slot = ring + 4 + u64::from(state.offered % QUEUE_SIZE) * 2;
        state.offered += 1;
        self.memory.write_obj(head, GuestAddress(slot)).unwrap();
        self.memory.write_obj(state.offered, GuestAddress(ring + 2)).unwrap();
    }

    /// Offers a request with one descriptor for each readable piece and each writable size.
    pub fn add(&mut self, queue: usize, readable: &[&[u8]], writable: &[u32]) {
        let start = self.free_memory;
        let contents = readable.concat();
        self.memory.write_slice(&contents, GuestAddress(start)).unwrap();
        self.states[queue].outstanding.push_back(start + contents.len() as u64);

        let readable = readable.iter().map(|bytes| (u32::try_from(bytes.len()).unwrap(), 0));
        let mut parts = readable.chain(writable.iter().map(|size| (*size, WRITE))).peekable();
        let head = self.states[queue].next_descriptor;
        while let Some((size, flags)) = parts.next() {
            let index = self.states[queue].next_descriptor;
            let next = (index + 1) % QUEUE_SIZE;
            let more = if parts.peek().is_some() { NEXT } else { 0 };
            self.set_descriptor(queue, index, (self.free_memory, size, flags | more, next));
            self.states[queue].next_descriptor = next;
            self.free_memory += u64::from(size);
        }
        self.offer(queue, head);
    }

    pub fn kick(&mut self, device: &mut dyn Device) -> Result<(), DriverError> {
        let rings = self.queues.iter_mut().map(|queue| Ring::new(queue, self.memory));
        device.work(&mut rings.collect::<Vec<_>>())
    }

    /// What the device wrote into each request that it has completed since the last call.
    pub fn used(&mut self, queue: usize) -> Vec<Vec<u8>> {
        let ring = self.queues[queue].used_ring();
        let state = &mut self.states[queue];
        let mut used = Vec::new();
        while state.seen != self.memory.read_obj::<u16>(GuestAddress(ring + 2)).unwrap() {
            let entry = ring + 4 + u64::from(state.seen % QUEUE_SIZE) * 8;
            let length: u32 = self.memory.read_obj(GuestAddress(entry + 4)).unwrap();
            let mut bytes = vec![0; length as usize];
            let start = state.outstanding.pop_front();
            self.memory.read_slice(&mut bytes, GuestAddress(start.unwrap())).unwrap();
            used.push(bytes);
            state.seen += 1;
        }
        used
    }
}
