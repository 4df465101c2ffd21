//! Compares what the host kept with what it has now. The guest has no say in it.

use std::collections::{HashMap, HashSet};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use casemate_protocol::evidence::is_binary;
use casemate_record::{Change, Kind};
use casemate_shares::journal::{Old, Stamp};
use casemate_shares::{kind, text};
use serde::Serialize;
use similar::{ChangeTag, TextDiff};

use crate::history::{History, Source, Step, since_hosts_edit};
use crate::path_at::{PathAt, lstat, stamp_at};

/// The longest file whose lines are compared.
const TEXT_LIMIT: u64 = 16 << 20;
/// How long the shortest diff of one file is sought. Past that a longer one is given.
const SEARCH_TIME: Duration = Duration::from_secs(1);

/// One path that is not as the guest found it. Paths are written as in the record.
#[derive(Serialize)]
pub struct Difference {
    /// In the guest.
    pub path: String,
    /// On the host.
    pub host_path: String,
    /// The host's directory from which `name` starts.
    #[serde(skip)]
    pub top: PathBuf,
    /// As a patch has it.
    #[serde(skip)]
    pub name: Vec<u8>,
    /// How it differs.
    pub change: Change,
    /// The `name` from which the guest moved it, unchanged.
    pub renamed_from: Option<String>,
    /// What is there, or was.
    #[serde(rename = "type")]
    pub kind: Kind,
    /// In octal, with the bits of the type, as git writes it.
    pub old_mode: Option<String>,
    /// The same.
    pub new_mode: Option<String>,
    /// Lines.
    pub insertions: usize,
    /// Lines.
    pub deletions: usize,
    /// Whether the content differs and is no text, is too long, or cannot be read.
    pub binary: bool,
    /// Whether the host has changed it too, so that not all of the difference is the guest's.
    pub edited_on_host: bool,
    /// The hunks of a unified diff.
    #[serde(skip)]
    pub hunks: Vec<u8>,
    /// The bytes of `renamed_from`.
    #[serde(skip)]
    pub old_name: Option<Vec<u8>>,
}

impl History {
    /// In the order of the host's paths.
    pub fn differences(&self) -> impl Iterator<Item = Difference> {
        let renames = HashMap::<_, _>::from_iter(self.paths.iter().filter_map(|(path, steps)| {
            let Source::Live(holder) = self.source(path, &steps[0]) else { return None };
            let is_gone = lstat(path).is_ok_and(|own| own.is_none());
            let [step] = &self.paths[&holder][..] else { return None };
            let is_plain = step.entry.old == Old::Absent
                && self.is_edited(&holder, step).is_ok_and(|own| !own);
            (is_gone && is_plain).then_some((holder, path))
        }));
        let origins = HashSet::<_>::from_iter(renames.values().copied());
        let paths = self.paths.iter().filter(move |(path, _)| !origins.contains(path));
        paths.filter_map(move |(path, steps)| {
            self.difference(path, steps, renames.get(path).map(|own| own.as_path()))
        })
    }

    fn difference(&self, path: &Path, steps: &[Step], origin: Option<&Path>) -> Option<Difference> {
        let first = origin.map_or(&steps[0], |own| &self.paths[own][0]);
        let last = steps.last()?;
        let before = first.entry.before;
        let source = self.source(origin.unwrap_or(path), first);
        // In a directory that the guest has closed, the journal is all that there is.
        let now = stamp_at(path).unwrap_or(last.entry.after);
        let old = match &source {
            Source::Backup(own) | Source::Live(own) => Some(own.as_path()),
            Source::Absent | Source::Lost => None,
        };
        let is_same = source == Source::Live(path.into())
            || old.is_some_and(|old| same_content(old, path).unwrap_or(false));
        let is_untouched = source == Source::Lost && before.matches(&last.entry.after);
        let change = match (before.mode, now.mode) {
            (0, 0) => return None,
            _ if is_untouched => return None,
            _ if origin.is_some() => Change::Created,
            (old, new) if is_same && (old == new || old == last.entry.after.mode) => return None,
            (0, _) => Change::Created,
            (_, 0) => Change::Removed,
            _ => Change::Modified,
        };
        let store = &self.stores[last.store];
        let top = if path == store.host { path.parent().unwrap_or(path) } else { &store.host };
        let name =
            |path: &Path| path.strip_prefix(top).unwrap_or(path).as_os_str().as_bytes().to_vec();
        let mode = |stamp: &Stamp| (stamp.mode != 0).then(|| format!("{:06o}", stamp.mode));
        let guest = store.guest.as_os_str().as_bytes();
        let guest =
            guest.strip_suffix(b"/").filter(|_| !last.entry.path.is_empty()).unwrap_or(guest);
        let mut difference = Difference {
            path: text(&[guest, &last.entry.path].concat()),
            host_path: text(path.as_os_str().as_bytes()),
            top: top.into(),
            name: name(path),
            change,
            renamed_from: origin.map(|own| text(&name(own))),
            old_name: origin.map(name),
            kind: kind(if now.mode == 0 { before.mode } else { now.mode }),
            old_mode: mode(&before),
            new_mode: mode(&now),
            insertions: 0,
            deletions: 0,
            binary: false,
            edited_on_host: since_hosts_edit(steps) > 0
                || steps.iter().any(|step| step.entry.is_mixed)
                || self.is_edited(path, last).unwrap_or(false),
            hunks: Vec::new(),
        };
        if !is_same {
            let old = lines(old).filter(|_| source != Source::Lost);
            match old.zip(lines((now.mode != 0).then_some(path))) {
                Some((old, new)) => difference.compare(&old, &new),
                None => difference.binary = true,
            }
        }
        Some(difference)
    }
}

impl Difference {
    fn compare(&mut self, old: &[u8], new: &[u8]) {
        // Only a line feed ends a line of a patch.
        let [old, new] =
            [old, new].map(|own| Vec::from_iter(own.split_inclusive(|byte| *byte == b'\n')));
        let diff = TextDiff::configure().timeout(SEARCH_TIME).diff_slices(&old, &new);
        for hunk in diff.unified_diff().iter_hunks() {
            self.hunks.extend(format!("{}\n", hunk.header()).bytes());
            for change in hunk.iter_changes() {
                self.insertions += usize::from(change.tag() == ChangeTag::Insert);
                self.deletions += usize::from(change.tag() == ChangeTag::Delete);
                self.hunks
                    .extend(change.tag().to_string().bytes().chain(change.value().iter().copied()));
                if !self.hunks.ends_with(b"\n") {
                    self.hunks.extend(b"\n\\ No newline at end of file\n");
                }
            }
        }
    }
}

pub(crate) fn same_content(a: &Path, b: &Path) -> io::Result<bool> {
    PathAt::of(a)?.equals(&PathAt::of(b)?)
}

/// The text at a path, or with no path, none. `None` if it is no text.
fn lines(path: Option<&Path>) -> Option<Vec<u8>> {
    const SNIFF_LENGTH: u64 = 8000;
    let Some(path) = path else { return Some(Vec::new()) };
    let at = PathAt::of(path).ok()?;
    at.read(SNIFF_LENGTH).ok().filter(|start| !is_binary(start))?;
    at.read(TEXT_LIMIT + 1).ok().filter(|all| all.len() as u64 <= TEXT_LIMIT)
}
