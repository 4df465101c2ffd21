//! Works out what can be claimed about a run, from its record alone.

use std::collections::BTreeSet;
use std::io;
use std::path::Path;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{ASSUMPTIONS, Assumption, CLAIM, Owner, Settled, Status, Verification, Witnessed};
use crate::{Entry, Event, Reset, ResetResult, variant_name};

/// The most faults that are listed for one assumption with one effect.
const FAULT_LIMIT: usize = 8;
/// The seconds by which a collector's clock may be ahead of the runner's.
const CLOCK_SLACK: i64 = 300;

/// Whether containment held. The greatest that applies wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum Claim {
    /// Each run-time assumption was checked, and held.
    Held,
    /// Nothing failed, but less can be said.
    Narrowed,
    /// Part of the run was not watched, or the record cannot be trusted.
    Unknown,
    /// A control was seen not to be in force.
    Breached,
}

/// The claim, with its reasons.
#[derive(Debug, Serialize)]
pub struct Assessment {
    /// The answer.
    pub claim: Claim,
    /// What can be said.
    pub statement: String,
    /// Why it is not `held`, the gravest first.
    pub faults: Vec<ClaimFault>,
    /// The whole register.
    pub assumptions: Vec<AssumptionState>,
}

/// One reason for which the claim is not `held`.
#[derive(Debug, Serialize)]
pub struct ClaimFault {
    /// The assumption at fault.
    pub assumption: Assumption,
    /// Who answers for it.
    pub owner: Owner,
    /// What it makes of the claim.
    pub effect: Claim,
    /// What was seen.
    pub detail: String,
    /// The event that shows it, if one does.
    pub seq: Option<u64>,
}

/// How one assumption fared.
#[derive(Debug, Serialize)]
pub struct AssumptionState {
    /// Which.
    pub assumption: Assumption,
    /// Who answers for it.
    pub owner: Owner,
    /// A [`Claim`], or `assumed` if it is settled at design time, or `unused` if it does not apply.
    pub state: String,
}

#[derive(Default)]
struct Tally {
    faults: Vec<ClaimFault>,
    /// Those that apply to this run, and those that were seen to hold.
    wanted: BTreeSet<Assumption>,
    checked: BTreeSet<Assumption>,
    has_heartbeat: bool,
    has_last_heartbeat: bool,
    /// The name of the policy's blob, and the time of the last event.
    policy: String,
    end: Option<Timestamp>,
}

/// `record` is what [`verify`](crate::verify) said of `directory`.
pub fn assess(directory: &Path, record: &Verification) -> io::Result<Assessment> {
    assess_with(directory, record, drop)
}

/// The same, and passes each line on to `visit`, which saves a second pass over a large record.
/// Nothing of a broken record is read.
pub fn assess_with(
    directory: &Path,
    record: &Verification,
    mut visit: impl FnMut(serde_json::Result<Entry>),
) -> io::Result<Assessment> {
    use Assumption::*;
    let mut tally = Tally::default();
    tally.wanted.extend([Isolation, Jails, Descriptors, Engine, Broker, Policy, Recorder]);
    tally.wanted.extend([Monitor, Record, Limits]);
    if record.status != Status::Whole {
        tally.fault(Record, Claim::Unknown, record.message.clone(), None);
    }
    if record.status != Status::Broken {
        for line in crate::events(directory)? {
            let entry = Entry::parse(&line?);
            match &entry {
                // Anyone could have written it.
                _ if record.status == Status::UnknownKey => {}
                Ok(entry) => tally.weigh(entry),
                Err(_) => {
                    let why = "it has an event that this Casemate cannot read";
                    tally.fault(Record, Claim::Unknown, why.into(), None);
                }
            }
            visit(entry);
        }
    }
    if record.witness.key.is_some() {
        tally.wanted.insert(Witness);
    }
    if record.status == Status::Whole {
        tally.conclude();
        tally.weigh_cosignature(&record.witness, max_lag(directory, &tally.policy));
    }
    Ok(tally.into_assessment(record.status == Status::Whole))
}

/// That of the policy's collector, in seconds.
fn max_lag(directory: &Path, policy: &str) -> i64 {
    let policy = crate::stored_policy::<serde_json::Value>(directory, policy).ok();
    policy.and_then(|policy| policy["collector"]["max_lag"]["secs"].as_i64()).unwrap_or(0)
}

