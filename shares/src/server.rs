//! What the server knows of its share, and how it gets from the guest's numbers to the host's files.

use std::collections::{HashMap, HashSet};
use std::os::fd::OwnedFd;

use casemate_evidence::{Action, Kind};
use casemate_policy::share::{Place, Refusal};
use casemate_protocol::fuse::Owner;
use casemate_protocol::permit::Permit;
use rustix::io::{Errno, Result};

use crate::changes::Changes;
use crate::exhibits::Exhibits;
use crate::files::Handles;
use crate::links::Census;
use crate::nodes::{Nodes, ROOT};
use crate::recorder::{Recorder, text};
use crate::reply::{Attributes, Entry};
use crate::request::Name;
use crate::rules::Denial;
use crate::tree::{Key, Site, Stat, Time, Tree, join};
use crate::{Ownership, Terms};

pub struct Server {
    pub terms: Terms,
    pub permit: Permit,
    pub tree: Tree,
    pub recorder: Recorder,
    pub nodes: Nodes,
    pub handles: Handles,
    pub changes: Changes,
    pub census: Census,
    pub exhibits: Exhibits,
    /// What the guest has put at a name that git knows, with its time of birth.
    pub own_repositories: HashSet<(Key, Time)>,
    /// Whom files belong to in the guest, unless they are in `owners`.
    pub owner: Owner,
    pub owners: HashMap<Key, Owner>,
    /// The set-id bits that only the guest sees.
    pub set_ids: HashMap<Key, u32>,
    pub bytes_read: u64,
    pub bytes_written: u64,
}

impl Server {
    pub fn new(terms: Terms, permit: Permit, tree: Tree, recorder: Recorder) -> Result<Self> {
        let root = tree.site(tree.root.clone(), Place::default(), None)?.stat;
        Ok(Self {
            terms,
            permit,
            tree,
            recorder,
            nodes: Nodes::new(root.ok_or(Errno::NOENT)?.key),
            handles: Handles::default(),
            changes: Changes::default(),
            census: Census::default(),
            exhibits: Exhibits::default(),
            own_repositories: HashSet::new(),
            owner: Owner { uid: 0, gid: 0 },
            owners: HashMap::new(),
            set_ids: HashMap::new(),
            bytes_read: 0,
            bytes_written: 0,
        })
    }

    /// The path and place that a folder had when it was last seen.
    pub fn route(&self, folder: u64) -> Result<(Vec<u8>, Place)> {
        if self.nodes.get(folder)?.key.kind != Kind::Folder {
            return Err(Errno::NOTDIR);
        }
        let guard = &self.terms.guard;
        let (mut path, mut place) = (self.tree.root.clone(), guard.root().clone());
        for name in self.nodes.lineage(folder)? {
            path.extend([b"/", name].into_iter().flatten());
            place = guard.enter(&place, name);
            if self.is_hosts_folder(&path) {
                guard.start_repository(&mut place);
            }
        }
        Ok((path, place))
    }

    /// A name that the guest gave, in a folder. The site may be hidden.
    pub fn child(&mut self, folder: u64, name: &[u8]) -> Result<Site> {
        let (path, place) = self.route(folder)?;
        let name = Name::new(name).map_err(|errno| match errno {
            Errno::INVAL => {
                let refusal = Refusal::new("protocol", "does not end in a name");
                self.deny(Action::Lookup, &join(&path, name), Denial { errno, refusal })
            }
            _ => errno,
        })?;
        let place = self.terms.guard.enter(&place, name.bytes());
        self.tree.site(join(&path, name.bytes()), place, Some(self.nodes.get(folder)?.key))
    }

    /// Where a file is now, and how it looks. `ESTALE` if it has none of the names that it had.
    pub fn locate(&self, id: u64) -> Result<(Site, Stat)> {
        let (node, guard) = (self.nodes.get(id)?, &self.terms.guard);
        let find = |path, place| {
            let site = self.tree.site(path, place, None)?;
            let stat = site.stat.filter(|stat| stat.key == node.key && self.is_visible(&site));
            stat.map(|stat| (site, stat)).ok_or(Errno::STALE)
        };
        if id == ROOT {
            return find(self.tree.root.clone(), guard.root().clone());
        }
        let mut found = Err(if node.remains.is_some() { Errno::NOENT } else { Errno::STALE });
        for (folder, name) in &node.names {
            found = found.or_else(|_| {
                let (path, place) = self.route(*folder)?;
                find(join(&path, name), guard.enter(&place, name))
            });
        }
        found
    }

    /// Any descriptor that the guest holds on a file.
    pub fn held(&self, node: u64) -> Option<&OwnedFd> {
        let handle = self.nodes.get(node).ok()?.open.first()?;
        self.handles.get(*handle).ok().map(|handle| &handle.file)
    }

    /// Tells the guest of a file, which counts as a lookup.
    pub fn entry(&mut self, folder: u64, name: &[u8], stat: Stat) -> Result<Entry> {
        let node = self.nodes.remember(stat.key, (folder, name.into()))?;
        Ok(Entry { node, attributes: self.attributes(stat) })
    }

    pub fn attributes(&self, mut stat: Stat) -> Attributes {
        stat.mode |= self.set_ids.get(&stat.key).unwrap_or(&0);
        let owner = match self.terms.ownership {
            Ownership::Real => stat.owner,
            _ => self.owners.get(&stat.key).copied().unwrap_or(self.owner),
        };
        Attributes { stat, owner }
    }

    /// A path as the record has it.
    pub fn shown(&self, path: &[u8]) -> String {
        let (top, rest) = (&self.terms.guest_path, &path[self.tree.root.len()..]);
        let top = if rest.is_empty() { top } else { top.trim_end_matches('/') };
        text(&[top.as_bytes(), rest].concat())
    }
}
