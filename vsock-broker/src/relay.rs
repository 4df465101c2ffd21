//! Carries an allowed connection between the guest's chunks and the server, and counts its bytes.
//! On a published port, "the server" is the host's client.

use std::io::{self, ErrorKind};
use std::sync::OnceLock;

use casemate_protocol::egress::{CHUNK_PREFIX, seal_chunk};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpStream, UnixStream, tcp, unix};

/// A whole vsock packet.
const BUFFER: usize = 64 << 10;

#[derive(Default)]
pub struct Totals {
    pub bytes_out: u64,
    pub bytes_in: u64,
    pub error: Option<io::Error>,
}

/// How the outward direction ended: whole, or with the server's refusal to take more.
type Sent = OnceLock<Option<ErrorKind>>;

/// Relays both ways until both have ended, or until `stop`. A half-close or a reset on one side
/// becomes the same on the other. `sending` is dropped when the guest has no more to send.
pub async fn join(
    mut guest: UnixStream,
    mut server: TcpStream,
    sending: impl Sized,
    stop: impl Future,
) -> Totals {
    let ((from_guest, to_guest), (from_server, to_server)) = (guest.split(), server.split());
    let (mut bytes_out, mut bytes_in, sent) = (0, 0, Sent::new());
    // A server may answer and close before it has read everything. Its answer is still wanted, so
    // its refusal does not end the other direction.
    let outward = async {
        let refusal = send(from_guest, to_server, &mut bytes_out).await?;
        sent.get_or_init(|| refusal);
        drop(sending);
        Ok(())
    };
    let both =
        async { tokio::try_join!(outward, receive(from_server, to_guest, &mut bytes_in, &sent)) };
    let error = tokio::select! {
        biased;
        result = both => result.err(),
        _ = stop => sent.get().is_none().then(ended),
    };
    if sent.get().is_none() {
        let _ = server.set_zero_linger();
    }
    Totals { bytes_out, bytes_in, error: error.or_else(|| Some((*sent.get()?)?.into())) }
}

/// The error of what was cut off with the sandbox.
pub fn ended() -> io::Error {
    io::Error::other("the sandbox ended")
}

/// Fails if the guest does. If the server does, that is the result.
async fn send(
    guest: unix::ReadHalf<'_>,
    mut server: tcp::WriteHalf<'_>,
    total: &mut u64,
) -> io::Result<Option<ErrorKind>> {
    let reset = || io::Error::other("the guest reset the connection");
    let mut guest = BufReader::with_capacity(BUFFER, guest);
    loop {
        let mut left = guest.read_u32_le().await.map_err(|_| reset())? as usize;
        if left == 0 {
            // It fails only if the server has closed already, which the other direction will see.
            let _ = server.shutdown().await;
            return Ok(None);
        }
        while left > 0 {
            let bytes =
                guest.fill_buf().await.ok().filter(|bytes| !bytes.is_empty()).ok_or_else(reset)?;
            let written = match server.write(&bytes[..bytes.len().min(left)]).await {
                Ok(written) => written,
                Err(error) => return Ok(Some(error.kind())),
            };
            guest.consume(written);
            left -= written;
            *total += written as u64;
        }
    }
}

async fn receive(
    mut server: tcp::ReadHalf<'_>,
    mut guest: unix::WriteHalf<'_>,
    total: &mut u64,
    sent: &Sent,
) -> io::Result<()> {
    let mut chunk = Vec::with_capacity(BUFFER);
    loop {
        chunk.resize(CHUNK_PREFIX, 0);
        let length = server.read_buf(&mut chunk).await?;
        // A socket reports a reset once. If a write took that, reading sees only an end.
        if length == 0 && sent.get() == Some(&Some(ErrorKind::ConnectionReset)) {
            return Err(ErrorKind::ConnectionReset.into());
        }
        seal_chunk(&mut chunk);
        let written = guest.write_all(&chunk).await;
        if length == 0 {
            return Ok(());
        }
        written?;
        *total += length as u64;
    }
}
