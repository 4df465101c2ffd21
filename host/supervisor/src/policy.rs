//! Changes a live sandbox's policy.
//!
//! The proof and the talk with the broker have a thread of their own, so that neither holds up a
//! heartbeat or a containment. The decision is the supervisor's, in one order with containments.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Sender, SyncSender};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Error, Result, bail, ensure};
use casemate_policy::{Comparison, Policy};
use casemate_protocol::broker::{Amendment, Objection};
use casemate_protocol::frame;
use casemate_record::Event;

use crate::contain::ISOLATED;
use crate::control::{Answer, Caller, Change};
use crate::sandbox::Message;
use crate::{Sandbox, Spec, broker};
use casemate_state::{PolicyFile, beneath, locate, resolve_outside};

/// How long the broker has for each answer.
const PATIENCE: Duration = Duration::from_secs(60);

/// Takes the changes one at a time.
pub(crate) struct Steward {
    /// Until the first change, which starts the thread.
    broker: Option<UnixStream>,
    orders: Option<Sender<Order>>,
}

struct Order {
    caller: Caller,
    file: PolicyFile,
    accept_wider: bool,
    /// Where a guest may have written.
    writable: Vec<PathBuf>,
}

/// From the steward's thread to the supervisor.
pub(crate) enum Step {
    /// The broker has no objection. The answer is whether the change is recorded, or why not.
    Decide(Proposal, Sender<Result<(), &'static str>>),
    /// The broker decides by the last policy that was recorded.
    Applied,
    /// Nobody knows what it decides by.
    Lost(Error),
}

pub(crate) struct Proposal {
    policy: Vec<u8>,
    file: String,
    uid: u32,
    comparison: Comparison,
}

struct Desk {
    in_force: Policy,
    /// The CA files that the broker has, by the names that the rules have for them.
    authorities: BTreeSet<String>,
    /// The files that no share lets the guest change.
    protected: Vec<PathBuf>,
    /// In a pod, those that were kept from the guest's listeners at the start.
    local_ports: Option<BTreeSet<u16>>,
    broker: UnixStream,
    supervisor: SyncSender<Message>,
}

impl Steward {
    pub(crate) fn new(broker: UnixStream) -> Self {
        Self { broker: Some(broker), orders: None }
    }
}

impl Sandbox {
    /// Hands a client's call to the steward.
    pub(crate) fn propose(&mut self, caller: Caller, file: PolicyFile, accept_wider: bool) {
        let writable = self.shares.ever_writable().into();
        let order = Order { caller: caller.clone(), file, accept_wider, writable };
        if let Err(error) = self.pass_on(order) {
            caller.answer(&Answer::Refused(format!("{error:#}")));
        }
    }

    fn pass_on(&mut self, order: Order) -> Result<()> {
        ensure!(!self.is_isolated(), ISOLATED);
        let steward = self.steward.as_mut().context("the sandbox has not started yet")?;
        if let Some(broker) = steward.broker.take() {
            let desk = Desk::new(&self.spec, broker, self.messages.clone())?;
            let (orders, inbox) = mpsc::channel();
            thread::Builder::new().spawn(move || desk.work(&inbox))?;
            steward.orders = Some(orders);
        }
        let sent = steward.orders.as_ref().and_then(|orders| orders.send(order).ok());
        sent.context("the sandbox takes no more changes")
    }

    /// An error ends the sandbox.
    pub(crate) fn on_step(&mut self, step: Step) -> Result<()> {
        match step {
            Step::Decide(proposal, answer) => drop(answer.send(self.decide(proposal)?)),
            Step::Applied => self.monitor.iter_mut().for_each(|own| own.settle()),
            // Isolation is what stopped the broker.
            Step::Lost(_) if self.is_isolated() => {}
            Step::Lost(error) => return Err(error),
        }
        Ok(())
    }

    fn decide(&mut self, proposal: Proposal) -> Result<Result<(), &'static str>> {
        let Proposal { policy, file, uid, comparison } = proposal;
        let wider = !comparison.is_no_wider();
        if self.is_isolated() {
            return Ok(Err(ISOLATED));
        }
        if wider && self.contained.is_some() {
            return Ok(Err("the sandbox is contained, so its policy can only be narrowed"));
        }
        let policy = self.recorder.blob(&policy)?;
        let comparison = self.recorder.blob(&serde_json::to_vec(&comparison)?)?;
        self.monitor.iter_mut().for_each(|own| own.expect(policy.clone()));
        self.recorder.record(&Event::PolicySet { policy, file, uid, wider, comparison }).map(Ok)
    }
}

