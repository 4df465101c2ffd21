//! What Casemate aims for in the lab, beside Firecracker.

use serde::{Deserialize, Serialize};

use crate::report::{Report, Timing};
use crate::runtimes::{AGAIN, CASEMATE, FIRECRACKER, NATIVE, TEMPLATE, VMM};
use crate::statistics::{self, Estimate};

/// The number of sandboxes at which memory is judged.
pub(crate) const SANDBOXES: usize = 10;

/// One aim, and how it went. Without samples it is neither met nor missed.
#[derive(Serialize, Deserialize)]
pub(crate) struct Target {
    pub(crate) title: String,
    pub(crate) figure: String,
    /// The runtime whose figure it is, and then any that it is divided by.
    pub(crate) runtimes: Vec<String>,
    pub(crate) at_least: Option<f64>,
    pub(crate) at_most: Option<f64>,
    pub(crate) found: Option<Estimate>,
    pub(crate) met: Option<bool>,
}

struct TargetSpec {
    title: &'static str,
    figure: &'static str,
    runtime: &'static str,
    /// The runtime that it is divided by.
    over: Option<&'static str>,
    bound: Bound,
}

enum Bound {
    AtLeast(f64),
    AtMost(f64),
}

const fn spec(
    title: &'static str,
    figure: &'static str,
    runtime: &'static str,
    over: Option<&'static str>,
    bound: Bound,
) -> TargetSpec {
    TargetSpec { title, figure, runtime, over, bound }
}

#[rustfmt::skip]
const SPECS: [TargetSpec; 11] = {
    use Bound::{AtLeast, AtMost};
    [
        spec("The VMM's start, over Firecracker's", "start", VMM, Some(FIRECRACKER), AtMost(0.8)),
        spec("A whole run's start, in lab ms", "start", CASEMATE, None, AtMost(90.0)),
        spec("A whole run's start, over Firecracker's", "start", CASEMATE, Some(FIRECRACKER), AtMost(1.0)),
        spec("A start from a template, over a cold one", "start", TEMPLATE, Some(CASEMATE), AtMost(0.2)),
        spec("The VMM's restore, over Firecracker's", "restore", VMM, Some(FIRECRACKER), AtMost(0.5)),
        spec("The VMM's resident memory, over Firecracker's", "resident", VMM, Some(FIRECRACKER), AtMost(0.5)),
        spec("Host processes of each of 10, in MiB", "memory.host.10", CASEMATE, None, AtMost(8.0)),
        spec("One more idle clone, in MiB", "memory.more.10", TEMPLATE, None, AtMost(12.0)),
        spec("vsock to the host, over Firecracker's", "vsock.out", VMM, Some(FIRECRACKER), AtLeast(1.5)),
        spec("vsock to the guest, over Firecracker's", "vsock.in", VMM, Some(FIRECRACKER), AtLeast(1.5)),
        spec("The speed of computation, over the host's", "compute", NATIVE, Some(CASEMATE), AtLeast(0.98)),
    ]
};

/// Whether a target or its control needs this measure of this runtime.
pub(crate) fn needs(measure: &str, runtime: &str) -> bool {
    let of_measure = |spec: &&TargetSpec| spec.figure.split('.').next() == Some(measure);
    runtime == AGAIN && ["start", "compute"].contains(&measure)
        || SPECS
            .iter()
            .filter(of_measure)
            .any(|spec| spec.runtime == runtime || spec.over == Some(runtime))
}

pub(crate) fn judge(report: &Report) -> Vec<Target> {
    let judge = |spec: &TargetSpec| {
        let values = |runtime| Some(report.figure(spec.figure)?.row(runtime)?.values());
        let found = values(spec.runtime).and_then(|own| match spec.over {
            Some(other) => statistics::ratio(&own, &values(other)?),
            // A time by itself means something only by the lab's clock.
            None if spec.figure == "start"
                && report.machine.timing != Timing::InstructionCounted =>
            {
                None
            }
            None => statistics::median(&own),
        });
        let (at_least, at_most, met) = match spec.bound {
            Bound::AtLeast(least) => (Some(least), None, found.map(|found| found.value >= least)),
            Bound::AtMost(most) => (None, Some(most), found.map(|found| found.value <= most)),
        };
        let title = spec.title.into();
        let figure = spec.figure.into();
        let runtimes = [spec.runtime].into_iter().chain(spec.over).map(String::from).collect();
        Target { title, figure, runtimes, at_least, at_most, found, met }
    };
    SPECS.iter().map(judge).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::tests::{fixture, set};

    #[test]
    fn a_target_is_met_or_missed_only_by_samples() {
        let mut report = fixture();
        let verdicts = |report: &Report| [0, 1, 4, 8].map(|index| report.targets[index].met);
        assert_eq!(verdicts(&report), [Some(true), Some(true), None, Some(true)]);
        report.machine.timing = Timing::Hardware;
        set(&mut report, "start", VMM, &[81.0]);
        set(&mut report, "vsock.out", VMM, &[149.0]);
        assert_eq!(verdicts(&report), [Some(false), None, None, Some(false)]);
        assert!(!report.is_good());
    }
}
