//! Carries an allowed connection's bytes, and counts them.

use std::io;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpStream, UnixStream};

const BUFFER: usize = 64 << 10;

#[derive(Default)]
pub struct Totals {
    pub bytes_out: u64,
    pub bytes_in: u64,
    pub error: Option<io::Error>,
}

/// Relays both ways until both have ended, passing each end on as a half-close, or until `stop`.
pub async fn join(mut guest: UnixStream, mut server: TcpStream, stop: impl Future) -> Totals {
    let ((from_guest, to_guest), (from_server, to_server)) = (guest.split(), server.split());
    let (mut bytes_out, mut bytes_in, mut send_error) = (0, 0, None);
    // A server may answer and close before it has read everything. Its answer is still wanted,
    // so only a failure towards the guest ends both directions.
    let outward = async {
        send_error = pump(from_guest, to_server, &mut bytes_out).await.err();
        Ok(())
    };
    let both = async { tokio::try_join!(outward, pump(from_server, to_guest, &mut bytes_in)) };
    let error = tokio::select! {
        biased;
        result = both => result.err(),
        _ = stop => None,
    };
    Totals { bytes_out, bytes_in, error: error.or(send_error) }
}

async fn pump(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    total: &mut u64,
) -> io::Result<()> {
    let mut buffer = Vec::with_capacity(BUFFER);
    while from.read_buf(&mut buffer).await? > 0 {
        let mut rest = &buffer[..];
        while !rest.is_empty() {
            *total += to.write_buf(&mut rest).await? as u64;
        }
        buffer.clear();
    }
    // It fails only if the other side has closed already, which the other direction will see.
    let _ = to.shutdown().await;
    Ok(())
}
