//! The `uid_map` and `gid_map` of a container's file server (user_namespaces(7)).

use std::io;

use rustix::thread::CapabilitySet;
use serde::{Deserialize, Serialize};

use crate::error::{IoContext, Result};
use crate::procfs::read_proc;

/// What such a server keeps. They count only for files of these users, and it can reach only its share.
pub(crate) const CAPABILITIES: CapabilitySet =
    CapabilitySet::CHOWN.union(CapabilitySet::DAC_OVERRIDE).union(CapabilitySet::FOWNER);

/// The user and group ids of a container, and what they are on the host.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct IdMappings {
    /// Its users.
    pub users: Vec<IdMapping>,
    /// Its groups.
    pub groups: Vec<IdMapping>,
}

/// One line of a `uid_map` or `gid_map`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct IdMapping {
    /// The first in the container.
    pub inside: u32,
    /// The first as this process sees it.
    pub outside: u32,
    /// How many there are.
    pub count: u32,
}

impl IdMappings {
    /// Every id that this process has, each as itself. `None` unless it is the root of several.
    pub fn all() -> Result<Option<Self>> {
        let read = |name| -> Result<_> {
            let map = read_proc(&format!("self/{name}"))?;
            let numbers: Result<Vec<u32>, _> = map.split_whitespace().map(str::parse).collect();
            let numbers = numbers.map_err(io::Error::other).action(format!("parse {name}"))?;
            let itself =
                |&[inside, _, count]: &[u32; 3]| IdMapping { inside, outside: inside, count };
            Ok(Vec::from_iter(numbers.as_chunks().0.iter().map(itself)))
        };
        let all = Self { users: read("uid_map")?, groups: read("gid_map")? };
        let has_several = all.users.iter().map(|ids| u64::from(ids.count)).sum::<u64>() > 1;
        Ok((rustix::process::geteuid().is_root() && has_several).then_some(all))
    }
}

/// A jail's id, inside and outside: `wanted` if the map has it, and else the map's root.
pub(crate) fn find_or_root(map: &[IdMapping], wanted: u32) -> Option<(u32, u32)> {
    let inside = |ids: &IdMapping| {
        let offset = wanted.checked_sub(ids.outside).filter(|offset| *offset < ids.count)?;
        Some((ids.inside.checked_add(offset)?, wanted))
    };
    let root = || map.iter().find(|ids| ids.inside == 0).map(|ids| (0, ids.outside));
    map.iter().find_map(inside).or_else(root)
}

pub(crate) fn format(map: &[IdMapping]) -> String {
    map.iter()
        .map(|IdMapping { inside, outside, count }| format!("{inside} {outside} {count}\n"))
        .collect()
}
