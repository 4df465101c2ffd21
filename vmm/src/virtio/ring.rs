//! A device's view of one virtqueue.

use virtio_queue::{DescriptorChain, Queue, QueueOwnedT, QueueT};
use vm_memory::GuestMemoryBackend;

use super::buffers::Buffers;
use super::{DriverError, QUEUE_SIZE};
use crate::memory::Memory;

/// The most requests that a queue completes in one turn. A driver can keep it from ever being
/// empty, and the other queues and devices must not wait for that.
const TURN: usize = 16 * QUEUE_SIZE as usize;

pub struct Ring<'a> {
    queue: &'a mut Queue,
    memory: &'a Memory,
    completed: usize,
}

/// One descriptor chain. It is read once and checked whole, so the driver cannot change it under
/// the device, and how the driver split it up does not matter (2.7.4).
pub struct Request<'a> {
    head: u16,
    pub readable: Buffers<'a>,
    pub writable: Buffers<'a>,
}

impl<'a> Ring<'a> {
    pub fn new(queue: &'a mut Queue, memory: &'a Memory) -> Self {
        Self { queue, memory, completed: 0 }
    }

    /// The next request. If there is none, the driver is asked to kick when it adds one.
    pub fn pop(&mut self) -> Result<Option<Request<'a>>, DriverError> {
        if self.is_over_budget() {
            return Ok(None);
        }
        let mut chain = self.next_chain()?;
        if chain.is_none() && self.queue.enable_notification(self.memory).or(Err(DriverError))? {
            chain = self.next_chain()?;
        }
        chain.map(|chain| self.gather(chain)).transpose()
    }

    /// Leaves the request that was last popped for later.
    pub fn put_back(&mut self, _: Request) {
        self.queue.go_to_previous_position();
    }

    /// Returns a request to the driver, with `written` bytes of its writable part filled.
    pub fn complete(&mut self, request: Request, written: usize) -> Result<(), DriverError> {
        self.completed += 1;
        let written = u32::try_from(written).or(Err(DriverError))?;
        self.queue.add_used(self.memory, request.head, written).or(Err(DriverError))
    }

    /// Whether its turn ended first. No kick may come for what is left.
    pub fn is_over_budget(&self) -> bool {
        self.completed >= TURN
    }

    pub fn needs_interrupt(&mut self) -> Result<bool, DriverError> {
        Ok(self.completed > 0 && self.queue.needs_notification(self.memory).or(Err(DriverError))?)
    }

    fn next_chain(&mut self) -> Result<Option<DescriptorChain<&'a Memory>>, DriverError> {
        Ok(self.queue.iter(self.memory).or(Err(DriverError))?.next())
    }

    fn gather(&self, chain: DescriptorChain<&'a Memory>) -> Result<Request<'a>, DriverError> {
        let head = chain.head_index();
        let mut ended = false;
        let mut readable = Buffers::default();
        let mut writable = Buffers::default();
        for descriptor in chain.take(QUEUE_SIZE.into()) {
            let part = if descriptor.is_write_only() { &mut writable } else { &mut readable };
            for slice in self.memory.get_slices(descriptor.addr(), descriptor.len() as usize) {
                part.push(slice.or(Err(DriverError))?);
            }
            ended = !descriptor.has_next();
        }
        // The iterator stops in silence at a loop or a bad index.
        if ended { Ok(Request { head, readable, writable }) } else { Err(DriverError) }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::Ordering::{Acquire, Release};
    use std::thread;

    use vm_memory::{Bytes, GuestAddress};

    use super::*;
    use crate::virtio::driver::{self, Driver, NEXT};

    fn pop_after(descriptor: (u64, u32, u16, u16)) -> Result<bool, DriverError> {
        let mut driver = Driver::new(1);
        driver.set_descriptor(0, 0, descriptor);
        driver.offer(0, 0);
        Ring::new(&mut driver.queues[0], driver.memory).pop().map(|request| request.is_some())
    }

    #[test]
    fn a_buffer_must_lie_wholly_in_guest_memory() {
        assert_eq!(pop_after((driver::RAM - 8, 8, 0, 0)), Ok(true));
        assert_eq!(pop_after((driver::RAM - 8, 9, 0, 0)), Err(DriverError));
        assert_eq!(pop_after((u64::MAX - 3, 8, 0, 0)), Err(DriverError));
    }

    #[test]
    fn neither_side_sees_half_of_an_index_even_as_it_wraps() {
        const REQUESTS: u32 = 70_000;
        let mut driver = Driver::new(1);
        driver.set_descriptor(0, 0, (0, 8, 0, 0));
        let memory = driver.memory;
        let queue = &mut driver.queues[0];
        let [available, used] =
            [queue.avail_ring(), queue.used_ring()].map(|at| GuestAddress(at + 2));
        let guest = thread::spawn(move || {
            let mut offered = 0;
            let mut seen = 0;
            while seen < REQUESTS {
                let index: u16 = memory.load(used, Acquire).unwrap();
                seen += u32::from(index).wrapping_sub(seen) % 0x1_0000;
                assert!(seen <= offered);
                offered = REQUESTS.min(seen + 255);
                memory
                    .store(u16::try_from(offered % 0x1_0000).unwrap(), available, Release)
                    .unwrap();
                thread::yield_now();
            }
        });
        let mut completed = 0;
        while !guest.is_finished() {
            let mut ring = Ring::new(queue, memory);
            while let Some(request) = ring.pop().unwrap() {
                completed += ring.complete(request, 0).map(|()| 1).unwrap();
            }
            thread::yield_now();
        }
        guest.join().unwrap();
        assert_eq!(completed, REQUESTS);
    }

    #[test]
    fn a_queue_that_is_never_empty_gets_one_turn_at_a_time() {
        let mut driver = Driver::new(1);
        driver.set_descriptor(0, 0, (0, 8, 0, 0));
        let available = GuestAddress(driver.queues[0].avail_ring() + 2);
        let mut ring = Ring::new(&mut driver.queues[0], driver.memory);
        let served = (1..=u16::MAX).take_while(|offered| {
            driver.memory.write_obj(*offered, available).unwrap();
            ring.pop().unwrap().map(|request| ring.complete(request, 0)).is_some()
        });
        assert_eq!((served.count(), ring.is_over_budget()), (TURN, true));
        assert!(Ring::new(&mut driver.queues[0], driver.memory).pop().unwrap().is_some());
    }

    #[test]
    fn a_chain_that_loops_or_leaves_the_table_is_refused() {
        assert_eq!(pop_after((0, 8, NEXT, 0)), Err(DriverError));
        assert_eq!(pop_after((0, 8, NEXT, QUEUE_SIZE)), Err(DriverError));
    }
}
