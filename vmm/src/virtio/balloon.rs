//! virtio-balloon (5.5), for its free page reporting alone. The balloon itself is never inflated.

use virtio_bindings::virtio_ids::VIRTIO_ID_BALLOON;

use super::{Device, DriverError, Ring};

const F_PAGE_REPORTING: u32 = 5;

pub struct Balloon;

impl Device for Balloon {
    fn id(&self) -> u32 {
        VIRTIO_ID_BALLOON
    }

    /// Inflate, deflate and reporting. Linux leaves no gaps for the queues of absent features.
    fn queues(&self) -> usize {
        3
    }

    fn features(&self) -> u64 {
        1 << F_PAGE_REPORTING
    }

    fn work(&mut self, rings: &mut [Ring]) -> Result<(), DriverError> {
        let [_, _, reports] = rings else { return Err(DriverError) };
        while let Some(mut report) = reports.pop()? {
            report.writable.discard();
            reports.complete(report, 0)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use vm_memory::{Bytes, GuestAddress};

    use super::*;
    use crate::virtio::driver::{Driver, RAM, WRITE};

    #[test]
    fn only_the_whole_pages_of_a_report_are_dropped() {
        let mut driver = Driver::new(3);
        let start = RAM - 3 * 4096;
        driver.memory.write_slice(&[1; 3 * 4096], GuestAddress(start)).unwrap();
        driver.set_descriptor(2, 0, (start + 1, 3 * 4096 - 2, WRITE, 0));
        driver.offer(2, 0);
        driver.kick(&mut Balloon).unwrap();
        let mut pages = [0; 3 * 4096];
        driver.memory.read_slice(&mut pages, GuestAddress(start)).unwrap();
        assert!(pages[..] == [[1; 4096], [0; 4096], [1; 4096]].concat());
    }
}
