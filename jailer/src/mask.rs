//! Starts one of the user's own programs with some of the host's directories masked.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use rustix::mount::{self, MountFlags, MountPropagationFlags};
use rustix::thread::UnshareFlags;

use crate::namespaces::unshare;

/// A view of the host in which some directories and files are empty. Its paths are absolute, and
/// free of `..`.
pub struct Mask {
    /// What is empty. None lies within another, and none has a link in it.
    pub roots: Vec<PathBuf>,
    /// What is put back beneath them.
    pub files: Vec<(PathBuf, Vec<u8>, Permissions)>,
    /// The working directory, which is free of links. Beneath a root, it is made.
    pub directory: PathBuf,
}

impl Mask {
    /// Has `command` start in a mount namespace with this view. Where that takes a user namespace,
    /// it keeps its own user and group there.
    pub fn apply(self, command: &mut Command) {
        // SAFETY: it only allocates and makes system calls. The C library keeps its allocator
        // usable between fork and exec.
        unsafe { command.pre_exec(move || self.enter()) };
    }

    fn enter(&self) -> io::Result<()> {
        if unshare(UnshareFlags::NEWNS).is_err() {
            let uid = rustix::process::geteuid();
            let gid = rustix::process::getegid();
            unshare(UnshareFlags::NEWUSER | UnshareFlags::NEWNS)?;
            fs::write("/proc/self/setgroups", "deny")?;
            fs::write("/proc/self/uid_map", format!("{0} {0} 1", uid.as_raw()))?;
            fs::write("/proc/self/gid_map", format!("{0} {0} 1", gid.as_raw()))?;
        }
        mount::mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
        for root in &self.roots {
            if root.is_dir() {
                mount::mount("tmpfs", root, "tmpfs", MountFlags::NOSUID, c"mode=700")?;
            } else {
                mount::mount_bind("/dev/null", root)?;
            }
        }
        for (path, bytes, permissions) in &self.files {
            path.parent().map_or(Ok(()), fs::create_dir_all)?;
            fs::write(path, bytes)?;
            fs::set_permissions(path, permissions.clone())?;
        }
        fs::create_dir_all(&self.directory)?;
        std::env::set_current_dir(&self.directory)
    }
}
