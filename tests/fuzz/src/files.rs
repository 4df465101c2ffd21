//! FUSE requests, straight to a share's server. There is no jail, so its own logic has to hold.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::fs::symlink;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::thread;

use arbitrary::{Result, Unstructured};
use casemate_policy::share::{Guard, Quota, Share};
use casemate_protocol::evidence::{self, Sent};
use casemate_protocol::{frame, fuse::Owner, permit::Revoker};
use casemate_record::FileEvent;
use casemate_shares::{Channels, ScanResult, ShareConfig, serve};
use casemate_undo::{BackupServer, History};
use rustix::fs::FileType;

use crate::snapshot;

const HIDDEN: [&str; 3] = ["outside", "share/a/key", "share/.env"];
const READ_ONLY: [&str; 3] = ["share/kept", "share/.git/config", "share/.git/hooks/f"];
const NAMES: [&str; 21] = [
    "user.a",
    "config.lock",
    "objects",
    "refs",
    ".envrc",
    "a",
    "b",
    "f",
    "g",
    "s",
    "key",
    "KEY",
    "kept",
    ".env",
    ".git",
    "config",
    "hooks",
    "HEAD",
    "..",
    "../outside",
    "",
];
#[rustfmt::skip]
const NUMBERS: [u64; 16] = [
    0o644, 0o755, 0o4755, 0o102_755, 0o010_644, 0o020_644, 0o1002, 0o2002, 0o1102, 4096, 70_000,
    1 << 31, u32::MAX as u64, 1 << 32, i64::MAX as u64, u64::MAX,
];
/// Each opcode with its fields in linux/fuse.h: a `w`ord, a `l`ong, a `n`ame, `d`ata, and `.` for a
/// word that is not read.
#[rustfmt::skip]
const REQUESTS: [(u32, &str); 34] = [
    (1, "n"), (2, "l"), (3, ""), (4, "w.ll..ll..ww.w.ww."), (5, ""), (6, "nn"), (8, "w...n"),
    (9, "w.n"), (10, "n"), (11, "n"), (12, "lnn"), (13, "ln"), (14, "w."), (15, "llw....."),
    (16, "llww..w.d"), (17, ""), (18, "l...."), (20, "lw."), (26, "ww.w"), (27, "w."),
    (33, "llllw.w."), (35, "ww..n"), (36, "l"), (42, "w.llll"), (43, "lllw."), (44, "llw....."),
    (45, "lw.nn"), (46, "llw."), (21, "wwnd"), (22, "w.n"), (23, "w."), (24, "n"), (25, "l..l"),
    (31, "llllw.w."),
];

/// Nothing hidden may be read, nothing protected changed, and no device or set-id file made. The
/// list of changes must be finished, and an undo must put everything back.
pub fn run(data: &[u8]) {
    let top = tempfile::tempdir().unwrap();
    let config = lay_out(&top.path().canonicalize().unwrap());
    let before = snapshot(top.path());
    let input = &mut Unstructured::new(data);
    let mut stream = frame::encode(&Owner { uid: 0, gid: 0 }).unwrap();
    for unique in 1..100 {
        let Some(request) = request(input, unique).ok().filter(|_| !input.is_empty()) else {
            break;
        };
        stream.extend(request);
    }
    let run = tempfile::tempdir().unwrap();
    let (received, last) = exchange(config, top.path(), run.path(), &stream);
    assert!(!received.windows(6).any(|bytes| bytes == b"HIDDEN"));
    assert!(matches!(last, FileEvent::End { .. }));

    let after = snapshot(top.path());
    let is_protected = |path: &PathBuf| {
        !path.starts_with("share")
            || path.ends_with(".env")
            || HIDDEN.iter().chain(&READ_ONLY).any(|own| path.starts_with(own))
    };
    let [protected, kept] =
        [&before, &after].map(|all| Vec::from_iter(all.iter().filter(|own| is_protected(own.0))));
    assert_eq!(protected, kept);
    for (mode, _) in after.values() {
        let kind = FileType::from_raw_mode(*mode);
        assert!(!kind.is_char_device() && !kind.is_block_device());
        assert!(kind.is_dir() || mode & 0o6000 == 0);
    }
    // The snapshot makes each file readable, which is an edit on the host.
    let is_edited = after.values().any(|(mode, _)| mode & 0o400 == 0);
    let outcome = History::read(run.path()).unwrap().undo(&[], is_edited).unwrap();
    assert!(outcome.conflicts.is_empty() && outcome.failed.is_empty());
    assert_eq!(snapshot(top.path()), before);
}

