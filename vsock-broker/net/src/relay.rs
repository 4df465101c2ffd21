//! Carries a connection between the guest's chunks and a peer: a server, the client of a published
//! port, or our own HTTP server.

use std::io::{self, ErrorKind};
use std::sync::OnceLock;

use casemate_protocol::egress::{CHUNK_PREFIX, write_chunk_length};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::{UnixStream, unix};

/// A whole vsock packet.
pub const BUFFER: usize = 64 << 10;

/// Looks at all that the guest has sent so far, and says whether it has seen enough. Nothing is
/// passed on until it has, or after it fails.
pub type StartCheck<'a> = &'a mut (dyn FnMut(&[u8]) -> io::Result<bool> + Send);

pub struct End {
    /// Whether the guest finished what it was sending. If not, the peer should be reset.
    pub is_whole: bool,
    pub error: Option<io::Error>,
}

/// How the outward direction ended: whole, or with the peer's refusal to take more.
type Sent = OnceLock<Option<ErrorKind>>;

/// Relays both ways until both have ended, or until `stop`. A half-close or a reset on one side
/// becomes the same on the other. `sending` is dropped when the guest has no more to send.
pub async fn join(
    mut guest: UnixStream,
    peer: impl AsyncRead + AsyncWrite,
    check_start: Option<StartCheck<'_>>,
    in_flight: impl Sized,
    stop: impl Future,
) -> End {
    let (from_guest, to_guest) = guest.split();
    let (from_peer, to_peer) = tokio::io::split(peer);
    let sent = Sent::new();
    // A server may answer and close before it has read everything. Its answer is still wanted, so
    // its refusal does not end the other direction.
    let outward = async {
        let chunks = Chunks { guest: BufReader::with_capacity(BUFFER, from_guest), left: Some(0) };
        let refusal = send(chunks, to_peer, check_start).await?;
        sent.get_or_init(|| refusal);
        drop(in_flight);
        Ok(())
    };
    let both = async { tokio::try_join!(outward, receive(from_peer, to_guest, &sent)) };
    let error = tokio::select! {
        biased;
        result = both => result.err(),
        _ = stop => sent.get().is_none().then(ended),
    };
    End { is_whole: sent.get().is_some(), error: error.or_else(|| Some((*sent.get()?)?.into())) }
}

/// The error of what was cut off with the sandbox.
pub fn ended() -> io::Error {
    io::Error::other("the sandbox ended")
}

struct Chunks<'a> {
    guest: BufReader<unix::ReadHalf<'a>>,
    /// What is left of this chunk. None after the last.
    left: Option<usize>,
}

impl Chunks<'_> {
    /// The next bytes. There are none at the end.
    async fn peek(&mut self) -> io::Result<&[u8]> {
        let reset = || io::Error::other("the guest reset the connection");
        if self.left == Some(0) {
            let length = self.guest.read_u32_le().await.map_err(|_| reset())?;
            self.left = (length > 0).then_some(length as usize);
        }
        let Some(left) = self.left else { return Ok(&[]) };
        let bytes = self.guest.fill_buf().await.ok().filter(|bytes| !bytes.is_empty());
        bytes.map(|bytes| &bytes[..bytes.len().min(left)]).ok_or_else(reset)
    }

    fn consume(&mut self, count: usize) {
        self.guest.consume(count);
        self.left = self.left.map(|left| left - count);
    }
}

/// Fails if the guest or one of our guards does. If the peer does, that is the result.
async fn send(
    mut chunks: Chunks<'_>,
    mut peer: impl AsyncWrite + Unpin,
    check_start: Option<StartCheck<'_>>,
) -> io::Result<Option<ErrorKind>> {
    let refused = |error: io::Error| match error.kind() {
        ErrorKind::QuotaExceeded => Err(error),
        kind => Ok(Some(kind)),
    };
    if let Some(check_start) = check_start {
        let mut start = Vec::new();
        let mut seen_enough = false;
        while !seen_enough && let bytes @ [_, ..] = chunks.peek().await? {
            start.extend_from_slice(bytes);
            let count = bytes.len();
            chunks.consume(count);
            seen_enough = check_start(&start)?;
        }
        if let Err(error) = peer.write_all(&start).await {
            return refused(error);
        }
    }
    while let bytes @ [_, ..] = chunks.peek().await? {
        match peer.write(bytes).await {
            Ok(written) => chunks.consume(written),
            Err(error) => return refused(error),
        }
    }
    // It fails only if the peer has closed already, which the other direction will see.
    let _ = peer.shutdown().await;
    Ok(None)
}

async fn receive(
    mut peer: impl AsyncRead + Unpin,
    mut guest: unix::WriteHalf<'_>,
    sent: &Sent,
) -> io::Result<()> {
    let mut chunk = Vec::with_capacity(BUFFER);
    loop {
        chunk.resize(CHUNK_PREFIX, 0);
        let length = peer.read_buf(&mut chunk).await?;
        // A socket reports a reset once. If a write took that, reading sees only an end.
        if length == 0 && sent.get() == Some(&Some(ErrorKind::ConnectionReset)) {
            return Err(ErrorKind::ConnectionReset.into());
        }
        write_chunk_length(&mut chunk);
        let written = guest.write_all(&chunk).await;
        if length == 0 {
            return Ok(());
        }
        written?;
    }
}
