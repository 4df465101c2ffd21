//! Moves bytes between descriptors.

use std::io::{self, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::thread;
use std::time::Duration;

use socket2::Socket;

/// A whole vsock packet.
const LARGE_BUFFER: usize = 64 << 10;
const SMALL_BUFFER: usize = 4 << 10;

/// Copies until `from` ends. Only a stream that proves busy gets a large buffer.
pub fn copy(mut from: impl Read, mut to: impl Write) -> io::Result<()> {
    let mut buffer = vec![0; SMALL_BUFFER];
    loop {
        match from.read(&mut buffer) {
            Ok(0) => return Ok(()),
            Ok(length) => {
                to.write_all(&buffer[..length])?;
                if length == SMALL_BUFFER {
                    buffer.resize(LARGE_BUFFER, 0);
                }
            }
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
}

/// Relays both ways until both have ended, passing each end on as a half-close.
pub fn join(client: &Socket, host: &Socket) -> io::Result<()> {
    thread::scope(|scope| {
        thread::Builder::new().stack_size(64 << 10).spawn_scoped(scope, || {
            // If the host takes no more, what it has sent is still to be delivered.
            let _ = copy(client, host);
            let _ = host.shutdown(Shutdown::Write);
        })?;
        let delivered = copy(host, client);
        let _ = client.shutdown(if delivered.is_ok() { Shutdown::Write } else { Shutdown::Both });
        if delivered.is_err() {
            let _ = host.shutdown(Shutdown::Both);
        }
        Ok(())
    })
}

/// Accepts connections for ever, each served on its own thread.
pub fn serve(listener: &Socket, handle: impl Fn(Socket) + Clone + Send + 'static) {
    loop {
        match listener.accept() {
            Ok((socket, _)) => {
                let handle = handle.clone();
                crate::background(move || handle(socket));
            }
            // Out of memory or descriptors, which time may mend.
            Err(_) => thread::sleep(Duration::from_millis(10)),
        }
    }
}
