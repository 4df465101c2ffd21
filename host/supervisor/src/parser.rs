//! Starts `casemate-parser` in its jail: no files, no network, and one socket to its parent.

use std::io::{self, ErrorKind};
use std::os::unix::net::UnixStream;

use anyhow::Result;
use casemate_images::Cache;
use casemate_jailer::{Identity, Jail, Jailed, Ready, Role};
use casemate_protocol::frame::{self, Message};

use crate::jails::null;
use crate::programs;

/// A running parser. It is killed when this is dropped, or when the thread that started it ends.
pub struct Parser {
    pub(crate) socket: UnixStream,
    pub(crate) process: Jailed,
    /// Its user id, if that is not a sandbox's. It is released after the process has ended.
    _identity: Option<Identity>,
}

impl Parser {
    /// One that judges cases.
    pub fn judge(cache: &Cache) -> Result<Self> {
        let identity = Identity::acquire()?;
        let parser = Self::start(cache, "judge", &identity, |_| Ok(()))?;
        Ok(Self { _identity: Some(identity), ..parser })
    }

    /// `record` gets the jail once it has been checked, before its program runs.
    pub(crate) fn start(
        cache: &Cache,
        mode: &str,
        identity: &Identity,
        record: impl FnOnce(&Ready) -> Result<()>,
    ) -> Result<Self> {
        let (socket, far_end) = UnixStream::pair()?;
        let stdio = [far_end.try_clone()?.into(), far_end.into(), null()?];
        let mut jail = Jail::new(Role::Parser, programs::PARSER.path(cache)?, stdio);
        jail.args([mode]);
        let ready = jail.build(identity)?;
        record(&ready)?;
        Ok(Self { socket, process: ready.start()?, _identity: None })
    }

    /// Sends one message.
    pub fn send(&self, message: &impl Message) -> io::Result<()> {
        frame::write(&self.socket, message)
    }

    /// Waits for one message, within that type's size limit.
    pub fn receive<M: Message>(&self) -> io::Result<M> {
        frame::read(&self.socket)?
            .ok_or_else(|| io::Error::new(ErrorKind::UnexpectedEof, "the parser has exited"))
    }
}
