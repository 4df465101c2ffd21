//! The broker's file server. It answers a guest's FUSE requests for one share: it decides each by
//! policy, has the supervisor record the decision, and only then acts.
//!
//! It has one thread, so no request can race with another. It keeps no descriptor by which a name
//! is looked up: each request finds its path anew from the share's root, following no link.
#![forbid(unsafe_code)]

mod attributes;
mod changes;
mod exhibits;
mod files;
mod git;
mod links;
mod listing;
mod locks;
mod names;
mod nodes;
mod recorder;
mod rename;
mod reply;
mod request;
mod rules;
mod server;
mod session;
mod tree;

use std::os::fd::RawFd;

use casemate_policy::share::{Guard, Quota};
use serde::{Deserialize, Serialize};

pub use changes::DIGEST_TIME;
pub use git::{holds_repository, is_repository};
pub use recorder::text;
pub use session::serve;
pub use tree::is_kernel_interface;

/// All that the server needs. Descriptors are inherited, by number.
#[derive(Serialize, Deserialize)]
pub struct Briefing {
    /// What the guest may do.
    pub terms: Terms,
    /// The stream to the guest.
    pub guest: RawFd,
    /// The stream to the record.
    pub recorder: RawFd,
    /// The permit to change anything.
    pub permit: RawFd,
}

/// What the guest may do with a share.
#[derive(Serialize, Deserialize)]
pub struct Terms {
    /// The rule that allows it.
    pub rule: String,
    /// Where the guest has it, by which the record names its files.
    pub guest_path: String,
    /// What is hidden or read-only.
    pub guard: Guard,
    /// Whether what the host's git would run is kept from change.
    pub protect_git: bool,
    /// Whether it lies within the work tree of a repository.
    pub in_work_tree: bool,
    /// Whose its files are in the guest.
    pub ownership: Ownership,
    /// How much may be used.
    pub limits: Quota,
    /// Whether the files that the guest reads go into the record.
    pub capture: bool,
}

/// What becomes of owners and set-id bits. No set-id bit of the guest's ever reaches a file of the host.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ownership {
    /// Owners last for the run, and set-id bits are refused.
    Lent,
    /// Both last for the run, since a container's packages need both.
    Simulated,
    /// Owners are those of the host's files, and set-id bits last for the run.
    Real,
}
