//! Joins a client's TCP connection to the broker's chunks, with half-closes and resets intact.

use std::io::{self, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use casemate_protocol::egress::{CHUNK_PREFIX, write_chunk_length};
use socket2::Socket;

use crate::stream::each_read;

/// Relays until both directions have ended. `send_guard` is dropped when the outward one has. After
/// an error the client should be reset.
pub fn join(client: &Socket, broker: &Socket, send_guard: impl Send) -> io::Result<()> {
    let broken = &AtomicBool::new(false);
    thread::scope(|scope| {
        thread::Builder::new().stack_size(64 << 10).spawn_scoped(scope, move || {
            send(client, broker, broken);
            drop(send_guard);
        })?;
        receive(broker, client).inspect_err(|_| {
            broken.store(true, Ordering::SeqCst);
            // This wakes the other thread, and sends the client nothing.
            let _ = client.shutdown(Shutdown::Read);
            let _ = broker.shutdown(Shutdown::Both);
        })
    })
}

fn send(client: &Socket, mut broker: &Socket, broken: &AtomicBool) {
    let sent = each_read(client, CHUNK_PREFIX, |chunk| {
        write_chunk_length(chunk);
        broker.write_all(chunk)
    });
    if sent.is_ok() && !broken.load(Ordering::SeqCst) {
        let _ = broker.write_all(&[0; CHUNK_PREFIX]);
    }
    // What the broker has sent is still to be delivered, even if it takes no more.
    let _ = broker.shutdown(Shutdown::Write);
}

fn receive(broker: &Socket, mut client: &Socket) -> io::Result<()> {
    let mut chunks = Chunks { broker, left: 0 };
    each_read(&mut chunks, 0, |bytes| client.write_all(bytes))?;
    client.shutdown(Shutdown::Write)
}

/// The bytes in the broker's chunks. They end at the empty chunk, and any other end is an error.
struct Chunks<'a> {
    broker: &'a Socket,
    left: usize,
}

impl Read for Chunks<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.left == 0 {
            let mut prefix = [0; CHUNK_PREFIX];
            self.broker.read_exact(&mut prefix)?;
            self.left = u32::from_le_bytes(prefix) as usize;
            if self.left == 0 {
                return Ok(0);
            }
        }
        let most = buffer.len().min(self.left);
        let length = self.broker.read(&mut buffer[..most])?;
        self.left -= length;
        if length == 0 { Err(ErrorKind::ConnectionReset.into()) } else { Ok(length) }
    }
}
