//! Changes a live sandbox's policy.
//!
//! The proof and the exchange with the broker have a thread of their own, so that neither holds up a
//! heartbeat or a containment. The decision is the state machine's, in one order with containments.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use casemate_control::{PolicyChange, Response};
use casemate_policy::Policy;
use casemate_policy_analysis::{Comparison, update};
use casemate_protocol::broker::{PolicyUpdate, ToBroker};
use casemate_protocol::frame;
use casemate_state::{PolicyFile, beneath, locate, printable, read_cas, resolve_outside};

use super::channel::Channel;
use crate::clients::Clients;
use crate::inbox::Inbox;
use crate::machine::{ClientId, Input, NewPolicy};
use crate::run::Run;

/// How long the broker has for each answer.
const ANSWER_LIMIT: Duration = Duration::from_secs(60);

/// Takes the changes one at a time.
pub(crate) struct PolicyUpdater {
    /// Until the first change, which starts its thread.
    worker: Option<Box<Worker>>,
    requests: Sender<Request>,
    decisions: Sender<Result<(), &'static str>>,
}

struct Request {
    client: ClientId,
    file: PolicyFile,
    accept_wider: bool,
    /// Where a guest may have written.
    writable: Vec<PathBuf>,
}

struct Worker {
    in_force: Policy,
    /// The CA files that the broker has, by the names that the rules have for them.
    authorities: BTreeSet<String>,
    /// The files that no share lets the guest change.
    protected: Vec<PathBuf>,
    /// In a pod, those that were kept from the guest's listeners at the start.
    local_ports: Option<BTreeSet<u16>>,
    requests: Receiver<Request>,
    decisions: Receiver<Result<(), &'static str>>,
    broker: Channel,
    replies: Receiver<Option<String>>,
    clients: Clients,
    inbox: Inbox,
}

impl PolicyUpdater {
    pub(crate) fn new(run: &Run, broker: Channel, replies: Receiver<Option<String>>) -> Self {
        let policy = &run.spec.policy;
        let requests = mpsc::channel();
        let decisions = mpsc::channel();
        let worker = Worker {
            in_force: policy.clone(),
            authorities: policy.authorities().into_iter().map(String::from).collect(),
            protected: run.spec.policy_files(),
            local_ports: run.spec.network.as_ref().map(|_| policy.local_ports().collect()),
            requests: requests.1,
            decisions: decisions.1,
            broker,
            replies,
            clients: run.clients.clone(),
            inbox: run.inbox.clone(),
        };
        Self { worker: Some(worker.into()), requests: requests.0, decisions: decisions.0 }
    }

    /// Answers the client, after an [`Input::PolicyChecked`] if the policy gets that far.
    pub(crate) fn request(
        &mut self,
        client: ClientId,
        file: PolicyFile,
        accept_wider: bool,
        writable: &[PathBuf],
    ) -> Result<()> {
        if let Some(worker) = self.worker.take() {
            thread::Builder::new().spawn(move || worker.run())?;
        }
        let sent =
            self.requests.send(Request { client, file, accept_wider, writable: writable.into() });
        sent.ok().context("the sandbox takes no more changes")
    }

    /// Says that the change is in the record, or why it is refused.
    pub(crate) fn decide(&self, decision: Result<(), &'static str>) {
        let _ = self.decisions.send(decision);
    }
}

impl Worker {
    fn run(mut self) {
        while let Ok(request) = self.requests.recv() {
            let response = match self.prepare(&request) {
                Err(error) => Ok(Response::error(error)),
                Ok((_, comparison)) if !comparison.is_no_wider() && !request.accept_wider => {
                    Ok(Response::Policy(PolicyChange { is_set: false, comparison }))
                }
                Ok((update, comparison)) => self.apply(&request, update, comparison),
            };
            match response.context("the broker did not take the new policy") {
                Ok(response) => self.clients.reply(request.client, &response),
                Err(error) => {
                    self.clients.reply(request.client, &Response::error(&error));
                    self.inbox.send(Input::PolicyLost(error));
                    return;
                }
            }
        }
    }

    /// Changes nothing.
    fn prepare(&self, request: &Request) -> Result<(PolicyUpdate<Policy>, Comparison)> {
        let next = request.file.parse()?;
        let is_new = |name: &&str| {
            let path = locate(&next.directory, name);
            !self.authorities.iter().any(|own| locate(&self.in_force.directory, own) == path)
        };
        for name in next.authorities().into_iter().filter(is_new) {
            check_author(&beneath(&next.directory, name), &request.writable)?;
        }
        let (policy, comparison) = update(&self.in_force, next, &locate)?;
        let path = request.file.path.as_ref().map(PathBuf::from);
        if let Some(path) = path.filter(|own| !self.protected.contains(own))
            && !comparison.is_no_wider()
        {
            check_author(&path, &request.writable)?;
        }
        if let Some(kept) = &self.local_ports
            && let Some(port) = policy.local_ports().find(|port| !kept.contains(port))
        {
            bail!("a rule leads to port {port} of the pod's loopback, where the guest may listen");
        }
        let names = policy.authorities().into_iter().filter(|own| !self.authorities.contains(*own));
        let read = |name| Ok((String::from(name), read_cas(beneath(&policy.directory, name))?));
        let authorities = names.map(read).collect::<Result<BTreeMap<_, _>>>()?;
        let update = PolicyUpdate { policy, authorities };
        frame::encode(&ToBroker::OfferPolicy(update.clone().into()))
            .context("the policy and its CAs are too large")?;
        Ok((update, comparison))
    }

    fn apply(
        &mut self,
        request: &Request,
        update: PolicyUpdate<Policy>,
        comparison: Comparison,
    ) -> Result<Response> {
        let Some(uid) = self.clients.uid(request.client) else {
            return Ok(Response::error("its client has left"));
        };
        if let Some(why) = self.ask(ToBroker::OfferPolicy(update.clone().into()))? {
            return Ok(Response::error(printable(&why)));
        }
        self.authorities.extend(update.authorities.into_keys());
        let json = serde_json::to_vec(&update.policy)?;
        let file = request.file.name.clone();
        self.inbox.send(Input::PolicyChecked(
            NewPolicy { json, file, uid, comparison: comparison.clone() }.into(),
        ));
        if let Err(why) = self.decisions.recv().unwrap_or(Err("the sandbox is ending")) {
            return Ok(Response::error(why));
        }
        self.ask(ToBroker::CommitPolicy)?;
        self.in_force = update.policy;
        Ok(Response::Policy(PolicyChange { is_set: true, comparison }))
    }

    fn ask(&self, message: ToBroker<Policy>) -> Result<Option<String>> {
        self.broker.send(message);
        self.replies.recv_timeout(ANSWER_LIMIT).context("it has ended, or does not answer")
    }
}

/// What a person reviewed may not be what the file says now, if a guest can write to it.
fn check_author(path: &Path, writable: &[PathBuf]) -> Result<()> {
    let real = resolve_outside(path, writable);
    ensure!(
        real.is_some_and(|real| !writable.iter().any(|root| real.starts_with(root))),
        "a guest could have written {}, which is in a writable share: copy it elsewhere and review the copy",
        path.display()
    );
    Ok(())
}
