//! Has the kernel kill a process when memory is gone in all but name.
//!
//! With no swap, Linux can spend minutes dropping and rereading the pages of running programs
//! before it calls that being out of memory.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};

/// Wakes us, once a second at most, if everything waited for memory for half of it
/// (Linux's Documentation/accounting/psi.rst).
const TRIGGER: &[u8] = b"full 500000 1000000\0";
/// Two such seconds within this time are taken for thrashing.
const REPEAT: Duration = Duration::from_secs(3);

/// Returns only if the kernel has no PSI or no SysRq. It is then left to itself.
pub fn watch() -> io::Result<()> {
    let mut pressure = File::options().read(true).write(true).open("/proc/pressure/memory")?;
    let mut sysrq = File::options().write(true).open("/proc/sysrq-trigger")?;
    let meminfo = File::open("/proc/meminfo")?;
    let mut last = None::<Instant>;
    pressure.write_all(TRIGGER)?;
    loop {
        let mut text = [0; 128];
        let is_starved = poll(&mut [PollFd::new(&pressure, PollFlags::PRI)], None).is_ok()
            && meminfo.read_at(&mut text, 0).is_ok()
            && is_exhausted(&String::from_utf8_lossy(&text));
        if !is_starved {
            last = None;
        } else if last.replace(Instant::now()).is_some_and(|last| last.elapsed() < REPEAT) {
            last = None;
            sysrq.write_all(b"f")?;
        }
    }
}

/// A program that works through a file larger than memory waits too, but has cache to give up.
fn is_exhausted(meminfo: &str) -> bool {
    let kib = |name| {
        let line = meminfo.lines().find_map(|line| line.strip_prefix(name))?;
        line.split_whitespace().next()?.parse::<u64>().ok()
    };
    kib("MemAvailable:")
        .zip(kib("MemTotal:"))
        .is_some_and(|(left, all)| left < (all / 50).min(64 << 10))
}

#[cfg(test)]
mod tests {
    #[test]
    fn memory_is_exhausted_only_when_next_to_nothing_could_be_freed() {
        let with = |all, left| {
            super::is_exhausted(&format!("MemTotal: {all} kB\nMemAvailable: {left} kB"))
        };
        assert!(with(100_000, 1000) && !with(100_000, 3000) && !with(100_000_000, 1_000_000));
    }
}
