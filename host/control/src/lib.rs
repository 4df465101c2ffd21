//! The control API on a sandbox's socket, and its client. docs/reference/control-api.md describes it.
#![forbid(unsafe_code)]

mod api;
mod attach;
mod client;
mod copy;
mod error;
mod process;
pub mod signals;
pub mod stream;
pub mod terminal;

pub use api::{Bind, BundleSpec, Call, CopyOut, CopyRules, CopySpec, PolicyChange};
pub use api::{Request, Response, Update, Version};
pub use attach::Attachment;
pub use client::Client;
pub use error::Error;
pub use process::{ExitStatus, ProcessSpec, Seconds, Text, Timeout};
