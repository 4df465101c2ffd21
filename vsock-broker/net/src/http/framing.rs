//! Notices a request that has both `Content-Length` and `Transfer-Encoding`.
//!
//! hyper drops the first without a trace, and frames each request anew, so no server can be misled.
//! This is only so that such a request is refused, and it may miss one that is pipelined.

use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};

use memchr::memmem;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::lock;

/// Whether these could be the first bytes of a request: a method, and a space.
pub fn could_be_http(start: &[u8]) -> bool {
    let method = start.split(|byte| *byte == b' ').next().unwrap_or_default();
    !method.is_empty() && method.iter().all(|byte| byte.is_ascii_alphabetic() || *byte == b'-')
}

/// The head that a connection is sending, in lower case, and whether all of it is there.
#[derive(Clone, Default)]
pub struct Heads(Arc<Mutex<(Vec<u8>, bool)>>);

impl Heads {
    pub fn had_content_length(&self) -> bool {
        memmem::find(&lock(&self.0).0, b"\ncontent-length:").is_some()
    }

    /// The next bytes will be those of another head.
    pub fn expect_another(&self) {
        *lock(&self.0) = Default::default();
    }

    fn see(&self, bytes: &[u8]) {
        let (head, is_whole) = &mut *lock(&self.0);
        for line in bytes.split_inclusive(|byte| *byte == b'\n') {
            if *is_whole {
                return;
            }
            head.extend(line.iter().map(u8::to_ascii_lowercase));
            *is_whole = head.ends_with(b"\n\r\n")
                || head.ends_with(b"\n\n")
                || head.len() > super::HEAD_LIMIT as usize;
        }
    }
}

/// A client, whose bytes are shown to its [`Heads`].
pub struct Watched<T>(T, Heads);

impl<T> Watched<T> {
    pub fn new(client: T, heads: Heads) -> Self {
        Self(client, heads)
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for Watched<T> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.0).poll_read(context, buffer))?;
        self.1.see(&buffer.filled()[before..]);
        Poll::Ready(Ok(()))
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for Watched<T> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(context)
    }
}
