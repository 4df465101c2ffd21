//! What a run has been granted, by its record.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use casemate_policy::Policy;
use casemate_record::Status;
use casemate_state::{Home, read_policy};
use serde_json::Value;

use crate::events::text::plain;
use crate::record;

/// The events are as the record has them.
#[derive(Default)]
pub(super) struct Standing {
    pub(super) directory: PathBuf,
    /// The last one that was set.
    pub(super) policy: Policy,
    pub(super) start: Value,
    pub(super) host: Value,
    /// Each `policy.set`.
    pub(super) changes: Vec<Value>,
    /// Each `share.add`, by its number.
    pub(super) shares: BTreeMap<u64, Value>,
    /// Each `gpu.lease`, `net.listen` and `run.contain`.
    pub(super) others: Vec<Value>,
}

impl Standing {
    /// Refuses a record that is broken.
    pub(super) fn read(home: &Home, run: &str, keys: &record::Keys) -> Result<Self> {
        let (directory, record) = record::check(home, Some(Path::new(run)), keys)?;
        ensure!(record.status != Status::Broken, "its record is broken: {}", record.message);
        let mut this = Self::default();
        for event in casemate_record::entries(&directory)? {
            let event = event?;
            let share = event["share"].as_u64().unwrap_or_default();
            match event["kind"].as_str().unwrap_or_default() {
                "run.start" => this.start = event,
                "run.host" => this.host = event,
                "policy.set" => this.changes.push(event),
                "share.add" => drop(this.shares.insert(share, event)),
                "gpu.lease" | "net.listen" | "run.contain" => this.others.push(event),
                _ => {}
            }
        }
        let name = plain(&this.changes.last().unwrap_or(&this.start)["policy"]);
        this.policy = casemate_record::stored_policy(&directory, &name)
            .with_context(|| format!("cannot read the policy of {run}"))?;
        Ok(Self { directory, ..this })
    }
}

/// The name, if it is that of a run. A file cannot pass itself off as a run by its name.
pub(super) fn as_run<'a>(home: &Home, name: &'a Path) -> Option<&'a str> {
    name.to_str().filter(|name| !name.ends_with(".toml") && home.find(Some(name)).is_ok())
}

/// The policy in a file, or that of a run.
pub(super) fn policy_of(home: &Home, name: &Path) -> Result<Policy> {
    match as_run(home, name) {
        Some(run) => Ok(Standing::read(home, run, &record::Keys::default())?.policy),
        None => read_policy(name),
    }
}
