//! Steps between a bare guest and the harness.
//!
//! A transfer opens with its direction and its size. A quarter as much goes first and is not timed,
//! so that the host has backed the guest's buffers.

use std::io::{Read, Write};

use anyhow::{Result, ensure};
use casemate_protocol::HOST_CID;
use socket2::{Domain, SockAddr, Socket, Type};

use crate::pattern::{PORT, Pattern};
use crate::{Outcome, say, timed};

/// Timed until the host says that it has checked it all.
pub fn send(mib: u64) -> Outcome {
    let socket = connect()?;
    let pattern = Pattern::new();
    let transfer = |mib| {
        announce(&socket, b's', mib)?;
        pattern.write(&socket, mib)?;
        (&socket).read_exact(&mut [0])?;
        Ok(mib)
    };
    transfer(mib / 4)?;
    timed(|| transfer(mib))
}

pub fn receive(mib: u64) -> Outcome {
    let socket = connect()?;
    let mut pattern = Pattern::new();
    let mut transfer = |mib| {
        announce(&socket, b'r', mib)?;
        Ok(pattern.read(&socket, mib).map(|()| mib)?)
    };
    transfer(mib / 4)?;
    timed(|| transfer(mib))
}

/// Returns in a guest that has been restored, since that resets its connections.
pub fn await_reset() -> Result<()> {
    let socket = connect()?;
    say("waiting")?;
    ensure!(!matches!((&socket).read(&mut [0]), Ok(1)), "the host spoke");
    Ok(())
}

fn connect() -> Result<Socket> {
    let socket = Socket::new(Domain::VSOCK, Type::STREAM, None)?;
    socket.connect(&SockAddr::vsock(HOST_CID, PORT))?;
    Ok(socket)
}

fn announce(mut socket: &Socket, direction: u8, mib: u64) -> Result<()> {
    Ok(socket.write_all(&[&[direction][..], &mib.to_le_bytes()].concat())?)
}
