//! The guest's own copies of files that the host would run, held in memory for the run.
//!
//! Git and hook managers write such files in the course of everyday work, and fail half-way if they
//! cannot. So the guest changes a copy, and the host gets only what is [harmless](publish).

mod publish;
mod requests;

use std::collections::{BTreeMap, BTreeSet, HashMap};

use casemate_record::Kind;
use rustix::io::{Errno, Result};

use crate::autorun::{OverlayKind, Role, Runner};
use crate::journal::Stamp;
use crate::reply::{Attributes, Entry};
use crate::server::Server;
use crate::tree::{Dentry, InodeKey, Stat, Time, join, now, split};

pub use publish::FILE_LIMIT;
use publish::NOWHERE;

/// The bit that marks the nodes and handles of these files. A file's handle is its node.
const OVERLAY_BIT: u64 = 1 << 62;
/// The most bytes in all of them.
const SIZE_LIMIT: usize = 64 << 20;
/// The most files, and the most names.
const COUNT_LIMIT: usize = 16_384;

/// Whether a node or a handle is that of one of these files.
pub fn is_overlay(number: u64) -> bool {
    number & OVERLAY_BIT != 0
}

/// Who has the file at a name that the guest gave.
pub enum Layer {
    Host(Dentry),
    Overlay(Name),
}

#[derive(Default)]
pub struct Overlay {
    /// By the directory's key, so that they move with it.
    names: HashMap<InodeKey, BTreeMap<Box<[u8]>, Slot>>,
    name_count: usize,
    /// By directory, the names under which the host has copies for review.
    quarantined: HashMap<InodeKey, BTreeSet<Box<[u8]>>>,
    files: HashMap<u64, File>,
    size: usize,
    last: u64,
}

/// A name at which the guest has its own copy, or has removed that.
struct Slot {
    kind: OverlayKind,
    node: Option<u64>,
    /// The host's file as of the last look, if any. The copy follows when that changes.
    seen: Option<Stamp>,
    /// What the guest was given of it.
    given: Option<Vec<u8>>,
    /// What the record already says that the host did not get.
    withheld: BTreeSet<String>,
}

struct File {
    bytes: Vec<u8>,
    mode: u32,
    modified: Time,
    /// Its directory's node and its name, while it has one.
    link: Option<(u64, Box<[u8]>)>,
    /// The guest's lookups and handles.
    references: u64,
    is_dirty: bool,
}

impl Overlay {
    /// In order, the names that the guest has a file at, and with no mode those that it is not to list.
    pub fn listed(&self, directory: InodeKey) -> Vec<(Box<[u8]>, Option<u32>)> {
        let mode = |slot: &Slot| Some(self.files.get(&slot.node?)?.mode);
        let copies = self.names.get(&directory).into_iter().flatten();
        let mut listed = BTreeMap::from_iter(copies.map(|(name, slot)| (name.clone(), mode(slot))));
        // Or `git add` would commit them.
        let quarantined = self.quarantined.get(&directory).into_iter().flatten();
        listed.extend(quarantined.map(|name| (name.clone(), None)));
        listed.into_iter().collect()
    }

    /// Takes note that a directory has been removed.
    pub fn forget_directory(&mut self, directory: InodeKey) {
        self.quarantined.remove(&directory);
        for slot in self.names.remove(&directory).into_iter().flat_map(BTreeMap::into_values) {
            self.name_count -= 1;
            self.unlink(slot.node);
        }
    }

    pub fn forget(&mut self, node: u64, references: u64) {
        let Some(file) = self.files.get_mut(&node) else { return };
        file.references = file.references.saturating_sub(references);
        if file.references == 0 && file.link.is_none() {
            self.size -= file.bytes.len();
            self.files.remove(&node);
        }
    }

    pub fn content(&mut self, node: u64) -> Result<&[u8]> {
        Ok(&self.file(node)?.bytes)
    }

