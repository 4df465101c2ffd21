//! Walks a tree, and writes it out.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Dir, FileType, Mode, OFlags};

use super::{DEPTH_LIMIT, Entry, Header, Totals, at, failed, too_deep};
use crate::frame;

/// Files in /proc and /sys claim this size or none, so such a file is read first, up to a limit.
const PAGE: u64 = 4096;
const SMALL_LIMIT: u64 = 16 << 20;

/// Sends a file or a directory. A link is followed only if it is `source` itself.
pub fn send(source: &Path, to: impl Write, totals: &mut Totals) -> io::Result<()> {
    let to = BufWriter::with_capacity(64 << 10, to);
    let mut walk = Walk { to, totals, path: source.into(), in_file: false };
    let result = walk.visit(CWD, source.as_os_str(), 0).map_err(|error| at(&walk.path, error));
    // Within a file the reason would be taken for its bytes. The receiver sees the stream end.
    if let (Err(error), false) = (&result, walk.in_file) {
        let _ = frame::write(&mut walk.to, &failed(error));
    }
    result.and(walk.to.flush())
}

struct Walk<'a, W: Write> {
    to: BufWriter<W>,
    totals: &'a mut Totals,
    /// What is being visited, for messages.
    path: PathBuf,
    in_file: bool,
}

impl<W: Write> Walk<'_, W> {
    fn visit(&mut self, parent: BorrowedFd, name: &OsStr, depth: usize) -> io::Result<()> {
        let (look, open) = match depth {
            0 => (AtFlags::empty(), OFlags::empty()),
            _ => (AtFlags::SYMLINK_NOFOLLOW, OFlags::NOFOLLOW),
        };
        match FileType::from_raw_mode(rustix::fs::statat(parent, name, look)?.st_mode) {
            FileType::RegularFile | FileType::Directory => {
                let flags = open | OFlags::NONBLOCK | OFlags::CLOEXEC;
                let file = File::from(rustix::fs::openat(parent, name, flags, Mode::empty())?);
                let facts = file.metadata()?;
                let header = Header {
                    name: if depth == 0 { OsString::new() } else { name.into() },
                    mode: facts.mode(),
                    modified: (facts.mtime(), facts.mtime_nsec()),
                };
                if facts.is_dir() {
                    self.directory(&file, header, depth)?;
                } else if facts.len() > PAGE {
                    self.file(&file, header, facts.len())?;
                } else {
                    let mut bytes = Vec::new();
                    // Some refuse a read of a single byte.
                    if file.take(SMALL_LIMIT + PAGE).read_to_end(&mut bytes)? as u64 > SMALL_LIMIT {
                        return Err(io::Error::other("it gives no size, and has more than 16 MiB"));
                    }
                    self.file(&bytes[..], header, bytes.len() as u64)?;
                }
            }
            FileType::Symlink => {
                let target = rustix::fs::readlinkat(parent, name, Vec::new())?.into_bytes();
                frame::write(&mut self.to, &Entry::Link(name.into(), OsString::from_vec(target)))?;
            }
            _ if depth == 0 => {
                return Err(io::Error::other("it is neither a file nor a directory"));
            }
            _ => {
                self.totals.skipped += 1;
                return frame::write(&mut self.to, &Entry::Skipped);
            }
        }
        self.totals.entries += 1;
        Ok(())
    }

    fn file(&mut self, file: impl Read, header: Header, size: u64) -> io::Result<()> {
        frame::write(&mut self.to, &Entry::File(header, size))?;
        self.in_file = true;
        if io::copy(&mut file.take(size), &mut self.to)? < size {
            return Err(io::Error::other("it shrank while it was being copied"));
        }
        self.in_file = false;
        self.totals.bytes += size;
        Ok(())
    }

    fn directory(&mut self, directory: &File, header: Header, depth: usize) -> io::Result<()> {
        if depth == DEPTH_LIMIT {
            return Err(too_deep());
        }
        frame::write(&mut self.to, &Entry::Directory(header))?;
        for entry in Dir::read_from(directory)? {
            let entry = entry?;
            let name = OsStr::from_bytes(entry.file_name().to_bytes());
            if name != "." && name != ".." {
                self.path.push(name);
                self.visit(directory.as_fd(), name, depth + 1)?;
                self.path.pop();
            }
        }
        frame::write(&mut self.to, &Entry::End)
    }
}
