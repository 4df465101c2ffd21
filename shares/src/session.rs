//! Takes the guest's requests one by one, and answers them.

use std::io::{self, ErrorKind, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use casemate_evidence::Action;
use casemate_policy::share::Refusal;
use casemate_protocol::frame;
use casemate_protocol::fuse::Messages;
use casemate_protocol::permit::Permit;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fs::OFlags;
use rustix::io::{Errno, Result};

use crate::Terms;
use crate::locks::Locks;
use crate::recorder::Recorder;
use crate::reply::Reply;
use crate::request::{self, Header, Request};
use crate::rules::Denial;
use crate::server::Server;
use crate::tree::Tree;

/// How often a lock that someone on the host holds is tried again.
const LOCK_INTERVAL: Timespec = Timespec { tv_sec: 0, tv_nsec: 10_000_000 };

/// Serves the folder or file `root` of the folder `base`, until the guest has gone or has sent
/// something that is no message. Then it records what was changed. An error is the record's.
pub fn serve(
    terms: Terms,
    permit: Permit,
    base: OwnedFd,
    root: &[u8],
    guest: &UnixStream,
    recorder: UnixStream,
) -> io::Result<()> {
    let server = Server::new(terms, permit, Tree::new(base, root), Recorder::new(recorder))?;
    let mut session = Session { server, guest, reply: Reply::new(), locks: Locks::default() };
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
    locks: Locks,
}

impl Session<'_> {
    fn converse(&mut self) -> io::Result<std::convert::Infallible> {
        self.server.owner = frame::read(self.guest)?.ok_or(ErrorKind::UnexpectedEof)?;
        let mut messages = Messages::new(self.guest);
        loop {
            while !self.locks.is_empty() {
                for (unique, result) in self.locks.retry(&self.server.handles) {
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
                    nodes.into_iter().for_each(|(id, count)| self.server.nodes.forget(id, count));
                    None
                }
                Ok(Request::Interrupt { unique }) => {
                    self.locks.cancel(unique).then_some((unique, Err(Errno::INTR)))
                }
                Ok(Request::Lock { handle, kind, wait }) => {
                    let handles = &self.server.handles;
                    let result = self.locks.take(handles, header.unique, handle, kind, wait);
                    result.map(|result| (header.unique, result))
                }
                request => {
                    Some((header.unique, request.and_then(|own| self.perform(&header, own))))
                }
            };
            self.server.recorder.check()?;
            answer.map_or(Ok(()), |(unique, result)| self.answer(unique, result))?;
        }
    }

    fn answer(&mut self, unique: u64, result: Result<()>) -> io::Result<()> {
        self.guest.write_all(self.reply.finish(unique, result))
    }

    fn perform(&mut self, header: &Header, request: Request) -> Result<()> {
        let (Self { server, reply, .. }, &Header { node, caller, .. }) = (self, header);
        match request {
            Request::Init { major, minor, flags } => reply.init(major, minor, flags)?,
            Request::Lookup(name) => reply.entry(server.lookup(node, name)?.as_ref()),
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
            Request::MakeFolder { name, mode } => {
                reply.entry(Some(&server.make_folder(node, name, mode, caller)?));
            }
            Request::Link { name, file } => reply.entry(Some(&server.link(node, name, file)?)),
            Request::Remove { name, folder } => server.remove(node, name, folder)?,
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
            Request::OpenFolder { flags } => reply.opened(&server.open_folder(node, flags)?),
            Request::List { handle, offset, size } => server.list(handle, offset, size, reply)?,
            Request::Statistics => {
                let root = server.tree.open(&server.tree.root, OFlags::PATH)?;
                reply.statistics(&rustix::fs::fstatvfs(root)?);
            }
            Request::Forget(_) | Request::Interrupt { .. } | Request::Lock { .. } => {}
        }
        Ok(())
    }
}
