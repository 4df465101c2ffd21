//! What a run has been granted, by its record.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use casemate_policy::Policy;
use casemate_record::{Entry, Event, HostIdentity, Published, Status};
use casemate_state::{Home, read_policy};

use crate::record;

#[derive(Default)]
pub(super) struct Grants {
    pub(super) directory: PathBuf,
    pub(super) run: String,
    /// The last one that was set, and the name of its blob.
    pub(super) policy: Policy,
    pub(super) digest: String,
    pub(super) published: Vec<Published>,
    pub(super) host: Option<HostIdentity>,
    /// Each `policy.set`.
    pub(super) changes: Vec<Entry>,
    /// Each `share.add`, by its number.
    pub(super) shares: BTreeMap<u32, Event>,
    /// Each `gpu.lease`, `net.listen` and `run.contain`.
    pub(super) others: Vec<Entry>,
}

impl Grants {
    /// Refuses a record that is broken.
    pub(super) fn read(home: &Home, run: &str, keys: &record::Keys) -> Result<Self> {
        let (directory, record) = record::check(home, Some(Path::new(run)), keys)?;
        ensure!(record.status != Status::Broken, "its record is broken: {}", record.message);
        let mut grants = Self::default();
        for entry in casemate_record::entries(&directory)? {
            let entry = entry.with_context(|| format!("cannot read the events of {run}"))?;
            match entry.event {
                Event::RunStart { run, policy, published, .. } => {
                    grants.run = run;
                    grants.digest = policy;
                    grants.published = published;
                }
                Event::RunHost(host) => grants.host = Some(host),
                Event::PolicySet { ref policy, .. } => {
                    grants.digest.clone_from(policy);
                    grants.changes.push(entry);
                }
                Event::ShareAdd { share, .. } => drop(grants.shares.insert(share, entry.event)),
                Event::GpuLease { .. } | Event::NetListen { .. } | Event::RunContain { .. } => {
                    grants.others.push(entry);
                }
                _ => {}
            }
        }
        let policy = casemate_record::stored_policy(&directory, &grants.digest)
            .with_context(|| format!("cannot read the policy of {run}"))?;
        Ok(Self { directory, policy, ..grants })
    }
}

/// The name, if it is that of a run. A file cannot pass itself off as a run by its name.
pub(super) fn as_run<'a>(home: &Home, name: &'a Path) -> Option<&'a str> {
    name.to_str().filter(|name| !name.ends_with(".toml") && home.find(Some(name)).is_ok())
}

/// The policy in a file, or that of a run.
pub(super) fn policy_of(home: &Home, name: &Path) -> Result<Policy> {
    match as_run(home, name) {
        Some(run) => Ok(Grants::read(home, run, &record::Keys::default())?.policy),
        None => Ok(read_policy(name)?),
    }
}
