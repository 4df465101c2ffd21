//! The control connection to the guest's init. The guest can stall it, so threads of its own do
//! the waiting.

use std::io::{self, BufReader, ErrorKind};
use std::os::fd::OwnedFd;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;

use casemate_protocol::control::{Notice, Request};
use casemate_protocol::{frame, handoff};

/// Takes the first connection on `channel`, and no other. `deliver` gets each notice, and last
/// `Ok(None)` if the connection closed or an error if the guest broke the protocol.
pub(crate) fn connect(
    channel: OwnedFd,
    deliver: impl Fn(io::Result<Option<Notice>>) -> bool + Send + 'static,
) -> io::Result<Sender<Request>> {
    let (requests, outbox) = mpsc::channel();
    thread::Builder::new().spawn(move || {
        let result = converse(channel, outbox, &deliver);
        deliver(match result {
            Err(error) if error.kind() == ErrorKind::InvalidData => Err(error),
            _ => Ok(None),
        });
    })?;
    Ok(requests)
}

fn converse(
    channel: OwnedFd,
    outbox: Receiver<Request>,
    deliver: &impl Fn(io::Result<Option<Notice>>) -> bool,
) -> io::Result<()> {
    let Some((_, stream)) = handoff::accept(channel)? else { return Ok(()) };
    let writer = stream.try_clone()?;
    thread::Builder::new()
        .spawn(move || outbox.iter().try_for_each(|request| frame::write(&writer, &request)))?;
    let mut notices = BufReader::new(stream);
    while let Some(notice) = frame::read(&mut notices)? {
        if !deliver(Ok(Some(notice))) {
            break;
        }
    }
    Ok(())
}
