//! `flock`, taken on the host's file, so that it holds against the host and other sandboxes too.
//! The server cannot block, so a lock that must wait is tried again and again.

use rustix::fs::{self, FlockOperation};
use rustix::io::{Errno, Result};

use crate::files::Handles;

/// The most locks that are waited for at once.
const WAITING_LIMIT: usize = 1024;

struct Wish {
    unique: u64,
    handle: u64,
    operation: FlockOperation,
}

impl Wish {
    fn attempt(&self, handles: &Handles) -> Result<()> {
        fs::flock(&handles.get(self.handle)?.file, self.operation)
    }
}

#[derive(Default)]
pub struct Locks(Vec<Wish>);

impl Locks {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// `kind` is `F_RDLCK`, `F_WRLCK` or `F_UNLCK`. With `None`, [`Self::retry`] gives the answer.
    pub fn take(
        &mut self,
        handles: &Handles,
        unique: u64,
        handle: u64,
        kind: u32,
        wait: bool,
    ) -> Option<Result<()>> {
        let operation = match kind {
            0 => FlockOperation::NonBlockingLockShared,
            1 => FlockOperation::NonBlockingLockExclusive,
            2 => FlockOperation::NonBlockingUnlock,
            _ => return Some(Err(Errno::INVAL)),
        };
        let wish = Wish { unique, handle, operation };
        match wish.attempt(handles) {
            Err(Errno::WOULDBLOCK) if wait && self.0.len() < WAITING_LIMIT => self.0.push(wish),
            Err(Errno::WOULDBLOCK) if wait => return Some(Err(Errno::NOLCK)),
            result => return Some(result),
        }
        None
    }

    /// The requests that can now be answered.
    pub fn retry(&mut self, handles: &Handles) -> Vec<(u64, Result<()>)> {
        let mut answers = Vec::new();
        self.0.retain(|wish| {
            let result = wish.attempt(handles);
            let must_wait = result == Err(Errno::WOULDBLOCK);
            answers.extend((!must_wait).then_some((wish.unique, result)));
            must_wait
        });
        answers
    }

    /// Whether that request was waiting.
    pub fn cancel(&mut self, unique: u64) -> bool {
        self.0.extract_if(.., |wish| wish.unique == unique).count() > 0
    }
}
