//! Keeps the guest's clock with the host's, through drift, a host that slept, and `date -s`.

use std::time::{Duration, Instant, SystemTime};

use casemate_protocol::control::microseconds;

/// How often the guest's clock is read.
const INTERVAL: Duration = Duration::from_secs(10);
/// The error that is left alone, in microseconds.
const TOLERANCE: i64 = 10_000;

/// The host's two clocks. The steady one stands still while the host sleeps.
#[derive(Clone, Copy)]
pub(crate) struct Now {
    wall: i64,
    steady: Instant,
}

impl Now {
    pub(crate) fn read() -> Self {
        Self { wall: microseconds(SystemTime::now()), steady: Instant::now() }
    }
}

pub(crate) struct Clock {
    last_asked: Now,
    /// How long after that to ask again. None while the guest has yet to answer.
    pause: Option<Duration>,
}

impl Clock {
    /// For a guest whose clock has just been set, by a message that took some time to arrive.
    pub(crate) fn new(now: Now) -> Self {
        Self { last_asked: now, pause: Some(INTERVAL / 10) }
    }

    /// Whether to ask the guest for the time.
    pub(crate) fn is_due(&mut self, now: Now) -> bool {
        let passed = now.steady - self.last_asked.steady;
        let by_the_wall = i128::from(now.wall - self.last_asked.wall);
        let jumped = by_the_wall.abs_diff(passed.as_micros().cast_signed()) > TOLERANCE as u128;
        let is_due = self.pause.take_if(|pause| jumped || passed >= *pause).is_some();
        if is_due {
            self.last_asked = now;
        }
        is_due
    }

    /// Whether an answer is owed.
    pub(crate) fn is_waiting(&self) -> bool {
        self.pause.is_none()
    }

    /// The shift that the guest's answer calls for. It read its clock at some time since it was
    /// asked, so any time in that span may be right.
    pub(crate) fn correct(&mut self, guest: i64, now: Now) -> Option<i64> {
        let asked = self.last_asked.wall;
        let is_right = (asked - TOLERANCE..=now.wall + TOLERANCE).contains(&guest);
        self.pause = Some(if is_right { INTERVAL } else { INTERVAL / 10 });
        (!is_right).then(|| asked.midpoint(now.wall).saturating_sub(guest))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: i64 = 1_000_000;

    fn times() -> impl Fn(u64, i64) -> Now {
        let start = Instant::now();
        move |steady, wall| Now { wall: wall * SECOND, steady: start + Duration::from_secs(steady) }
    }

    #[test]
    fn a_host_that_slept_asks_at_once_and_moves_the_guest_on() {
        let at = times();
        let mut clock = Clock::new(at(0, 100));
        assert!(clock.is_due(at(1, 101)));
        assert_eq!(clock.correct(101 * SECOND, at(1, 101)), None);
        assert!(!clock.is_due(at(2, 102)));
        assert!(clock.is_due(at(3, 3703)));
        assert_eq!(clock.correct(103 * SECOND, at(3, 3703)), Some(3600 * SECOND));
    }

    #[test]
    fn a_slow_answer_is_not_taken_for_a_wrong_one_and_no_answer_overflows() {
        let at = times();
        let mut clock = Clock::new(at(0, 0));
        assert!(clock.is_due(at(10, 10)) && !clock.is_due(at(30, 30)));
        assert_eq!(clock.correct(11 * SECOND, at(30, 30)), None);
        assert_eq!(clock.correct(i64::MIN, at(30, 30)), Some(i64::MAX));
    }
}
