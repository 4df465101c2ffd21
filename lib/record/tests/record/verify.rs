//! Writes records, damages them, and reads what `verify` says.

use std::fs;

use casemate_record::FaultKind::{self, Added, Changed, Missing, Reordered};
use casemate_record::{Event, Fault, SigningKey, Status, export, verify};
use proptest::prelude::*;

use crate::Record;

const LENGTH: usize = 9;

impl Record {
    fn open() -> Self {
        let record = Self::new("run");
        record.log.append(&record.process_start()).unwrap();
        (2..LENGTH).try_for_each(|_| record.log.append(&Event::GuestReady).map(drop)).unwrap();
        record
    }

    fn sealed() -> Self {
        let record = Self::open();
        record.log.seal(&Event::GuestReady).unwrap();
        record
    }

    fn rewrite(&self, name: &str, change: impl FnOnce(String) -> String) {
        fs::write(self.path().join(name), change(self.read(name))).unwrap();
    }

    fn edit(self, change: impl FnOnce(&mut Vec<String>)) -> Self {
        self.rewrite("events.jsonl", |text| {
            let mut lines = text.split_inclusive('\n').map(String::from).collect();
            change(&mut lines);
            lines.concat()
        });
        self
    }

    #[track_caller]
    fn assert_fault(&self, kind: FaultKind, seq: usize) {
        let result = self.verify();
        let expected = Fault { kind, seq: seq as u64 };
        assert_eq!((result.status, result.fault), (Status::Broken, Some(expected)));
    }
}

#[test]
fn a_sealed_record_and_its_export_are_whole() {
    let record = Record::sealed();
    let copy = tempfile::tempdir().unwrap();
    assert_eq!(record.verify().status, Status::Whole);
    export(record.path(), copy.path()).unwrap();
    assert_eq!(verify(copy.path(), Some(&record.key), true, None).unwrap().status, Status::Whole);
    assert!(export(record.path(), copy.path()).is_err());
}

#[test]
fn a_changed_missing_or_reordered_event_is_named() {
    for at in 0..LENGTH {
        Record::sealed().edit(|lines| lines[at].insert(1, ' ')).assert_fault(Changed, at);
        Record::sealed().edit(|lines| drop(lines.remove(at))).assert_fault(Missing, at);
    }
    for at in 0..LENGTH - 1 {
        Record::sealed().edit(|lines| lines.swap(at, LENGTH - 1)).assert_fault(Reordered, at);
    }
}

#[test]
fn an_added_event_is_named() {
    for at in 0..=LENGTH {
        let record = Record::sealed().edit(|lines| lines.insert(at, "{}\n".into()));
        record.assert_fault(Added, at);
    }
    let repeated = Record::sealed().edit(|lines| lines.insert(4, lines[3].clone()));
    repeated.assert_fault(Added, 4);
}

#[test]
fn forged_leaves_cannot_move_the_blame() {
    let record = Record::sealed().edit(|lines| lines[5].insert(1, ' '));
    fs::write(record.path().join("leaves"), [0; 32 * LENGTH]).unwrap();
    let result = record.verify();
    assert_eq!((result.status, result.fault), (Status::Broken, None));
}

#[test]
fn an_open_log_is_unsealed_and_its_signed_part_is_still_guarded() {
    let record = Record::open();
    record.log.checkpoint().unwrap();
    record.log.append(&Event::GuestReady).unwrap();
    let result = record.verify();
    assert_eq!((result.status, result.events, result.unsigned_events), (Status::Unsealed, 8, 1));
    record.edit(|lines| lines.truncate(3)).assert_fault(Missing, 3);
}

#[test]
fn an_open_checkpoint_cannot_be_passed_off_as_sealed() {
    let record = Record::open();
    record.log.checkpoint().unwrap();
    record.rewrite("checkpoint", |text| text.replace("\nopen\n", "\nsealed\n"));
    assert_eq!(record.verify().status, Status::Broken);
}

#[test]
fn a_record_signed_by_a_stranger_is_never_whole() {
    let record = Record::sealed();
    let ours = SigningKey::generate().unwrap();
    let status = |key, required| verify(record.path(), key, required, None).unwrap().status;
    assert_eq!(status(None, false), Status::UnknownKey);
    assert_eq!(status(Some(ours.public()), false), Status::UnknownKey);
    assert_eq!(status(Some(ours.public()), true), Status::Broken);
}

#[test]
fn a_changed_or_missing_blob_is_found() {
    let record = Record::sealed();
    let blob = fs::read_dir(record.path().join("blobs")).unwrap().next().unwrap().unwrap().path();
    fs::write(&blob, "false\0").unwrap();
    assert!(record.verify().message.contains("blob that event 0 names"));
    fs::remove_file(&blob).unwrap();
    assert_eq!(record.verify().status, Status::Broken);
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(64))]

    #[test]
    fn no_flipped_bit_goes_unseen(at: prop::sample::Index, bit in 0..8u8) {
        let record = Record::sealed();
        let path = record.path().join("events.jsonl");
        let mut bytes = fs::read(&path).unwrap();
        *at.get_mut(&mut bytes) ^= 1 << bit;
        fs::write(&path, bytes).unwrap();
        prop_assert_eq!(record.verify().status, Status::Broken);
    }
}
