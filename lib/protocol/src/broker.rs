//! What the supervisor tells the broker: a [`BrokerConfig`] on its standard input, and later fresh
//! secrets and policies. None of it is in an argument or a variable, where other processes could look.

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
    /// The stream to the record.
    pub recorder: RawFd,
    /// The stream on which a [`Renewal`] gets a [`Renewed`].
    pub renewals: RawFd,
    /// The stream on which each byte asks for the SHA-256 of the policy in force, as JSON.
    pub attestations: RawFd,
    /// The stream on which each [`Amendment`] arrives.
    pub amendments: RawFd,
    /// The [permit](crate::permit) to use the credentials.
    pub permit: RawFd,
    /// The token of each of the policy's canaries, in order. That of a decoy host is empty.
    pub canaries: Vec<String>,
    /// Each published port's listener, with the guest's port for it.
    pub published: Vec<(RawFd, u16)>,
    /// In a pod, the channel on which more of those arrive.
    pub listeners: Option<RawFd>,
    /// The credentials that are bound.
    pub loans: Vec<BrokeredSecret>,
    /// The text of each private CA's file, by the name that the policy gives it.
    pub authorities: BTreeMap<String, String>,
    /// The host's own proxies.
    pub proxies: Proxies,
    /// The CA under which it ends the guest's TLS.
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

/// Asks for the source of the credential of this name to be read again.
#[derive(Serialize, Deserialize)]
pub struct Renewal(pub String);

/// The fresh secret, if its source gave one.
#[derive(Serialize, Deserialize)]
pub struct Renewed(pub Option<Secret>);

/// A policy to take the place of the one in force.
///
/// The broker answers with an [`Objection`]. If that is empty, the supervisor sends one byte: 0 to
/// withdraw it, or 1 once the change is recorded. To a 1 the broker replies with a byte when the policy
/// is in force.
#[derive(Serialize, Deserialize)]
pub struct Amendment<Policy> {
    /// All of it.
    pub policy: Policy,
    /// The text of each private CA's file that the broker does not have yet.
    pub authorities: BTreeMap<String, String>,
}

/// Why the broker cannot take an [`Amendment`], if it cannot.
#[derive(Serialize, Deserialize)]
pub struct Objection(pub Option<String>);

impl<Policy: Serialize + DeserializeOwned> Message for Amendment<Policy> {
    const LIMIT: usize = 32 << 20;
}

impl Message for Objection {
    const LIMIT: usize = 64 << 10;
}

impl Message for Renewal {
    const LIMIT: usize = 2 << 20;
}

impl Message for Renewed {
    const LIMIT: usize = 64 << 10;
}
