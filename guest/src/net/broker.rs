//! Requests to the broker. Each has a connection of its own.

use std::io;

use casemate_protocol::egress::{Reply, Request};
use casemate_protocol::{EGRESS_PORT, frame};
use socket2::Socket;

use crate::vsock;

/// The certificate under which the broker terminates TLS.
pub fn ca_pem() -> io::Result<String> {
    match request(&Request::GetCaCert)? {
        (Reply::CaCert(pem), _) => Ok(pem),
        _ => Err(io::ErrorKind::InvalidData.into()),
    }
}

pub fn request(request: &Request) -> io::Result<(Reply, Socket)> {
    let broker = vsock::connect(EGRESS_PORT)?;
    frame::write(&broker, request)?;
    Ok((frame::read(&broker)?.ok_or(io::ErrorKind::UnexpectedEof)?, broker))
}
