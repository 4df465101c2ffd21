//! Reads a record, which may be growing, and may come from anyone.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, ErrorKind, Read};
use std::iter;
use std::path::Path;

use crate::{BLOBS_DIRECTORY, CHECKPOINT_FILE, EVENTS_FILE, KEY_FILE, LEAVES_FILE, LINE_LIMIT};
use crate::{Entry, WITNESSED_FILE};

/// The complete events in a record as JSON, not verified.
pub fn events(directory: &Path) -> io::Result<impl Iterator<Item = io::Result<String>> + use<>> {
    let complete = lines(directory)?.filter(|line| !matches!(line, Ok(line) if !line.complete));
    Ok(complete.map(|line| String::from_utf8(line?.bytes).map_err(io::Error::other)))
}

/// The same, parsed. A line that is no event gives an error, and the lines after it still follow.
pub fn entries(directory: &Path) -> io::Result<impl Iterator<Item = io::Result<Entry>> + use<>> {
    Ok(events(directory)?.map(|line| Ok(Entry::parse(&line?)?)))
}

/// Puts a small file in place whole, or not at all.
pub(crate) fn replace(directory: &Path, name: &str, bytes: &[u8]) -> io::Result<()> {
    let next = directory.join(format!("{name}.next"));
    let mut file = File::create(&next)?;
    io::Write::write_all(&mut file, bytes)?;
    file.sync_data()?;
    fs::rename(next, directory.join(name))
}

/// Copies a record into `to`, which must be empty or missing.
pub fn export(from: &Path, to: &Path) -> io::Result<()> {
    fs::create_dir_all(to)?;
    if fs::read_dir(to)?.next().is_some() {
        return Err(io::Error::new(ErrorKind::AlreadyExists, "the directory is not empty"));
    }
    // The checkpoint goes first: if the run is still going, the rest then holds all that it covers.
    let witnessed = from.join(WITNESSED_FILE).exists().then_some(WITNESSED_FILE);
    for name in witnessed.into_iter().chain([CHECKPOINT_FILE, KEY_FILE, EVENTS_FILE, LEAVES_FILE]) {
        fs::copy(from.join(name), to.join(name))?;
    }
    fs::create_dir(to.join(BLOBS_DIRECTORY))?;
    for blob in fs::read_dir(from.join(BLOBS_DIRECTORY))? {
        let blob = blob?;
        fs::copy(blob.path(), to.join(BLOBS_DIRECTORY).join(blob.file_name()))?;
    }
    Ok(())
}

pub(crate) struct Line {
    pub(crate) bytes: Vec<u8>,
    /// Whether a newline ended it within the limit.
    pub(crate) complete: bool,
}

pub(crate) fn lines(
    directory: &Path,
) -> io::Result<impl Iterator<Item = io::Result<Line>> + use<>> {
    let mut reader = BufReader::with_capacity(64 << 10, open(&directory.join(EVENTS_FILE))?);
    let mut at_end = false;
    Ok(iter::from_fn(move || {
        if at_end {
            return None;
        }
        let mut bytes = Vec::new();
        match (&mut reader).take(LINE_LIMIT).read_until(b'\n', &mut bytes) {
            Ok(0) => None,
            Ok(length) => {
                let complete = bytes.pop_if(|last| *last == b'\n').is_some();
                // Reading on could take the rest of a line being written for a line of its own.
                at_end = !complete && (length as u64) < LINE_LIMIT;
                Some(Ok(Line { bytes, complete }))
            }
            Err(error) => Some(Err(error)),
        }
    }))
}

/// Opens a regular file. A pipe or a device could keep its reader for ever.
pub(crate) fn open(path: &Path) -> io::Result<File> {
    if !fs::metadata(path)?.is_file() {
        return Err(io::Error::other(format!("{} is not a regular file", path.display())));
    }
    File::open(path)
}

/// A checkpoint or a key.
pub(crate) fn small_text(path: &Path) -> io::Result<String> {
    let mut bytes = Vec::new();
    open(path)?.take(64 << 10).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}
