//! Finds shares on the host, and starts each one's server.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use casemate_evidence::{Decision, Event};
use casemate_images::Cache;
use casemate_jailer::{Owners, Role};
use casemate_policy::Policy;
use casemate_policy::share::{Access, Fence, Guard, Refusal, SHARE_LIMIT, Share};
use casemate_protocol::control::{Attach, ShareId};
use casemate_protocol::frame;
use casemate_protocol::permit::Permit;
use casemate_shares::{Briefing, Ownership, Terms};
use casemate_shares::{holds_repository, is_kernel_interface, is_repository, text};
use rustix::fs::{CWD, FileType, Mode, OFlags, ResolveFlags};

use crate::jails::{Launch, Served};
use crate::policy::beneath;
use crate::{Home, Sandbox, Spec, fences, policy, programs};

/// A sandbox's shares.
pub(crate) struct Shares {
    /// Their host paths are absolute, and free of links.
    all: Vec<Share>,
    /// Those that have yet to be served, in the order in which they are mounted.
    waiting: Vec<Found>,
    /// Where this guest or another may have made links.
    ever_writable: Vec<PathBuf>,
    /// What no share may give away.
    fences: Vec<Fence>,
    served: u32,
    /// Whether the files that are read go into the record.
    capture: bool,
}

/// A share that exists, and may be served.
pub(crate) struct Found {
    pub(crate) share: Share,
    pub(crate) is_folder: bool,
    pub(crate) device: u64,
    /// The number of the canary that it is.
    pub(crate) canary: Option<usize>,
    ownership: Ownership,
    file: OwnedFd,
    owner: Served,
}

/// A share whose server is running.
pub(crate) struct Serving {
    pub(crate) id: ShareId,
    pub(crate) share: Share,
    pub(crate) is_folder: bool,
    /// The guest's end of the way to it. Shutting that down ends the server.
    pub(crate) stream: UnixStream,
}

impl Found {
    /// As a container has it: with its files' own owners, where the host lets us act for those.
    pub(crate) fn for_container(self, owners: Option<Owners>) -> Self {
        match owners {
            Some(all) => Self { ownership: Ownership::Real, owner: Served::All(all), ..self },
            None => Self { ownership: Ownership::Simulated, ..self },
        }
    }
}

impl Sandbox {
    /// Starts a share's server, on the record.
    pub(crate) fn serve(&mut self, found: Found) -> Result<Serving> {
        let (share, Found { share: Share { host, guest, access, source, .. }, is_folder, .. }) =
            (self.shares.served, &found);
        self.shares.served += 1;
        let added = Event::ShareAdd {
            share,
            host_path: text(host.as_os_str().as_encoded_bytes()),
            device: found.device,
            guest_path: text(guest.as_bytes()),
            writable: *access == Access::ReadWrite,
            all_owners: found.ownership == Ownership::Real,
            decision: Decision::Allow { rule: source.clone() },
        };
        let ((ours, stream), events) = (UnixStream::pair()?, UnixStream::pair()?);
        let serving = Serving {
            id: ShareId(share),
            share: found.share.clone(),
            is_folder: *is_folder,
            stream,
        };
        frame::write(&ours, &Attach::Share(serving.id))?;
        self.jails.add_crossing(&ours)?;
        let (canary, permit) = (found.canary, self.grant.permit()?);
        self.start(self.shares.launch(&self.cache, found, permit, (ours, events.1))?)?;
        // The server can do nothing yet: it has no guest, and none of its events is answered.
        self.record(&added)?;
        self.record_from(events.0, (Some(share), canary), move |event| Event::File {
            event,
            share,
        })?;
        Ok(serving)
    }

    /// Those of the policy, and the canaries' files.
    pub(crate) fn serve_waiting(&mut self) -> Result<Vec<Serving>> {
        std::mem::take(&mut self.shares.waiting)
            .into_iter()
            .map(|found| self.serve(found))
            .collect()
    }
}

impl Shares {
    pub(crate) fn has_served(&self) -> bool {
        self.served > 0
    }

    pub(crate) fn ever_writable(&self) -> &[PathBuf] {
        &self.ever_writable
    }

    /// The host's root of the share that holds a path of the guest, and the rest of the path, if
    /// the guest may write there.
    pub(crate) fn writable_place(&self, path: &Path) -> Option<(PathBuf, PathBuf)> {
        let holders = self.all.iter().filter(|share| path.starts_with(&share.guest));
        let share = holders.max_by_key(|share| share.guest.len())?;
        let (rest, guard) = (path.strip_prefix(&share.guest).ok()?, self.guard(share));
        let enter = |place, name: &OsStr| guard.enter(&place, name.as_encoded_bytes());
        let is_hidden = guard.hidden(&rest.iter().fold(guard.root().clone(), enter)).is_some();
        (share.access == Access::ReadWrite && !is_hidden).then(|| (share.host.clone(), rest.into()))
    }

