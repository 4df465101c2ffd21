//! Each function takes any bytes, and panics if they make its part of Casemate break a promise.
//!
//! `targets/` has them under libFuzzer, and `tests/` runs them on what `inputs/` holds.
#![forbid(unsafe_code)]
#![allow(clippy::unwrap_used)]

mod bodies;
mod broker;
mod files;
mod layers;
mod paths;
mod protocol;
mod record;

use std::collections::BTreeMap;
use std::fs;
use std::io::Read;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

pub use bodies::bodies;
pub use broker::{answers, hello, requests};
pub use casemate_vmm::fuzz::{pci, virtqueues, vsock};
pub use files::files;
pub use layers::layers;
pub use paths::paths;
pub use protocol::protocol;
pub use record::record;

/// The mode at each path, with a link's target or the start of a file.
type Survey = BTreeMap<PathBuf, (u32, Vec<u8>)>;

fn survey(top: &Path) -> Survey {
    let mut pending = vec![top.to_owned()];
    let mut found = BTreeMap::new();
    while let Some(path) = pending.pop() {
        // It may lie too deep to be named.
        let Ok(status) = path.symlink_metadata() else { continue };
        let mode = status.mode();
        let mut content = Vec::new();
        // What an input has closed could be neither read nor removed by an ordinary user.
        let wanted = if status.is_dir() { 0o700 } else { 0o400 };
        if !status.is_symlink() && mode & wanted != wanted {
            fs::set_permissions(&path, fs::Permissions::from_mode(mode | wanted)).unwrap();
        }
        if status.is_dir() {
            pending.extend(fs::read_dir(&path).unwrap().map(|entry| entry.unwrap().path()));
        } else if status.is_file() {
            fs::File::open(&path).unwrap().take(1 << 16).read_to_end(&mut content).unwrap();
        } else if status.is_symlink() {
            content = fs::read_link(&path).unwrap().into_os_string().into_vec();
        }
        found.insert(path.strip_prefix(top).unwrap().into(), (mode, content));
    }
    found
}
