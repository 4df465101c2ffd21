//! What passes between the guest's copy of a file and the host's.

use std::collections::BTreeSet;

use casemate_record::{Action, FileEvent, Kind};
use rustix::fs::{self, AtFlags, Mode, OFlags};
use rustix::io::{Errno, Result};

use super::{Name, REGULAR};
use crate::autorun::{Overlaid, Role, folded};
use crate::files::CAREFUL;
use crate::git::config::{self, Edits};
use crate::server::Server;
use crate::tree::{Site, split};
use crate::undo::Effect;

/// The most bytes in one copy.
pub const FILE_LIMIT: usize = 4 << 20;
/// A `.git` file that stops git. With none, git in the guest's work tree would act on the one around it.
pub(super) const NOWHERE: &[u8] = b"gitdir: /dev/null\n";
/// What follows the name under which the host gets a file for review.
pub(super) const QUARANTINE_SUFFIX: &[u8] = b".from-sandbox";
/// The commands of git-rebase(1) that run nothing of the guest's choosing.
#[rustfmt::skip]
const STEPS: [&str; 23] = [
    "pick", "p", "reword", "r", "edit", "e", "squash", "s", "fixup", "f", "break", "b", "drop", "d",
    "label", "l", "reset", "t", "merge", "m", "update-ref", "u", "noop",
];
/// For any other, git runs a program of that name.
const STRATEGIES: [&str; 6] = ["ort", "recursive", "resolve", "octopus", "ours", "subtree"];
/// The most settings that one event names.
const NAME_LIMIT: usize = 20;

/// What the host is to have at a name, and what it does not get: the settings, or one empty name.
pub struct Passed {
    pub content: Option<Vec<u8>>,
    pub withheld: BTreeSet<String>,
}

impl Server {
    /// Makes the guest's copy anew if the host has changed its file. Its own settings stay.
    pub(super) fn follow_host(&mut self, name: &Name) -> Result<()> {
        let stamp = name.site.stat.map(|stat| stat.stamp()).unwrap_or_default();
        let slot = self.overlay.slot(name.key())?;
        let is_first = slot.seen.mode == 0 && slot.seen.size != 0;
        if slot.seen == stamp || name.kind == Overlaid::Lock {
            return Ok(());
        }
        let old = slot.given.clone();
        let node = slot.node;
        let given = self.view(&name.site, name.kind)?;
        let own = node.filter(|_| name.kind == Overlaid::Config && !is_first);
        let own = own.and_then(|node| config::parse(&self.overlay.files.get(&node)?.bytes));
        let merged = own
            .zip(config::parse(&old.unwrap_or_default()))
            .and_then(|(own, old)| config::edit(given.as_deref()?, &config::edits(&old, &own)));
        let mode = name.site.stat.map_or(REGULAR | 0o644, |stat| stat.mode);
        self.overlay.put(name, merged.or(given.clone()).map(|bytes| (bytes, mode)))?;
        let slot = self.overlay.slot(name.key())?;
        (slot.seen, slot.given) = (stamp, given);
        Ok(())
    }

    /// Gives the host what is harmless of the guest's copy, and records that it does not get the rest.
    pub(super) fn publish(&mut self, name: &Name) -> Result<()> {
        let slot = self.overlay.slot(name.key())?;
        let given = slot.given.clone();
        let node = slot.node;
        let file = node.and_then(|node| self.overlay.files.get_mut(&node));
        let own = file.map(|file| {
            file.is_dirty = false;
            (file.bytes.clone(), file.mode & !0o7777 == REGULAR)
        });
        let is_as_given = own.as_ref().map(|own| &own.0) == given.as_ref();
        let edited = own.as_ref().filter(|own| own.1 && !own.0.is_empty() && !is_as_given);
        self.quarantine(name, edited.map(|own| &own.0[..]))?;
        if is_as_given || name.kind == Overlaid::Lock {
            return Ok(());
        }
        let kind = if own.as_ref().is_none_or(|own| own.1) { name.kind } else { Overlaid::Private };
        let site = self.tree.site(name.site.path.clone(), name.site.place.clone(), None)?;
        let passed =
            self.pass(&site, kind, given.as_deref(), own.as_ref().map(|own| &own.0[..]))?;
        let known = &mut self.overlay.slot(name.key())?.withheld;
        let news = Vec::from_iter(passed.withheld.difference(known).cloned());
        *known = passed.withheld;
        self.withhold(&site.path, news)?;
        if self.replace(&site, passed.content)? {
            let site = self.tree.site(site.path, site.place, None)?;
            let given = self.view(&site, name.kind)?;
            let slot = self.overlay.slot(name.key())?;
            (slot.seen, slot.given) =
                (site.stat.map(|stat| stat.stamp()).unwrap_or_default(), given);
        }
        Ok(())
    }

