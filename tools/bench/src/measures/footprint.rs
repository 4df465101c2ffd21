//! What an idle sandbox takes from the host.

use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result, ensure};

use super::{Measure, Trial, anything, figure, vmms};
use crate::instance::Instance;
use crate::processes::{Memory, kib};
use crate::report::Figure;
use crate::runtimes::{Job, Kind};

/// For what follows a start to be over. A guest reports its free pages after two seconds.
const SETTLE: Duration = Duration::from_secs(3);
const WINDOW: Duration = Duration::from_secs(2);
/// What the host must have to spare, beyond a guest's whole RAM, before one more is started.
const RESERVE_MIB: u32 = 512;

pub(super) const RESIDENT: Measure = Measure {
    name: "resident",
    figures: |_| {
        vec![figure("resident", "KiB", "The VMM's resident memory, without the guest's RAM")]
    },
    skip_reason: vmms,
    trial: |trial| {
        let instance = trial.start(&Job::default())?;
        let up = instance.mark();
        let memory = memory_of(trial, &instance)?;
        trial.add_sample_between("resident", memory.resident as f64, instance.start, up);
        Ok(())
    },
    is_slow: false,
};

pub(super) const MEMORY: Measure = Measure {
    name: "memory",
    figures: |options| options.sandboxes.iter().flat_map(|count| memory_figures(*count)).collect(),
    skip_reason: anything,
    trial: memory,
    is_slow: true,
};

pub(super) const IDLE: Measure = Measure {
    name: "idle",
    figures: |_| vec![figure("idle", "%", "An idle sandbox's share of one processor")],
    skip_reason: anything,
    trial: idle,
    is_slow: true,
};

fn memory_figures(count: usize) -> Vec<Figure> {
    let named = |part, title: &str| figure(&format!("memory.{part}.{count}"), "MiB", title);
    let mut figures = vec![
        named("host", &format!("Each of {count}: proportional size, without the guest's RAM")),
        named("whole", &format!("Each of {count}: proportional size, guest included")),
        named("available", &format!("Each of {count}: the fall in the host's available memory")),
    ];
    if count > 1 {
        let title = format!("One more sandbox, guest included: the mean from 1 to {count}");
        figures.push(named("more", &title));
    }
    figures
}

fn memory(trial: &mut Trial) -> Result<()> {
    thread::sleep(SETTLE);
    let before = available()?;
    let mut all = Vec::new();
    let mut first = None;
    let wanted = &trial.workspace.options.sandboxes;
    let needed = f64::from(trial.workspace.options.settings.memory_mib + RESERVE_MIB) * 1024.0;
    for count in 1..=wanted.iter().copied().max().unwrap_or(0) {
        ensure!(available()? > needed, "the host has too little memory for {count} sandboxes");
        all.push(trial.start(&Job::default())?);
        if count > 1 && !wanted.contains(&count) {
            continue;
        }
        thread::sleep(SETTLE);
        let fall = before - available()?;
        let mut host = 0.0;
        let mut whole = 0.0;
        for instance in &all {
            let memory = memory_of(trial, instance)?;
            host += memory.proportional as f64;
            whole += (memory.proportional + memory.guest.unwrap_or(0)) as f64;
        }
        let newest = all.last().context("no sandbox")?;
        let start = newest.start;
        let now = newest.mark();
        let more = whole - *first.get_or_insert(whole);
        let parts = [("host", host, count), ("whole", whole, count), ("available", fall, count)];
        for (part, kib, among) in parts.into_iter().chain([("more", more, count - 1)]) {
            if among > 0 {
                let mib = kib / 1024.0 / among as f64;
                trial.add_sample_between(&format!("memory.{part}.{count}"), mib, start, now);
            }
        }
    }
    Ok(())
}

fn memory_of(trial: &Trial, instance: &Instance) -> Result<Memory> {
    let has_guest = matches!(trial.kind, Kind::Casemate | Kind::Vmm);
    let guest_mib = has_guest.then_some(trial.workspace.options.settings.memory_mib);
    let memory = instance.process_tree()?.memory(guest_mib)?;
    ensure!(memory.resident > 0, "it has ended");
    ensure!(!has_guest || memory.guest.is_some(), "no mappings have the size of the guest's RAM");
    Ok(memory)
}

fn available() -> Result<f64> {
    Ok(kib(&fs::read_to_string("/proc/meminfo")?, "MemAvailable:") as f64)
}

fn idle(trial: &mut Trial) -> Result<()> {
    let instance = trial.start(&Job::default())?;
    thread::sleep(SETTLE);
    let process_tree = instance.process_tree()?;
    let from = instance.mark();
    let before = process_tree.processor_time()?;
    thread::sleep(WINDOW);
    let used =
        process_tree.processor_time()?.checked_sub(before).context("a thread ended meanwhile")?;
    let to = instance.mark();
    memory_of(trial, &instance)?;
    let percent = 100.0 * used as f64 / (to.at - from.at).as_nanos() as f64;
    trial.add_sample_between("idle", percent, from, to);
    Ok(())
}
