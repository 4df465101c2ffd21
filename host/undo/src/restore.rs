//! Puts back what a guest changed.
//!
//! Nothing is changed unless all of it can be. An old file leaves the store only once it is in its
//! place again, so an undo that is cut short can be run once more.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};

use casemate_shares::is_repository;
use casemate_shares::journal::{Entry, Old, Stamp};
use rustix::fs::OFlags;
use rustix::io::Errno;

use crate::JOURNAL;
use crate::diff::same_content;
use crate::error::{Error, Result};
use crate::history::{History, Source, Step, since_hosts_edit};
use crate::path_at::{PathAt, errno, is_same_file, lstat, stamp, stamp_at, time};

/// The name of a file on its way into its place.
const TEMPORARY: &str = ".casemate-undo";
/// The first number of the files that an undo keeps. A backup server's never reach it.
const MOVED: u64 = 1 << 40;

/// What came of an undo.
#[derive(Default)]
pub struct Outcome {
    /// What the host has changed since, or has locked. If there is any, nothing was done.
    pub conflicts: Vec<PathBuf>,
    /// What was put back.
    pub restored: Vec<PathBuf>,
    /// What the guest had made.
    pub removed: Vec<PathBuf>,
    /// Those of `restored` that went back only as far as the host's own edit during the run.
    pub partly: Vec<PathBuf>,
    /// Directories of the guest's that stay, since the host has put something in them.
    pub occupied: Vec<PathBuf>,
    /// What could not be put back, and why.
    pub failed: Vec<(PathBuf, io::Error)>,
}

/// Each path to put back, with the first of its steps to undo.
type Plan = BTreeMap<PathBuf, usize>;

impl History {
    /// Undoes all beneath `tops`, or with none, everything. The run must have ended.
    pub fn undo(mut self, tops: &[PathBuf], force: bool) -> Result<Outcome> {
        let mut opened = self.open_directories();
        let mut outcome = Outcome::default();
        let done = self.plan(tops, force, &mut outcome).and_then(|plan| {
            if !outcome.conflicts.is_empty() {
                return Ok(());
            }
            self.keep_moved(&plan)?;
            self.apply(&plan, &mut outcome, &mut opened)
        });
        for (path, mode) in opened.iter().rev() {
            // It may be gone.
            let _ = PathAt::of(path).and_then(|at| at.chmod(*mode));
        }
        done.map(|()| outcome)
    }

    /// Lets the user into each directory that the guest has closed. Gives the modes that they had.
    fn open_directories(&self) -> BTreeMap<PathBuf, u32> {
        let open = |path: &PathBuf| {
            let found = stamp_at(path).ok().filter(Stamp::is_directory)?;
            let is_opened = found.mode & 0o700 != 0o700
                && PathAt::of(path).ok()?.chmod(found.mode | 0o700).is_ok();
            is_opened.then(|| (path.clone(), found.mode))
        };
        self.paths.keys().filter_map(open).collect()
    }

