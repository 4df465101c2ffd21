//! The users whose files a container's file server looks after.

use std::fs;

use anyhow::{Context, Result};
use rustix::thread::CapabilitySet;
use serde::{Deserialize, Serialize};

/// What such a server keeps. They count only for files of these users, and it can reach only its share.
pub(crate) const RIGHTS: CapabilitySet =
    CapabilitySet::CHOWN.union(CapabilitySet::DAC_OVERRIDE).union(CapabilitySet::FOWNER);

/// The user and group ids of a container, and what they are on the host.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Owners {
    /// Its users.
    pub users: Vec<Ids>,
    /// Its groups.
    pub groups: Vec<Ids>,
}

/// One line of a map of ids (user_namespaces(7)).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ids {
    /// The first in the container.
    pub inside: u32,
    /// The first as this process sees it.
    pub outside: u32,
    /// How many there are.
    pub count: u32,
}

impl Owners {
    /// Every id that this process has, each as itself. `None` unless it is the root of several.
    pub fn all() -> Result<Option<Self>> {
        let read = |name| {
            let map =
                fs::read_to_string(format!("/proc/self/{name}")).context("cannot read /proc")?;
            let numbers: Vec<u32> =
                map.split_whitespace().map(str::parse).collect::<Result<_, _>>()?;
            let itself = |&[inside, _, count]: &[u32; 3]| Ids { inside, outside: inside, count };
            anyhow::Ok(Vec::from_iter(numbers.as_chunks().0.iter().map(itself)))
        };
        let all = Self { users: read("uid_map")?, groups: read("gid_map")? };
        let has_several = all.users.iter().map(|ids| u64::from(ids.count)).sum::<u64>() > 1;
        Ok((rustix::process::geteuid().is_root() && has_several).then_some(all))
    }
}

/// Who a jail is to be, inside and outside: `wanted` if the map has it, and else the map's root.
pub(crate) fn member(map: &[Ids], wanted: u32) -> Option<(u32, u32)> {
    let inside = |ids: &Ids| {
        let offset = wanted.checked_sub(ids.outside).filter(|offset| *offset < ids.count)?;
        Some((ids.inside.checked_add(offset)?, wanted))
    };
    let root = || map.iter().find(|ids| ids.inside == 0).map(|ids| (0, ids.outside));
    map.iter().find_map(inside).or_else(root)
}

pub(crate) fn lines(map: &[Ids]) -> String {
    map.iter()
        .map(|Ids { inside, outside, count }| format!("{inside} {outside} {count}\n"))
        .collect()
}
