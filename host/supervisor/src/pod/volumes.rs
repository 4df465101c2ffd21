//! A pod's shares. Containers that name the same files get one server, and so see each other's writes,
//! locks and sockets at once.

use std::collections::HashSet;
use std::net::Shutdown;
use std::path::PathBuf;

use anyhow::Result;
use casemate_jailer::IdMappings;
use casemate_policy::share::{Access, Glob, Share};
use casemate_protocol::bundle::{Mount, Place, Source};
use casemate_protocol::control::{ContainerId, ShareId};

use super::Bind;
use crate::Sandbox;
use crate::shares::Serving;

#[derive(Default)]
pub(super) struct Volumes {
    /// The policy's and the canaries', which every container gets.
    standing: Vec<Serving>,
    /// Each with the containers that have it.
    used: Vec<(Serving, HashSet<ContainerId>)>,
    /// Each until the guest has retired the last container that had it.
    unused: Vec<(Serving, ContainerId)>,
    /// Those that the guest has been given the way to.
    dialled: HashSet<ShareId>,
}

impl Volumes {
    pub(super) fn prepare(&mut self, sandbox: &mut Sandbox) -> Result<()> {
        sandbox.serve_waiting().map(|all| self.standing = all)
    }

    /// Gives the place of each bind, and after them those of the mounts that it adds.
    pub(super) fn open(
        &mut self,
        sandbox: &mut Sandbox,
        (number, id): (ContainerId, &str),
        binds: &[Bind],
        owners: Option<IdMappings>,
        mounts: &mut Vec<Mount>,
    ) -> Result<Vec<Place>> {
        // A writable directory goes before the writable ones in it, and serves for those too. What is
        // read-only goes before both, so that the host keeps it so.
        let mut order = Vec::from_iter(binds.iter().enumerate());
        let depth = |path: &PathBuf| path.canonicalize().map_or(0, |own| own.components().count());
        order.sort_by_cached_key(|(_, bind)| (bind.is_writable, depth(&bind.host)));
        let open = |(index, bind)| Ok((index, self.place(sandbox, (number, id), bind, &owners)?));
        let mut places = match order.into_iter().map(open).collect::<Result<Vec<_>>>() {
            Ok(places) => places,
            Err(error) => {
                self.release(sandbox, number);
                self.close(number);
                return Err(error);
            }
        };
        places.sort_by_key(|(index, _)| *index);
        let mut places = Vec::from_iter(places.into_iter().map(|(_, place)| place));
        for Serving { id, share, is_directory, .. } in &self.standing {
            let source = Source::Host(places.len());
            let path = share.guest.clone().into();
            mounts.push(Mount { source, path, flags: rustix::mount::MountFlags::NOSUID.bits() });
            places.push(Place { share: *id, is_directory: *is_directory, path: PathBuf::new() });
        }
        for serving in self.standing.iter().chain(self.used.iter().map(|(serving, _)| serving)) {
            if self.dialled.insert(serving.id) {
                sandbox.taint(&serving.share)?;
                sandbox.dial(&serving.stream)?;
            }
        }
        Ok(places)
    }

    /// Gives those that no other container has.
    pub(super) fn release(&mut self, sandbox: &mut Sandbox, number: ContainerId) -> Vec<ShareId> {
        let is_last = |(_, users): &mut (_, HashSet<_>)| users.remove(&number) && users.is_empty();
        let mut ids = Vec::new();
        for (serving, _) in self.used.extract_if(.., is_last) {
            sandbox.shares.withdraw(&serving.share);
            self.dialled.remove(&serving.id);
            ids.push(serving.id);
            self.unused.push((serving, number));
        }
        ids
    }

    /// Has their servers record what was changed, and end.
    pub(super) fn close(&mut self, number: ContainerId) {
        for (serving, _) in self.unused.extract_if(.., |own| own.1 == number) {
            let _ = serving.stream.shutdown(Shutdown::Both);
        }
    }

    fn place(
        &mut self,
        sandbox: &mut Sandbox,
        (number, id): (ContainerId, &str),
        Bind { host, guest, is_writable, protect_git }: &Bind,
        owners: &Option<IdMappings>,
    ) -> Result<Place> {
        let source = format!("container {} ({id:.12}), {guest}", number.0);
        let access = if *is_writable { Access::ReadWrite } else { Access::ReadOnly };
        // An orchestrator mounts secrets on purpose, and its volumes hold databases, not checkouts.
        let found = sandbox.shares.trace(Share {
            protect_git: *protect_git,
            writable: Vec::from_iter((!protect_git).then(Glob::everything)),
            reveal: vec![Glob::everything()],
            undo: false,
            ..Share::new(source, host.clone(), guest.clone(), access)
        })?;
        for (Serving { id, share, is_directory, .. }, users) in &mut self.used {
            let suffices = share.access == found.share.access
                || (!is_writable && share.host == found.share.host);
            if let Some(path) = found.share.host.strip_prefix(&share.host).ok().filter(|_| suffices)
            {
                users.insert(number);
                return Ok(Place { share: *id, is_directory: *is_directory, path: path.into() });
            }
        }
        sandbox.shares.check(&found.share)?;
        let serving = sandbox.serve(found.for_container(owners.clone()))?;
        sandbox.shares.add(serving.share.clone());
        let place =
            Place { share: serving.id, is_directory: serving.is_directory, path: PathBuf::new() };
        self.used.push((serving, [number].into()));
        Ok(place)
    }
}
