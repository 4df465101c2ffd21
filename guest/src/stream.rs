//! Moves bytes between descriptors.

use std::io::{self, ErrorKind, Read, Write};
use std::thread;
use std::time::Duration;

use socket2::Socket;

/// A whole vsock packet.
const LARGE_BUFFER: usize = 64 << 10;
const SMALL_BUFFER: usize = 4 << 10;

/// Copies until `from` ends.
pub fn copy(from: impl Read, mut to: impl Write) -> io::Result<()> {
    each_read(from, 0, |bytes| to.write_all(bytes))
}

/// Gives `take` all that `from` holds, piece by piece, each after `room` spare bytes. Only a
/// stream that proves busy gets a large buffer.
pub fn each_read(
    mut from: impl Read,
    room: usize,
    mut take: impl FnMut(&mut [u8]) -> io::Result<()>,
) -> io::Result<()> {
    let mut buffer = vec![0; SMALL_BUFFER];
    loop {
        match from.read(&mut buffer[room..]) {
            Ok(0) => return Ok(()),
            Ok(length) => {
                take(&mut buffer[..room + length])?;
                if room + length == SMALL_BUFFER {
                    buffer.resize(LARGE_BUFFER, 0);
                }
            }
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
}

/// The next connection.
pub fn accept(listener: &Socket) -> Socket {
    loop {
        match listener.accept() {
            Ok((socket, _)) => return socket,
            // Out of memory or descriptors, which time may fix.
            Err(_) => thread::sleep(Duration::from_millis(10)),
        }
    }
}