    fn unlink(&mut self, node: Option<u64>) {
        let Some((node, file)) = node.and_then(|own| Some((own, self.files.get_mut(&own)?))) else {
            return;
        };
        file.link = None;
        self.forget(node, 0);
    }

    fn file(&mut self, node: u64) -> Result<&mut File> {
        self.files.get_mut(&node).ok_or(Errno::STALE)
    }

    fn slot(&mut self, (directory, name): (InodeKey, &[u8])) -> Result<&mut Slot> {
        self.names.get_mut(&directory).and_then(|names| names.get_mut(name)).ok_or(Errno::STALE)
    }

    fn resize(&mut self, node: u64, length: usize) -> Result<&mut File> {
        let size = self.size - self.file(node)?.bytes.len() + length.min(SIZE_LIMIT);
        if length > FILE_LIMIT || size > SIZE_LIMIT {
            return Err(Errno::FBIG);
        }
        self.size = size;
        let file = self.file(node)?;
        file.bytes.resize(length, 0);
        file.bytes.shrink_to(2 * length);
        file.modified = now();
        file.is_dirty = true;
        Ok(file)
    }

    /// Puts a new file at a name, or none.
    fn put(&mut self, name: &Name, content: Option<(Vec<u8>, u32)>) -> Result<Option<u64>> {
        let mut node = None;
        if let Some((bytes, mode)) = content {
            if self.files.len() >= COUNT_LIMIT || self.size + bytes.len() > SIZE_LIMIT {
                return Err(Errno::NOSPC);
            }
            self.last += 1;
            self.size += bytes.len();
            let link = Some((name.directory, name.dentry.name().into()));
            let file = File { bytes, mode, modified: now(), link, references: 0, is_dirty: false };
            self.files.insert(*node.insert(OVERLAY_BIT | self.last), file);
        }
        let old = std::mem::replace(&mut self.slot(name.key())?.node, node);
        self.unlink(old);
        Ok(node)
    }
}

/// A name at which the guest has its own copy.
pub struct Name {
    directory: u64,
    directory_key: InodeKey,
    dentry: Dentry,
    kind: OverlayKind,
}

impl Name {
    fn key(&self) -> (InodeKey, &[u8]) {
        (self.directory_key, self.dentry.name())
    }
}

impl Server {
    /// What the guest has its own copy of at a path, given what the host has there.
    pub fn overlay_kind(&self, path: &[u8], stat: Option<&Stat>) -> Option<OverlayKind> {
        if path == self.tree.root || stat.is_some_and(|stat| !stat.is(Kind::File)) {
            return None;
        }
        match self.role(path)? {
            Role::Overlay(OverlayKind::GitFile)
                if stat.is_some()
                    && !self.changes.is_new(path)
                    && self.tree.read(path, NOWHERE.len()).as_deref() != Ok(NOWHERE) =>
            {
                None
            }
            Role::Overlay(kind) => Some(kind),
            // A clone or an archive would otherwise fail half-way.
            Role::Program(_) | Role::Above(_) if stat.is_some() => None,
            Role::Program(Runner::Git) if split(split(path).0).1 != b"hooks" => {
                self.is_in_own_project(path).then_some(OverlayKind::Private)
            }
            Role::Program(Runner::Git | Runner::Listed(_)) => {
                self.is_in_own_project(path).then_some(OverlayKind::Quarantined)
            }
            Role::Program(_) | Role::Above(_) => None,
        }
    }

    /// Whether git is writing the work tree, as far as can be told. It removes each file and makes it
    /// anew, changed or not, and cannot go on past one that is refused.
    fn is_checking_out(&self) -> bool {
        // A linked work tree has its index in another share.
        self.is_index_locked()
            || self.tree.find(&join(&self.tree.root, b".git")).is_ok_and(|own| own.is(Kind::File))
    }

    fn is_index_locked(&self) -> bool {
        self.index_lock.as_ref().is_some_and(|path| self.tree.find(path).is_ok())
    }

