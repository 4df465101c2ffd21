//! The files that the guest knows, by the numbers that it was given for them.

use std::collections::HashMap;

use casemate_record::Kind;
use fuse_abi::linux::FUSE_ROOT_ID;
use rustix::io::{Errno, Result};

use crate::tree::{InodeKey, PATH_LIMIT, Stat, Time};

/// The most files that the guest may know at once. It forgets them as its memory fills.
const NODE_LIMIT: usize = 1 << 22;
/// How many of a file's hard links are remembered. With none left, the guest looks one up again.
const NAME_LIMIT: usize = 8;

/// A directory's node, and a name in it.
pub type Link = (u64, Box<[u8]>);

pub struct Node {
    pub key: InodeKey,
    lookups: u64,
    /// Where it was last seen, the latest first. Each is checked when it is used.
    pub names: Vec<Link>,
    /// Its handles.
    pub open: Vec<u64>,
    /// The time of its last change, as of which the guest may have cached it.
    pub cached: Option<Time>,
    /// How it looked when the guest removed it.
    pub last_stat: Option<Box<Stat>>,
}

pub struct Nodes {
    nodes: HashMap<u64, Node>,
    by_key: HashMap<InodeKey, u64>,
    /// No number is used twice.
    next: u64,
}

impl Nodes {
    pub fn new(root: InodeKey) -> Self {
        let mut nodes = Self { nodes: HashMap::new(), by_key: HashMap::new(), next: FUSE_ROOT_ID };
        nodes.add(root);
        nodes
    }

    pub fn get(&self, node: u64) -> Result<&Node> {
        self.nodes.get(&node).ok_or(Errno::STALE)
    }

    pub fn get_mut(&mut self, node: u64) -> Result<&mut Node> {
        self.nodes.get_mut(&node).ok_or(Errno::STALE)
    }

    pub fn handles_of(&self, key: InodeKey) -> &[u64] {
        self.by_key.get(&key).and_then(|id| self.nodes.get(id)).map_or(&[], |node| &node.open)
    }

    /// Has the guest look a removed file's name up again, as something else now stands for it.
    pub fn disown(&mut self, id: u64) {
        self.nodes.entry(id).and_modify(|node| node.last_stat = None);
    }

    /// The node by which the guest knows a file.
    pub fn find(&self, key: InodeKey) -> Option<u64> {
        self.by_key.get(&key).copied()
    }

    /// Counts one more lookup. All of a file's names give the same node, so that the guest keeps
    /// one cache and one set of locks for it.
    pub fn remember(&mut self, key: InodeKey, link: Link) -> Result<u64> {
        let id = match self.by_key.get(&key) {
            Some(&FUSE_ROOT_ID) => return Err(Errno::LOOP),
            Some(&id) => id,
            None if self.nodes.len() >= NODE_LIMIT => return Err(Errno::NFILE),
            None => self.add(key),
        };
        let node = self.get_mut(id)?;
        node.lookups += 1;
        node.name(link);
        Ok(id)
    }

    pub fn forget(&mut self, id: u64, lookups: u64) {
        let Some(node) = self.nodes.get_mut(&id).filter(|_| id != FUSE_ROOT_ID) else { return };
        node.lookups = node.lookups.saturating_sub(lookups);
        if node.lookups == 0 && node.open.is_empty() {
            let key = node.key;
            self.nodes.remove(&id);
            if self.by_key.get(&key) == Some(&id) {
                self.by_key.remove(&key);
            }
        }
    }

    /// Takes note that the guest has moved one of a file's names.
    pub fn moved(&mut self, key: InodeKey, from: &Link, to: Link) {
        if let Some(node) = self.by_key.get(&key).and_then(|id| self.nodes.get_mut(id)) {
            node.names.retain(|own| own != from);
            node.name(to);
        }
    }

    /// Takes note that it has removed one. After the last, the host may give the key to a new file.
    pub fn removed(&mut self, stat: &Stat, link: &Link) {
        let Some(node) = self.by_key.get(&stat.key).and_then(|id| self.nodes.get_mut(id)) else {
            return;
        };
        node.names.retain(|own| own != link);
        if stat.is(Kind::Directory) || stat.links <= 1 {
            node.names = Vec::new();
            node.last_stat = Some(Box::new(Stat { links: 0, ..*stat }));
            self.by_key.remove(&stat.key);
        }
    }

    /// The names of the directories from the root's child down to `id`.
    pub fn ancestors(&self, mut id: u64) -> Result<Vec<&[u8]>> {
        let mut ancestors = Vec::new();
        let mut length = 0;
        while id != FUSE_ROOT_ID {
            let node = self.get(id)?;
            let gone = if node.last_stat.is_some() { Errno::NOENT } else { Errno::STALE };
            let (parent, name) = node.names.first().ok_or(gone)?;
            // This also ends a loop, which the host's renames can leave among the names.
            length += name.len() + 1;
            if length >= PATH_LIMIT {
                return Err(Errno::NAMETOOLONG);
            }
            ancestors.push(&name[..]);
            id = *parent;
        }
        ancestors.reverse();
        Ok(ancestors)
    }

    fn add(&mut self, key: InodeKey) -> u64 {
        let id = self.next;
        self.next += 1;
        let node =
            Node { key, lookups: 0, names: vec![], open: vec![], cached: None, last_stat: None };
        self.nodes.insert(id, node);
        self.by_key.insert(key, id);
        id
    }
}

impl Node {
    fn name(&mut self, link: Link) {
        self.names.retain(|own| *own != link);
        self.names.truncate(if self.key.kind == Kind::Directory { 0 } else { NAME_LIMIT - 1 });
        self.names.reserve_exact(1);
        self.names.insert(0, link);
    }
}
