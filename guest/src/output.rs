//! One of a process's output streams, which ends soon after the process does.
//!
//! What it left in the background may hold the stream open for ever, and `exec` must return.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

/// How long after the process's end its children are still listened to.
const GRACE: Duration = Duration::from_secs(1);
/// The most that a pipe holds. That much is still read after the grace, for a slow host's sake.
const BACKLOG: usize = 1 << 20;

pub struct Output<'a> {
    pipe: &'a File,
    pidfd: &'a OwnedFd,
    deadline: Option<Instant>,
    backlog: usize,
}

impl<'a> Output<'a> {
    pub fn new(pipe: &'a File, pidfd: &'a OwnedFd) -> Self {
        Self { pipe, pidfd, deadline: None, backlog: BACKLOG }
    }

    /// Waits, and says whether there is more to read.
    fn has_more(&mut self) -> io::Result<bool> {
        let mut watched =
            [PollFd::new(self.pipe, PollFlags::IN), PollFd::new(self.pidfd, PollFlags::IN)];
        if self.deadline.is_none() {
            poll(&mut watched, None)?;
            if watched[1].revents().is_empty() {
                return Ok(true);
            }
        }
        let deadline = *self.deadline.get_or_insert_with(|| Instant::now() + GRACE);
        let left = Timespec::try_from(deadline.saturating_duration_since(Instant::now()));
        Ok(self.backlog > 0 && poll(&mut watched[..1], Some(&left.unwrap_or_default()))? > 0)
    }
}

impl Read for Output<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if !self.has_more()? {
            return Ok(0);
        }
        let length = match rustix::io::read(self.pipe, buffer) {
            // How a terminal says that its last user has gone.
            Err(Errno::IO) => 0,
            length => length?,
        };
        if self.deadline.is_some_and(|deadline| Instant::now() > deadline) {
            self.backlog = self.backlog.saturating_sub(length);
        }
        Ok(length)
    }
}
