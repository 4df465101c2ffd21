//! A directory that is safe for root to work in though another user owns it.
//!
//! No link is followed, no file that is already there is written to, and nothing blocks on a pipe.

use std::fs::{File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::Path;

use rustix::fs::{AtFlags, CWD, Mode, OFlags};
use rustix::io::Errno;

/// The most that is read of a file.
const MAX_FILE: u64 = 16 * 1024;
/// Anyone may list devices, whatever the writer's umask.
const DIRECTORY_MODE: u32 = 0o755;
const FILE_MODE: u32 = 0o644;
/// Whoever can open a file can lock it.
pub const PRIVATE_MODE: u32 = 0o600;

const DIRECTORY: OFlags = OFlags::DIRECTORY.union(OFlags::CLOEXEC);
const FILE: OFlags =
    OFlags::NOFOLLOW.union(OFlags::NONBLOCK).union(OFlags::NOCTTY).union(OFlags::CLOEXEC);

pub struct Directory(pub File);

impl Directory {
    /// Opens a directory whose path is trusted.
    pub fn open(path: &Path) -> io::Result<Self> {
        Ok(Self(rustix::fs::openat(CWD, path, DIRECTORY, Mode::empty())?.into()))
    }

    /// Like `open`, making what is missing.
    pub fn make(path: &Path) -> io::Result<Self> {
        match (Self::open(path), path.parent(), path.file_name().and_then(|name| name.to_str())) {
            (Err(error), Some(parent), Some(name)) if error.kind() == io::ErrorKind::NotFound => {
                Self::make(parent)?.make_child(name)
            }
            (result, ..) => result,
        }
    }

    pub fn child(&self, name: &str) -> io::Result<Self> {
        let flags = DIRECTORY | OFlags::NOFOLLOW;
        Ok(Self(rustix::fs::openat(&self.0, name, flags, Mode::empty())?.into()))
    }

    /// Like `child`, making it if it is missing.
    pub fn make_child(&self, name: &str) -> io::Result<Self> {
        match rustix::fs::mkdirat(&self.0, name, Mode::from(DIRECTORY_MODE)) {
            Err(Errno::EXIST) => return self.child(name),
            result => result?,
        }
        let child = self.child(name)?;
        child.0.set_permissions(Permissions::from_mode(DIRECTORY_MODE))?;
        self.0.sync_all()?;
        Ok(child)
    }

    /// Opens a plain file that has no other name, for reading. `more` may ask to create it.
    pub fn file(&self, name: &str, more: OFlags) -> io::Result<File> {
        let mode = Mode::from(PRIVATE_MODE);
        let file = File::from(rustix::fs::openat(&self.0, name, FILE | more, mode)?);
        let metadata = file.metadata()?;
        if !metadata.is_file() || metadata.nlink() > 1 {
            return Err(io::Error::other("it is not a plain file"));
        }
        Ok(file)
    }

    pub fn read(&self, name: &str) -> io::Result<Vec<u8>> {
        contents(&self.file(name, OFlags::RDONLY)?)
    }

    /// Replaces a JSON file atomically and durably. The caller holds the device's lock.
    pub fn replace(&self, name: &str, value: &impl serde::Serialize) -> io::Result<()> {
        let text = serde_json::to_string_pretty(value)? + "\n";
        let staged = self.stage(name, text.as_bytes())?;
        staged.sync_all()?;
        self.publish(name, &staged)?;
        staged.sync_all()?;
        self.0.sync_all()
    }

    /// Writes what will replace `name`, where no other user can open it yet.
    pub fn stage(&self, name: &str, bytes: &[u8]) -> io::Result<File> {
        let name = format!("{name}.new");
        self.remove(&name)?;
        let mut file = self.file(&name, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL)?;
        file.write_all(bytes)?;
        Ok(file)
    }

    /// Puts a staged file in place, for all to read.
    pub fn publish(&self, name: &str, staged: &File) -> io::Result<()> {
        staged.set_permissions(Permissions::from_mode(FILE_MODE))?;
        Ok(rustix::fs::renameat(&self.0, format!("{name}.new"), &self.0, name)?)
    }

    pub fn remove(&self, name: &str) -> io::Result<()> {
        match rustix::fs::unlinkat(&self.0, name, AtFlags::empty()) {
            Err(Errno::NOENT) => Ok(()),
            result => Ok(result?),
        }
    }

    /// Changes the owner of the directory, and of nothing that is in it.
    pub fn chown(&self, uid: u32) -> io::Result<()> {
        fchown(&self.0, Some(uid), None)?;
        self.0.set_permissions(Permissions::from_mode(DIRECTORY_MODE))
    }
}

pub fn contents(file: &File) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.take(MAX_FILE).read_to_end(&mut bytes)?;
    Ok(bytes)
}
