//! The limit on requests in a second. A second's worth may come at once.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use crate::mutex::lock;

pub struct RateLimiter {
    /// When the requests so far will have been paid for.
    clear: Mutex<Instant>,
}

impl RateLimiter {
    pub fn new() -> Self {
        Self { clear: Mutex::new(Instant::now()) }
    }

    pub fn admits(&self, per_second: Option<u32>, now: Instant) -> bool {
        let cost = per_second.and_then(|rate| Duration::from_secs(1).checked_div(rate));
        let mut clear = lock(&self.clear);
        let next = now.max(*clear) + cost.unwrap_or_default();
        let is_within = next <= now + Duration::from_secs(1);
        if is_within {
            *clear = next;
        }
        is_within
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_seconds_worth_passes_at_once_and_waiting_saves_up_no_more() {
        let rate_limiter = RateLimiter::new();
        let start = Instant::now();
        let burst = |millis| {
            (0..99)
                .filter(|_| rate_limiter.admits(Some(4), start + Duration::from_millis(millis)))
                .count()
        };
        assert_eq!([0, 100, 500, 60_000].map(burst), [4, 0, 2, 4]);
    }
}