    fn plan(&self, tops: &[PathBuf], force: bool, outcome: &mut Outcome) -> Result<Plan> {
        // A file needs the directories above it.
        let is_needed = |path: &Path| {
            tops.iter().any(|top| top.starts_with(path))
                && self.paths[path][0].entry.before.is_directory()
                && !stamp_at(path).is_ok_and(|found| found.is_directory())
        };
        let is_chosen = |path: &Path| {
            tops.is_empty() || tops.iter().any(|top| path.starts_with(top)) || is_needed(path)
        };
        let mut plan = Plan::new();
        let mut repositories = HashMap::new();
        for (path, steps) in self.paths.iter().filter(|(path, _)| is_chosen(path)) {
            let from = if force { 0 } else { since_hosts_edit(steps) };
            let first = &steps[from];
            let last = &steps[steps.len() - 1];
            let source = self.source(path, first);
            let before = first.entry.before;
            // A submodule's commits may be needed by the repository around it.
            let around =
                repository_of_object(path).into_iter().flat_map(Path::ancestors).enumerate();
            let mut around =
                around.filter(|(at, own)| *at == 0 || own.ends_with(".git")).map(|own| own.1);
            let refs_will_differ = |repository| {
                let compute = || self.refs_will_differ(repository, force, &is_chosen);
                *repositories.entry(repository).or_insert_with(compute)
            };
            if source == Source::Absent && around.any(refs_will_differ) {
                continue;
            }
            let is_edited =
                self.is_edited(path, last).map_err(|error| Error::Read(path.clone(), error))?;
            let is_untouched = match &source {
                Source::Live(holder) => holder == path,
                Source::Lost => before.identity() == last.entry.after.identity(),
                Source::Backup(_) => before.is_directory(),
                Source::Absent => false,
            };
            if is_edited && is_untouched && before.mode == last.entry.after.mode {
                continue;
            }
            let is_back = match &source {
                Source::Absent => lstat(path)?.is_none(),
                Source::Backup(old) => same_content(old, path).unwrap_or(false),
                Source::Live(_) | Source::Lost => false,
            };
            let is_mixed = steps[from..].iter().any(|step| step.entry.is_mixed);
            let is_hosts =
                is_edited || is_mixed || source == Source::Lost || self.has_hosts_journal(path);
            if !is_back && (!force && is_hosts || is_in_use(path)) {
                outcome.conflicts.push(path.clone());
            }
            plan.insert(path.clone(), from);
        }
        Ok(plan)
    }

    /// Whether the host's latest commits to an SQLite database are in a file beside it.
    fn has_hosts_journal(&self, database: &Path) -> bool {
        ["-wal", "-journal"].iter().any(|ending| {
            let mut path = database.as_os_str().to_owned();
            path.push(ending);
            let path = Path::new(&path);
            let last = self.paths.get(path).and_then(|steps| steps.last());
            stamp_at(path).is_ok_and(|found| found.is_file() && found.size > 0)
                && last.is_none_or(|step| self.is_edited(path, step).unwrap_or(true))
        })
    }

    /// Whether a repository's refs will be other than they were before the run. They may then need the
    /// guest's objects, which stay for `git gc` to judge.
    fn refs_will_differ(
        &self,
        repository: &Path,
        force: bool,
        is_chosen: &impl Fn(&Path) -> bool,
    ) -> bool {
        let mut changed =
            self.beneath(repository).filter(|(path, _)| repository_of_object(path).is_none());
        let start =
            self.beneath(repository).map(|(_, steps)| steps[0].entry.first).min().unwrap_or(0);
        let is_hosts = |path: &Path, steps: &[Step]| {
            let before = steps[0].entry.before;
            !is_chosen(path)
                || !force && since_hosts_edit(steps) > 0
                || before.is_file() && before.modified > start
        };
        if changed.any(|(path, steps)| is_hosts(path, steps)) {
            return true;
        }
        let names = ["HEAD", "index", "packed-refs", "refs", "logs", "worktrees"];
        let mut pending = Vec::from(names.map(|name| repository.join(name)));
        while let Some(path) = pending.pop() {
            let Ok(Some(found)) = lstat(&path) else { continue };
            if stamp(&found).is_directory() {
                let entries = fs::read_dir(&path).into_iter().flatten().flatten();
                pending.extend(entries.map(|entry| entry.path()));
            } else if time(found.stx_ctime) > start && !self.paths.contains_key(&path) {
                return true;
            }
        }
        false
    }

