//! An image, as a sandbox needs it.

use std::fs::File;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::cache::Artifact;

/// A root disk, and how to run it. The disk stays at its path for as long as this value or a clone
/// lives, even if the image is removed.
#[derive(Clone, Debug)]
pub struct Image {
    /// A read-only EROFS file.
    pub disk: Artifact,
    /// The full name, such as `docker.io/library/python:3.12`. The built-in image has none.
    pub reference: Option<String>,
    /// The digest of the OCI manifest, where there is one.
    pub digest: Option<String>,
    /// What the image says about its command.
    pub config: ImageConfig,
    /// The disk, under a shared lock.
    pub(crate) _lock: Option<Arc<File>>,
}

impl Image {
    /// One whose disk is kept outside the store.
    pub fn unstored(
        disk: Artifact,
        reference: Option<String>,
        digest: Option<String>,
        config: ImageConfig,
    ) -> Self {
        Self { disk, reference, digest, config, _lock: None }
    }
}

/// What an image says about its command. It is also a part of the store's format.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub struct ImageConfig {
    /// What comes before the command.
    pub entrypoint: Vec<String>,
    /// The command, when the user gives none.
    pub command: Vec<String>,
    /// Each is `NAME=value`.
    pub env: Vec<String>,
    /// `USER` or `USER:GROUP`, each a name or a number.
    pub user: Option<String>,
    /// The directory in which the command starts.
    pub workdir: Option<String>,
    /// The name or number of the signal that asks the command to stop.
    pub stop_signal: Option<String>,
}
