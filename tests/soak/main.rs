//! Long runs under faults and load, for `cargo xtask soak`. Each prints its figures.
#![allow(clippy::unwrap_used)]

mod kills;
mod limits;
mod load;

use std::sync::atomic::{AtomicU64, Ordering};

/// Does `work` for each number below `count`, on so many threads.
fn in_parallel(count: u64, threads: usize, work: impl Fn(u64) + Sync) {
    let next = AtomicU64::new(0);
    let numbers = || std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
    std::thread::scope(|scope| {
        for _ in 0..threads {
            scope.spawn(|| numbers().take_while(|number| *number < count).for_each(&work));
        }
    });
}
