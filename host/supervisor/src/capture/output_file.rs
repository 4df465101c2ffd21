//! The file that a run has as its output.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use casemate_protocol::evidence::ITEM_LIMIT;
use rustix::fs::{Mode, OFlags, ResolveFlags};

use crate::shares::Shares;

pub(crate) struct OutputFile {
    pub(super) guest_path: String,
    /// A shared directory, or the one around a shared file.
    directory: OwnedFd,
    beneath: PathBuf,
}

impl OutputFile {
    pub(crate) fn find(workdir: &Path, name: &str, shares: &Shares) -> Result<Self> {
        let path = PathBuf::from_iter(workdir.join(name).components());
        let guest_path = path.to_string_lossy();
        let is_plain = path.components().all(|part| part != Component::ParentDir);
        ensure!(is_plain, "--output-file {guest_path} has `..` in it");
        let (mut root, mut beneath) = shares.writable_place(&path).with_context(|| {
            format!("--output-file {guest_path} is not the guest's path of a file that it may write in a share")
        })?;
        if beneath.as_os_str().is_empty() {
            ensure!(root.is_file(), "--output-file {guest_path} is a directory");
            beneath = root.file_name().unwrap_or_default().into();
            root.pop();
        }
        let directory = rustix::fs::open(&root, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        Ok(Self { guest_path: guest_path.into(), directory, beneath })
    }

    /// Up to one byte past the limit. The guest may have left a link or a pipe there.
    pub(super) fn read(&self) -> io::Result<Vec<u8>> {
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        let strictly = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
        let file =
            rustix::fs::openat2(&self.directory, &self.beneath, flags, Mode::empty(), strictly);
        let file = File::from(file?);
        let mut bytes = Vec::new();
        if !file.metadata()?.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        file.take(ITEM_LIMIT as u64 + 1).read_to_end(&mut bytes).map(|_| bytes)
    }
}
