//! A WebSocket, once it has been agreed on. Its bytes pass unread, unless they could hold a secret.

use std::io;
use std::sync::Arc;

use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::{
    AsyncBufRead, AsyncBufReadExt, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader,
};

use super::response_record::{Direction, ResponseRecord};
use crate::credentials::Redactor;
use crate::relay::BUFFER;

/// The bits of a frame's first byte (RFC 6455, 5.2).
const FINAL: u8 = 0x80;
const EXTENSIONS: u8 = 0x70;
const CONTROL: u8 = 0x08;
const OPCODE: u8 = 0x0f;

/// `ends` are the guest's and the server's.
pub async fn tunnel(
    ends: (OnUpgrade, OnUpgrade),
    redactor: Option<Redactor>,
    record: Arc<ResponseRecord>,
) {
    let relay = async {
        let (guest, server) = tokio::try_join!(ends.0, ends.1).map_err(io::Error::other)?;
        let [(from_guest, to_guest), (from_server, to_server)] = [guest, server].map(|end| {
            let (reader, writer) = tokio::io::split(TokioIo::new(end));
            (BufReader::with_capacity(BUFFER, reader), writer)
        });
        let to_guest = Sink(to_guest, &record, Direction::In);
        let to_server = Sink(to_server, &record, Direction::Out);
        let inward = async {
            match redactor {
                Some(redactor) => copy_frames(from_server, to_guest, redactor).await,
                None => copy(from_server, to_guest).await,
            }
        };
        tokio::try_join!(copy(from_guest, to_server), inward)
    };
    if let Err(error) = record.authorization.unless_revoked(relay).await {
        record.note_error(&error.to_string());
    }
}

struct Sink<'a, W>(W, &'a ResponseRecord, Direction);

impl<W: AsyncWrite + Unpin> Sink<'_, W> {
    async fn send(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.1.note_bytes(self.2, bytes);
        self.0.write_all(bytes).await?;
        self.0.flush().await
    }

    async fn frame(&mut self, first: u8, payload: &[u8]) -> io::Result<()> {
        let length = match (u8::try_from(payload.len()), u16::try_from(payload.len())) {
            (Ok(short @ ..126), _) => vec![short],
            (_, Ok(medium)) => [&[126][..], &medium.to_be_bytes()].concat(),
            _ => [&[127][..], &(payload.len() as u64).to_be_bytes()].concat(),
        };
        self.send(&[&[first], &length[..], payload].concat()).await
    }

    /// It fails only if the other side has gone first.
    async fn close(mut self) {
        let _ = self.0.shutdown().await;
    }
}

/// A client that closes without ending TLS has still closed.
async fn more(from: &mut (impl AsyncBufRead + Unpin)) -> io::Result<&[u8]> {
    match from.fill_buf().await {
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(&[]),
        result => result,
    }
}

async fn copy(
    mut from: impl AsyncBufRead + Unpin,
    mut to: Sink<'_, impl AsyncWrite + Unpin>,
) -> io::Result<()> {
    while let bytes @ [_, ..] = more(&mut from).await? {
        let count = bytes.len();
        to.send(bytes).await?;
        from.consume(count);
    }
    to.close().await;
    Ok(())
}

/// Each message is searched as a whole, and sent on in fragments of our own (5.4).
async fn copy_frames(
    mut from: impl AsyncBufRead + Unpin,
    mut to: Sink<'_, impl AsyncWrite + Unpin>,
    mut redactor: Redactor,
) -> io::Result<()> {
    while !more(&mut from).await?.is_empty() {
        let [first, second] = from.read_u16().await?.to_be_bytes();
        let mut left = match second {
            126 if first & (EXTENSIONS | CONTROL) == 0 => from.read_u16().await?.into(),
            127 if first & (EXTENSIONS | CONTROL) == 0 => from.read_u64().await?,
            ..126 if first & EXTENSIONS == 0 => second.into(),
            _ => {
                return Err(io::Error::other(
                    "the server sent a frame that cannot be searched for secrets",
                ));
            }
        };
        let mut opcode = first & OPCODE;
        loop {
            let mut piece = vec![0; usize::try_from(left).map_or(BUFFER, |left| left.min(BUFFER))];
            from.read_exact(&mut piece).await?;
            left -= piece.len() as u64;
            let end = if left == 0 { first & FINAL } else { 0 };
            let clean = if first & CONTROL != 0 {
                redactor.replacements.same_length().redact(&piece)
            } else {
                redactor.feed(&piece, end != 0)
            };
            to.frame(end | std::mem::take(&mut opcode), &clean).await?;
            if left == 0 {
                break;
            }
        }
    }
    to.close().await;
    Ok(())
}
