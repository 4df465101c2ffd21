//! Steps that need only a processor and a kernel.

use std::hint::black_box;
use std::io;

use anyhow::{Context, ensure};
use rustix::process::{WaitOptions, getpid, wait};

use crate::{Outcome, timed};

const SIEVE: usize = 1_000_000;
const PAGE: usize = 4096;
const CHILD_CODE: i32 = 7;

/// Counts the primes below a million, `passes` times over.
pub fn compute(passes: u64) -> Outcome {
    // Filled, so that its page faults come before the clock starts.
    let mut is_prime = black_box(vec![true; SIEVE]);
    timed(|| Ok((0..passes).map(|_| sieve(black_box(&mut is_prime))).sum()))
}

fn sieve(is_prime: &mut [bool]) -> u64 {
    // Not `fill`, whose string instruction an emulator counts as it likes.
    is_prime.iter_mut().enumerate().for_each(|(number, slot)| *slot = number >= 2);
    for number in 2..=is_prime.len().isqrt() {
        if is_prime[number] {
            is_prime[number * number..].iter_mut().step_by(number).for_each(|slot| *slot = false);
        }
    }
    is_prime.iter().filter(|slot| **slot).count() as u64
}

pub fn system_calls(count: u64) -> Outcome {
    let own = getpid();
    timed(|| Ok((0..count).filter(|_| black_box(getpid()) == own).count() as u64))
}

/// Touches `count` new small pages. The answer is how many were clear.
pub fn page_faults(count: u64) -> Outcome {
    let size = usize::try_from(count)? * PAGE;
    let access = libc::PROT_READ | libc::PROT_WRITE;
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    // SAFETY: the mapping is new, is used only within its size, and is not used once unmapped.
    unsafe {
        let start = libc::mmap(std::ptr::null_mut(), size, access, flags, -1, 0);
        if start == libc::MAP_FAILED {
            return Err(io::Error::last_os_error().into());
        }
        libc::madvise(start, size, libc::MADV_NOHUGEPAGE);
        let clear = (0..size).step_by(PAGE).map(|at| start.cast::<u8>().add(at)).filter(|page| {
            page.write_volatile(1);
            page.add(1).read_volatile() == 0
        });
        let outcome = timed(|| Ok(clear.count() as u64));
        libc::munmap(start, size);
        outcome
    }
}

/// Forks children that exit at once, and waits for each.
pub fn forks(count: u64) -> Outcome {
    timed(|| {
        for _ in 0..count {
            // SAFETY: there is one thread, and the child only exits.
            match unsafe { libc::fork() } {
                // SAFETY: as above.
                0 => unsafe { libc::_exit(CHILD_CODE) },
                -1 => return Err(io::Error::last_os_error().into()),
                _ => {}
            }
            let (_, status) = wait(WaitOptions::empty())?.context("a child is missing")?;
            ensure!(status.exit_status() == Some(CHILD_CODE), "a child ended with {status:?}");
        }
        Ok(count)
    })
}
