//! Takes the guest's requests one by one, and answers them.

use std::io::{self, ErrorKind, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use casemate_policy::share::Refusal;
use casemate_protocol::frame;
use casemate_protocol::fuse::Messages;
use casemate_record::Action;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fs::OFlags;
use rustix::io::{Errno, Result};

use crate::locks::Outcome;
use crate::overlay::OWN;
use crate::reply::Reply;
use crate::request::{self, Header, Request};
use crate::rules::Denial;
use crate::server::{Server, is_volatile};
use crate::{Channels, Terms};

/// How often a lock that someone on the host holds is tried again.
const LOCK_INTERVAL: Timespec = Timespec { tv_sec: 0, tv_nsec: 10_000_000 };

/// Serves the directory or file `root` of the directory `base`, until the guest has gone or has sent
/// something that is no message. Then it records what was changed. An error is the record's.
pub fn serve(
    terms: Terms,
    channels: Channels,
    base: OwnedFd,
    root: &[u8],
    guest: &UnixStream,
) -> io::Result<()> {
    let server = Server::new(terms, channels, base, root)?;
    let mut session = Session { server, guest, reply: Reply::new() };
    let Err(end) = session.converse();
    // The guest gets errors from here on, and does not wait for the digests.
    let _ = guest.shutdown(std::net::Shutdown::Both);
    if end.kind() == ErrorKind::InvalidData {
        let refusal = Refusal::new("protocol", "is closed, as the guest sent what is no request");
        session.server.deny(Action::Lookup, root, Denial { errno: Errno::PROTO, refusal });
    }
    session.server.account()
}

struct Session<'a> {
    server: Server,
    guest: &'a UnixStream,
    reply: Reply,
}

impl Session<'_> {
    fn converse(&mut self) -> io::Result<std::convert::Infallible> {
        self.server.owner = frame::read(self.guest)?.ok_or(ErrorKind::UnexpectedEof)?;
        let mut messages = Messages::new(self.guest);
        loop {
            while self.server.locks.is_waiting() {
                for (unique, result) in self.server.retry_locks() {
                    self.answer(unique, result)?;
                }
                let guest = &mut [PollFd::new(self.guest, PollFlags::IN)];
                if messages.has_begun()
                    || rustix::event::poll(guest, Some(&LOCK_INTERVAL)).unwrap_or(0) > 0
                {
                    break;
                }
            }
            let (header, body) =
                request::split(messages.read()?).or(Err(ErrorKind::InvalidData))?;
            let answer = match request::parse(&header, body) {
                Ok(Request::Forget(nodes)) => {
                    for (id, count) in nodes {
                        self.server.nodes.forget(id, count);
                        self.server.overlay.forget(id, count);
                    }
                    None
                }
                Ok(Request::Interrupt { unique }) => {
                    self.server.locks.cancel(unique).then_some((unique, Err(Errno::INTR)))
                }
                Ok(Request::Lock { lock, wait }) if lock.handle & OWN == 0 => {
                    self.server.lock(header.unique, lock, wait).map(|own| (header.unique, own))
                }
                request => {
                    let result = request.and_then(|own| self.perform(&header, own));
                    self.server.settle(result.is_ok());
                    Some((header.unique, result.map(|()| None)))
                }
            };
            self.server.recorder.check()?;
            answer.map_or(Ok(()), |(unique, result)| self.answer(unique, result))?;
        }
    }

    fn answer(&mut self, unique: u64, outcome: Outcome) -> io::Result<()> {
        if let Ok(Some(node)) = outcome {
            self.guest.write_all(self.reply.invalidation(node))?;
        }
        self.guest.write_all(self.reply.finish(unique, outcome.map(drop)))
    }

    fn perform(&mut self, header: &Header, request: Request) -> Result<()> {
        let Self { server, reply, .. } = self;
        let &Header { node, caller, .. } = header;
        if server.serve_overlay(node, &request, reply)? {
            return Ok(());
        }
        match request {
            Request::Init { major, minor, flags } => reply.init(major, minor, flags)?,
            Request::Lookup(name) => match server.lookup(node, name)? {
                // The guest does not remember an error.
                None if is_volatile(name) => return Err(Errno::NOENT),
                entry => reply.entry(entry.as_ref()),
            },
            Request::GetAttributes => reply.attributes(&server.get_attributes(node)?),
            Request::SetAttributes(wanted) => {
                reply.attributes(&server.set_attributes(node, &wanted)?)
            }
            Request::ReadLink => drop(reply.bytes(&server.read_link(node)?)),
            Request::Symlink { name, target } => {
                reply.entry(Some(&server.symlink(node, name, target, caller)?));
            }
            Request::MakeNode { name, mode } => {
                reply.entry(Some(&server.make_node(node, name, mode, caller)?));
            }
            Request::MakeDirectory { name, mode } => {
                reply.entry(Some(&server.make_directory(node, name, mode, caller)?));
            }
            Request::Link { name, file } => reply.entry(Some(&server.link(node, name, file)?)),
            Request::Remove { name, directory } => server.remove(node, name, directory)?,
            Request::Rename { name, to, flags } => server.rename((node, name), to, flags)?,
            Request::Open { flags } => reply.opened(&server.open(node, flags)?),
            Request::Create { name, flags, mode } => {
                let (entry, opened) = server.create((node, name), flags, mode, caller)?;
                reply.entry(Some(&entry));
                reply.opened(&opened);
            }
            Request::Read { handle, offset, size } => {
                reply.fill(size, |into| server.read(handle, offset, into))?;
            }
            Request::Write { handle, offset, append, bytes } => {
                reply.count(server.write(handle, offset, append, bytes)?).u32s([0]);
            }
            Request::Allocate { handle, offset, length, mode } => {
                server.allocate(handle, offset, length, mode)?;
            }
            Request::Seek { handle, offset, whence } => {
                reply.u64s([server.seek(handle, offset, whence)?]);
            }
            Request::Sync { handle, data_only } => server.sync(handle, data_only)?,
            Request::Release { handle } => server.release(handle),
            Request::OpenDirectory { flags } => reply.opened(&server.open_directory(node, flags)?),
            Request::List { handle, offset, size } => server.list(handle, offset, size, reply)?,
            Request::TestLock(lock) => reply.conflict(server.test_lock(lock)?),
            Request::Flush { handle, owner } => {
                server.locks.drop_owner(server.handles.get(handle)?.node, owner);
            }
            Request::GetXattr { name, size } => {
                reply.sized(size, &server.get_xattr(node, name)?)?
            }
            Request::ListXattrs { size } => reply.sized(size, &server.list_xattrs(node)?)?,
            Request::SetXattr { name, value } => server.set_xattr(node, name, value)?,
            Request::Statistics => {
                let root = server.tree.open(&server.tree.root, OFlags::PATH)?;
                reply.statistics(&rustix::fs::fstatvfs(root)?);
            }
            Request::Lock { .. } => return Err(Errno::BADF),
            Request::Forget(_) | Request::Interrupt { .. } => {}
        }
        Ok(())
    }
}
