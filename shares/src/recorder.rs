//! The server's way into the record. The supervisor answers each event with one byte, once it is
//! in the log.

use std::fmt::Write as _;
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;

use casemate_evidence::FileEvent;
use casemate_protocol::frame;

pub struct Recorder {
    stream: UnixStream,
    is_closed: bool,
}

/// Shows that events are in the record. Only [`Recorder::record`] makes one.
pub struct Recorded(());

impl Recorder {
    pub fn new(stream: UnixStream) -> Self {
        Self { stream, is_closed: false }
    }

    /// Returns when the events are in the log. After one failure, it always fails.
    pub fn record(&mut self, events: &[FileEvent]) -> io::Result<Recorded> {
        self.check()?;
        self.is_closed = true;
        let frames: Vec<_> = events.iter().map(frame::encode).collect::<io::Result<_>>()?;
        self.stream.write_all(&frames.concat())?;
        self.stream.read_exact(&mut vec![0; events.len()])?;
        self.is_closed = false;
        Ok(Recorded(()))
    }

    pub fn check(&self) -> io::Result<()> {
        if self.is_closed { Err(io::Error::other("the record is closed")) } else { Ok(()) }
    }
}

/// A name or path as the record has it. No two give the same text.
pub fn text(bytes: &[u8]) -> String {
    let mut text = String::new();
    for chunk in bytes.utf8_chunks() {
        text += &chunk.valid().replace('\\', r"\\");
        chunk.invalid().iter().for_each(|byte| write!(text, "\\x{byte:02x}").unwrap_or(()));
    }
    text
}
