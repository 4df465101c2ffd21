//! Each target takes any bytes, and panics if they make its part of Casemate break a promise.
//!
//! `main.rs` has them under libFuzzer, and `tests/` runs them on what `inputs/` holds.
#![forbid(unsafe_code)]
#![allow(clippy::unwrap_used)]

mod bodies;
mod broker;
mod control;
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

use casemate_policy::{ParseError, Policy};
use casemate_protocol::frame::{self, Message};

/// By the name of its directory in `inputs/`.
pub fn target(name: &str) -> Option<fn(&[u8])> {
    Some(match name {
        "bodies" => bodies::run,
        "control" => control::run,
        "files" => files::run,
        "hello" => broker::hello::run,
        "layers" => layers::run,
        "paths" => paths::run,
        "pci" => casemate_vmm::fuzz::pci,
        "protocol" => protocol::run,
        "record" => record::run,
        "requests" => broker::requests::run,
        "responses" => broker::responses::run,
        "virtqueues" => casemate_vmm::fuzz::virtqueues,
        "vsock" => casemate_vmm::fuzz::vsock,
        _ => return None,
    })
}

fn policy(text: &str) -> Result<Policy, ParseError> {
    Policy::parse("fuzz", format!("version = 1\n{text}").as_bytes())
}

/// Each line becomes a frame, or bare bytes if it starts with `=`.
fn frames(lines: &[u8]) -> Vec<u8> {
    let framed = |line: &[u8]| match line.strip_prefix(b"=") {
        Some(bare) => bare.to_vec(),
        None => [&u32::try_from(line.len()).unwrap().to_le_bytes(), line].concat(),
    };
    lines.split(|byte| *byte == b'\n').flat_map(framed).collect()
}

/// What is accepted must be the same when it has been written and read again.
fn round_trip<M: Message>(message: &M) {
    let Ok(bytes) = frame::encode(message) else { return };
    let again: M = frame::read(&bytes[..]).unwrap().unwrap();
    assert_eq!(frame::encode(&again).unwrap(), bytes);
}

/// The mode at each path, with a link's target or the start of a file.
type Snapshot = BTreeMap<PathBuf, (u32, Vec<u8>)>;

fn snapshot(top: &Path) -> Snapshot {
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