    /// Gives the host an edit that would otherwise be lost, for a person to review and rename.
    fn quarantine(&mut self, name: &Name, edited: Option<&[u8]>) -> Result<()> {
        let path = &name.site.path;
        let is_kept = || {
            matches!(name.kind, Overlaid::Quarantined | Overlaid::Include | Overlaid::CheckedOut)
                // Git has what it checks out.
                && !self.is_index_locked()
                // A hook may run every file in its directory, whatever the name.
                && (self.is_in_own_project(path)
                    || !matches!(self.role(split(path).0), Some(Role::Program(_))))
        };
        let edited = edited.filter(|_| is_kept());
        if edited.is_none() && !self.overlay.slot(name.key())?.is_quarantined {
            return Ok(());
        }
        let site = self.child(name.directory, &[name.site.name(), QUARANTINE_SUFFIX].concat())?;
        if site.stat.is_none() && edited.is_some() {
            let action = Action::Create { kind: Kind::File, target: None };
            self.may_make_more().map_err(|denial| self.deny(action, &site.path, denial))?;
        }
        self.replace(&site, edited.map(Into::into))?;
        self.overlay.slot(name.key())?.is_quarantined = edited.is_some();
        Ok(())
    }

    /// What the guest is given of the host's file.
    pub fn view(&self, site: &Site, kind: Overlaid) -> Result<Option<Vec<u8>>> {
        let text = self.hosts(site)?;
        Ok(match kind {
            Overlaid::Config | Overlaid::Include if !self.is_revealed(&site.path) => {
                // One that cannot be read may hold anything.
                let clean = |text: Vec<u8>| {
                    let mut settings = config::without_credentials(&config::parse(&text)?);
                    // The index has the host's owners and devices. By those, git would take every file
                    // for changed, and read or rewrite it.
                    if self.is_surveyed(split(&site.path).0) && site.name() == b"config" {
                        let section = "core".into();
                        let key = "checkstat".into();
                        let name = config::Name { section, subsection: None, key };
                        settings.insert(0, (name, "minimal".into()));
                    }
                    config::render(&settings)
                };
                text.map(|text| clean(text).unwrap_or_default())
            }
            Overlaid::Reflog => text.map(|text| config::anonymous(&text)),
            Overlaid::WorktreeLock if !self.is_own(split(&site.path).0) => {
                text.or(Some("it is on the host\n".into()))
            }
            _ => text,
        })
    }

    /// Judges the guest's `own` content, which it made from what it was `given`.
    pub fn pass(
        &self,
        site: &Site,
        kind: Overlaid,
        given: Option<&[u8]>,
        own: Option<&[u8]>,
    ) -> Result<Passed> {
        let hosts = self.hosts(site)?;
        let all = |content: Option<&[u8]>| Passed {
            content: content.map(Into::into),
            withheld: BTreeSet::new(),
        };
        let nothing = Passed { content: hosts.clone(), withheld: [String::new()].into() };
        let Some(own) = own else {
            let is_passing = matches!(
                kind,
                Overlaid::Todo
                    | Overlaid::Strategy
                    | Overlaid::Options
                    | Overlaid::GitFile
                    | Overlaid::Reflog
            );
            let is_removed = is_passing || self.changes.is_new(&site.path);
            return Ok(all(hosts.as_deref().filter(|_| !is_removed)));
        };
        let text = String::from_utf8_lossy(own);
        Ok(match kind {
            Overlaid::Config => {
                self.pass_settings(site, hosts.as_deref(), given, own).unwrap_or(nothing)
            }
            Overlaid::Todo => {
                let is_harmless = |line: &&[u8]| {
                    let word =
                        line.trim_ascii().split(u8::is_ascii_whitespace).next().unwrap_or_default();
                    word.is_empty()
                        || word.starts_with(b"#")
                        || STEPS.iter().any(|own| own.as_bytes() == word)
                };
                let lines = own.split_inclusive(|byte| *byte == b'\n').filter(is_harmless);
                let steps = Vec::from_iter(lines.flatten().copied());
                if steps == own {
                    all(Some(own))
                } else {
                    Passed { content: Some(steps), ..nothing }
                }
            }
            Overlaid::Strategy if STRATEGIES.contains(&text.trim_end_matches('\n')) => {
                all(Some(own))
            }
            Overlaid::GitFile if self.names_new_submodule(&site.path, &text) => all(Some(own)),
            // Git writes a submodule's with an absolute path first.
            Overlaid::GitFile if text.contains("/.git/modules/") => all(Some(NOWHERE)),
            Overlaid::GitFile => Passed { content: Some(NOWHERE.into()), ..nothing },
            Overlaid::Options if own.trim_ascii().is_empty() => all(Some(own)),
            Overlaid::Lock | Overlaid::WorktreeLock | Overlaid::Options | Overlaid::Reflog => {
                all(hosts.as_deref())
            }
            _ => nothing,
        })
    }