impl Tally {
    fn weigh(&mut self, entry: &Entry) {
        use Assumption::*;
        let seq = Some(entry.seq);
        match entry.event {
            Event::RunEnd { .. } => self.end = entry.timestamp(),
            Event::RunStart { engine, ref policy, .. } => {
                self.policy.clone_from(policy);
                if engine != crate::Engine::Kvm {
                    let detail = format!("it ran on the {} engine", variant_name(&engine));
                    self.fault(Isolation, Claim::Narrowed, detail, seq);
                }
            }
            Event::LimitsSet { .. } => drop(self.checked.insert(Limits)),
            Event::LimitsMissing { ref reason } => {
                self.fault(Limits, Claim::Narrowed, reason.clone(), seq)
            }
            Event::GpuReset { ref address, when, result, .. } => {
                self.wanted.extend([Iommu, DeviceReset]);
                if result != ResetResult::Done {
                    let when = variant_name(&when);
                    let result = variant_name(&result);
                    let detail = format!("the reset of {address} {when} the run: {result}");
                    self.fault(DeviceReset, Claim::Narrowed, detail, seq);
                } else if when == Reset::After {
                    self.checked.insert(DeviceReset);
                }
            }
            Event::MonitorHeartbeat { ref checked, since_ms, limit_ms, last } => {
                self.wanted.extend(checked);
                self.checked.extend(checked);
                self.has_heartbeat = true;
                self.has_last_heartbeat = last;
                if since_ms > limit_ms {
                    let detail =
                        format!("no heartbeat for {since_ms} ms, where {limit_ms} are allowed");
                    self.fault(Monitor, Claim::Unknown, detail, seq);
                }
            }
            Event::AssumptionFail { assumption, effect, ref detail } => {
                self.fault(assumption, effect.max(Claim::Narrowed), detail.clone(), seq);
            }
            Event::ProcessStart { .. } if !self.has_heartbeat => {
                self.fault(Monitor, Claim::Unknown, "a command ran before any check".into(), seq);
            }
            _ => {}
        }
    }

    /// What a whole record lacks counts against it.
    fn conclude(&mut self) {
        use Assumption::*;
        if !self.has_last_heartbeat {
            self.fault(Monitor, Claim::Unknown, "there was no check at the end".into(), None);
        }
        if !self.checked.contains(&Limits) && self.effect(Limits).is_none() {
            self.fault(Limits, Claim::Narrowed, "no limits were set".into(), None);
        }
        self.checked.extend([Monitor, Record, Witness]);
        for assumption in &self.wanted - &self.checked {
            if self.effect(assumption).is_none() {
                self.fault(assumption, Claim::Unknown, "it was never checked".into(), None);
            }
        }
    }

    fn weigh_cosignature(&mut self, witness: &crate::Witness, max_lag: i64) {
        let time = witness.time.as_deref().and_then(|time| time.parse::<Timestamp>().ok());
        let delay =
            time.zip(self.end).map_or(i64::MAX, |(time, end)| time.duration_since(end).as_secs());
        if witness.conflict {
            let detail = "its key has signed another history of this run".into();
            return self.fault(Assumption::Witness, Claim::Unknown, detail, None);
        }
        let detail = match witness.status {
            _ if witness.key.is_none() => return,
            Witnessed::Witnessed if delay <= max_lag.saturating_add(CLOCK_SLACK) => return,
            Witnessed::Witnessed => format!("its seal was cosigned {delay} s after its end"),
            _ => format!("{} events are cosigned, and the seal is not", witness.events),
        };
        self.fault(Assumption::Witness, Claim::Narrowed, detail, None);
    }

    fn fault(&mut self, assumption: Assumption, effect: Claim, detail: String, seq: Option<u64>) {
        let alike =
            self.faults.iter().filter(|own| (own.assumption, own.effect) == (assumption, effect));
        if alike.count() < FAULT_LIMIT {
            let owner = assumption.entry().owner;
            self.faults.push(ClaimFault { assumption, owner, effect, detail, seq });
        }
    }

    fn effect(&self, assumption: Assumption) -> Option<Claim> {
        self.faults.iter().filter(|own| own.assumption == assumption).map(|own| own.effect).max()
    }

    fn into_assessment(mut self, is_whole: bool) -> Assessment {
        self.faults.sort_by_key(|fault| std::cmp::Reverse(fault.effect));
        let claim = self.faults.first().map_or(Claim::Held, |fault| fault.effect);
        let at_fault =
            || ASSUMPTIONS.iter().filter(|own| self.effect(own.assumption) == Some(claim));
        let names = Vec::from_iter(at_fault().map(|own| own.assumption.name())).join(", ");
        let statement = match claim {
            Claim::Held | Claim::Narrowed => {
                let caveats = at_fault().filter_map(|own| own.caveat);
                Vec::from_iter([CLAIM].into_iter().chain(caveats)).join(" ")
            }
            Claim::Unknown => {
                format!("Whether containment held cannot be told. In doubt: {names}.")
            }
            Claim::Breached => format!("Containment did not hold. Seen to fail: {names}."),
        };
        let assumptions = ASSUMPTIONS.iter().map(|entry| {
            let state = match self.effect(entry.assumption) {
                Some(effect) => variant_name(&effect),
                None if entry.settled == Settled::DesignTime => "assumed".into(),
                None if !self.wanted.contains(&entry.assumption) => "unused".into(),
                None if is_whole => "held".into(),
                None => "unknown".into(),
            };
            AssumptionState { assumption: entry.assumption, owner: entry.owner, state }
        });
        Assessment { claim, statement, assumptions: assumptions.collect(), faults: self.faults }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_seal_that_was_cosigned_long_after_the_run_narrows_the_claim() {
        for (time, effect) in [("00:06:00", None), ("00:06:01", Some(Claim::Narrowed))] {
            let mut tally = Tally { end: "2030-01-01T00:00:00Z".parse().ok(), ..Tally::default() };
            let key = Some(String::new());
            let time = Some(format!("2030-01-01T{time}Z"));
            let status = Witnessed::Witnessed;
            let witness = crate::Witness { status, key, time, ..Default::default() };
            tally.weigh_cosignature(&witness, 60);
            assert_eq!(tally.effect(Assumption::Witness), effect);
        }
    }
}
