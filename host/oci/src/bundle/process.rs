//! A bundle's `process`.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use casemate_protocol::bundle::Rights;
use casemate_protocol::control::{Command, Output, Size};
use oci_spec::runtime::{LinuxCapabilities, PosixRlimitType::*, Process};
use rustix::thread::CapabilitySet;

/// In the order of their numbers (asm-generic/resource.h).
#[rustfmt::skip]
const RESOURCES: [oci_spec::runtime::PosixRlimitType; 16] = [
    RlimitCpu, RlimitFsize, RlimitData, RlimitStack, RlimitCore, RlimitRss, RlimitNproc, RlimitNofile,
    RlimitMemlock, RlimitAs, RlimitLocks, RlimitSigpending, RlimitMsgqueue, RlimitNice, RlimitRtprio,
    RlimitRttime,
];

/// From a file of its own.
pub fn read_process(path: &Path) -> Result<Process> {
    let (process, json) = super::read_json(path)?;
    super::refusals::check(&serde_json::json!({ "process": json }), false).map(|_| process)
}

pub fn command(process: &Process) -> Result<Command> {
    let args = process.args().clone().unwrap_or_default();
    let user = process.user();
    ensure!(args.first().is_some_and(|name| !name.is_empty()), "process.args names no program");
    ensure!(process.cwd().is_absolute(), "process.cwd must start with /");
    ensure!(
        ![user.uid(), user.gid()].contains(&u32::MAX),
        "process.user has an id that no user can have"
    );
    let variable = |text: &String| {
        let parts = text.split_once('=').filter(|(name, _)| !name.is_empty());
        // The text is not repeated, since it may be a secret.
        let (name, value) = parts.context("process.env has an entry that is not NAME=value")?;
        Ok((name.into(), value.into()))
    };
    let size = process.console_size().map_or([24, 80], |size| [size.height(), size.width()]);
    let [rows, columns] = size.map(|length| length.try_into().unwrap_or(u16::MAX));
    Ok(Command {
        args: args.into_iter().map(Into::into).collect(),
        env: process.env().iter().flatten().map(variable).collect::<Result<_>>()?,
        workdir: process.cwd().into(),
        user: format!("{}:{}", user.uid(), user.gid()),
        stdin: true,
        output: if process.terminal() == Some(true) {
            Output::Terminal(Size { rows, columns })
        } else {
            Output::Pipes
        },
        rights: Some(rights(process)?),
    })
}

/// The bit of `CAP_NAME`.
pub fn capability(name: &str) -> Result<u64> {
    let found = CapabilitySet::from_name(name.to_ascii_uppercase().trim_start_matches("CAP_"));
    Ok(found.with_context(|| format!("there is no capability {name:?}"))?.bits())
}

fn rights(process: &Process) -> Result<Rights> {
    let mut capabilities = [0; 5];
    let sets = |own: &LinuxCapabilities| {
        [own.bounding(), own.effective(), own.permitted(), own.inheritable(), own.ambient()]
            .map(Clone::clone)
    };
    for (bits, set) in capabilities.iter_mut().zip(process.capabilities().iter().flat_map(sets)) {
        *bits = set
            .iter()
            .flatten()
            .try_fold(0, |bits, own| capability(&own.to_string()).map(|bit| bits | bit))?;
    }
    let mut rlimits: Vec<(u32, u64, u64)> = Vec::new();
    for limit in process.rlimits().iter().flatten() {
        let (number, _) = (0..)
            .zip(RESOURCES)
            .find(|own| own.1 == limit.typ())
            .context("an rlimit is unknown")?;
        ensure!(
            limit.soft() <= limit.hard(),
            "process.rlimits: {} has a soft limit above its hard one",
            limit.typ()
        );
        ensure!(
            rlimits.iter().all(|(own, ..)| *own != number),
            "process.rlimits has {} twice",
            limit.typ()
        );
        rlimits.push((number, limit.soft(), limit.hard()));
    }
    Ok(Rights {
        groups: process.user().additional_gids().clone().unwrap_or_default(),
        umask: process.user().umask().unwrap_or(0o022),
        capabilities,
        rlimits,
        no_new_privs: process.no_new_privileges().unwrap_or(false),
        oom_score: process.oom_score_adj(),
    })
}
