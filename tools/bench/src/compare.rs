//! What has changed between two results.

use anyhow::{Result, ensure};
use serde::Serialize;

use crate::report::{Better, Figure, Report, Row, Settings, Timing};
use crate::table::{estimate, number};
use crate::{host, runtimes, statistics};

/// The least change that counts, however sure it is.
const THRESHOLD: f64 = 1.05;

/// A figure that is not what it was.
#[derive(Serialize)]
pub struct Change {
    figure: String,
    runtime: String,
    /// `better`, `worse`, or `unsure` where there are too few samples to tell.
    verdict: &'static str,
    /// Whether it is one of Casemate's own, and worse. A peer's change shows that of the machine.
    pub regression: bool,
    detail: String,
}

impl std::fmt::Display for Change {
    fn fmt(&self, to: &mut std::fmt::Formatter) -> std::fmt::Result {
        let verdict = if self.regression { "REGRESSION" } else { self.verdict };
        write!(to, "{verdict:10} {:20} {:18} {}", self.figure, self.runtime, self.detail)
    }
}

impl Report {
    /// Fails unless figures taken with these settings would mean the same as its own.
    pub fn check_settings(&self, new: &Settings) -> Result<()> {
        let Settings { cpus, memory_mib, burst, work } = self.settings;
        ensure!(
            self.settings == *new,
            "it was taken with --cpus {cpus} --memory {memory_mib}M --burst {burst} --work {work}"
        );
        Ok(())
    }

    /// The same for figures that would be taken here, with KVM or without.
    pub fn check_host(&self, has_kvm: bool) -> Result<()> {
        self.check_way(host::timing(has_kvm), host::engine(has_kvm))
    }

    fn check_way(&self, timing: Timing, engine: &str) -> Result<()> {
        ensure!(
            (self.machine.timing, &*self.machine.engine) == (timing, engine),
            "it was taken in another way, on the {} engine. {}",
            self.machine.engine,
            self.machine.timing.meaning()
        );
        Ok(())
    }
}

/// What else than Casemate differs between two results, and could explain a change.
pub fn differences(old: &Report, new: &Report) -> Vec<String> {
    let facts = |report: &Report| {
        let machine = &report.machine;
        [
            ("host", machine.hostname.clone()),
            ("processors", format!("{} × {}", machine.cpus, machine.cpu)),
            ("host's kernel", machine.kernel.clone()),
            ("setting of huge pages", machine.huge_pages.clone()),
            ("file system", machine.scratch.clone()),
            ("guest's kernel", format!("{:.19}", machine.guest_kernel)),
        ]
    };
    let changed = facts(old).into_iter().zip(facts(new)).filter(|(old, new)| old != new);
    changed
        .map(|((what, old), (_, new))| format!("the {what} changed from {old} to {new}"))
        .collect()
}

/// The changes in all that both measured.
pub fn compare(old: &Report, new: &Report) -> Result<Vec<Change>> {
    old.check_settings(&new.settings)?;
    old.check_way(new.machine.timing, &new.machine.engine)?;
    let mut changes = Vec::new();
    let mut shared = 0;
    for figure in &new.figures {
        let Some(former) = old.figure(&figure.name) else { continue };
        for row in figure.tried() {
            let Some(before) = former.row(&row.runtime).filter(|row| row.median.is_some()) else {
                continue;
            };
            shared += 1;
            changes.extend(change([former, figure], before, row).map(|(verdict, detail)| Change {
                figure: figure.name.clone(),
                runtime: row.runtime.clone(),
                verdict,
                regression: verdict == "worse" && runtimes::is_ours(&row.runtime),
                detail,
            }));
        }
    }
    ensure!(shared > 0, "the two have no figure in common");
    Ok(changes)
}

