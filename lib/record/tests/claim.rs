//! Silence is not success: what a signed record leaves out counts against its claim.
#![allow(clippy::unwrap_used)]

use casemate_record::Assumption::*;
use casemate_record::{Assumption, Claim, Event, Log, Outcome, SigningKey, assess, verify};

const CHECKED: [Assumption; 7] = [Isolation, Jails, Descriptors, Engine, Broker, Policy, Recorder];

fn beat(checked: &[Assumption], last: bool) -> Event {
    Event::MonitorHeartbeat { checked: checked.into(), since_ms: 5, limit_ms: 5, last }
}

fn claim(events: impl IntoIterator<Item = Event>, is_sealed: bool) -> (Claim, Vec<Assumption>) {
    let directory = tempfile::tempdir().unwrap();
    let key = SigningKey::generate().unwrap();
    let public = key.public().clone();
    let log = Log::create(directory.path(), "run", key).unwrap();
    log.add_blob(b"").unwrap();
    let limits = Event::LimitsSet { cgroup: 2, memory_mib: 1, cpus: 1, threads: 1 };
    [limits].into_iter().chain(events).try_for_each(|event| log.append(&event).map(drop)).unwrap();
    if is_sealed {
        log.seal(&Event::RunEnd { outcome: Outcome::Finished, reason: None }).unwrap();
    }
    let answer =
        assess(directory.path(), &verify(directory.path(), Some(&public), true, None).unwrap())
            .unwrap();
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
    let (command, user, workdir) = Default::default();
    let args = "sha256:e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855".into();
    let start = Event::ProcessStart {
        process: 0,
        container: 0,
        args,
        command,
        user,
        workdir,
        terminal: false,
    };
    assert_eq!(claim([start, beat(&CHECKED, true)], true), (Claim::Unknown, vec![Monitor]));
}

#[test]
fn a_malformed_event_is_a_fault_and_an_unknown_kind_is_not() {
    for (kind, is_fault) in [("net.novel", false), ("net.close", true), ("run.end", true)] {
        let directory = tempfile::tempdir().unwrap();
        let directory = directory.path();
        let key = SigningKey::generate().unwrap();
        let public = key.public().clone();
        Log::create(directory, "run", key).unwrap();
        let line = format!("{{\"seq\":0,\"time\":\"\",\"kind\":\"{kind}\"}}\n");
        std::fs::write(directory.join(casemate_record::EVENTS_FILE), line).unwrap();
        let record = verify(directory, Some(&public), true, None).unwrap();
        let faults = assess(directory, &record).unwrap().faults;
        assert_eq!(
            faults.iter().any(|fault| fault.detail.contains("cannot read")),
            is_fault,
            "{kind}"
        );
    }
}

#[test]
fn a_breach_outranks_a_missing_seal() {
    let breach =
        Event::AssumptionFail { assumption: Jails, effect: Claim::Breached, detail: String::new() };
    assert_eq!(claim([breach], false), (Claim::Breached, vec![Jails, Record]));
}