impl Desk {
    fn new(spec: &Spec, broker: UnixStream, supervisor: SyncSender<Message>) -> Result<Self> {
        broker.set_read_timeout(Some(PATIENCE))?;
        broker.set_write_timeout(Some(PATIENCE))?;
        Ok(Self {
            in_force: spec.policy.clone(),
            authorities: spec.policy.authorities().into_iter().map(String::from).collect(),
            protected: spec.policy_files.clone(),
            local_ports: spec.network.as_ref().map(|_| spec.policy.local_ports().collect()),
            broker,
            supervisor,
        })
    }

    fn work(mut self, orders: &mpsc::Receiver<Order>) {
        for order in orders {
            let answer = match self.prepare(&order) {
                Err(error) => Ok(Answer::Refused(format!("{error:#}"))),
                Ok((_, comparison)) if !comparison.is_no_wider() && !order.accept_wider => {
                    Ok(Answer::Policy(Change { is_set: false, comparison }))
                }
                Ok((amendment, comparison)) => self.amend(&order, amendment, comparison),
            };
            match answer.context("the broker did not take the new policy") {
                Ok(answer) => order.caller.answer(&answer),
                Err(error) => {
                    order.caller.answer(&Answer::Refused(format!("{error:#}")));
                    let _ = self.supervisor.send(Message::Policy(Step::Lost(error)));
                    return;
                }
            }
        }
    }

    /// Changes nothing.
    fn prepare(&self, order: &Order) -> Result<(Amendment<Policy>, Comparison)> {
        let next = order.file.parse()?;
        let new_file = |name: &&str| {
            let path = locate(&next.directory, name);
            !self.authorities.iter().any(|own| locate(&self.in_force.directory, own) == path)
        };
        for name in next.authorities().into_iter().filter(new_file) {
            check_author(&beneath(&next.directory, name), &order.writable)?;
        }
        let (policy, comparison) = self.in_force.updated(next, &locate).map_err(Error::msg)?;
        let path = order.file.path.as_ref().map(PathBuf::from);
        if let Some(path) = path.filter(|own| !self.protected.contains(own))
            && !comparison.is_no_wider()
        {
            check_author(&path, &order.writable)?;
        }
        if let Some(kept) = &self.local_ports
            && let Some(port) = policy.local_ports().find(|port| !kept.contains(port))
        {
            bail!("a rule leads to port {port} of the pod's loopback, where the guest may listen");
        }
        let names = policy.authorities().into_iter().filter(|own| !self.authorities.contains(*own));
        let read =
            |name| Ok((String::from(name), broker::read_cas(beneath(&policy.directory, name))?));
        let authorities = names.map(read).collect::<Result<BTreeMap<_, _>>>()?;
        let amendment = Amendment { policy, authorities };
        frame::encode(&amendment).context("the policy and its CAs are too large")?;
        Ok((amendment, comparison))
    }

    fn amend(
        &mut self,
        order: &Order,
        amendment: Amendment<Policy>,
        comparison: Comparison,
    ) -> Result<Answer> {
        frame::write(&self.broker, &amendment)?;
        if let Objection(Some(why)) = frame::read(&self.broker)?.context("it has ended")? {
            return Ok(Answer::Refused(crate::printable(&why)));
        }
        let Amendment { policy, authorities } = amendment;
        self.authorities.extend(authorities.into_keys());
        let proposal = Proposal {
            policy: serde_json::to_vec(&policy)?,
            file: order.file.name.clone(),
            uid: order.caller.uid()?,
            comparison: comparison.clone(),
        };
        let (answer, decision) = mpsc::channel();
        let _ = self.supervisor.send(Message::Policy(Step::Decide(proposal, answer)));
        let decision = decision.recv().unwrap_or(Err("the sandbox is ending"));
        self.broker.write_all(&[decision.is_ok().into()])?;
        if let Err(why) = decision {
            return Ok(Answer::Refused(why.into()));
        }
        self.broker.read_exact(&mut [0])?;
        self.in_force = policy;
        let _ = self.supervisor.send(Message::Policy(Step::Applied));
        Ok(Answer::Policy(Change { is_set: true, comparison }))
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
