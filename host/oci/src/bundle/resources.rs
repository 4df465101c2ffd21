//! A bundle's `linux.resources`, as the files of a cgroup in the guest.

use std::path::Path;

use anyhow::{Result, ensure};
use oci_spec::runtime::LinuxResources;

/// The microseconds over which CPU time is counted, unless the bundle says.
pub const PERIOD: u64 = 100_000;

/// For `update`, from a file or with `-` from standard input.
pub fn read_limits(path: &Path) -> Result<Vec<(String, String)>> {
    let (resources, json) = super::read_json(path)?;
    super::refusals::check(&serde_json::json!({ "linux": { "resources": json } }), true)?;
    limits(&resources)
}

/// The quota, its period, and the memory limit.
pub fn size(resources: Option<&LinuxResources>) -> [Option<u64>; 3] {
    let cpu = resources.and_then(|own| own.cpu().as_ref());
    let memory = resources.and_then(|own| own.memory().as_ref());
    let unsigned = |number: Option<i64>| number?.try_into().ok();
    [
        unsigned(cpu.and_then(|own| own.quota())),
        cpu.and_then(|own| own.period()),
        unsigned(memory.and_then(|own| own.limit())),
    ]
}

/// Zero leaves a limit as it is, and -1 lifts it. The guest has no swap, so any limit on that holds.
pub fn limits(resources: &LinuxResources) -> Result<Vec<(String, String)>> {
    let bound = |number: Option<i64>| match number? {
        0 => None,
        ..0 => Some("max".to_owned()),
        number => Some(number.to_string()),
    };
    let cpu = resources.cpu().clone().unwrap_or_default();
    let memory = resources.memory().unwrap_or_default();
    let period = cpu.period().filter(|period| *period > 0).unwrap_or(PERIOD);
    // Shares go from 2 to 262,144, and weights from 1 to 10,000.
    let weight = |shares: u64| 1 + (shares.clamp(2, 262_144) - 2) * 9999 / 262_142;
    let all = [
        ("memory.max", bound(memory.limit())),
        ("memory.low", bound(memory.reservation())),
        ("cpu.max", bound(cpu.quota()).map(|quota| format!("{quota} {period}"))),
        (
            "cpu.weight",
            cpu.shares().filter(|shares| *shares > 0).map(|own| weight(own).to_string()),
        ),
        ("cpu.max.burst", cpu.burst().filter(|burst| *burst > 0).map(|own| own.to_string())),
        ("cpu.idle", bound(cpu.idle())),
        ("pids.max", bound(resources.pids().map(|own| own.limit()))),
    ];
    let mut all =
        Vec::from_iter(all.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?))));
    for (name, value) in resources.unified().iter().flatten() {
        let is_setting =
            !name.contains('/') && !name.starts_with('.') && !name.starts_with("cgroup.");
        ensure!(is_setting, "linux.resources.unified has {name:?}, which is no limit");
        all.push((name.clone(), value.clone()));
    }
    Ok(all)
}
