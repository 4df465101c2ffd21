//! What a collector's copy cosigns, and what it does not.

use std::fs;

use casemate_record::{Event, Replica, ReplicaError, SigningKey, Status, Witnessed, verify};

use crate::Record;

struct Pair {
    copy: tempfile::TempDir,
    runner: SigningKey,
    witness: SigningKey,
}

impl Pair {
    fn new() -> Self {
        let runner = SigningKey::generate().unwrap();
        let witness = SigningKey::generate_cosigner().unwrap();
        Self { copy: tempfile::tempdir().unwrap(), runner, witness }
    }

    fn open(&self) -> Replica {
        Replica::open(self.copy.path(), "run", "owner").unwrap()
    }

    /// A history of the run: its events, and its checkpoint after each of them. The last is sealed.
    fn history(&self, length: usize) -> (Vec<u8>, Vec<String>) {
        let record = Record::signed_by("run", self.runner.expose().parse().unwrap());
        let step = |number| {
            match number < length {
                true => record.log.append(&Event::GuestReady).and(record.log.checkpoint()).unwrap(),
                false => record.log.seal(&Event::GuestReady).unwrap(),
            };
            record.read("checkpoint")
        };
        let checkpoints = (1..=length).map(step).collect();
        (record.read("events.jsonl").into(), checkpoints)
    }

    /// Each time in a copy that is opened anew, as after a restart.
    fn cosign(&self, checkpoint: &str) -> &'static str {
        match self.open().cosign(checkpoint, self.runner.public(), &self.witness) {
            Ok(_) => "cosigned",
            Err(ReplicaError::OutOfSync(_)) => "late",
            Err(ReplicaError::Rejected(_)) => "refused",
            Err(other) => panic!("{other}"),
        }
    }
}

#[test]
fn it_cosigns_one_history_in_order_and_keeps_the_proof_of_another() {
    let pair = Pair::new();
    let (events, own) = pair.history(4);
    let (_, other) = pair.history(4);
    let (_, shorter) = pair.history(1);
    let (start, rest) = events.split_at(7);
    pair.open().append(0, start).unwrap();
    assert!(matches!(pair.open().append(0, start), Err(ReplicaError::OutOfSync(_))));
    pair.open().append(7, rest).unwrap();
    let answers = [&own[1], &own[1], &own[0]].map(|note| pair.cosign(note));
    assert_eq!(answers, ["cosigned", "cosigned", "late"]);
    assert!(!pair.copy.path().join("conflict").exists());
    // The first time, it may be the copy's latest events that are wrong.
    assert_eq!(pair.cosign(&other[2]), "late");
    for note in [&other[0], &other[1], &other[3], &shorter[0]] {
        assert_eq!(pair.cosign(note), "refused");
    }
    assert_eq!(fs::read_to_string(pair.copy.path().join("conflict")).unwrap(), other[0]);

    let held = pair.open().length().unwrap();
    pair.open().append(held, &events[usize::try_from(held).unwrap()..]).unwrap();
    let answers = [&own[3], &own[3], &other[3]].map(|note| pair.cosign(note));
    assert_eq!(answers, ["cosigned", "cosigned", "refused"]);
    assert!(pair.open().append(events.len() as u64, b"more\n").is_err());
    let result =
        verify(pair.copy.path(), Some(pair.runner.public()), true, Some(pair.witness.public()))
            .unwrap();
    assert_eq!((result.status, result.witness.status), (Status::Whole, Witnessed::Witnessed));
    assert!(result.witness.conflict);
}

#[test]
fn a_run_belongs_to_its_first_token_and_its_first_key() {
    let mut pair = Pair::new();
    let (events, own) = pair.history(2);
    pair.open().append(0, &events).unwrap();
    assert_eq!(pair.cosign(&own[0]), "cosigned");
    assert!(Replica::open(pair.copy.path(), "run", "stranger").is_err());
    pair.runner = SigningKey::generate().unwrap();
    assert_eq!(pair.cosign(&own[1]), "refused");
    let (_, other) = pair.history(2);
    let refusal = pair.open().cosign(&other[1], pair.runner.public(), &pair.witness).unwrap_err();
    assert!(refusal.to_string().contains("another key"));
}

#[test]
fn events_that_a_power_cut_has_damaged_are_asked_for_again_and_are_no_conflict() {
    let pair = Pair::new();
    let (events, own) = pair.history(2);
    pair.open().append(0, &vec![0; events.len()]).unwrap();
    assert_eq!(pair.cosign(&own[1]), "late");
    pair.open().append(0, &events).unwrap();
    assert_eq!(pair.cosign(&own[1]), "cosigned");
    assert!(!pair.copy.path().join("conflict").exists());
}

#[test]
fn a_copy_whose_stored_tree_is_damaged_is_not_opened() {
    let pair = Pair::new();
    let path = pair.copy.path().join("replica.json");
    pair.open();
    let state = fs::read_to_string(&path).unwrap();
    fs::write(&path, state.replace(r#""size":0"#, r#""size":1"#)).unwrap();
    assert!(matches!(Replica::open(pair.copy.path(), "run", "owner"), Err(ReplicaError::Io(_))));
}
