//! Slows a guest that floods the record. Nothing is dropped: each event waits for its turn.

use std::time::{Duration, Instant};

/// The bytes of events that a run may add each second, and how many seconds' worth at once.
const RATE: f64 = (16 << 20) as f64;
const BURST: Duration = Duration::from_secs(8);
/// A denial counts as this many bytes more, since no work gets done by it.
const DENIAL_PRICE: u64 = 64 << 10;

pub(super) struct RateLimiter {
    /// When all that was added so far will have been paid for.
    paid: Instant,
}

impl RateLimiter {
    pub(super) fn new(now: Instant) -> Self {
        Self { paid: now }
    }

    /// How long the answer to an event has to wait.
    pub(super) fn charge(&mut self, length: u64, is_denial: bool, now: Instant) -> Duration {
        let bytes = length + if is_denial { DENIAL_PRICE } else { 0 };
        self.paid = self.paid.max(now) + Duration::from_secs_f64(bytes as f64 / RATE);
        (self.paid - now).saturating_sub(BURST)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_is_free_and_a_flood_is_held_to_the_rate() {
        let start = Instant::now();
        let flood = |bytes: u64, is_denial| {
            let mut limiter = RateLimiter::new(start);
            let mut now = start;
            (0..bytes / 4096).for_each(|_| now += limiter.charge(4096, is_denial, now));
            (now - start).as_secs_f64().round()
        };
        assert_eq!([flood(128 << 20, false), flood(288 << 20, false)], [0.0, 10.0]);
        assert_eq!([flood(7 << 20, true), flood(16 << 20, true)], [0.0, 9.0]);
    }
}
