//! Finds shares on the host, and checks that they may be served.

use std::collections::HashSet;
use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use casemate_jailer::IdMappings;
use casemate_policy::Policy;
use casemate_policy::share::{Access, Guard, PathRule, Refusal, SHARE_LIMIT, Share};
use casemate_programs::FileOwners;
use casemate_shares::{Ownership, is_kernel_interface};
use casemate_state::{Home, beneath, check_links, locate, writable_roots};
use rustix::fs::{CWD, FileType, Mode, OFlags, ResolveFlags};

use crate::protected_paths;
use crate::spec::Spec;

/// A sandbox's shares.
pub(crate) struct Shares {
    /// Their host paths are absolute, and free of links.
    pub(super) all: Vec<Share>,
    /// The sources of those that an orchestrator binds, which no ceiling bounds.
    binds: HashSet<String>,
    /// Those that have yet to be served, in the order in which they are mounted.
    pub(super) waiting: Vec<Found>,
    /// Where this guest or another may have made links.
    ever_writable: Vec<PathBuf>,
    /// What no share may give away.
    pub(super) rules: Vec<PathRule>,
    /// How many shares and copies out have had a number.
    numbered: u32,
    /// Whether the files that are read go into the record.
    pub(super) capture: bool,
}

/// A share that exists, and may be served.
pub(crate) struct Found {
    pub(crate) share: Share,
    pub(crate) is_directory: bool,
    pub(crate) device: u64,
    /// The number of the canary that it is.
    pub(crate) canary: Option<usize>,
    pub(super) ownership: Ownership,
    pub(super) file: OwnedFd,
    pub(super) owner: FileOwners,
}

impl Found {
    /// As a container has it: with its files' own owners, where the host lets us act for those.
    pub(crate) fn for_container(self, owners: Option<IdMappings>) -> Self {
        match owners {
            Some(all) => Self { ownership: Ownership::Real, owner: FileOwners::All(all), ..self },
            None => Self { ownership: Ownership::Simulated, ..self },
        }
    }
}

impl Shares {
    pub(crate) fn next_number(&mut self) -> u32 {
        self.numbered += 1;
        self.numbered - 1
    }

    pub(crate) fn ever_writable(&self) -> &[PathBuf] {
        &self.ever_writable
    }

    /// The host's root of the share that holds a path of the guest, and the rest of the path, if
    /// the guest may write there.
    pub(crate) fn writable_place(&self, path: &Path) -> Option<(PathBuf, PathBuf)> {
        let holders = self.all.iter().filter(|share| path.starts_with(&share.guest));
        let share = holders.max_by_key(|share| share.guest.len())?;
        let rest = path.strip_prefix(&share.guest).ok()?;
        let guard = self.guard(share);
        let place = guard.descend(guard.root(), rest.as_os_str().as_encoded_bytes());
        let is_hidden = guard.hidden(&place).is_some();
        (share.access == Access::ReadWrite && !is_hidden).then(|| (share.host.clone(), rest.into()))
    }

    /// Those of the policy.
    pub(crate) fn find(home: &Home, spec: &Spec) -> Result<Self> {
        let mut shares = Self {
            all: Vec::new(),
            binds: HashSet::new(),
            waiting: Vec::new(),
            ever_writable: spec.other_policies.iter().flat_map(writable_roots).collect(),
            rules: protected_paths::all(home, spec),
            numbered: 0,
            capture: spec.policy.capture.is_some(),
        };
        for share in &spec.policy.shares {
            let host = beneath(&spec.policy.directory, &share.host.to_string_lossy());
            shares.waiting.push(shares.trace(Share { host, ..share.clone() })?);
        }
        for share in Vec::from_iter(shares.waiting.iter().map(|found| found.share.clone())) {
            shares.add(share);
        }
        shares.waiting.iter().try_for_each(|found| shares.check(&found.share))?;
        for share in shares.all.clone() {
            if let Some(found) = shares.find_repository(&share, &spec.policy, home.note) {
                shares.add(found.share.clone());
                shares.waiting.push(found);
            }
        }
        shares.waiting.sort_by_key(|found| found.share.guest.len());
        Ok(shares)
    }

    /// For a linked work tree, the repository without which git is of no use in it, unless the guest has
    /// that already. If it may not be shared, `note` is told why.
    pub(crate) fn find_repository(
        &self,
        tree: &Share,
        policy: &Policy,
        note: impl Fn(&str),
    ) -> Option<Found> {
        let wanted = casemate_scan::repository_of_linked_tree(tree)?;
        let has_it = |own: &Share| {
            wanted
                .host
                .strip_prefix(&own.host)
                .is_ok_and(|rest| Path::new(&own.guest).join(rest) == Path::new(&wanted.guest))
        };
        if self.all.iter().any(has_it) {
            return None;
        }
        let tell = |error: &anyhow::Error| {
            note(&format!("git will not work in {}, a linked work tree: {error:#}", tree.guest))
        };
        self.find_another(wanted, policy).inspect_err(tell).ok()
    }