fn lay_out(top: &Path) -> ShareConfig {
    let root = top.join("share");
    for directory in ["a", ".git/hooks", ".git/objects", ".git/refs"] {
        fs::create_dir_all(root.join(directory)).unwrap();
    }
    HIDDEN.iter().for_each(|file| fs::write(top.join(file), "HIDDEN").unwrap());
    for file in ["f", "kept", ".git/config", ".git/HEAD", ".git/hooks/f"] {
        fs::write(root.join(file), "ref: refs/heads/main\n").unwrap();
    }
    fs::hard_link(root.join("a/key"), root.join("g")).unwrap();
    fs::hard_link(root.join("kept"), root.join("a/g")).unwrap();
    symlink("../outside", root.join("s")).unwrap();
    let mut share = Share::from_flag(&format!("{}:/w", root.display()), "fuzz".into()).unwrap();
    share.hide = ["/a/key", ".env"].map(|text| text.parse().unwrap()).into();
    share.read_only = vec!["/kept".parse().unwrap()];
    share.limits = Quota { bytes_written: 200_000, files: 12, open_handles: 6, undo: 1 << 20 };
    let config = ShareConfig::new(&share, Guard::new(&share, &[], &[]), ScanResult::default());
    ShareConfig { capture: true, ..config }
}

fn request(input: &mut Unstructured, unique: u64) -> Result<Vec<u8>> {
    let known = *input.choose(&REQUESTS)?;
    let node: u64 = input.int_in_range(0..=15)?;
    let (opcode, fields) = if node == 15 { (input.int_in_range(0..=63)?, "d") } else { known };
    let mut body = Vec::new();
    for field in fields.chars() {
        match field {
            '.' => body.extend([0; 4]),
            'w' => body.extend(&number(input)?.to_le_bytes()[..4]),
            'l' => body.extend(number(input)?.to_le_bytes()),
            'n' => body.extend(input.choose(&NAMES)?.bytes().chain([0])),
            _ => {
                // Without its first letter, so that the guest cannot make up what is hidden.
                let length = input.int_in_range(0..=100)?;
                let data = input.bytes(length)?.iter();
                body.extend(data.map(|own| if *own == b'H' { 0 } else { *own }));
            }
        }
    }
    let length = u32::try_from(40 + body.len()).unwrap();
    let start = [length, opcode].map(u32::to_le_bytes);
    let rest = [unique, if node == 15 { 1 } else { node }, 0, 0].map(u64::to_le_bytes);
    Ok([start.as_flattened(), rest.as_flattened(), &body].concat())
}

/// Nodes and handles are small numbers.
fn number(input: &mut Unstructured) -> Result<u64> {
    Ok(match input.arbitrary::<u8>()? {
        small @ 0..192 => (small % 64).into(),
        192..=254 => *input.choose(&NUMBERS)?,
        255 => input.arbitrary()?,
    })
}

/// All of the replies, and the last event.
fn exchange(config: ShareConfig, top: &Path, run: &Path, requests: &[u8]) -> (Vec<u8>, FileEvent) {
    let (mut guest, far) = UnixStream::pair().unwrap();
    let (mut log, recorder) = UnixStream::pair().unwrap();
    guest.write_all(requests).and_then(|()| guest.shutdown(Shutdown::Write)).unwrap();
    let revoker = Revoker::new().unwrap();
    let mut backup = BackupServer::new(run, config.host_path.as_ref(), true).unwrap();
    let journal = Some(backup.start_journal(0, "/w", config.limits.undo).unwrap());
    let (asks, to_backup) = UnixStream::pair().unwrap();
    thread::scope(|scope| {
        scope.spawn(move || backup.serve(&asks, |_| ()));
        let received = scope.spawn(move || {
            let mut received = Vec::new();
            let _ = guest.read_to_end(&mut received);
            received
        });
        let last = scope.spawn(move || {
            let mut last = None;
            while let Ok(Some(sent)) = evidence::read(&log) {
                last = if let Sent::Event(event) = sent { Some(event) } else { None };
                log.write_all(&[0]).unwrap();
            }
            last.unwrap()
        });
        // Closed on a panic, so that the reader ends.
        let far = far;
        let base = File::open(top).unwrap().into();
        let channels =
            Channels { recorder, backup: to_backup, journal, permit: revoker.permit().unwrap() };
        serve(config, channels, base, b"share", &far).unwrap();
        (received.join().unwrap(), last.join().unwrap())
    })
}
