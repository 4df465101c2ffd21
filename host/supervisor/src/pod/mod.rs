//! A sandbox for an orchestrator: one VM, with containers that come and go.
//!
//! Each container and each exec has a [`StandIn`](crate::StandIn), which is a client of the control socket.

mod members;
mod ports;
mod volumes;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use casemate_jailer::IdMappings;
use casemate_protocol::bundle::{Bundle, ContainerOp};
use casemate_protocol::control::{Command, Exit, Notice, Request};
use casemate_record::Containment;
use serde::{Deserialize, Serialize};

use crate::contain::{ISOLATED, OPERATOR};
use crate::control::{Answer, Call, Caller, Heard};
use crate::sandbox::{FLUSH_LIMIT, OUT_OF_TURN};
use crate::signals::Wish;
use crate::tenure::supervise;
use crate::{Ending, Happening, Home, Sandbox, Spec};
use members::Members;
pub use ports::Ingress;
use ports::Ports;

/// What a pod is besides a sandbox.
pub struct Pod {
    /// Whether it is for one container, and ends with that.
    pub is_single: bool,
    /// Which of the guest's ports are reached from outside.
    pub ingress: Ingress,
}

/// A container that a pod is to have.
#[derive(Debug, Serialize, Deserialize)]
pub struct Container {
    /// The orchestrator's id, by which the record is found too.
    pub id: String,
    /// The directory of its bundle.
    pub directory: PathBuf,
    /// What the guest builds.
    pub bundle: Bundle,
    /// The host's files that it gets, its root first.
    pub binds: Vec<Bind>,
    /// The files that decide what the host runs for it, and for the next from its bundle.
    pub protected: Vec<PathBuf>,
    /// Whom its files belong to. With none, they are all its user's.
    pub owners: Option<IdMappings>,
    /// The settings of its bundle that mean nothing in a VM.
    pub not_applied: Vec<String>,
}

/// A directory or file of the host in a container.
#[derive(Debug, Serialize, Deserialize)]
pub struct Bind {
    /// It is absolute.
    pub host: PathBuf,
    /// Its path in the container.
    pub guest: String,
    /// Whether the container may change it.
    pub is_writable: bool,
    /// Whether what the host's git would run is kept from change.
    pub protect_git: bool,
}

/// What a client wants of a pod. Each string is a container's id.
#[derive(Debug, Serialize, Deserialize)]
pub enum Ask {
    Create(Box<Container>),
    Start(String),
    Exec(String, Box<Command>),
    Signal {
        id: String,
        signal: i32,
        all: bool,
    },
    Tend(String, ContainerOp),
    /// That the VM ends, if it has no container.
    Vacate,
}

/// Supervises a pod until it ends. `ready` gets the run's directory once clients can connect.
pub fn run_pod(home: &Home, spec: Spec, pod: &Pod, ready: impl FnOnce(&Path)) -> Result<()> {
    let mut sandbox = Sandbox::create(home, spec)?;
    let mut keeper = Keeper {
        home,
        members: Members::new(pod.is_single, sandbox.spec.boot_timeout),
        ports: Ports::new(&pod.ingress, &sandbox.spec.policy),
        waiting: Some(Vec::new()),
        stop_deadline: None,
        flush: None,
    };
    let kind = if pod.is_single { "(container)" } else { "(pod)" };
    let ending = supervise(home, &mut sandbox, kind.into(), true, |sandbox| {
        keeper.members.prepare(sandbox)?;
        ready(&sandbox.directory.path);
        let ending = keeper.drive(sandbox);
        keeper.ports.close();
        let ending = ending?;
        keeper.members.flush(sandbox)?;
        Ok((ending, keeper.stop_deadline.is_some()))
    });
    let failure = ending.as_ref().err().map(|error| format!("{error:#}"));
    for (_, caller, _) in keeper.waiting.into_iter().flatten() {
        caller.answer(&Answer::Refused(failure.clone().unwrap_or("the pod has ended".into())));
    }
    keeper.members.dismiss(failure);
    ending.map(drop)
}

struct Keeper<'a> {
    home: &'a Home,
    members: Members,
    ports: Ports,
    /// Until the guest is up, what clients have asked.
    waiting: Option<Vec<(u32, Caller, Ask)>>,
    stop_deadline: Option<Instant>,
    /// Once its one container has ended: how, when to wait no longer, and whether the network has had all.
    flush: Option<(Exit, Instant, bool)>,
}

