//! Keeps the guest from having the host's git run something.
//!
//! The repositories that the host made keep their hooks and settings. The guest may make its own,
//! but not within one of the host's, where `git status` would enter it as a submodule.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use casemate_evidence::Kind;
use casemate_policy::share::{Place, Refusal};
use rustix::fs::OFlags;
use rustix::io::Errno;

use crate::rules::{Verdict, unless};
use crate::server::Server;
use crate::tree::{Stat, absent, split};

const DOT_GIT: &[u8] = b".git";

/// Whether git keeps a repository in this folder of the host.
pub fn is_repository(folder: &Path) -> bool {
    folder.file_name().is_some_and(|name| is_dot_git(name.as_bytes()))
        || ["HEAD", "objects", "refs"].iter().all(|name| folder.join(name).exists())
}

/// Whether this folder of the host is the top of a work tree.
pub fn holds_repository(folder: &Path) -> bool {
    folder.join(".git").symlink_metadata().is_ok()
}

pub fn is_dot_git(name: &[u8]) -> bool {
    name.eq_ignore_ascii_case(DOT_GIT)
}

/// `.git`, which may be a file that names the folder, or a bare repository's `NAME.git`.
fn is_git_name(name: &[u8], kind: Kind) -> bool {
    is_dot_git(name)
        || kind == Kind::Folder && name.last_chunk::<4>().is_some_and(|end| is_dot_git(end))
}

impl Server {
    pub fn is_hosts_repository(&self, name: &[u8], stat: &Stat) -> bool {
        self.terms.protect_git
            && is_git_name(name, stat.key.kind)
            && !self.own_repositories.contains(&(stat.key, stat.born))
    }

    /// Whether git keeps one of the host's repositories in the folder that is now at this path. In
    /// doubt, it does.
    pub fn is_hosts_folder(&self, path: &[u8]) -> bool {
        let name = split(path).1;
        let found = || self.tree.stat(self.tree.open(path, OFlags::PATH)?, b"");
        self.terms.protect_git
            && is_git_name(name, Kind::Folder)
            && (self.own_repositories.is_empty()
                || found().map_or(true, |stat| self.is_hosts_repository(name, &stat)))
    }

    /// The place of a file that exists, as its own entries see it.
    pub fn descend(&self, parent: &Place, name: &[u8], stat: &Stat) -> Place {
        let mut place = self.terms.guard.enter(parent, name);
        if self.is_hosts_repository(name, stat) {
            self.terms.guard.start_repository(&mut place);
        }
        place
    }

    /// Takes note that the guest has given a file this name.
    pub fn claim(&mut self, name: &[u8], stat: &Stat) {
        if is_git_name(name, stat.key.kind) {
            self.own_repositories.insert((stat.key, stat.born));
        }
    }

    pub fn spares_repository(&self, name: &[u8], stat: &Stat) -> Verdict {
        let refusal = self
            .is_hosts_repository(name, stat)
            .then(|| Refusal::git("is, or holds, one of the host's repositories"));
        unless(refusal.as_ref(), Errno::ACCESS)
    }

    /// Whether something may take this path without making a repository that the host would enter.
    pub fn may_name(&self, path: &[u8]) -> Verdict {
        let (folder, name) = split(path);
        if is_dot_git(name) {
            return self.may_nest(folder);
        }
        // With `.git` spoilt, git would take the work tree itself for a bare repository.
        let is_bare = name.eq_ignore_ascii_case(b"HEAD") && self.has_hosts_repository(folder);
        let refusal =
            is_bare.then(|| Refusal::git("would make a work tree look like a repository"));
        unless(refusal.as_ref(), Errno::ACCESS)
    }

    /// Whether a repository of the guest's may lie in this folder, at any depth. A bare one of the
    /// host's counts too, as git would prefer a `.git` within it.
    pub fn may_nest(&self, folder: &[u8]) -> Verdict {
        let parents = std::iter::successors(Some(folder), |path| Some(split(path).0));
        let mut parents = parents.take_while(|path| !path.is_empty());
        let is_nested = self.terms.protect_git
            && (self.terms.in_work_tree || self.terms.guard.is_in_repository())
            || parents.any(|path| self.has_hosts_repository(path) || self.is_hosts_folder(path));
        let refusal =
            is_nested.then(|| Refusal::git("would be a repository within one of the host's"));
        unless(refusal.as_ref(), Errno::ACCESS)
    }

    /// In doubt, it has.
    fn has_hosts_repository(&self, folder: &[u8]) -> bool {
        let found = || absent(self.tree.stat(self.tree.open(folder, OFlags::PATH)?, DOT_GIT));
        self.terms.protect_git
            && found().map_or(true, |stat| {
                stat.is_some_and(|stat| self.is_hosts_repository(DOT_GIT, &stat))
            })
    }
}
