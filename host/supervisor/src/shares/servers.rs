//! The file servers that are running, and the containers that use each.
//!
//! Containers that bind the same files get one server, and so see each other's writes, locks and sockets
//! at once.

use std::collections::HashSet;
use std::net::Shutdown;
use std::path::PathBuf;

use anyhow::{Context, Result};
use casemate_control::{Bind, BundleSpec, Response};
use casemate_jailer::IdMappings;
use casemate_policy::share::{Access, Glob, Share};
use casemate_protocol::bundle::{Mount, Place, Source};
use casemate_protocol::control::{ContainerId, Request, ShareId};
use casemate_record::Event;

use super::launch::{Server, launch, taint};
use super::table::{Found, Shares};
use crate::jails::Jails;
use crate::machine::{ClientId, ServedShare};
use crate::run::Run;
use crate::spec::Root;
use crate::vm::Vm;

pub(crate) struct Servers {
    pub(crate) shares: Shares,
    running: Vec<(Server, Users)>,
    pub(crate) has_served: bool,
}

#[derive(PartialEq)]
enum Users {
    /// Every container, for as long as the sandbox runs.
    All,
    /// The containers whose bundles bind it.
    Bound(HashSet<ContainerId>),
    /// The container of a pod to which it was added later.
    One(ContainerId),
    /// None, once the guest has removed this container.
    Leaving(ContainerId),
}

impl Servers {
    pub(crate) fn new(shares: Shares) -> Self {
        Self { shares, running: Vec::new(), has_served: false }
    }

    /// Serves the policy's shares, and the canaries' files.
    pub(crate) fn start(&mut self, run: &Run, jails: &mut Jails) -> Result<Vec<ServedShare>> {
        let waiting = std::mem::take(&mut self.shares.waiting);
        waiting
            .into_iter()
            .map(|found| self.serve(run, jails, found, Users::All, run.home.note))
            .collect()
    }

    /// Serves a client's share, after the repository that it needs if it is a linked work tree.
    pub(crate) fn add(
        &mut self,
        run: &Run,
        jails: &mut Jails,
        client: ClientId,
        container: ContainerId,
        share: Share,
    ) -> Result<Vec<ServedShare>> {
        let note = |text: &str| run.clients.reply(client, &Response::Note { text: text.into() });
        let mut served = Vec::new();
        let mut next = Some(self.shares.find_another(share, &run.spec.policy)?);
        while let Some(found) = next {
            let share = found.share.clone();
            let users =
                if run.spec.root == Root::Bundles { Users::One(container) } else { Users::All };
            served.insert(0, self.serve(run, jails, found, users, note)?);
            self.shares.add(share.clone());
            next = (served.len() == 1)
                .then(|| self.shares.find_repository(&share, &run.spec.policy, note))
                .flatten();
        }
        Ok(served)
    }

    /// Gives the guest its connection to a server, unless it has that.
    pub(crate) fn connect(&mut self, run: &Run, vm: &Vm, id: ShareId) -> Result<()> {
        let (server, users) =
            self.running.iter_mut().find(|own| own.0.id == id).context("no such share")?;
        let Some(stream) = server.stream.as_ref().filter(|_| !server.is_connected) else {
            return Ok(());
        };
        taint(run, &server.share)?;
        vm.dial(stream)?;
        server.is_connected = true;
        // The server then sees when the guest lets go.
        server.stream.take_if(|_| *users == Users::All);
        Ok(())
    }

