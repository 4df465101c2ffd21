//! Hard links that the host made. A file is hidden or read-only under all of its names if it is under
//! one, and it is read-only if it has a name outside the share.
//!
//! Only a search of the whole share finds a file's other names. There is one when the guest first
//! needs such a file, and another only if the host has changed its number of links.

use std::collections::HashMap;
use std::convert::Infallible;

use casemate_policy::share::PathState;
use casemate_record::Kind;
use fuse_abi::linux::FUSE_ROOT_ID;
use rustix::io::Errno;

use crate::denial::{Verdict, refuse};
use crate::server::Server;
use crate::tree::{Identity, Stat, split};

/// What a file's other names mean for it, the mildest first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum LinkAccess {
    Free,
    Outside,
    Protected,
    Hidden,
}

impl LinkAccess {
    pub fn may_read(self) -> Verdict {
        if self == Self::Hidden { self.may_change() } else { Ok(()) }
    }

    pub fn may_change(self) -> Verdict {
        let other = match self {
            Self::Free => return Ok(()),
            Self::Outside => "is outside the share",
            Self::Protected => "is read-only",
            Self::Hidden => "is hidden, or may be",
        };
        refuse(Errno::ACCESS, "hard-link", &format!("is a hard link to a file that {other}"))
    }
}

/// The access to each file with several names, and how many it had.
#[derive(Default)]
pub struct HardLinks {
    access_by_inode: HashMap<Identity, (u32, LinkAccess)>,
    /// The paths at which each that the guest may change was found, until they are asked for.
    paths: HashMap<Identity, Vec<Vec<u8>>>,
}

impl HardLinks {
    /// Takes note that the guest has added a name to a file that it may change.
    pub fn linked(&mut self, before: &Stat) {
        self.access_by_inode.insert(before.identity(), (before.links + 1, LinkAccess::Free));
    }

    pub fn unlinked(&mut self, before: &Stat) {
        if let Some((links, access)) = self.access_by_inode.remove(&before.identity())
            && links > 2
        {
            self.access_by_inode.insert(before.identity(), (links - 1, access));
        }
    }

    /// Gives them once. They may have moved since.
    pub fn take_paths(&mut self, stat: &Stat) -> Vec<Vec<u8>> {
        self.paths.remove(&stat.identity()).unwrap_or_default()
    }

    fn access(&self, stat: &Stat) -> Option<LinkAccess> {
        let (links, access) = self.access_by_inode.get(&stat.identity())?;
        (*links == stat.links).then_some(*access)
    }
}

impl Server {
    pub fn link_access(&mut self, stat: &Stat) -> LinkAccess {
        // A single file is shared whole, whatever else it is called.
        let is_root = || self.nodes.get(FUSE_ROOT_ID).is_ok_and(|root| root.key == stat.key);
        if stat.links <= 1 || stat.is(Kind::Directory) || is_root() {
            return LinkAccess::Free;
        }
        self.hard_links.access(stat).unwrap_or_else(|| {
            self.hard_links = self.scan_hard_links();
            self.hard_links.access(stat).unwrap_or(LinkAccess::Hidden)
        })
    }

    fn scan_hard_links(&self) -> HardLinks {
        let guard = &self.config.guard;
        // For each file: its links, how many of them were found, and the worst of those.
        let mut found = HashMap::<_, (u32, u32, LinkAccess)>::new();
        let mut paths = HashMap::<_, Vec<_>>::new();
        let visit = |parent: &PathState, path: &[u8], stat: &Stat| {
            let name = split(path).1;
            let path_state = guard.enter(parent, name);
            if stat.links > 1 && !stat.is(Kind::Directory) {
                let access = if self.may_see_at(path, &path_state, Some(stat)).is_err() {
                    LinkAccess::Hidden
                } else if guard.protected(&path_state).is_some()
                    || self.check_autorun(path, Kind::File).is_err()
                {
                    LinkAccess::Protected
                } else {
                    LinkAccess::Free
                };
                let own = found.entry(stat.identity()).or_insert((stat.links, 0, access));
                *own = (own.0, own.1 + 1, own.2.max(access));
                paths.entry(stat.identity()).or_default().push(path.to_vec());
            }
            Ok::<_, Infallible>(path_state)
        };
        let Ok(unread) = self.tree.walk(&self.tree.root, guard.root().clone(), visit);
        // The guest can close a directory to the search, by its mode.
        let may_be_hidden = unread.iter().any(|path_state| guard.may_hide(path_state));
        let unseen = if may_be_hidden { LinkAccess::Hidden } else { LinkAccess::Outside };
        let judge = |(file, (links, seen, access)): (_, (u32, u32, LinkAccess))| {
            (file, (links, if seen < links { access.max(unseen) } else { access }))
        };
        let access_by_inode = HashMap::from_iter(found.into_iter().map(judge));
        paths.retain(|file, _| {
            access_by_inode.get(file).is_some_and(|own| own.1 == LinkAccess::Free)
        });
        HardLinks { access_by_inode, paths }
    }
}
