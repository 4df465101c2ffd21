//! What the supervisor and the broker say to each other: a [`BrokerConfig`] on its stdin, and then
//! [`ToBroker`] and [`FromBroker`] on one channel. No secret is in an argument or an environment
//! variable, where other processes could look.

use std::collections::BTreeMap;
use std::os::fd::RawFd;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::frame::Message;

/// Where the broker's jail has the CAs that the host trusts.
pub const ROOTS: &str = "/etc/roots.pem";

/// All that the broker needs. Descriptors are inherited, by number.
#[derive(Serialize, Deserialize)]
pub struct BrokerConfig<Policy> {
    /// What the guest may do.
    pub policy: Policy,
    /// The channel on which the guest's connections arrive.
    pub guest: RawFd,
    /// The channel to the supervisor.
    pub supervisor: RawFd,
    /// The [permit](crate::permit) to use the credentials.
    pub permit: RawFd,
    /// The token of each of the policy's canaries, in order. That of a decoy host is empty.
    pub canaries: Vec<String>,
    /// Each published port's listener, with the guest's port for it.
    pub published: Vec<(RawFd, u16)>,
    /// Whether it serves a pod, whose listeners come later.
    pub is_pod: bool,
    /// The credentials that are bound.
    pub secrets: Vec<BrokeredSecret>,
    /// The text of each private CA's file, by the name that the policy gives it.
    pub authorities: BTreeMap<String, String>,
    /// The host's own proxies.
    pub proxies: Proxies,
    /// The CA under which it terminates the guest's TLS.
    pub signer: Signer,
}

/// A CA of one run. Certificates and the key are in PEM form.
#[derive(Clone, Serialize, Deserialize)]
pub struct Signer {
    /// Its common name, which is all of its subject.
    pub name: String,
    /// Its private key.
    pub key: Secret,
    /// What the guest trusts. Except in a clone, that is this CA's own certificate.
    pub root: String,
    /// In a clone, its own certificate and then those that lead to the root.
    pub chain: Vec<String>,
}

/// A secret, and what stands for it in the guest.
#[derive(Clone, Serialize, Deserialize)]
pub struct BrokeredSecret {
    /// The credential's name.
    pub name: String,
    /// What the guest holds.
    pub placeholder: String,
    /// What servers get.
    pub secret: Secret,
    /// How long until it must be read again.
    pub lifetime: Option<Duration>,
}

/// The values of `HTTPS_PROXY`, `HTTP_PROXY` and `NO_PROXY`, or nothing. A URL may hold a password.
#[derive(Default, Serialize, Deserialize)]
pub struct Proxies {
    /// For TLS and opaque connections.
    pub https: Secret,
    /// For plain HTTP.
    pub http: Secret,
    /// The hosts that are reached directly.
    pub except: String,
}

/// Text that cannot be printed, since it has neither `Debug` nor `Display`.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Secret(String);

impl Secret {
    /// Wraps it.
    pub fn new(text: String) -> Self {
        Self(text)
    }

    /// The text, for the few places that must have it.
    pub fn expose(&self) -> &str {
        &self.0
    }
}

/// From the supervisor.
#[derive(Serialize, Deserialize)]
pub enum ToBroker<Policy> {
    /// This many more of its events and items of evidence are in the record.
    Recorded(usize),
    /// The answer to [`FromBroker::Renew`]: the fresh secret, if its source gave one.
    Renewed(Option<Secret>),
    /// A listener for this port of the guest follows, as a [`handoff`](crate::handoff). The supervisor
    /// takes it back by shutting it down.
    Listen(u16),
    /// Asks for [`FromBroker::PolicyDigest`].
    GetPolicyDigest,
    /// Asks for [`FromBroker::PolicyChecked`]. It takes the place of any earlier offer.
    OfferPolicy(Box<PolicyUpdate<Policy>>),
    /// The policy that was offered is in the record. Asks for [`FromBroker::PolicyApplied`].
    CommitPolicy,
}

/// From the broker. [Evidence](crate::evidence) comes among these.
#[derive(Serialize, Deserialize)]
pub enum FromBroker<Event> {
    /// For the record. The broker acts on it only once it is there.
    Event(Event),
    /// Asks for the source of the credential of this name to be read again.
    Renew(String),
    /// The SHA-256 of the policy in force, as JSON.
    PolicyDigest([u8; 32]),
    /// Why it cannot take the policy that was offered, if it cannot.
    PolicyChecked(Option<String>),
    /// It decides by that policy now.
    PolicyApplied,
}

/// A policy to take the place of the one in force.
#[derive(Clone, Serialize, Deserialize)]
pub struct PolicyUpdate<Policy> {
    /// All of it.
    pub policy: Policy,
    /// The text of each private CA's file that the broker does not have yet.
    pub authorities: BTreeMap<String, String>,
}

impl<Policy: Serialize + DeserializeOwned> Message for ToBroker<Policy> {
    const LIMIT: usize = 32 << 20;
}

impl<Event: Message> Message for FromBroker<Event> {
    const LIMIT: usize = Event::LIMIT;
}
