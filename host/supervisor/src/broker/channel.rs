//! The one channel between the supervisor and the broker.

use std::net::TcpListener;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::thread;

use anyhow::Result;
use casemate_policy::Policy;
use casemate_protocol::broker::{FromBroker, ToBroker};
use casemate_protocol::{frame, handoff};
use casemate_record::{BrokerEvent, Event};

use crate::jail_events::JailEvents;
use crate::lock;
use crate::run::Run;

/// The sending side. A broker that does not read holds up no sender.
#[derive(Clone)]
pub(crate) struct Channel(Sender<(ToBroker<Policy>, Option<TcpListener>)>);

/// What the broker says of the policy that it decides by.
pub(crate) enum PolicyReport {
    /// It has this digest.
    Digest([u8; 32]),
    /// It has given that one up for the next.
    Replaced,
}

/// What the broker says that is no event.
pub(crate) struct Replies {
    pub(crate) policy_reports: Receiver<PolicyReport>,
    /// For each policy that is offered or committed, why the broker cannot take it, if it cannot.
    pub(crate) policy: Receiver<Option<String>>,
}

impl Channel {
    /// Starts the threads that serve our end of it.
    pub(super) fn open(run: &Run, stream: UnixStream) -> Result<(Self, Replies)> {
        let writer = Arc::new(Mutex::new(stream.try_clone()?));
        let (sender, outbox) = mpsc::channel();
        let channel = Self(sender);
        let own = writer.clone();
        thread::Builder::new().spawn(move || {
            outbox.iter().try_for_each(|(message, listener)| {
                let writer = lock(&own);
                frame::write(&*writer, &message)?;
                listener.map_or(Ok(()), |listener| handoff::send(&*writer, 0, &listener))
            })
        })?;

        // A broker that sends more than was asked for holds up only itself.
        let policy_reports = mpsc::sync_channel(16);
        let policy = mpsc::sync_channel(1);
        let renewals = mpsc::sync_channel::<String>(1);
        let secrets = run.secrets.clone();
        let recorder = run.recorder.clone();
        let note = run.home.note;
        let own = channel.clone();
        let renew =
            move |name: String| own.send(ToBroker::Renewed(secrets.renew(&name, &recorder, note)));
        thread::Builder::new().spawn(move || renewals.1.into_iter().for_each(renew))?;
        let route = move |message: FromBroker<BrokerEvent>| {
            match message {
                FromBroker::Event(event) => return Some(Event::Broker(event)),
                FromBroker::Renew(name) => drop(renewals.0.send(name)),
                FromBroker::PolicyDigest(digest) => {
                    drop(policy_reports.0.send(PolicyReport::Digest(digest)))
                }
                FromBroker::PolicyChecked(error) => drop(policy.0.send(error)),
                FromBroker::PolicyApplied => {
                    let _ = policy_reports.0.send(PolicyReport::Replaced);
                    let _ = policy.0.send(None);
                }
            }
            None
        };
        let acknowledge = move |count| {
            frame::write(&*lock(&writer), &ToBroker::<Policy>::Recorded(count)).is_ok()
        };
        JailEvents::new(run, None, None).spawn(stream, route, acknowledge)?;
        Ok((channel, Replies { policy_reports: policy_reports.1, policy: policy.1 }))
    }

    /// If the broker has gone, its end is reported as such.
    pub(crate) fn send(&self, message: ToBroker<Policy>) {
        let _ = self.0.send((message, None));
    }

    /// Has the broker of a pod take connections for this port of the guest.
    pub(crate) fn send_listener(&self, listener: TcpListener, port: u16) {
        let _ = self.0.send((ToBroker::Listen(port), Some(listener)));
    }
}
