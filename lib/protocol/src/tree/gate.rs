//! Lets the receiver's owner judge each entry. Paths are absolute, and have no link above their last name.

use std::io;
use std::path::Path;

/// What has come.
#[derive(Clone, Copy)]
pub enum Incoming {
    /// A regular file of this length.
    File(u64),
    /// A directory.
    Directory,
    /// A symbolic link.
    Link,
}

/// What is to become of it.
pub enum Admission {
    /// It is written.
    Allow,
    /// It is left out, with all that is beneath it.
    Deny,
    /// It is not written, and [`Gate::inspect`] gets its content. The gate has found that short enough.
    Inspect,
}

/// By default it allows everything.
pub trait Gate {
    /// Comes before anything of the entry is written.
    fn admit(&mut self, _: &Path, _: Incoming) -> io::Result<Admission> {
        Ok(Admission::Allow)
    }

    /// Gets a file's bytes, or a link's text.
    fn inspect(&mut self, _: &Path, _: Incoming, _: &[u8]) -> io::Result<()> {
        Ok(())
    }

    /// `act` gives an entry that was allowed its name. If it is not called, the entry is left out.
    fn place(
        &mut self,
        _: &Path,
        _: Incoming,
        act: &mut dyn FnMut() -> io::Result<()>,
    ) -> io::Result<()> {
        act()
    }
}

/// The gate that allows everything.
pub struct Open;

impl Gate for Open {}
