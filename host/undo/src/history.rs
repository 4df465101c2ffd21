//! All of a run's journals as one list, by the host's paths.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ffi::OsString;
use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use casemate_shares::journal::{self, Entry, Identity, Old};
use casemate_shares::{INDEX_LIMIT, Index};

use crate::error::{Error, Result};
use crate::path_at::{PathAt, beneath, lstat, stamp, stamp_at, time};
use crate::{DIRECTORY, GUEST, HOST, JOURNAL};

/// How long, in nanoseconds, a change that was under way when its server died may have gone on.
const LAST_CHANGE: i64 = 1_000_000_000;

/// What a run did to the host's files, and has not been undone.
#[derive(Default)]
pub struct History {
    pub(crate) stores: Vec<Store>,
    /// The steps of each path, the oldest first.
    pub(crate) paths: BTreeMap<PathBuf, Vec<Step>>,
    /// By store and identity, each path and step at which the guest left a regular file.
    files: HashMap<(usize, Identity), Vec<(PathBuf, usize)>>,
    /// The paths of which a step has been undone.
    undone: HashSet<PathBuf>,
}

/// What was kept of one share, or of one copy.
pub(crate) struct Store {
    pub(crate) directory: PathBuf,
    pub(crate) host: PathBuf,
    pub(crate) guest: PathBuf,
}

pub(crate) struct Step {
    pub(crate) store: usize,
    pub(crate) offset: u64,
    pub(crate) entry: Entry,
}

/// Where the old content of a path is now.
#[derive(Clone, PartialEq)]
pub(crate) enum Source {
    /// There was none.
    Absent,
    /// In a store.
    Backup(PathBuf),
    /// Still among the host's files: at the path itself, or where the guest moved it.
    Live(PathBuf),
    /// The guest moved it, and the host has since moved or removed it.
    Lost,
}

impl History {
    /// Reads what is in a run's directory.
    pub fn read(run: &Path) -> Result<Self> {
        let mut history = Self::default();
        let top = run.canonicalize()?.join(DIRECTORY);
        for directory in fs::read_dir(&top).into_iter().flatten() {
            let directory = directory?.path();
            history.add(&directory).map_err(|error| Error::Read(directory, error))?;
        }
        for (path, steps) in &mut history.paths {
            steps.sort_by_key(|step| step.entry.first);
            if let Some(Step { entry, .. }) = steps.last_mut().filter(|step| step.entry.is_busy) {
                let found = lstat(path).ok().flatten();
                let changed = found.map(|own| time(own.stx_ctime));
                if changed.is_none_or(|own| own <= entry.last.saturating_add(LAST_CHANGE)) {
                    entry.after = found.as_ref().map(stamp).unwrap_or_default();
                }
            }
            for (at, step) in steps.iter().enumerate().filter(|(_, own)| own.entry.after.is_file())
            {
                let names =
                    history.files.entry((step.store, step.entry.after.identity())).or_default();
                names.push((path.clone(), at));
            }
        }
        Ok(history)
    }

    /// Whether old files were kept for the share or copy of this number.
    pub fn keeps(&self, share: u64) -> bool {
        self.stores.iter().any(|store| store.directory.ends_with(share.to_string()))
    }

    /// Whether all that the run did to this path of the host has been undone.
    pub fn is_undone(&self, path: &Path) -> bool {
        self.undone.contains(path) && !self.paths.contains_key(path)
    }

    /// The host's path for one that a user gave: as the host has it, as the guest had it, or as a diff
    /// shows it. `None` if the guest changed nothing there.
    pub fn find(&self, path: &Path) -> Option<PathBuf> {
        // Only the part that still exists can have links of the host's.
        let resolve = |whole: PathBuf| {
            let above =
                whole.ancestors().skip(1).find_map(|own| Some((own, own.canonicalize().ok()?)));
            let found =
                above.and_then(|(own, real)| Some(real.join(whole.strip_prefix(own).ok()?)));
            found.into_iter().chain(whole.canonicalize())
        };
        let on_host = std::path::absolute(path).into_iter().flat_map(resolve);
        let in_share = self.stores.iter().filter_map(|store| {
            let rest =
                if path.is_absolute() { path.strip_prefix(&store.guest).ok()? } else { path };
            Some(store.host.join(rest).components().collect())
        });
        let in_share = in_share.filter(|_| path.file_name().is_some());
        on_host.chain(in_share).find(|own| self.beneath(own).next().is_some())
    }