    /// Takes into the store each old file that the guest only moved, before anything is removed.
    fn keep_moved(&mut self, plan: &Plan) -> Result<()> {
        let mut moved = Vec::new();
        for (path, steps) in &self.paths {
            for (at, step) in steps.iter().enumerate().filter(|(_, own)| own.entry.old == Old::Live)
            {
                let is_planned = plan.get(path).is_some_and(|from| *from <= at);
                let (from, may_link) = match self.source(path, step) {
                    Source::Live(holder) if holder == *path && is_planned => continue,
                    Source::Live(holder) if is_planned || plan.contains_key(&holder) => {
                        // One that stays where it is must not share its content with the old name.
                        let is_leaving = plan.get(&holder).is_some_and(|from| {
                            self.source(&holder, &self.paths[&holder][*from])
                                != Source::Live(holder.clone())
                        });
                        (holder, is_planned && is_leaving)
                    }
                    Source::Backup(later) => (later, false),
                    _ => continue,
                };
                moved.push((path.clone(), at, from, may_link));
            }
        }
        for (path, at, from, may_link) in moved {
            let step = &self.paths[&path][at];
            let number = MOVED + step.offset;
            let kept = PathAt::of(&self.backup_path(step, number))?;
            // An undo that was cut short may have left it.
            let _ = kept.remove();
            let copied = PathAt::of(&from).and_then(|from| from.duplicate(&kept, may_link));
            copied.map_err(|error| Error::BackUp(from, error))?;
            self.rewrite(&path, at..at + 1, |entry| entry.old = Old::Backup(number))?;
        }
        Ok(())
    }

    fn apply(
        &mut self,
        plan: &Plan,
        outcome: &mut Outcome,
        modes: &mut BTreeMap<PathBuf, u32>,
    ) -> Result<()> {
        let target = |(path, from): (&PathBuf, &usize)| {
            let step = &self.paths[path][*from];
            (path.clone(), self.source(path, step), step.entry.before)
        };
        let targets = Vec::from_iter(plan.iter().map(target));
        let mut left = BTreeSet::new();
        for (path, source, before) in targets.iter().rev().filter(|own| own.1 != Source::Lost) {
            let Ok(Some(found)) = lstat(path) else { continue };
            let is_directory = stamp(&found).is_directory();
            if *source != Source::Absent && is_directory == before.is_directory() {
                continue;
            }
            match PathAt::of(path).and_then(|at| at.remove()) {
                Ok(()) => {
                    modes.remove(path);
                    outcome.removed.extend((*source == Source::Absent).then(|| path.clone()));
                    continue;
                }
                Err(error) if errno(&error) == Errno::NOTEMPTY && *source == Source::Absent => {
                    outcome.occupied.push(path.clone());
                }
                Err(error) => outcome.failed.push((path.clone(), error)),
            }
            left.insert(path);
        }
        // A kept file can be linked into its place only if nothing will need it afterwards.
        let later = self.paths.iter().flat_map(|(path, steps)| {
            let end = plan.get(path).copied().unwrap_or(steps.len());
            steps[..end].iter().map(move |step| (path, step))
        });
        let kept = |source| if let Source::Backup(path) = source { Some(path) } else { None };
        let mut needed =
            BTreeSet::from_iter(later.filter_map(|(path, step)| kept(self.source(path, step))));
        let mut spent = Vec::new();
        for (path, source, before) in &targets {
            let restored = match source {
                _ if left.contains(path) => Ok(()),
                Source::Absent => Ok(()),
                Source::Lost => {
                    Err(io::Error::other("the guest moved it, and it is no longer there"))
                }
                Source::Live(_) => {
                    PathAt::of(path).and_then(|at| at.set(&verified_stamp(&at, before)?))
                }
                Source::Backup(old) => restore(old, path, before, !needed.contains(old), modes),
            };
            let steps = plan[path]..self.paths[path].len();
            let sources =
                self.paths[path][steps.clone()].iter().map(|step| self.source(path, step));
            let olds = Vec::from_iter(sources.filter_map(kept));
            match restored {
                Ok(()) if !left.contains(path) => {
                    outcome.restored.extend((*source != Source::Absent).then(|| path.clone()));
                    outcome.partly.extend((steps.start > 0).then(|| path.clone()));
                    self.rewrite(path, steps, |entry| entry.is_undone = true)?;
                    spent.extend(olds);
                }
                result => {
                    outcome.failed.extend(result.err().map(|error| (path.clone(), error)));
                    needed.extend(olds);
                }
            }
        }
        for old in spent.iter().filter(|own| !needed.contains(*own)) {
            // Several names can have had one file.
            let _ = PathAt::of(old).and_then(|at| at.remove());
        }
        Ok(())
    }

