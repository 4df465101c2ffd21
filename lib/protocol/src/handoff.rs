//! Hands vsock connections between the VMM and the host's other processes.
//!
//! A jailed VMM can name no socket, so each connection is one end of a Unix stream pair, sent as a
//! descriptor with its port number over a channel that both sides inherited.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
};

/// The two ends of a new channel.
pub fn channel() -> io::Result<(OwnedFd, OwnedFd)> {
    let family = AddressFamily::UNIX;
    let kind = SocketType::SEQPACKET;
    Ok(rustix::net::socketpair(family, kind, SocketFlags::CLOEXEC, None)?)
}

/// Makes a connection for `port`, sends one end and returns the other. Never blocks.
pub fn open(channel: impl AsFd, port: u32) -> io::Result<UnixStream> {
    let (ours, theirs) = UnixStream::pair()?;
    send(channel, port, &theirs)?;
    Ok(ours)
}

/// Sends a socket that exists already. Never blocks.
pub fn send(channel: impl AsFd, port: u32, stream: &impl AsFd) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    let descriptors = [stream.as_fd()];
    control.push(SendAncillaryMessage::ScmRights(&descriptors));
    let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
    rustix::net::sendmsg(channel, &[IoSlice::new(&port.to_le_bytes())], &mut control, flags)?;
    Ok(())
}

/// Takes the next connection and its port. `None` means that the other side has gone.
pub fn accept(channel: impl AsFd) -> io::Result<Option<(u32, UnixStream)>> {
    let mut port = [0; 4];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let received = rustix::io::retry_on_intr(|| {
        let data = &mut [IoSliceMut::new(&mut port)];
        rustix::net::recvmsg(&channel, data, &mut control, RecvFlags::CMSG_CLOEXEC)
    })?;
    let descriptor = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    match (received.bytes, descriptor) {
        (0, _) => Ok(None),
        (4, Some(descriptor)) => Ok(Some((u32::from_le_bytes(port), descriptor.into()))),
        _ => Err(io::Error::new(ErrorKind::InvalidData, "a connection came without its socket")),
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};

    use super::*;

    #[test]
    fn a_connection_arrives_with_its_port_and_its_early_bytes() {
        let (near, far) = channel().unwrap();
        open(&near, 9).unwrap().write_all(b"early").unwrap();
        let (port, mut stream) = accept(&far).unwrap().unwrap();
        let mut text = String::new();
        stream.read_to_string(&mut text).unwrap();
        assert_eq!((port, text.as_str()), (9, "early"));
        drop(near);
        assert!(accept(&far).unwrap().is_none());
    }

    #[test]
    fn a_message_without_a_socket_is_an_error() {
        let (near, far) = channel().unwrap();
        rustix::io::write(&near, &[0; 4]).unwrap();
        assert_eq!(accept(&far).unwrap_err().kind(), ErrorKind::InvalidData);
    }
}