    /// Each path that is `top` or lies beneath it, with its steps.
    pub(crate) fn beneath<'a>(
        &'a self,
        top: &'a Path,
    ) -> impl Iterator<Item = (&'a PathBuf, &'a Vec<Step>)> {
        self.paths.range(top.to_owned()..).take_while(move |(path, _)| path.starts_with(top))
    }

    pub(crate) fn source<'a>(&'a self, mut path: &'a Path, mut step: &'a Step) -> Source {
        // Each turn goes on to a later step.
        for _ in 0..=self.files.len() {
            match step.entry.old {
                Old::Absent => return Source::Absent,
                Old::Backup(number) => return Source::Backup(self.backup_path(step, number)),
                Old::Live => {}
            }
            let Entry { before, first, .. } = step.entry;
            let names = self.files.get(&(step.store, before.identity())).into_iter().flatten();
            // Where files have no time of birth, an earlier one may have had the same number.
            let since = if before.born == 0 { first.saturating_sub(LAST_CHANGE) } else { 0 };
            let names = names.filter(|(own, at)| self.paths[own][*at].entry.last >= since);
            let Some((holder, at)) = names.max_by_key(|(own, at)| (own == path, *at)) else {
                break;
            };
            match self.paths[holder].get(at + 1) {
                Some(next) if next.entry.old != Old::Absent => {
                    path = holder;
                    step = next;
                }
                None if stamp_at(holder).is_ok_and(|found| found.is_file()) => {
                    return Source::Live(holder.clone());
                }
                _ => break,
            }
        }
        Source::Lost
    }

    pub(crate) fn backup_path(&self, step: &Step, number: u64) -> PathBuf {
        self.stores[step.store].directory.join(number.to_string())
    }

    /// Whether the host has changed a path since the guest last did.
    pub(crate) fn is_edited(&self, path: &Path, step: &Step) -> io::Result<bool> {
        let left = step.entry.after;
        let mut now = stamp_at(path)?;
        if left.fingerprint != 0 && now.is_file() && !left.matches(&now) {
            let index = Index::parse(PathAt::of(path)?.read(INDEX_LIMIT as u64)?);
            now.fingerprint = index.map_or(0, |own| own.fingerprint());
        }
        Ok(!left.matches(&now))
    }

    fn add(&mut self, directory: &Path) -> io::Result<()> {
        let invalid = |why| io::Error::new(ErrorKind::InvalidData, why);
        let bytes = match fs::read(directory.join(JOURNAL)) {
            // Its supervisor was killed before the guest had the share.
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
            Ok(bytes) if bytes.is_empty() => return Ok(()),
            bytes => bytes?,
        };
        let entries = journal::read(&bytes)
            .ok_or_else(|| invalid("its journal is of a later format, or damaged"))?;
        let path =
            |name| fs::read(directory.join(name)).map(|own| PathBuf::from(OsString::from_vec(own)));
        let store = Store { directory: directory.into(), host: path(HOST)?, guest: path(GUEST)? };
        for (offset, entry) in entries.into_iter().filter(|(_, own)| !own.is_void()) {
            let path = beneath(&store.host, &entry.path)
                .ok_or_else(|| invalid("its journal names a path outside"))?;
            if entry.is_undone {
                self.undone.insert(path);
                continue;
            }
            let step = Step { store: self.stores.len(), offset, entry };
            self.paths.entry(path).or_default().push(step);
        }
        self.stores.push(store);
        Ok(())
    }
}

/// The first of a path's steps after the host's own last change to it.
pub(crate) fn since_hosts_edit(steps: &[Step]) -> usize {
    let is_broken = |pair: &[Step]| !pair[0].entry.after.matches(&pair[1].entry.before);
    steps.windows(2).rposition(is_broken).map_or(0, |at| at + 1)
}
