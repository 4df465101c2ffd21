//! Finds the first event at which a log departs from its checkpoint.
//!
//! A root says only that something differs. The `leaves` file holds each event's hash and needs no
//! trust of its own: it is used only if it gives the signed root.

use std::fmt;
use std::io::{self, BufReader, Read};
use std::iter;
use std::path::Path;

use serde::Serialize;

use crate::checkpoint::Checkpoint;
use crate::merkle::{self, Hash, Tree};
use crate::{LEAVES_FILE, read};

/// The first difference between a log and what was signed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Fault {
    /// What happened.
    pub kind: FaultKind,
    /// The event's number; for an added one, the number whose place it takes.
    pub seq: u64,
}

/// What happened to an event.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum FaultKind {
    /// Its line holds other bytes.
    Changed,
    /// Its line is gone.
    Missing,
    /// Its line comes later than it should.
    Reordered,
    /// A line that was never signed stands in its place.
    Added,
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let seq = self.seq;
        let line = self.seq + 1;
        match self.kind {
            FaultKind::Changed => write!(f, "event {seq} (line {line}) was changed"),
            FaultKind::Missing => write!(f, "event {seq} (line {line}) is missing"),
            FaultKind::Reordered => write!(f, "event {seq} was reordered, away from line {line}"),
            FaultKind::Added => write!(f, "event {seq} (line {line}) was added"),
        }
    }
}

/// `None` if the `leaves` file cannot say.
pub(crate) fn first_fault(directory: &Path, checkpoint: &Checkpoint) -> io::Result<Option<Fault>> {
    let mut tree = Tree::default();
    signed_leaves(directory, checkpoint).for_each(|leaf| tree.push(leaf));
    if tree.root() != checkpoint.root {
        return Ok(None);
    }
    let mut signed = signed_leaves(directory, checkpoint);
    let mut present =
        read::lines(directory)?.map(|line| line.map(|line| merkle::leaf(&line.bytes)));
    let mut seq = 0;
    while let Some(expected) = signed.next() {
        let Some(found) = present.next().transpose()? else {
            return Ok(Some(Fault { kind: FaultKind::Missing, seq }));
        };
        if found != expected {
            let belongs_later = signed.any(|leaf| leaf == found);
            let mut comes_later = false;
            for leaf in present {
                comes_later |= leaf? == expected;
            }
            let kind = match (belongs_later, comes_later) {
                (true, true) => FaultKind::Reordered,
                (true, false) => FaultKind::Missing,
                (false, true) => FaultKind::Added,
                (false, false) => FaultKind::Changed,
            };
            return Ok(Some(Fault { kind, seq }));
        }
        seq += 1;
    }
    Ok(None)
}

/// As many of the checkpoint's leaves as can be read.
fn signed_leaves(directory: &Path, checkpoint: &Checkpoint) -> impl Iterator<Item = Hash> + use<> {
    let length = checkpoint.size.saturating_mul(size_of::<Hash>() as u64);
    let file = read::open(&directory.join(LEAVES_FILE)).ok();
    let mut reader = file.map(|file| BufReader::new(file).take(length));
    iter::from_fn(move || {
        let mut leaf = Hash::default();
        reader.as_mut()?.read_exact(&mut leaf).ok().map(|()| leaf)
    })
}