    /// Records what the host does not get of a file.
    pub fn withhold(&mut self, path: &[u8], mut settings: Vec<String>) -> Result<()> {
        if settings.is_empty() {
            return Ok(());
        }
        settings.retain(|name| !name.is_empty());
        settings.truncate(NAME_LIMIT);
        let event = FileEvent::Withheld { path: self.shown(path), settings };
        self.recorder.record(&[event]).map(drop).or(Err(Errno::IO))
    }

    /// Gives the host's file this content, under git's own lock, or removes it. Says whether it changed.
    pub fn replace(&mut self, site: &Site, content: Option<Vec<u8>>) -> Result<bool> {
        if content == self.hosts(site)? {
            return Ok(false);
        }
        let action = match (&content, site.stat) {
            (None, _) => Action::Remove,
            (_, None) => Action::Create { kind: Kind::File, target: None },
            _ => Action::Open { read: false, write: true },
        };
        let cost = content.as_ref().map_or(0, Vec::len) as u64;
        let verdict = self.may_hold(&site.place, Kind::File).and(self.may_write_more(cost));
        let verdict = verdict.and(self.changes.has_room(site.path.len(), 1));
        let verdict =
            verdict.and_then(|()| self.keep(&site.path, site.stat.as_ref(), Effect::Replace));
        let done = self.decide(action, &site.path, verdict).and_then(|recorded| {
            let (at, name) = site.reach(&recorded);
            let Some(content) = &content else { return fs::unlinkat(at, name, AtFlags::empty()) };
            let lock = [name, b".lock"].concat();
            let mode = site.stat.map_or(0o644, |stat| stat.mode & 0o777);
            let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | CAREFUL;
            let file = fs::openat(at, &lock[..], flags, Mode::from_raw_mode(mode))?;
            let write = || {
                if self.terms.ownership == crate::Ownership::Real {
                    let owner = site.stat.map_or(self.tree.stat(at, b"")?.owner, |stat| stat.owner);
                    crate::attributes::change_owner((at, &lock), owner)?;
                }
                (rustix::io::write(&file, content)? == content.len())
                    .then_some(())
                    .ok_or(Errno::NOSPC)?;
                fs::renameat_with(at, &lock[..], at, name, fs::RenameFlags::empty())
            };
            write().or_else(|errno| fs::unlinkat(at, &lock[..], AtFlags::empty()).and(Err(errno)))
        });
        self.settle(done.is_ok());
        done?;
        self.bytes_written += cost;
        match (content, site.stat) {
            (None, _) => self.changes.removed(&site.path),
            (_, None) => self.changes.made(&site.path),
            (_, Some(stat)) => self.changes.modified(Some(&site.path), &stat),
        }
        Ok(true)
    }

    fn pass_settings(
        &self,
        site: &Site,
        hosts: Option<&[u8]>,
        given: Option<&[u8]>,
        own: &[u8],
    ) -> Option<Passed> {
        let text = hosts.unwrap_or_default();
        let directory = split(&site.path).0;
        let settings = config::parse(text)?;
        let is_new = site.name() == b"config"
            && !self.is_surveyed(directory)
            && (self.is_own(directory) || self.changes.is_new(&site.path));
        let edits = config::edits(&config::parse(given.unwrap_or_default())?, &config::parse(own)?);
        let (harmless, others): (Edits, Edits) = edits.into_iter().partition(|(name, values)| {
            is_new && config::suits_new(name, values) || config::suits_host(&settings, name, values)
        });
        let content = match harmless.is_empty() {
            true => hosts.map(Into::into),
            false => Some(config::edit(text, &harmless)?),
        };
        Some(Passed { content, withheld: others.keys().map(config::Name::shown).collect() })
    }

    /// Whether a `.git` file leads up and into `.git/modules`, and not to a repository of the host's,
    /// whose settings would then run programs from the guest's work tree.
    fn names_new_submodule(&self, path: &[u8], text: &str) -> bool {
        let mut directory = self.on_host(split(path).0);
        let Some(mut target) = text.strip_prefix("gitdir: ").map(|own| own.trim_end_matches('\n'))
        else {
            return false;
        };
        while let Some((rest, at)) = target.strip_prefix("../").zip(directory.rfind('/')) {
            directory.truncate(at);
            target = rest;
        }
        let is_name = |name: &str| {
            !matches!(name, "" | "." | "..")
                && name.chars().all(|c| c.is_alphanumeric() || "-_.+@".contains(c))
        };
        target.starts_with(".git/modules/")
            && target.split('/').all(is_name)
            && !self
                .terms
                .survey
                .repositories
                .contains(&format!("{directory}/{}", folded(target.as_bytes())))
    }

    fn is_surveyed(&self, repository: &[u8]) -> bool {
        self.terms.survey.repositories.contains(&self.on_host(repository))
    }

    fn hosts(&self, site: &Site) -> Result<Option<Vec<u8>>> {
        site.stat.map(|_| self.tree.read(&site.path, FILE_LIMIT)).transpose()
    }
}
