//! Material for the record, which a jail sends among its events.
//!
//! An item of evidence is four zero bytes, which start no frame, then a frame that describes it, and then
//! its content. Like an event, it is answered once it is in the record.

use std::io::{self, ErrorKind, Read};

use serde::{Deserialize, Serialize};

use crate::frame::{self, Message};

/// The most that is kept of one body, file or output.
pub const ITEM_LIMIT: usize = 1 << 20;
/// The most material that is kept of one run.
pub const RUN_LIMIT: usize = 64 << 20;
/// The least that one item counts for, which bounds their number.
pub const LEAST_COST: usize = 4096;
const MARK: [u8; 4] = [0; 4];

/// Something that the guest was given.
#[derive(Debug, PartialEq)]
pub struct Evidence {
    /// What.
    pub subject: Subject,
    /// Its start, or why there is none.
    pub content: Result<Vec<u8>, Omission>,
    /// Whether there was more.
    pub truncated: bool,
}

/// What a jail can have an item of evidence of.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Subject {
    /// The answer to the request with this number.
    Response(u64),
    /// The file at this path in the guest.
    File(String),
}

/// Why nothing is kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Omission {
    /// It is not text.
    Binary,
    /// It is a reply of the agent's model.
    Model,
    /// The run has reached [`RUN_LIMIT`].
    Full,
    /// It is not there, or cannot be read.
    Unreadable,
}

/// What a jail has sent.
#[derive(Debug, PartialEq)]
pub enum Sent<M> {
    /// An event.
    Event(M),
    /// An item of evidence.
    Evidence(Evidence),
}

#[derive(Serialize, Deserialize)]
struct Label(Subject, Result<usize, Omission>, bool);

impl Message for Label {
    const LIMIT: usize = 256 << 10;
}

impl Evidence {
    /// All of its bytes on the wire.
    pub fn encode(self) -> io::Result<Vec<u8>> {
        let length = self.content.as_ref().map(Vec::len).map_err(|omission| *omission);
        let label = frame::encode(&Label(self.subject, length, self.truncated))?;
        Ok([&MARK[..], &label, &self.content.unwrap_or_default()].concat())
    }
}

/// Reads an event or an item of evidence. `None` is the end of the stream, between them.
pub fn read<M: Message>(mut from: impl Read) -> io::Result<Option<Sent<M>>> {
    let Some(start) = frame::prefix(&mut from)? else { return Ok(None) };
    if start != MARK {
        return Ok(frame::read(start.chain(from))?.map(Sent::Event));
    }
    let Label(subject, length, truncated) =
        frame::read(&mut from)?.ok_or(ErrorKind::UnexpectedEof)?;
    if length.is_ok_and(|length| length > ITEM_LIMIT) {
        return Err(io::Error::new(
            ErrorKind::InvalidData,
            "an item of evidence is past the limit",
        ));
    }
    let mut content = length.map(|length| vec![0; length]);
    content.iter_mut().try_for_each(|content| from.read_exact(content))?;
    Ok(Some(Sent::Evidence(Evidence { subject, content, truncated })))
}

/// Whether a body that starts like this is not text, by the test that git has.
pub fn is_binary(start: &[u8]) -> bool {
    start[..start.len().min(8000)].contains(&0)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::control::Notice;

    fn evidence(length: usize) -> Evidence {
        Evidence { subject: Subject::Response(3), content: Ok(vec![7; length]), truncated: true }
    }

    #[test]
    fn evidence_and_events_share_a_stream() {
        let event = frame::encode(&Notice::Flushed).unwrap();
        let bytes = [evidence(ITEM_LIMIT).encode().unwrap(), event].concat();
        let mut stream = &bytes[..];
        let mut next = || read::<Notice>(&mut stream).unwrap();
        assert!(next() == Some(Sent::Evidence(evidence(ITEM_LIMIT))));
        assert_eq!([next(), next()], [Some(Sent::Event(Notice::Flushed)), None]);
    }

    #[test]
    fn evidence_past_the_limit_is_refused() {
        let bytes = evidence(ITEM_LIMIT + 1).encode().unwrap();
        assert_eq!(read::<Notice>(&bytes[..]).err().unwrap().kind(), ErrorKind::InvalidData);
    }
}