    /// One more, for a guest that has been running.
    pub(crate) fn find_another(&self, share: Share, policy: &Policy) -> Result<Found> {
        let others =
            Vec::from_iter(self.all.iter().filter(|own| !self.binds.contains(&own.source)));
        share
            .clash(others.iter().copied())
            .map_or(Ok(()), |reason| Err(anyhow::Error::msg(reason)))?;
        let found = self.trace(share)?;
        self.check(&found.share)?;
        let all = others.into_iter().chain([&found.share]).cloned().collect();
        casemate_policy_analysis::check_shares(policy, all, &locate)?;
        Ok(found)
    }

    /// Opens a share, unless the guest may have laid a trap in its path.
    pub(crate) fn trace(&self, share: Share) -> Result<Found> {
        let found = open(share.clone())?;
        ensure!(
            check_links(&share.host, &self.ever_writable)? == found.share.host,
            "cannot share {}: it has moved",
            share.host.display()
        );
        Ok(found)
    }

    /// Takes note of one that [`Self::find_another`] gave.
    pub(crate) fn add(&mut self, share: Share) {
        if share.access == Access::ReadWrite && !self.ever_writable.contains(&share.host) {
            self.ever_writable.push(share.host.clone());
        }
        self.all.push(share);
    }

    pub(crate) fn add_bind(&mut self, share: Share) {
        self.binds.insert(share.source.clone());
        self.add(share);
    }

    /// Keeps files that the host acts on from change, in the shares that are yet to be served.
    pub(crate) fn protect(&mut self, paths: Vec<PathBuf>) {
        for rule in protected_paths::protect(paths, "is part of a container's bundle") {
            if !self.rules.contains(&rule) {
                self.rules.push(rule);
            }
        }
    }

    /// Has a canary's file served, though it lies among Casemate's own.
    pub(crate) fn add_canary(
        &mut self,
        number: usize,
        source: String,
        host: PathBuf,
        guest: String,
    ) -> Result<()> {
        let share = Share::new(source, host, guest, Access::ReadOnly);
        self.waiting.push(Found { canary: Some(number), ..open(share)? });
        Ok(())
    }

    /// Forgets one that could not be mounted, or is no longer needed.
    pub(crate) fn remove(&mut self, share: &Share) {
        self.binds.remove(&share.source);
        self.all.retain(|own| !own.is(share));
    }

    pub(crate) fn guard(&self, share: &Share) -> Guard {
        Guard::new(share, &self.all, &self.rules)
    }

    pub(crate) fn check(&self, share: &Share) -> Result<()> {
        let others = self.all.iter().filter(|other| !other.is(share));
        ensure!(others.count() < SHARE_LIMIT, "a sandbox has at most {SHARE_LIMIT} shares");
        // Through one, the guest could move the other's files out from under its rules, or change them
        // between a decision and its effect.
        let clashes = |other: &&Share| {
            [share.access, other.access] == [Access::ReadWrite; 2]
                && !other.is(share)
                && (other.host.starts_with(&share.host) || share.host.starts_with(&other.host))
        };
        if let Some(other) = self.all.iter().find(clashes) {
            let own = &share.source;
            let other = &other.source;
            bail!(
                "two writable shares cannot hold the same files ({own} and {other}): make one read-only"
            );
        }
        let guard = self.guard(share);
        let Some(Refusal { rule, reason, .. }) = guard.hidden(guard.root()) else { return Ok(()) };
        bail!("cannot share {}: it {reason} ({rule})", share.host.display())
    }
}

fn open(share: Share) -> Result<Found> {
    let what = format!("cannot share {} ({})", share.host.display(), share.source);
    let open = || {
        let host = fs::canonicalize(&share.host)?;
        ensure!(
            host.parent().is_some(),
            "a jail cannot hold the whole host: share directories beneath /"
        );
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        let exactly = ResolveFlags::NO_SYMLINKS;
        let file = rustix::fs::openat2(CWD, &host, flags, Mode::empty(), exactly)?;
        let stat = rustix::fs::fstat(&file)?;
        let kind = FileType::from_raw_mode(stat.st_mode);
        ensure!(kind.is_dir() || kind.is_file(), "it is neither a directory nor a regular file");
        ensure!(!is_kernel_interface(&file)?, "it is an interface of the host's kernel");
        File::open(&host).context("it cannot be read")?;
        let is_directory = kind.is_dir();
        let owner = FileOwners::Owner(stat.st_uid, stat.st_gid);
        let given = &share.host;
        let mut share = Share { host: host.clone(), ..share.clone() };
        share.accept_paths(&[given], |path| host.join(path).symlink_metadata().is_ok());
        Ok(Found {
            share,
            is_directory,
            device: stat.st_dev,
            canary: None,
            ownership: Ownership::SimulatedOwners,
            file,
            owner,
        })
    };
    open().context(what)
}