/// A change must be larger than the threshold and than either A/A control, and its interval must
/// leave out 1.
fn change(figures: [&Figure; 2], old: &Row, new: &Row) -> Option<(&'static str, String)> {
    if old.failures.is_empty() && !new.failures.is_empty() {
        return Some(("worse", format!("{} failed, where none did", new.failures.len())));
    }
    let before = number(old.median?.value);
    let after = number(new.median?.value);
    let figure = figures[1];
    let Some(ratio) = statistics::ratio(&new.values(), &old.values()) else {
        return (before != after)
            .then(|| ("unsure", format!("{before} to {after} {}", figure.unit)));
    };
    let size = |ratio: f64| ratio.max(1.0 / ratio);
    let noise = figures.iter().filter_map(|figure| figure.noise()).map(|noise| size(noise.value));
    if size(ratio.value) <= noise.fold(THRESHOLD, f64::max) {
        return None;
    }
    let verdict = match ratio.interval {
        None => "unsure",
        Some([low, high]) if (low..=high).contains(&1.0) => return None,
        Some(_) if (ratio.value > 1.0) == (figure.better == Better::Higher) => "better",
        Some(_) => "worse",
    };
    Some((verdict, format!("{before} to {after} {}: × {}", figure.unit, estimate(ratio))))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::tests::{fixture, set};

    fn verdicts(changed: &[(&str, &str, &[f64])]) -> Vec<(&'static str, bool)> {
        let mut new = fixture();
        changed.iter().for_each(|(figure, runtime, values)| set(&mut new, figure, runtime, values));
        let changes = compare(&fixture(), &new).unwrap();
        changes.iter().map(|change| (change.verdict, change.regression)).collect()
    }

    #[test]
    fn a_longer_time_or_a_lower_rate_is_a_regression() {
        let five = |value| [value; 5];
        assert_eq!(verdicts(&[("start", "casemate-vmm", &five(60.0))]), [("worse", true)]);
        assert_eq!(verdicts(&[("start", "casemate-vmm", &five(40.0))]), [("better", false)]);
        assert_eq!(verdicts(&[("vsock.out", "casemate-vmm", &five(150.0))]), [("worse", true)]);
        assert_eq!(verdicts(&[("start", "firecracker", &five(150.0))]), [("worse", false)]);
    }

    #[test]
    fn a_change_must_be_large_and_sure() {
        assert_eq!(verdicts(&[]), []);
        assert_eq!(verdicts(&[("start", "casemate-vmm", &[52.0; 9])]), []);
        assert_eq!(verdicts(&[("start", "casemate-vmm", &[30.0, 30.0, 60.0, 90.0, 90.0])]), []);
        assert_eq!(verdicts(&[("start", "casemate-vmm", &[500.0])]), [("unsure", false)]);
    }

    #[test]
    fn a_change_within_the_noise_of_the_control_does_not_count() {
        let control = ("start", "casemate-again", &[70.0, 120.0, 130.0][..]);
        assert_eq!(verdicts(&[("start", "casemate-vmm", &[60.0; 5]), control]), []);
    }

    #[test]
    fn a_rise_from_nothing_is_shown() {
        let mut old = fixture();
        set(&mut old, "start", "casemate-vmm", &[0.0; 5]);
        assert_eq!(compare(&old, &fixture()).unwrap()[0].verdict, "unsure");
    }

    #[test]
    fn a_new_failure_is_a_regression() {
        let mut new = fixture();
        new.figures[1].rows.last_mut().unwrap().failures.push("it ended".into());
        assert!(compare(&fixture(), &new).unwrap()[0].regression);
    }

    #[test]
    fn another_machine_is_pointed_out() {
        let mut new = fixture();
        assert_eq!(differences(&fixture(), &new), [""; 0]);
        new.machine.hostname = "other".into();
        assert_eq!(differences(&fixture(), &new), ["the host changed from made-up to other"]);
    }

    #[test]
    fn results_that_do_not_mean_the_same_are_refused() {
        let refusal = |change: fn(&mut Report)| {
            let mut new = fixture();
            change(&mut new);
            compare(&fixture(), &new).err().unwrap().to_string()
        };
        assert!(refusal(|new| new.machine.timing = Timing::Hardware).contains("another way"));
        assert!(refusal(|new| new.settings.cpus = 2).contains("--cpus 1"));
        assert!(refusal(|new| new.figures.clear()).contains("no figure in common"));
    }
}