    /// Those of the policy.
    pub(crate) fn find(home: &Home, spec: &Spec) -> Result<Self> {
        let theirs = spec.estate.policies.iter().flat_map(policy::writable_roots);
        let (all, waiting, served) = Default::default();
        let (ever_writable, fences) = (theirs.collect(), fences::all(home, spec));
        let capture = spec.policy.capture().is_some();
        let mut shares = Self { all, waiting, ever_writable, fences, served, capture };
        for share in spec.policy.shares() {
            let host = beneath(&spec.policy.folder, &share.host.to_string_lossy());
            shares.waiting.push(shares.trace(Share { host, ..share.clone() })?);
        }
        for share in Vec::from_iter(shares.waiting.iter().map(|found| found.share.clone())) {
            shares.add(share);
        }
        shares.waiting.sort_by_key(|found| found.share.guest.len());
        shares.waiting.iter().try_for_each(|found| shares.check(&found.share))?;
        Ok(shares)
    }

    /// One more, for a guest that has been running.
    pub(crate) fn find_another(&self, share: Share, policy: &Policy) -> Result<Found> {
        share.clash(self.all.iter()).map_or(Ok(()), |reason| Err(anyhow::Error::msg(reason)))?;
        let found = self.trace(share)?;
        self.check(&found.share)?;
        let all = self.all.iter().chain([&found.share]).cloned().collect();
        policy.check_shares(all, &policy::locate).map_err(anyhow::Error::msg).map(|()| found)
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

    /// Keeps files that the host acts on from change, in the shares that are yet to be served.
    pub(crate) fn protect(&mut self, paths: Vec<PathBuf>) {
        for fence in fences::protect(paths, "is part of a container's bundle") {
            if !self.fences.contains(&fence) {
                self.fences.push(fence);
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
        let (hide, read_only, limits) = Default::default();
        let access = Access::ReadOnly;
        let share =
            Share { source, host, guest, access, hide, read_only, protect_git: true, limits };
        self.waiting.push(Found { canary: Some(number), ..open(share)? });
        Ok(())
    }

    /// Forgets one that could not be mounted, or is no longer needed.
    pub(crate) fn withdraw(&mut self, share: &Share) {
        self.all.retain(|own| !own.is(share));
    }

    fn launch(
        &self,
        cache: &Cache,
        Found { share, file, owner, ownership, canary, .. }: Found,
        permit: Permit,
        (guest, recorder): (UnixStream, UnixStream),
    ) -> Result<Launch> {
        let terms = Terms {
            guard: match canary {
                Some(_) => Guard::new(&share, &[], &[], is_repository),
                None => self.guard(&share),
            },
            in_work_tree: share.host.ancestors().skip(1).any(holds_repository),
            rule: share.source,
            guest_path: share.guest,
            protect_git: share.protect_git,
            ownership,
            limits: share.limits,
            // A container's root would use up the room with its programs.
            capture: self.capture && canary.is_none() && ownership == Ownership::Lent,
        };
        let mut launch = Launch::briefed(Role::Files, programs::FILES.path(cache)?, |jail| {
            jail.share(share.host, file, share.access == Access::ReadWrite);
            Briefing {
                terms,
                guest: jail.pass(guest),
                recorder: jail.pass(recorder),
                permit: jail.pass(permit.0),
            }
        })?;
        launch.serves_for = Some(owner);
        Ok(launch)
    }

    fn guard(&self, share: &Share) -> Guard {
        Guard::new(share, &self.all, &self.fences, is_repository)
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
            let (own, other) = (&share.source, &other.source);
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
            "a jail cannot hold the whole host: share folders beneath /"
        );
        let (flags, exactly) = (OFlags::PATH | OFlags::CLOEXEC, ResolveFlags::NO_SYMLINKS);
        let file = rustix::fs::openat2(CWD, &host, flags, Mode::empty(), exactly)?;
        let stat = rustix::fs::fstat(&file)?;
        let kind = FileType::from_raw_mode(stat.st_mode);
        ensure!(kind.is_dir() || kind.is_file(), "it is neither a folder nor a regular file");
        ensure!(!is_kernel_interface(&file)?, "it is an interface of the host's kernel");
        File::open(&host).context("it cannot be read")?;
        let (is_folder, owner) = (kind.is_dir(), Served::Owner(stat.st_uid, stat.st_gid));
        Ok(Found {
            share: Share { host, ..share },
            is_folder,
            device: stat.st_dev,
            canary: None,
            ownership: Ownership::Lent,
            file,
            owner,
        })
    };
    open().context(what)
}

/// Where an absolute path leads. It may take no link beneath `roots`, where a guest could write.
pub fn check_links(path: &Path, roots: &[PathBuf]) -> Result<PathBuf> {
    resolve_outside(path, roots, &mut 0).with_context(|| {
        let path = path.display();
        format!("cannot share {path}: it goes through a link that the guest could have made")
    })
}

pub(crate) fn resolve_outside(path: &Path, roots: &[PathBuf], links: &mut u32) -> Option<PathBuf> {
    const LINK_LIMIT: u32 = 40;
    let mut resolved = PathBuf::new();
    for name in path {
        let next = resolved.join(name);
        resolved = match fs::read_link(&next) {
            Ok(_) if *links >= LINK_LIMIT || roots.iter().any(|root| next.starts_with(root)) => {
                return None;
            }
            Ok(target) => {
                *links += 1;
                resolve_outside(&resolved.join(target), roots, links)?
            }
            Err(_) if name == ".." => resolved.parent().unwrap_or(&resolved).into(),
            Err(_) => next,
        };
    }
    Some(resolved)
}
