//! Finding, making and removing names.

use casemate_policy::share::Place;
use casemate_protocol::fuse::Owner;
use casemate_record::{Action, Kind};
use rustix::fs::{self, AtFlags, FileType, Mode};
use rustix::io::{Errno, Result};

use crate::Ownership;
use crate::attributes::change_owner;
use crate::nodes::Link;
use crate::recorder::{Recorded, text};
use crate::reply::Entry;
use crate::rules::{Denial, Verdict, no_set_id};
use crate::server::Server;
use crate::tree::{self, Site, Stat};
use crate::undo::Effect;

const SET_GROUP: u32 = 0o2000;

impl Server {
    /// A hidden name is refused whether or not it exists.
    pub fn lookup(&mut self, directory: u64, name: &[u8]) -> Result<Option<Entry>> {
        let site = self.child(directory, name)?;
        if let Err(denial) = self.may_see(&site) {
            self.deny(Action::Lookup, &site.path, denial);
            return Ok(None);
        }
        site.stat.map(|stat| self.entry(directory, name, stat)).transpose()
    }

    pub fn read_link(&mut self, node: u64) -> Result<Vec<u8>> {
        let (site, stat) = self.locate(node)?;
        self.may_read(&stat).map_err(|denial| self.deny(Action::Lookup, &site.path, denial))?;
        site.read_link()
    }

    pub fn make_directory(
        &mut self,
        directory: u64,
        name: &[u8],
        mode: u32,
        by: Owner,
    ) -> Result<Entry> {
        let site = self.child(directory, name)?;
        let recorded = self.admit(&site, Kind::Directory, None, Ok(()))?;
        let (at, name) = site.reach(&recorded);
        fs::mkdirat(at, name, Mode::from_raw_mode(mode))?;
        self.made(directory, (&site, &recorded), self.tree.restat(&site)?, by)
    }

    pub fn make_node(
        &mut self,
        directory: u64,
        name: &[u8],
        mode: u32,
        by: Owner,
    ) -> Result<Entry> {
        let site = self.child(directory, name)?;
        let kind = tree::kind(mode);
        if matches!(kind, Kind::Directory | Kind::Symlink) {
            return Err(Errno::INVAL);
        }
        let recorded = self.admit(&site, kind, None, no_set_id(kind, mode))?;
        let (at, name) = site.reach(&recorded);
        fs::mknodat(at, name, FileType::from_raw_mode(mode), Mode::from_raw_mode(mode), 0)?;
        self.made(directory, (&site, &recorded), self.tree.restat(&site)?, by)
    }

    /// The link may say anything, since only the guest follows it.
    pub fn symlink(
        &mut self,
        directory: u64,
        name: &[u8],
        target: &[u8],
        by: Owner,
    ) -> Result<Entry> {
        let site = self.child(directory, name)?;
        let recorded = self.admit(&site, Kind::Symlink, Some(text(target)), Ok(()))?;
        let (at, name) = site.reach(&recorded);
        fs::symlinkat(target, at, name)?;
        self.made(directory, (&site, &recorded), self.tree.restat(&site)?, by)
    }

    pub fn link(&mut self, directory: u64, name: &[u8], file: u64) -> Result<Entry> {
        let site = self.child(directory, name)?;
        let (source, stat) = self.locate(file)?;
        let kind = stat.key.kind;
        if kind == Kind::Directory {
            return Err(Errno::PERM);
        }
        let verdict = self.may_change(&source, &stat).and(no_set_id(kind, stat.mode));
        let verdict = verdict.and_then(|()| self.keep(&source.path, Some(&stat), Effect::Metadata));
        let recorded = self.admit(&site, kind, Some(self.shown(&source.path)), verdict)?;
        let from = source.reach(&recorded);
        let to = site.reach(&recorded);
        fs::linkat(from.0, from.1, to.0, to.1, AtFlags::empty())?;
        self.census.linked(&stat);
        self.changes.made(&site.path);
        self.entry(directory, name, self.tree.restat(&site)?)
    }

