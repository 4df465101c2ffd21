//! Hard links that the host made. A file is hidden or read-only under all of its names if it is under
//! one, and it is read-only if it has a name outside the share.
//!
//! Only a search of the whole share finds a file's other names. There is one when the guest first
//! needs such a file, and another only if the host has changed its number of links.

use std::collections::HashMap;
use std::convert::Infallible;

use casemate_policy::share::Place;
use casemate_record::Kind;
use rustix::io::Errno;

use crate::rules::{Verdict, refuse};
use crate::server::Server;
use crate::tree::{Identity, Stat, split};

/// What a file's other names mean for it, the mildest first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Standing {
    Free,
    Outside,
    Protected,
    Hidden,
}

impl Standing {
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

/// The standing of each file with several names, and how many it had.
#[derive(Default)]
pub struct Census {
    standings: HashMap<Identity, (u32, Standing)>,
    /// The paths at which each that the guest may change was found, until they are asked for.
    paths: HashMap<Identity, Vec<Vec<u8>>>,
}

impl Census {
    /// Takes note that the guest has added a name to a file that it may change.
    pub fn linked(&mut self, before: &Stat) {
        self.standings.insert(before.identity(), (before.links + 1, Standing::Free));
    }

    pub fn unlinked(&mut self, before: &Stat) {
        if let Some((links, standing)) = self.standings.remove(&before.identity())
            && links > 2
        {
            self.standings.insert(before.identity(), (links - 1, standing));
        }
    }

    /// Gives them once. They may have moved since.
    pub fn take_paths(&mut self, stat: &Stat) -> Vec<Vec<u8>> {
        self.paths.remove(&stat.identity()).unwrap_or_default()
    }

    fn standing(&self, stat: &Stat) -> Option<Standing> {
        self.standings.get(&stat.identity()).filter(|own| own.0 == stat.links).map(|own| own.1)
    }
}

impl Server {
    pub fn other_names(&mut self, stat: &Stat) -> Standing {
        if stat.links <= 1 || stat.is(Kind::Directory) {
            return Standing::Free;
        }
        // A single file is shared whole, whatever else it is called.
        if self.nodes.get(crate::nodes::ROOT).is_ok_and(|root| root.key == stat.key) {
            return Standing::Free;
        }
        self.census.standing(stat).unwrap_or_else(|| {
            self.census = self.take_census();
            self.census.standing(stat).unwrap_or(Standing::Hidden)
        })
    }

    fn take_census(&self) -> Census {
        let guard = &self.terms.guard;
        // For each file: its links, how many of them were found, and the worst of those.
        let mut found = HashMap::<_, (u32, u32, Standing)>::new();
        let mut paths = HashMap::<_, Vec<_>>::new();
        let visit = |parent: &Place, path: &[u8], stat: &Stat| {
            let name = split(path).1;
            let place = guard.enter(parent, name);
            if stat.links > 1 && !stat.is(Kind::Directory) {
                let standing = if self.may_see_at(path, &place, Some(stat)).is_err() {
                    Standing::Hidden
                } else if guard.protected(&place).is_some()
                    || self.spares_autorun(path, Kind::File).is_err()
                {
                    Standing::Protected
                } else {
                    Standing::Free
                };
                let own = found.entry(stat.identity()).or_insert((stat.links, 0, standing));
                *own = (own.0, own.1 + 1, own.2.max(standing));
                paths.entry(stat.identity()).or_default().push(path.to_vec());
            }
            Ok::<_, Infallible>(place)
        };
        let Ok(unread) = self.tree.walk(&self.tree.root, guard.root().clone(), visit);
        // The guest can close a directory to the search, by its mode.
        let may_be_hidden = unread.iter().any(|place| guard.may_hide(place));
        let unseen = if may_be_hidden { Standing::Hidden } else { Standing::Outside };
        let judge = |(file, (links, seen, standing)): (_, (u32, u32, Standing))| {
            (file, (links, if seen < links { standing.max(unseen) } else { standing }))
        };
        let standings = HashMap::from_iter(found.into_iter().map(judge));
        paths.retain(|file, _| standings.get(file).is_some_and(|own| own.1 == Standing::Free));
        Census { standings, paths }
    }
}
