//! Converts OpenShell policies to Casemate's. Pure: nothing here does I/O.
//!
//! Where the two cannot mean the same, an allow becomes narrower or goes, and a deny becomes wider.
#![forbid(unsafe_code)]

mod address;
mod bodies;
mod document;
mod endpoint;
mod glob;
mod host;
mod overlap;
mod path;
mod render;
mod report;
mod requests;
mod rules;
mod settings;
mod yaml;

use casemate_policy::Policy;
use serde::Serialize;

use report::Report;
pub use report::{Difference, ImportError};

/// The largest file, in bytes. It is OpenShell's own limit.
pub const FILE_LIMIT: usize = 4 << 20;

/// A converted policy.
#[derive(Clone, Debug, Serialize)]
pub struct Imported {
    /// The text of a policy file, which [`Policy::parse`] accepts.
    pub policy: String,
    /// Where it means something else than the original, in the order of the original's lines.
    pub differences: Vec<Difference>,
}

/// Converts a policy, or a fragment of one. `name` is what messages call the file.
pub fn import(name: &str, text: &[u8]) -> Result<Imported, ImportError> {
    let mut report = Report::new(name);
    let root = yaml::read(text, &report)?;
    let mut endpoints = document::read(&root, &mut report)?;
    overlap::settle(&mut endpoints, &mut report)?;
    let policy = render::policy(name, &endpoints, &report)?;
    if let Err(error) = Policy::parse("its conversion", policy.as_bytes()) {
        return Err(report.file_error(&error.to_string()));
    }
    Ok(Imported { policy, differences: report.finish() })
}
