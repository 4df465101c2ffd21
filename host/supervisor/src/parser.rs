//! Starts `casemate-parser` in its jail: no files, no network, and one socket to its parent.

use std::io::{self, ErrorKind};
use std::os::unix::net::UnixStream;

use anyhow::Result;
use casemate_images::Cache;
use casemate_jailer::{Identity, Jailed, Role};
use casemate_programs::{Launch, PARSER};
use casemate_protocol::frame::{self, Message};

use crate::jails::Jails;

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
        let (socket, launch) = launch(cache, "judge")?;
        let process = launch.jail.build(&identity)?.start()?;
        Ok(Self { socket, process, _identity: Some(identity) })
    }

    /// One that finds secrets, among a sandbox's jails.
    pub(crate) fn secrets(jails: &Jails) -> Result<Self> {
        let (socket, launch) = launch(&jails.cache, "secrets")?;
        Ok(Self { socket, process: jails.spawn(launch)?.0, _identity: None })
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

fn launch(cache: &Cache, mode: &str) -> Result<(UnixStream, Launch)> {
    let (socket, far_end) = UnixStream::pair()?;
    let program = PARSER.path(cache)?;
    let mut launch =
        Launch::new(Role::Parser, program, far_end.try_clone()?.into(), far_end.into())?;
    launch.jail.args([mode]);
    Ok((socket, launch))
}