    /// With `new`, where a file of that kind would be made.
    pub fn resolve(&mut self, directory: u64, name: &[u8], new: Option<Kind>) -> Result<Layer> {
        let dentry = self.child(directory, name)?;
        self.layer(directory, dentry, new)
    }

    /// Most lookups of the overlay's names find nothing, and need no slot.
    pub fn resolve_for_lookup(&mut self, directory: u64, name: &[u8]) -> Result<Layer> {
        let dentry = self.child(directory, name)?;
        let may_exist = dentry.stat.is_some()
            || self.overlay.slot((self.nodes.get(directory)?.key, name)).is_ok()
            || self.role(&dentry.path).is_some_and(Role::is_synthetic);
        if may_exist { self.layer(directory, dentry, None) } else { Ok(Layer::Host(dentry)) }
    }

    fn layer(&mut self, directory: u64, dentry: Dentry, new: Option<Kind>) -> Result<Layer> {
        let directory_key = self.nodes.get(directory)?.key;
        let known = self.overlay.slot((directory_key, dentry.name())).ok();
        let known = known.map(|slot| (slot.kind, slot.node.is_some()));
        if !self.is_visible(&dentry) || dentry.stat.is_some_and(|stat| !stat.is(Kind::File)) {
            return Ok(Layer::Host(dentry));
        }
        let is_link = new == Some(Kind::Symlink) && dentry.stat.is_none();
        let for_new = || match self.role(&dentry.path) {
            // `git init` makes one, to see whether it can.
            _ if is_link && self.is_within_repository(&dentry.path) => {
                self.is_made_by_guest(split(&dentry.path).0).then_some(OverlayKind::Lock)
            }
            Some(Role::Program(Runner::Git)) | None => None,
            Some(Role::Program(_)) => self.is_checking_out().then_some(OverlayKind::CheckedOut),
            Some(_) => {
                (is_link && self.is_in_own_project(&dentry.path)).then_some(OverlayKind::Private)
            }
        };
        let kind = match known {
            Some(
                (kind, true) | (kind @ (OverlayKind::Private | OverlayKind::CheckedOut), false),
            ) => Some(kind),
            _ => self
                .overlay_kind(&dentry.path, dentry.stat.as_ref())
                .or_else(|| new.and_then(|_| for_new())),
        };
        let Some(kind) = kind else { return Ok(Layer::Host(dentry)) };
        if known.is_none() {
            if self.overlay.name_count >= COUNT_LIMIT {
                return Err(Errno::NOSPC);
            }
            self.overlay.name_count += 1;
            let slot =
                Slot { kind, node: None, seen: None, given: None, withheld: BTreeSet::new() };
            self.overlay.names.entry(directory_key).or_default().insert(dentry.name().into(), slot);
        }
        let name = Name { directory, directory_key, dentry, kind };
        let slot = self.overlay.slot(name.key())?;
        slot.kind = kind;
        // The guest may have forgotten the directory, and know it by another node now.
        if let Some(file) = slot.node.and_then(|node| self.overlay.files.get_mut(&node)) {
            file.link = Some((directory, name.dentry.name().into()));
        }
        self.follow_host(&name)?;
        Ok(Layer::Overlay(name))
    }

    /// Tells the guest of a file, which counts as a lookup.
    fn overlay_entry(&mut self, node: u64) -> Result<Entry> {
        self.overlay.file(node)?.references += 1;
        Ok(Entry { node, attributes: self.overlay_getattr(node)?, is_volatile: false })
    }

    pub fn overlay_getattr(&mut self, node: u64) -> Result<Attributes> {
        let File { bytes, mode, modified, link, .. } = self.overlay.file(node)?;
        let stat = Stat::of_memory(node, *mode, bytes.len() as u64, *modified, link.is_some());
        Ok(Attributes { stat, owner: self.owner })
    }
}
