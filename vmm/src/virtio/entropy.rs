//! virtio-rng (5.4), from the host kernel's generator.

use rustix::rand::{GetRandomFlags, getrandom};
use virtio_bindings::virtio_ids::VIRTIO_ID_RNG;

use super::{Device, DriverError, Ring};

/// The most bytes for one request. The driver asks again for more.
const REQUEST_LIMIT: usize = 4096;

pub struct Entropy;

impl Device for Entropy {
    fn id(&self) -> u32 {
        VIRTIO_ID_RNG
    }

    fn queues(&self) -> usize {
        1
    }

    fn work(&mut self, rings: &mut [Ring]) -> Result<(), DriverError> {
        let [ring] = rings else { return Err(DriverError) };
        while let Some(mut request) = ring.pop()? {
            let bytes = &mut [0; REQUEST_LIMIT][..request.writable.len().min(REQUEST_LIMIT)];
            // The system call itself: in a static program the getrandom crate opens /dev/urandom.
            let length = getrandom(&mut *bytes, GetRandomFlags::empty()).or(Err(DriverError))?;
            request.writable.write(&bytes[..length]).ok_or(DriverError)?;
            ring.complete(request, length)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::virtio::driver::Driver;

    #[test]
    fn each_request_gets_fresh_bytes_up_to_the_limit() {
        let mut driver = Driver::new(1);
        for size in [32, 32, 100_000] {
            driver.add(0, &[], &[size]);
        }
        driver.kick(&mut Entropy).unwrap();
        let used = driver.used(0);
        assert_ne!(used[0], used[1]);
        assert_eq!(used.iter().map(Vec::len).collect::<Vec<_>>(), [32, 32, REQUEST_LIMIT]);
    }
}
