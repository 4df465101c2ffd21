//! What can be recorded of a share.

use casemate_protocol::frame::Message;
use serde::{Deserialize, Serialize};

use super::decision::Decision;

/// The only events that a share's server can have recorded. Paths are the guest's. In them a
/// backslash is doubled, and a byte that is not UTF-8 is written as `\xff`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(tag = "kind")]
pub enum FileEvent {
    /// The guest has gone, and had left a path otherwise than it found it.
    #[serde(rename = "file.changed")]
    Changed {
        path: String,
        change: Change,
        /// What is there now.
        #[serde(rename = "type")]
        kind: Option<Kind>,
        /// The length of a file, or of a symbolic link's target.
        size: Option<u64>,
        /// The digest of the same, unless it could not be read in time.
        digest: Option<String>,
    },
    /// The guest has changed its own copy of a file that the host would run. The host's stays.
    #[serde(rename = "file.withhold")]
    Withheld {
        path: String,
        /// For git's configuration, the names of the settings that the host does not get.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        settings: Vec<String>,
    },
    /// Every change to the share has been listed.
    #[serde(rename = "share.end")]
    End {
        /// The bytes that the guest read.
        bytes_read: u64,
        /// The bytes that it wrote or reserved.
        bytes_written: u64,
    },
    /// The guest asked for something. If it is allowed, the server is about to try it.
    #[serde(untagged)]
    Request {
        #[serde(flatten)]
        action: Action,
        path: String,
        #[serde(flatten)]
        decision: Decision,
    },
}

impl FileEvent {
    pub(crate) const KINDS: &[&str] = &[
        "file.changed",
        "file.withhold",
        "share.end",
        "file.lookup",
        "file.open",
        "file.create",
        "file.remove",
        "file.rename",
        "file.mode",
        "file.truncate",
        "file.touch",
        "file.owner",
        "file.xattr",
        "file.write",
    ];
}

impl Message for FileEvent {
    const LIMIT: usize = 256 << 10;
}

/// What a guest can ask of a path.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(tag = "kind")]
pub enum Action {
    /// To find it. Only a denial is recorded.
    #[serde(rename = "file.lookup")]
    Lookup,
    /// To open it.
    #[serde(rename = "file.open")]
    Open { read: bool, write: bool },
    /// To make it. A regular file is then open too.
    #[serde(rename = "file.create")]
    Create {
        #[serde(rename = "type")]
        kind: Kind,
        /// A symbolic link's text, or the path of the file that a hard link is to name.
        #[serde(skip_serializing_if = "Option::is_none")]
        target: Option<String>,
    },
    /// To remove it.
    #[serde(rename = "file.remove")]
    Remove,
    /// To move it.
    #[serde(rename = "file.rename")]
    Rename {
        /// Its new path.
        to: String,
        /// Whether what is there takes its place.
        exchange: bool,
    },
    /// To change its mode.
    #[serde(rename = "file.mode")]
    Mode {
        /// The new one, in octal.
        mode: String,
    },
    /// To change its length, while it is not open for writing.
    #[serde(rename = "file.truncate")]
    Truncate { size: u64 },
    /// To change its times, while it is not open for writing.
    #[serde(rename = "file.touch")]
    Touch,
    /// To change its owner. Where the host's file keeps its own, only a denial is recorded.
    #[serde(rename = "file.owner")]
    Owner {
        /// `UID:GID`, as the guest has them.
        #[serde(default)]
        owner: String,
    },
    /// To set or remove one of its extended attributes.
    #[serde(rename = "file.xattr")]
    Xattr { name: String },
    /// To write to it. Only the first denial on each open file is recorded.
    #[serde(rename = "file.write")]
    Write,
}

impl Action {
    /// The second path that it lets the guest write: a rename's destination, or a hard link's target.
    /// A symbolic link's text is no file.
    pub fn other_path(&self) -> Option<&str> {
        match self {
            Self::Rename { to, .. } => Some(to),
            Self::Create { kind, target } if *kind != Kind::Symlink => target.as_deref(),
            _ => None,
        }
    }
}

/// What a path can name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    File,
    #[serde(rename = "folder")]
    Directory,
    Symlink,
    Fifo,
    Socket,
    Device,
}

/// What a run did to a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum Change {
    /// Nothing was there before.
    Created,
    /// It was written to, replaced, or given another mode.
    Modified,
    /// Nothing is there now.
    Removed,
}
