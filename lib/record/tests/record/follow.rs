//! A follower that is cut off anywhere, on a log that has been written up to any byte.

use std::fs::File;
use std::io::Write;
use std::iter;
use std::path::Path;

use casemate_record::{Event, Follower};
use proptest::prelude::*;

use crate::Record;

fn log(run: &str, texts: &[String]) -> String {
    let record = Record::new(run);
    for text in texts {
        record.log.append(&Event::LimitsMissing { reason: text.clone() }).unwrap();
    }
    record.read("events.jsonl")
}

fn cursor(line: &str) -> String {
    serde_json::from_str::<serde_json::Value>(line).unwrap()["cursor"].as_str().unwrap().into()
}

fn drain(follower: &mut Follower) -> impl Iterator<Item = String> {
    iter::from_fn(|| follower.poll().unwrap())
}

fn write(directory: &Path, bytes: &[u8]) -> File {
    let mut file = File::create(directory.join("events.jsonl")).unwrap();
    file.write_all(bytes).map(|()| file).unwrap()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn wherever_it_is_cut_off_nothing_is_lost_or_repeated(texts in prop::collection::vec("(?s).{0,12}", 1..5)) {
        let whole = log("run", &texts);
        let directory = tempfile::tempdir().unwrap();
        for written in 0..=whole.len() {
            let (early, late) = whole.as_bytes().split_at(written);
            for taken in 0..=texts.len() {
                let mut file = write(directory.path(), early);
                let mut got: Vec<_> = drain(&mut Follower::open(directory.path(), None).unwrap()).take(taken).collect();
                let mut second = Follower::open(directory.path(), got.last().map(|line| cursor(line)).as_deref()).unwrap();
                got.extend(drain(&mut second));
                file.write_all(late).unwrap();
                got.extend(drain(&mut second));
                prop_assert!(got.iter().eq(whole.split_terminator('\n')), "{written} bytes, {taken} events");
            }
        }
    }
}

#[test]
fn a_cursor_of_another_log_or_of_an_event_that_is_not_there_is_refused() {
    let texts = vec![String::new(); 3];
    let directory = tempfile::tempdir().unwrap();
    let own = log("own", &texts);
    let other = log("other", &texts);
    write(directory.path(), own.trim_end().as_bytes());
    let open = |line: &str| Follower::open(directory.path(), Some(&cursor(line))).is_ok();
    let opened = Vec::from_iter(own.lines().chain(other.lines()).map(open));
    assert_eq!(opened, [true, true, false, false, false, false]);
}

#[test]
fn it_never_goes_past_an_event_that_is_missing_or_damaged() {
    let whole = log("run", &vec![String::new(); 3]);
    let directory = tempfile::tempdir().unwrap();
    let second = whole.split_inclusive('\n').nth(1).unwrap();
    for damage in ["", "{\n", &" ".repeat(2 << 20)] {
        write(directory.path(), whole.replace(second, damage).as_bytes());
        let mut follower = Follower::open(directory.path(), None).unwrap();
        assert!(follower.poll().unwrap().is_some());
        assert!(follower.poll().is_err() && follower.poll().is_err());
    }
}
