//! A file or a directory on its way between host and guest, for `casemate cp`.
//!
//! It is a stream of frames in the order of a walk. An entry has one name and never a path, and
//! the top entry's name is the receiver's choice. So a sender has no way to say "elsewhere".

mod gate;
mod receive;
mod send;
#[cfg(test)]
mod tests;

use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::frame::{self, Message};
pub use gate::{Admission, Gate, Incoming, Open};
pub use receive::{Destination, Trust, receive};
pub use send::send;

/// The most directories within each other.
const DEPTH_LIMIT: usize = 200;
/// The most entries in one copy.
const ENTRY_LIMIT: u64 = 5_000_000;

/// What a copy has moved.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Totals {
    /// Files, directories and links.
    pub entries: u64,
    /// The bytes in the files.
    pub bytes: u64,
    /// Devices, sockets and FIFOs, which are left out.
    pub skipped: u64,
}

#[derive(Debug, Serialize, Deserialize)]
enum Entry {
    /// That many bytes follow.
    File(Header, u64),
    /// Its entries follow, and then `End`.
    /// The init in a stored template knows it by this name.
    #[serde(rename = "Folder")]
    Directory(Header),
    /// A name and a target.
    Link(OsString, OsString),
    Skipped,
    End,
    /// The other side gives up, for this reason.
    Failed(String),
}

#[derive(Debug, Serialize, Deserialize)]
struct Header {
    name: OsString,
    mode: u32,
    /// Seconds and nanoseconds.
    modified: (i64, i64),
}

impl Message for Entry {
    /// Room for the longest link, at four characters for each byte.
    const LIMIT: usize = 20 << 10;
}

/// Tells the sender how receiving went.
pub fn acknowledge(to: impl Write, result: &io::Result<()>) -> io::Result<()> {
    frame::write(to, &result.as_ref().map_or_else(failed, |()| Entry::End))
}

/// What [`acknowledge`] said.
pub fn acknowledgement(from: impl Read) -> io::Result<()> {
    match next(from)? {
        Entry::End => Ok(()),
        _ => Err(malformed()),
    }
}

fn next(from: impl Read) -> io::Result<Entry> {
    match frame::read(from)?.ok_or_else(cut_off)? {
        Entry::Failed(reason) => Err(io::Error::other(reason.replace('\n', "\\n"))),
        entry => Ok(entry),
    }
}

fn failed(error: &io::Error) -> Entry {
    Entry::Failed(error.to_string().chars().take(1000).collect())
}

fn cut_off() -> io::Error {
    io::Error::other("the copy was cut off")
}

fn malformed() -> io::Error {
    io::Error::other("the other side sent something that is no file tree")
}

/// Names the file that an error is about.
fn at(path: &Path, error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("{path:?}: {error}"))
}

fn too_deep() -> io::Error {
    io::Error::other(format!("directories are more than {DEPTH_LIMIT} deep"))
}
