//! The machine that the figures come from, and its clocks.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::SystemTime;
use std::{env, thread};

use anyhow::{Context, Result};

use crate::options::Installation;
use crate::processes::kib;
use crate::report::{Machine, Timing};

/// The lab sets this to `emulated` or `instruction-counted`.
const LAB: &str = "CASEMATE_LAB";
/// And this to a file that is kept outside it.
const LAB_CLOCK: &str = "CASEMATE_LAB_CLOCK";

/// The time of day, even where the machine's own clocks count instructions.
pub(crate) struct WallClock(Option<File>);

impl WallClock {
    pub(crate) fn new() -> Result<Self> {
        let outside = env::var_os(LAB_CLOCK).filter(|_| counts_instructions());
        Ok(Self(outside.map(File::create).transpose().context("cannot write to the lab's clock")?))
    }

    pub(crate) fn now(&self) -> Option<SystemTime> {
        match &self.0 {
            // Whatever keeps the file stamps it by its own clock.
            Some(file) => file.write_at(b".", 0).and_then(|_| file.metadata()?.modified()).ok(),
            None => (!counts_instructions()).then(SystemTime::now),
        }
    }
}

/// Whether this is the emulated server of `cargo xtask lab`.
pub fn is_lab() -> bool {
    env::var_os(LAB).is_some()
}

fn counts_instructions() -> bool {
    env::var_os(LAB).is_some_and(|mode| mode == "instruction-counted")
}

pub(crate) fn timing(has_kvm: bool) -> Timing {
    match (counts_instructions(), is_lab() || !has_kvm) {
        (true, _) => Timing::InstructionCounted,
        (false, true) => Timing::Emulated,
        (false, false) => Timing::Hardware,
    }
}

pub(crate) fn engine(has_kvm: bool) -> &'static str {
    if has_kvm { "kvm" } else { "emulated" }
}

pub(crate) fn describe(installation: &Installation, scratch: &Path) -> Machine {
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    let cpu = read("/proc/cpuinfo");
    let system = rustix::system::uname();
    let field = |name| {
        let line = cpu.lines().find(|line| line.starts_with(name));
        line.and_then(|line| line.split_once(':')).map_or("", |(_, value)| value.trim())
    };
    let huge_pages = read("/sys/kernel/mm/transparent_hugepage/enabled");
    Machine {
        timing: timing(installation.has_kvm),
        engine: engine(installation.has_kvm).into(),
        hostname: system.nodename().to_string_lossy().into(),
        cpu: field("model name").into(),
        cpus: thread::available_parallelism().map_or(1, usize::from),
        memory_mib: kib(&read("/proc/meminfo"), "MemTotal:") >> 10,
        nested: field("flags").split(' ').any(|flag| flag == "hypervisor"),
        kernel: system.release().to_string_lossy().into(),
        huge_pages: huge_pages.split(['[', ']']).nth(1).unwrap_or("never").into(),
        scratch: file_system(&read("/proc/self/mounts"), scratch),
        guest_kernel: installation.kernel.image.digest.clone(),
    }
}

/// The type of the last, deepest mount above `path`.
fn file_system(mounts: &str, path: &Path) -> String {
    let mounts = mounts.lines().map(|line| line.split(' ').skip(1));
    let mounts = mounts.filter_map(|mut words| words.next().zip(words.next()));
    let above = mounts.filter(|(place, _)| path.starts_with(place));
    above.max_by_key(|(place, _)| place.len()).map_or("unknown", |(_, kind)| kind).into()
}
