//! A right that the supervisor can take back at once, with no answer from those who have it.
//!
//! It is a pipe that nobody reads. While it is empty and has a writer, the right stands.

use std::io::{self, PipeWriter, Write};
use std::os::fd::{AsFd, OwnedFd};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// The supervisor's end. Dropping it revokes the right too.
pub struct Revoker {
    writer: Option<PipeWriter>,
    reader: OwnedFd,
}

/// The end that a jail looks at before each use of the right.
pub struct Permit(pub OwnedFd);

impl Revoker {
    /// A right that stands.
    pub fn new() -> io::Result<Self> {
        io::pipe().map(|(reader, writer)| Self { writer: Some(writer), reader: reader.into() })
    }

    /// One more jail's end.
    pub fn permit(&self) -> io::Result<Permit> {
        self.reader.try_clone().map(Permit)
    }

    /// Takes it back for good.
    pub fn revoke(&mut self) -> io::Result<()> {
        // Closing alone would not show while a child that has yet to `exec` holds a copy.
        self.writer.take().map_or(Ok(()), |mut writer| writer.write_all(&[0]))
    }
}

impl Permit {
    /// If that cannot be told, it does not.
    pub fn is_valid(&self) -> bool {
        let pipe = &mut [PollFd::from_borrowed_fd(self.0.as_fd(), PollFlags::IN)];
        rustix::io::retry_on_intr(|| poll(pipe, Some(&Timespec::default()))) == Ok(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_permit_stands_until_it_is_revoked_or_its_grant_is_gone() {
        let mut revoked = Revoker::new().unwrap();
        let dropped = Revoker::new().unwrap();
        let permits = [revoked.permit().unwrap(), dropped.permit().unwrap()];
        assert!(permits.iter().all(Permit::is_valid));
        revoked.revoke().unwrap();
        drop(dropped);
        assert!(!permits.iter().any(Permit::is_valid) && !revoked.permit().unwrap().is_valid());
    }
}
