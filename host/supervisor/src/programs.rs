//! The static programs that `casemate` carries inside it. build.rs makes them.

use std::path::PathBuf;

use anyhow::Result;
use casemate_images::Cache;

pub(crate) struct Program {
    name: &'static str,
    /// The start of its digest.
    pub(crate) id: &'static str,
    pub(crate) bytes: &'static [u8],
}

macro_rules! embed {
    ($name:literal) => {
        Program {
            name: $name,
            id: include_str!(concat!(env!("OUT_DIR"), "/", $name, ".id")),
            bytes: include_bytes!(concat!(env!("OUT_DIR"), "/", $name)),
        }
    };
}

pub(crate) static VMM: Program = embed!("casemate-vmm");
pub(crate) static BROKER: Program = embed!("casemate-broker");
pub(crate) static FILES: Program = embed!("casemate-files");
pub(crate) static INIT: Program = embed!("casemate-init");
pub(crate) static PROBE: Program = embed!("casemate-probe");
static WORKLOAD: Program = embed!("casemate-workload");

impl Program {
    /// As a file in the cache, so that all sandboxes share its pages.
    pub(crate) fn path(&self, cache: &Cache) -> Result<PathBuf> {
        cache.program(self.name, self.id, self.bytes)
    }
}

/// A static program that tries one forbidden thing, such as `vsock PORT` in a guest.
pub fn probe_program(cache: &Cache) -> Result<PathBuf> {
    PROBE.path(cache)
}

/// The VMM, for a benchmark to run by itself.
pub fn vmm_program(cache: &Cache) -> Result<PathBuf> {
    VMM.path(cache)
}

/// The static program that a benchmark runs, as a command or as a guest's init.
pub fn workload_program(cache: &Cache) -> Result<PathBuf> {
    WORKLOAD.path(cache)
}
