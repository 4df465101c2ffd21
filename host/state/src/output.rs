//! What a sandbox's command has written, kept for `casemate logs`. It is no part of the record.
//!
//! The directory holds numbered files. Each starts with [`MAGIC`], and goes on in pieces: the stream's
//! number as a byte, a little-endian `u32` length, and that many bytes.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};

use casemate_protocol::control::Stream;

pub(crate) const DIRECTORY: &str = "output";
const MAGIC: &[u8] = b"casemate-output 1\n";
/// The size at which the next file starts, and the one before the last is removed.
const FILE_LIMIT: usize = 8 << 20;

/// Some bytes of one stream.
pub type Piece = (Stream, Vec<u8>);

/// Adds to a sandbox's output.
pub struct OutputWriter {
    directory: PathBuf,
    number: u64,
    file: File,
    size: usize,
}

impl OutputWriter {
    /// For the run in this directory.
    pub fn create(run: &Path) -> io::Result<Self> {
        let directory = run.join(DIRECTORY);
        fs::create_dir(&directory)?;
        Self::start(directory, 0)
    }

    /// Drops the oldest output if need be.
    pub fn append(&mut self, stream: Stream, bytes: &[u8]) -> io::Result<()> {
        if self.size >= FILE_LIMIT {
            if let Some(old) = self.number.checked_sub(1) {
                fs::remove_file(self.directory.join(old.to_string()))?;
            }
            *self = Self::start(self.directory.clone(), self.number + 1)?;
        }
        let length = u32::try_from(bytes.len()).map_err(io::Error::other)?.to_le_bytes();
        let piece = [&[if stream == Stream::Stderr { 2 } else { 1 }], &length[..], bytes].concat();
        self.size += piece.len();
        self.file.write_all(&piece)
    }

    fn start(directory: PathBuf, number: u64) -> io::Result<Self> {
        let mut file = File::create_new(directory.join(number.to_string()))?;
        file.write_all(MAGIC)?;
        Ok(Self { directory, number, file, size: 0 })
    }
}

/// Reads a sandbox's output, which may be growing.
pub struct OutputReader {
    directory: PathBuf,
    current: Option<(u64, File)>,
    /// What has been read of the current file and not yet returned.
    pending: Vec<u8>,
    past_magic: bool,
    /// Whether some output was dropped before it could be read.
    pub has_gap: bool,
}

impl OutputReader {
    /// For the run in this directory.
    pub fn new(run: &Path) -> Self {
        let directory = run.join(DIRECTORY);
        Self { directory, current: None, pending: Vec::new(), past_magic: false, has_gap: false }
    }

    /// What has been written since the last call.
    pub fn read(&mut self) -> io::Result<Vec<Piece>> {
        let mut pieces = Vec::new();
        // Twice as many files as are kept, so that a flood cannot keep this from returning.
        for _ in 0..4 {
            // A file is complete if there is a later one, so that is looked for first.
            let wanted = self.current.as_ref().map_or(0, |(number, _)| number + 1);
            let later = match self.first_from(wanted) {
                Err(error) if error.kind() == ErrorKind::NotFound && self.current.is_some() => None,
                later => later?,
            };
            if let Some((_, file)) = &mut self.current {
                file.read_to_end(&mut self.pending)?;
            }
            pieces.extend(self.whole_pieces()?);
            let Some(number) = later else { break };
            match File::open(self.directory.join(number.to_string())) {
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                file => self.current = Some((number, file?)),
            }
            self.pending.clear();
            self.past_magic = false;
            self.has_gap |= number != wanted;
        }
        Ok(pieces)
    }

    fn first_from(&self, lowest: u64) -> io::Result<Option<u64>> {
        let names = fs::read_dir(&self.directory)?.flatten().map(|entry| entry.file_name());
        Ok(names.filter_map(|name| name.to_str()?.parse().ok()).filter(|n| *n >= lowest).min())
    }

    fn whole_pieces(&mut self) -> io::Result<Vec<Piece>> {
        let mut pieces = Vec::new();
        let mut rest = &self.pending[..];
        if !self.past_magic {
            if MAGIC.starts_with(rest) {
                return Ok(pieces);
            }
            let unknown = || io::Error::other("it is damaged, or from a later version of Casemate");
            rest = rest.strip_prefix(MAGIC).ok_or_else(unknown)?;
            self.past_magic = true;
        }
        while let Some(([stream, length @ ..], tail)) = rest.split_first_chunk::<5>()
            && let Some((bytes, tail)) = tail.split_at_checked(u32::from_le_bytes(*length) as usize)
        {
            pieces.push((if *stream == 2 { Stream::Stderr } else { Stream::Stdout }, bytes.into()));
            rest = tail;
        }
        self.pending = rest.into();
        Ok(pieces)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn first_bytes(reader: &mut OutputReader) -> Vec<u8> {
        reader.read().unwrap().iter().map(|(_, bytes)| bytes[0]).collect()
    }

    #[test]
    fn a_follower_misses_nothing_and_a_latecomer_gets_the_end_and_is_told() {
        let run = tempfile::tempdir().unwrap();
        let mut writer = OutputWriter::create(run.path()).unwrap();
        let mut follower = OutputReader::new(run.path());
        for round in 0..20 {
            writer.append(Stream::Stdout, &vec![round; 1 << 20]).unwrap();
            assert_eq!(first_bytes(&mut follower), [round]);
        }
        let mut late = OutputReader::new(run.path());
        assert_eq!(first_bytes(&mut late), (8..20).collect::<Vec<_>>());
        assert!(late.has_gap && !follower.has_gap);
    }

    #[test]
    fn half_a_piece_waits_for_the_rest() {
        let run = tempfile::tempdir().unwrap();
        let mut writer = OutputWriter::create(run.path()).unwrap();
        let mut reader = OutputReader::new(run.path());
        writer.file.write_all(b"\x02\x03\0\0\0a").unwrap();
        assert_eq!(reader.read().unwrap(), []);
        writer.file.write_all(b"bc").unwrap();
        assert_eq!(reader.read().unwrap(), [(Stream::Stderr, b"abc".into())]);
    }
}
