//! Silence is not success: what a signed record leaves out counts against its claim.

use casemate_record::Assumption::*;
use casemate_record::{Assumption, Claim, EVENTS_FILE, Event, Outcome, assess};

const CHECKED: [Assumption; 7] = [Isolation, Jails, Descriptors, Engine, Broker, Policy, Recorder];

fn beat(checked: &[Assumption], last: bool) -> Event {
    Event::MonitorHeartbeat { checked: checked.into(), since_ms: 5, limit_ms: 5, last }
}

fn claim(events: impl IntoIterator<Item = Event>, is_sealed: bool) -> (Claim, Vec<Assumption>) {
    let record = crate::Record::new("run");
    record.log.add_blob(b"true\0").unwrap();
    let limits = Event::LimitsSet { cgroup: 2, memory_mib: 1, cpus: 1, threads: 1 };
    for event in [limits].into_iter().chain(events) {
        record.log.append(&event).unwrap();
    }
    if is_sealed {
        record.log.seal(&Event::RunEnd { outcome: Outcome::Finished, reason: None }).unwrap();
    }
    let answer = assess(record.path(), &record.verify()).unwrap();
    (answer.claim, answer.faults.iter().map(|fault| fault.assumption).collect())
}

#[test]
fn held_needs_each_check_a_last_heartbeat_and_the_seal() {
    assert_eq!(claim([beat(&CHECKED, true)], true), (Claim::Held, vec![]));
    assert_eq!(claim([beat(&CHECKED, false)], true), (Claim::Unknown, vec![Monitor]));
    assert_eq!(claim([beat(&CHECKED, true)], false), (Claim::Unknown, vec![Record]));
    for missing in CHECKED {
        let rest: Vec<_> = CHECKED.into_iter().filter(|own| *own != missing).collect();
        assert_eq!(claim([beat(&rest, true)], true), (Claim::Unknown, vec![missing]));
    }
}

#[test]
fn a_command_before_the_first_check_is_unknown() {
    let start = crate::Record::new("run").process_start();
    assert_eq!(claim([start, beat(&CHECKED, true)], true), (Claim::Unknown, vec![Monitor]));
}

#[test]
fn a_malformed_event_is_a_fault_and_an_unknown_kind_is_not() {
    for (kind, is_fault) in [("net.novel", false), ("net.close", true), ("run.end", true)] {
        let record = crate::Record::new("run");
        let line = format!("{{\"seq\":0,\"time\":\"\",\"kind\":\"{kind}\"}}\n");
        std::fs::write(record.path().join(EVENTS_FILE), line).unwrap();
        let faults = assess(record.path(), &record.verify()).unwrap().faults;
        let is_unread = faults.iter().any(|fault| fault.detail.contains("cannot read"));
        assert_eq!(is_unread, is_fault, "{kind}");
    }
}

#[test]
fn a_breach_outranks_a_missing_seal() {
    let breach =
        Event::AssumptionFail { assumption: Jails, effect: Claim::Breached, detail: String::new() };
    assert_eq!(claim([breach], false), (Claim::Breached, vec![Jails, Record]));
}