    /// Serves a bundle's binds, records its container, and has the guest build that.
    pub(crate) fn build(
        &mut self,
        run: &Run,
        jails: &mut Jails,
        vm: &Vm,
        container: ContainerId,
        name: String,
        spec: BundleSpec,
    ) -> Result<()> {
        let BundleSpec { directory, mut bundle, binds, protected, owners, not_applied } = spec;
        run.home.add_name(&run.directory.id, &name)?;
        self.shares.protect(protected);
        run.prepare(&mut bundle.command);
        // A writable directory goes before the writable ones in it, and serves for those too. What is
        // read-only goes before both, so that the host keeps it so.
        let mut order = Vec::from_iter(binds.iter().enumerate());
        let depth = |path: &PathBuf| path.canonicalize().map_or(0, |own| own.components().count());
        order.sort_by_cached_key(|(_, bind)| (bind.is_writable, depth(&bind.host)));
        let place = |(index, bind): (usize, &Bind)| {
            let source = format!("container {} ({name:.12}), {}", container.0, bind.guest);
            Ok((index, self.bind(run, jails, container, bind_share(source, bind), &owners)?))
        };
        let mut places =
            order.into_iter().map(place).collect::<Result<Vec<_>>>().inspect_err(|_| {
                self.release(container);
                self.close(container);
            })?;
        places.sort_by_key(|(index, _)| *index);
        let mut places = Vec::from_iter(places.into_iter().map(|(_, place)| place));
        for (server, _) in self.running.iter().filter(|own| own.1 == Users::All) {
            let source = Source::Host(places.len());
            let path = server.share.guest.clone().into();
            bundle.mounts.push(Mount {
                source,
                path,
                flags: rustix::mount::MountFlags::NOSUID.bits(),
            });
            places.push(Place {
                share: server.id,
                is_directory: server.is_directory,
                path: PathBuf::new(),
            });
        }
        places.iter().try_for_each(|place| self.connect(run, vm, place.share))?;
        run.record(&Event::ContainerCreate {
            container: container.0,
            id: name,
            bundle: directory.to_string_lossy().into(),
            shares: places.iter().map(|place| place.share.0).collect(),
            not_applied,
        })?;
        vm.send(Request::Build { container, bundle: bundle.into(), places });
        Ok(())
    }

    /// Gives the shares that no other container has.
    pub(crate) fn release(&mut self, container: ContainerId) -> Vec<ShareId> {
        let mut unused = Vec::new();
        for (server, users) in &mut self.running {
            let is_last = match users {
                Users::Bound(all) => all.remove(&container) && all.is_empty(),
                _ => *users == Users::One(container),
            };
            if is_last {
                self.shares.remove(&server.share);
                *users = Users::Leaving(container);
                unused.push(server.id);
            }
        }
        unused
    }

    /// Has the servers of those record what was changed, and end.
    pub(crate) fn close(&mut self, container: ContainerId) {
        for (server, _) in self.running.extract_if(.., |own| own.1 == Users::Leaving(container)) {
            server.stream.inspect(|stream| drop(stream.shutdown(Shutdown::Both)));
        }
    }

    /// Forgets a share that could not be mounted.
    pub(crate) fn remove(&mut self, id: ShareId) {
        self.running
            .extract_if(.., |own| own.0.id == id)
            .for_each(|own| self.shares.remove(&own.0.share));
    }

    /// Leaves each server to end when the guest has gone.
    pub(crate) fn close_all(&mut self) {
        self.running.clear();
    }

    fn serve(
        &mut self,
        run: &Run,
        jails: &mut Jails,
        found: Found,
        users: Users,
        note: impl Fn(&str),
    ) -> Result<ServedShare> {
        self.has_served = true;
        let server = launch(run, jails, &mut self.shares, found, note)?;
        let served = ServedShare {
            id: server.id,
            path: server.share.guest.clone(),
            is_directory: server.is_directory,
            is_writable: server.share.access == Access::ReadWrite,
        };
        self.running.push((server, users));
        Ok(served)
    }

    fn bind(
        &mut self,
        run: &Run,
        jails: &mut Jails,
        container: ContainerId,
        share: Share,
        owners: &Option<IdMappings>,
    ) -> Result<Place> {
        let found = self.shares.trace(share)?;
        let wanted = found.share.clone();
        for (Server { id, share, is_directory, .. }, users) in &mut self.running {
            let suffices = share.access == wanted.access
                || (wanted.access == Access::ReadOnly && share.host == wanted.host);
            if let (Users::Bound(users), Ok(path), true) =
                (users, wanted.host.strip_prefix(&share.host), suffices)
            {
                users.insert(container);
                return Ok(Place { share: *id, is_directory: *is_directory, path: path.into() });
            }
        }
        self.shares.check(&wanted)?;
        let users = Users::Bound([container].into());
        let served = self.serve(run, jails, found.for_container(owners.clone()), users, |_| ())?;
        self.shares.add_bind(wanted);
        Ok(Place { share: served.id, is_directory: served.is_directory, path: PathBuf::new() })
    }
}

/// An orchestrator mounts secrets on purpose, and its volumes hold databases, not checkouts.
fn bind_share(source: String, Bind { host, guest, is_writable, protect_git }: &Bind) -> Share {
    let access = if *is_writable { Access::ReadWrite } else { Access::ReadOnly };
    Share {
        protect_git: *protect_git,
        writable: Vec::from_iter((!protect_git).then(Glob::everything)),
        reveal: vec![Glob::everything()],
        undo: false,
        ..Share::new(source, host.clone(), guest.clone(), access)
    }
}