    pub fn remove(&mut self, directory: u64, name: &[u8], is_directory: bool) -> Result<()> {
        let site = self.child(directory, name)?;
        let stat = self.existing(Action::Remove, &site)?;
        if is_directory && stat.is(Kind::Directory) {
            self.check_empty(&site, &stat)?;
        }
        let verdict = self.may_remove(&site, &stat);
        let verdict = verdict.and_then(|()| self.keep(&site.path, Some(&stat), Effect::Replace));
        let recorded = self.decide(Action::Remove, &site.path, verdict)?;
        let (at, name) = site.reach(&recorded);
        fs::unlinkat(at, name, if is_directory { AtFlags::REMOVEDIR } else { AtFlags::empty() })?;
        self.removed(&site, &stat, &(directory, name.into()));
        Ok(())
    }

    /// Git tries to remove directories in case they are empty, which is no matter for the record. One
    /// that only looks empty to the guest needs an explanation.
    fn check_empty(&mut self, site: &Site, stat: &Stat) -> Result<()> {
        let mut hidden = None;
        let visit = |place: &Place, path: &[u8], stat: &Stat| {
            let place = self.terms.guard.enter(place, tree::split(path).1);
            let denial = self.may_see_at(path, &place, Some(stat)).err().ok_or(())?;
            hidden.get_or_insert((path.to_vec(), denial));
            Ok(place)
        };
        let is_full: std::result::Result<_, ()> =
            self.tree.walk(&site.path, site.place.clone(), visit);
        if is_full.is_err() || self.overlay.listed(stat.key).iter().any(|(_, mode)| mode.is_some())
        {
            return Err(Errno::NOTEMPTY);
        }
        let Some((path, denial)) = hidden else { return Ok(()) };
        Err(self.deny(Action::Remove, &path, Denial { errno: Errno::NOTEMPTY, ..denial }))
    }

    /// What is at a site, if the guest may know.
    pub fn existing(&mut self, action: Action, site: &Site) -> Result<Stat> {
        self.may_see(site).map_err(|denial| self.deny(action, &site.path, denial))?;
        site.stat.ok_or(Errno::NOENT)
    }

    /// Decides and records a new name. `verdict` is that of what is special to its kind.
    pub fn admit(
        &mut self,
        site: &Site,
        kind: Kind,
        target: Option<String>,
        verdict: Verdict,
    ) -> Result<Recorded> {
        if site.stat.is_some() && self.is_visible(site) {
            return Err(Errno::EXIST);
        }
        let verdict = self.may_create(site, kind).and(verdict).and(self.may_make_more());
        let verdict = verdict.and_then(|()| self.keep(&site.path, None, Effect::Replace));
        self.decide(Action::Create { kind, target }, &site.path, verdict)
    }

    /// Takes note of a new file, which belongs to whoever made it.
    pub fn made(
        &mut self,
        directory: u64,
        (site, recorded): (&Site, &Recorded),
        mut stat: Stat,
        mut by: Owner,
    ) -> Result<Entry> {
        self.note_made(&site.path, &stat);
        self.set_ids.remove(&stat.key);
        let is_real = self.terms.ownership == Ownership::Real;
        let group = self.owners.get(&self.nodes.get(directory)?.key).unwrap_or(&self.owner).gid;
        if (is_real || group != by.gid)
            && let Ok(parent) = self.locate(directory).map(|(_, stat)| self.attributes(stat))
            && parent.stat.mode & SET_GROUP != 0
        {
            by.gid = parent.owner.gid;
        }
        if is_real {
            change_owner(site.reach(recorded), by)?;
            stat = self.tree.restat(site)?;
        } else {
            self.give(stat.key, by);
        }
        self.entry(directory, site.name(), stat)
    }

    pub fn note_made(&mut self, path: &[u8], stat: &Stat) {
        self.changes.made(path);
        if stat.is(Kind::Directory) {
            self.own_directories.insert(stat.identity());
        } else if path.ends_with(b"/index.lock") {
            self.index_lock = Some(path.into());
        }
    }

    pub fn removed(&mut self, site: &Site, stat: &Stat, link: &Link) {
        self.changes.removed(&site.path);
        self.census.unlinked(stat);
        self.nodes.removed(stat, link);
        if stat.is(Kind::Directory) || stat.links <= 1 {
            self.changes.gone(stat);
            self.set_ids.remove(&stat.key);
            self.own_directories.remove(&stat.identity());
            self.overlay.forget_directory(stat.key);
        }
    }
}