impl Keeper<'_> {
    fn drive(&mut self, sandbox: &mut Sandbox) -> Result<Ending> {
        loop {
            let own = [self.stop_deadline, self.flush.map(|own| own.1), self.ports.deadline()];
            let guests = self.members.deadline().filter(|_| !sandbox.is_isolated());
            let happening = sandbox.next(own.into_iter().chain([guests]).flatten().min())?;
            self.members.postpone(std::mem::take(&mut sandbox.paused));
            let ending = match happening {
                Some(Happening::Guest(notice)) => self.on_notice(sandbox, notice).map(|()| None)?,
                Some(Happening::Signal(Wish::Suspend)) => sandbox.suspend().map(|()| None)?,
                Some(Happening::Signal(wish)) => wish.ends(false).map(Ending::Interrupted),
                Some(Happening::Client(client, heard)) => self.on_client(sandbox, client, heard)?,
                Some(Happening::Alarm(action, by)) => {
                    self.contain(sandbox, action, by).map(|()| None)?
                }
                Some(Happening::Drained | Happening::Refusal(_) | Happening::Saved(_)) | None => {
                    None
                }
            };
            if let Some(ending) =
                ending.map_or_else(|| self.advance(sandbox), |own| Ok(Some(own)))?
            {
                return Ok(ending);
            }
        }
    }

    /// Takes the steps that no happening calls for by itself.
    fn advance(&mut self, sandbox: &mut Sandbox) -> Result<Option<Ending>> {
        let now = Instant::now();
        let is_late = self.stop_deadline.is_some_and(|deadline| now >= deadline);
        if is_late || sandbox.contained == Some(Containment::Terminate) {
            return Ok(Some(self.members.ending()));
        }
        if sandbox.is_isolated() {
            return Ok(None);
        }
        self.ports.advance(sandbox, now)?;
        if !self.members.advance(sandbox, now)? {
            return Ok(Some(Ending::Cut));
        }
        match (self.flush, self.members.last_exit()) {
            (None, Some(exit)) => {
                self.flush = Some((exit, now + FLUSH_LIMIT, false));
                sandbox.send(Request::Flush).map(|()| None)
            }
            (Some((exit, limit, is_done)), _) => {
                let is_over = now >= limit || (is_done && self.members.is_unattended());
                Ok(is_over.then_some(Ending::Exited(exit)))
            }
            _ => Ok((self.stop_deadline.is_some() && self.members.is_empty())
                .then(|| self.members.ending())),
        }
    }

    fn on_notice(&mut self, sandbox: &mut Sandbox, notice: Notice) -> Result<()> {
        match (notice, &mut self.flush) {
            (Notice::Hello { .. }, _) => {
                self.ports.begin();
                let mut waiting = self.waiting.take().into_iter().flatten();
                waiting.try_for_each(|(client, caller, ask)| {
                    self.members.on_ask(self.home, sandbox, (client, caller), ask)
                })
            }
            (Notice::Listening(ports), _) => self.ports.on_listening(sandbox, ports),
            (Notice::Flushed, Some((.., is_done @ false))) => {
                *is_done = true;
                Ok(())
            }
            (Notice::Flushed, _) => bail!(OUT_OF_TURN),
            (notice, _) => self.members.on_notice(sandbox, notice),
        }
    }

    fn on_client(
        &mut self,
        sandbox: &mut Sandbox,
        client: u32,
        heard: Heard,
    ) -> Result<Option<Ending>> {
        let (caller, call) = match heard {
            Heard::Call(caller, call) => (caller, call),
            _ if sandbox.is_isolated() => return Ok(None),
            Heard::Remark(remark) => {
                return self.members.on_remark(sandbox, client, remark).map(|()| None);
            }
            Heard::Left => {
                self.waiting.iter_mut().for_each(|all| all.retain(|own| own.0 != client));
                return self.members.on_left(sandbox, client).map(|()| None);
            }
        };
        let refuse = |reason: &str| caller.answer(&Answer::Refused(reason.into()));
        match call {
            Call::Stop(grace) => self.stop(sandbox, grace)?,
            Call::Contain(action) => {
                self.contain(sandbox, action, OPERATOR.into())?;
                caller.answer(&Answer::Contained);
            }
            // A frozen guest cannot kill one container, and an orchestrator must be able to.
            Call::Pod(Ask::Signal { signal, .. }) if sandbox.is_isolated() => {
                if signal == signal_hook::consts::SIGKILL {
                    self.stop(sandbox, Duration::ZERO)?;
                }
                caller.answer(&Answer::Done);
            }
            _ if sandbox.is_isolated() => refuse(ISOLATED),
            Call::Pod(Ask::Vacate) if self.members.is_empty() => {
                caller.answer(&Answer::Done);
                return Ok(Some(self.members.ending()));
            }
            Call::Pod(Ask::Create(_)) if self.stop_deadline.is_some() => {
                refuse("the pod is ending")
            }
            Call::Pod(ask) => match &mut self.waiting {
                Some(waiting) => waiting.push((client, caller, ask)),
                None => self.members.on_ask(self.home, sandbox, (client, caller), ask)?,
            },
            Call::Template(_) => {
                caller.answer(&Answer::Refused("a pod can have no template".into()))
            }
            Call::Exec(_) | Call::Copy(_) | Call::Share(_) | Call::Policy { .. } => {
                refuse("the sandbox belongs to an orchestrator: use its own command for that");
            }
        }
        Ok(None)
    }

    fn stop(&mut self, sandbox: &mut Sandbox, grace: Duration) -> Result<()> {
        let grace = if sandbox.is_isolated() { Duration::ZERO } else { grace };
        if self.stop_deadline.is_none() && !grace.is_zero() {
            self.members.ask_to_end(sandbox)?;
        }
        self.stop_deadline =
            self.stop_deadline.into_iter().chain(Instant::now().checked_add(grace)).min();
        Ok(())
    }

    fn contain(&mut self, sandbox: &mut Sandbox, action: Containment, by: String) -> Result<()> {
        sandbox.contain(action, by)?;
        if sandbox.is_isolated() {
            self.ports.close();
            self.members.refuse_askers(ISOLATED);
        }
        Ok(())
    }
}
