//! The control socket, by which `exec`, `cp`, `stop` and the like reach a sandbox's supervisor.
//!
//! It is `control` in the run's directory. A connection makes one [`Call`]. The streams of the guest
//! that it needs are then handed over as descriptors, so no client's bytes pass through the supervisor.

mod client;
mod server;
mod stand_in;

use std::ffi::OsString;
use std::time::Duration;

use casemate_policy::Comparison;
use casemate_policy::share::Share;
use casemate_protocol::bundle::Usage;
use casemate_protocol::control::{Request, Size};
use casemate_protocol::frame::Message;
use casemate_protocol::tree::Totals;
use casemate_record::Containment;
use serde::{Deserialize, Serialize};

use crate::pod::Ask;
use crate::shares::{Fenced, Outward};
use crate::{Ending, Order, PolicyFile};
pub use client::Client;
pub use server::Heard;
pub(crate) use server::{Caller, listen};
pub use stand_in::StandIn;

/// What opens a connection.
#[derive(Debug, Serialize, Deserialize)]
pub enum Call {
    Exec(Order),
    Copy(Transfer),
    /// Its host path is absolute.
    Share(Share),
    /// Signal the sandbox's command, and end the sandbox after this long at the latest.
    Stop(Duration),
    Contain(Containment),
    /// Make a template of this name.
    Template(String),
    Pod(Ask),
    /// Put this policy in force.
    Policy {
        file: PolicyFile,
        accept_wider: bool,
    },
}

/// What came of a call to set a policy.
#[derive(Debug, Serialize, Deserialize)]
pub struct Change {
    /// False if it would have needed `accept_wider`.
    pub is_set: bool,
    /// What it allows that the policy before it did not.
    pub comparison: Comparison,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Transfer {
    /// `None` for a copy into the guest.
    pub(crate) outward: Option<Outward>,
    /// For the record.
    pub(crate) host_path: String,
    pub(crate) guest_path: OsString,
    /// The source's own name.
    pub(crate) name: Option<OsString>,
}

/// What a client may say after its call.
#[derive(Debug, Serialize, Deserialize)]
pub enum Remark {
    Signal {
        signal: i32,
        group: bool,
    },
    Resize(Size),
    /// It has passed all of the process's output on.
    Drained,
    Copied {
        totals: Totals,
        complete: bool,
    },
}

/// From the supervisor.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Answer {
    /// This many streams follow.
    Streams(usize),
    /// For the user of an `exec`. Another answer follows.
    Note(String),
    /// The rules of a copy out. Its streams follow.
    Fenced(Fenced),
    Ended(Ending),
    /// A copy's end, or a container's, is in the record.
    Recorded,
    /// The guest has the share.
    Mounted,
    /// The sandbox is contained at least that far, or is about to end.
    Contained,
    /// What was asked of a pod has been done, or the template has been made.
    Done,
    Tended(Usage),
    Policy(Change),
    Refused(String),
}

impl Message for Call {
    const LIMIT: usize = Request::LIMIT / 2;
}

impl Message for Remark {
    const LIMIT: usize = 4096;
}

impl Message for Answer {
    const LIMIT: usize = Request::LIMIT;
}