    fn rewrite(
        &mut self,
        path: &Path,
        steps: Range<usize>,
        change: impl Fn(&mut Entry),
    ) -> Result<()> {
        for step in self.paths.get_mut(path).into_iter().flat_map(|all| &mut all[steps.clone()]) {
            change(&mut step.entry);
            step.entry.is_busy = false;
            let journal = self.stores[step.store].directory.join(JOURNAL);
            let file = File::options().write(true).open(&journal);
            let written = file.and_then(|file| step.entry.write(&file, step.offset));
            written.map_err(|error| Error::Write(journal, error))?;
        }
        Ok(())
    }
}

/// A directory gets its mode at the end, from `modes`, since that may keep its entries out.
fn restore(
    old: &Path,
    path: &Path,
    before: &Stamp,
    may_link: bool,
    modes: &mut BTreeMap<PathBuf, u32>,
) -> io::Result<()> {
    let missing = path.ancestors().skip(1).take_while(|above| matches!(lstat(above), Ok(None)));
    for above in Vec::from_iter(missing).iter().rev() {
        PathAt::of(above)?.make_directory()?;
    }
    let old = PathAt::of(old)?;
    let at = PathAt::of(path)?;
    let found = lstat(path)?;
    let before = verified_stamp(&old, before)?;
    if before.is_directory() {
        match found {
            Some(_) => at.take_attributes(&old)?,
            None => old.duplicate(&at, false)?,
        }
        modes.insert(path.into(), before.mode);
        return at.chmod(before.mode | 0o700);
    }
    match found {
        // The change that it was kept for never came.
        Some(found) if old.stat().is_ok_and(|own| is_same_file(&own, &found)) => {}
        // Its other names have changed with it, and so go back with it.
        Some(found)
            if stamp(&found).identity() == before.identity()
                && found.stx_nlink > 1
                && before.is_file() =>
        {
            at.chmod(0o600)?;
            let mut content = old.open(OFlags::RDONLY)?;
            io::copy(&mut content, &mut at.open(OFlags::WRONLY | OFlags::TRUNC)?)?;
            at.take_attributes(&old)?;
        }
        _ => {
            let temporary = at.sibling(format!("{TEMPORARY}-{}", std::process::id()))?;
            old.duplicate(&temporary, may_link)?;
            temporary.rename(&at).inspect_err(|_| drop(temporary.remove()))?;
        }
    }
    at.set(&before)
}

/// The journal is a jail's word, so a file has its type, and any set-id bit, only from the file itself.
fn verified_stamp(file: &PathAt, before: &Stamp) -> io::Result<Stamp> {
    Ok(Stamp { mode: u32::from(file.stat()?.stx_mode) & !0o777 | before.mode & 0o777, ..*before })
}

fn is_in_use(path: &Path) -> bool {
    stamp_at(path).is_ok_and(|found| found.is_file())
        && PathAt::of(path).is_ok_and(|at| at.is_locked())
}

/// The repository in whose `objects` a path lies, or in those of its Git LFS or git-annex.
fn repository_of_object(path: &Path) -> Option<&Path> {
    let above =
        path.ancestors().skip(1).filter(|own| own.ends_with("objects")).filter_map(Path::parent);
    let mut above = above.filter_map(|own| {
        if own.ends_with("lfs") || own.ends_with("annex") { own.parent() } else { Some(own) }
    });
    above.find(|own| own.ends_with(".git") || is_repository(own))
}
