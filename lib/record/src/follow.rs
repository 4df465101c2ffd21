//! Reads a log as it grows. It shares nothing with the writer but the file, so it delays nobody.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use serde::Deserialize;

use crate::{EVENTS_FILE, LINE_LIMIT, read};

/// Gives each event once and in order, or an error. The events are not verified.
pub struct Follower {
    reader: BufReader<File>,
    /// The start of a line whose end has yet to be written.
    partial: Vec<u8>,
    next: u64,
    has_ended: bool,
}

#[derive(Deserialize)]
struct Head {
    seq: u64,
    kind: String,
    cursor: String,
}

impl Follower {
    /// From the start, or from just after the event that has this cursor.
    pub fn open(directory: &Path, after: Option<&str>) -> io::Result<Self> {
        let reader = BufReader::with_capacity(64 << 10, read::open(&directory.join(EVENTS_FILE))?);
        let mut follower = Self { reader, partial: Vec::new(), next: 0, has_ended: false };
        if let Some(cursor) = after {
            let missing = || io::Error::other(format!("no event here has the cursor {cursor:?}"));
            while follower.advance()?.ok_or_else(missing)?.0.cursor != cursor {}
        }
        Ok(follower)
    }

    /// The next event as JSON, or `None` if there is no whole one yet.
    pub fn poll(&mut self) -> io::Result<Option<String>> {
        Ok(self.advance()?.map(|(_, line)| line))
    }

    /// Whether it has passed the run's last event.
    pub fn has_ended(&self) -> bool {
        self.has_ended
    }

    fn advance(&mut self) -> io::Result<Option<(Head, String)>> {
        let room = LINE_LIMIT - self.partial.len() as u64;
        let length = (&mut self.reader).take(room).read_until(b'\n', &mut self.partial)?;
        let damaged = || io::Error::other(format!("event {} is missing or damaged", self.next));
        if self.partial.last() != Some(&b'\n') {
            return if length as u64 == room { Err(damaged()) } else { Ok(None) };
        }
        let line =
            str::from_utf8(&self.partial[..self.partial.len() - 1]).map_err(|_| damaged())?;
        let head = serde_json::from_str(line).ok().filter(|head: &Head| head.seq == self.next);
        let head = head.ok_or_else(damaged)?;
        let line = line.to_owned();
        self.partial.clear();
        self.next += 1;
        self.has_ended = head.kind == "run.end";
        Ok(Some((head, line)))
    }
}
