//! Undoes gzip, zstd and xz. The first bytes tell which, since media types are often wrong.

use std::io::{self, BufRead, BufReader, ErrorKind, Read};

use ruzstd::decoding::errors::{FrameDecoderError, ReadFrameHeaderError};
use ruzstd::decoding::{BlockDecodingStrategy, FrameDecoder};

use super::spool::CHUNK;
use crate::limits::WINDOW;

pub(crate) fn decompress<'a>(mut packed: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let mut magic = Vec::new();
    packed.by_ref().take(6).read_to_end(&mut magic)?;
    let source = BufReader::with_capacity(CHUNK, io::Cursor::new(magic.clone()).chain(packed));
    Ok(match magic[..] {
        [0x1f, 0x8b, 0x08, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(source)),
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            let mut frame = FrameDecoder::new();
            frame.set_max_window_size(WINDOW.into());
            Box::new(Zstd { source, frame })
        }
        [0xfd, b'7', b'z', b'X', b'Z', 0] => {
            // In KiB, with room for the decoder's own tables.
            Box::new(Xz(lzma_rust2::XzReader::new_mem_limit(source, true, (WINDOW >> 10) + 1024)))
        }
        _ => Box::new(source),
    })
}

/// Says in our words when a stream asks for too much memory.
struct Xz<R>(R);

impl<R: Read> Read for Xz<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).map_err(|error| match error.kind() {
            ErrorKind::OutOfMemory => io::Error::other(format!(
                "there is no room for its xz window, whose limit is {} MiB: use a smaller one",
                WINDOW >> 20
            )),
            _ => error,
        })
    }
}

/// Any number of frames. `zstd:chunked` layers have one for each file, and an index in frames that
/// are to be skipped (RFC 8878, 3.1.2).
struct Zstd<R> {
    source: R,
    frame: FrameDecoder,
}

impl<R: BufRead> Read for Zstd<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.frame.can_collect() == 0 {
            if !self.frame.is_finished() {
                let block = BlockDecodingStrategy::UptoBlocks(1);
                self.frame.decode_blocks(&mut self.source, block).map_err(damaged)?;
            } else if (self.frame.get_checksum_from_data())
                .is_some_and(|sum| Some(sum) != self.frame.get_calculated_checksum())
            {
                return Err(io::Error::other("it is damaged: its zstd checksum is wrong"));
            } else if self.source.fill_buf()?.is_empty() {
                return Ok(0);
            } else {
                self.start_frame()?;
            }
        }
        self.frame.read(buffer)
    }
}

impl<R: BufRead> Zstd<R> {
    fn start_frame(&mut self) -> io::Result<()> {
        use ReadFrameHeaderError::SkipFrame;
        match self.frame.reset(&mut self.source) {
            Err(FrameDecoderError::ReadFrameHeaderError(SkipFrame { length, .. })) => {
                let mut skipped = (&mut self.source).take(length.into());
                io::copy(&mut skipped, &mut io::sink())?;
                if skipped.limit() == 0 { Ok(()) } else { Err(ErrorKind::UnexpectedEof.into()) }
            }
            result => result.map_err(damaged),
        }
    }
}

fn damaged(error: FrameDecoderError) -> io::Error {
    io::Error::other(format!("cannot undo zstd: {error}"))
}
