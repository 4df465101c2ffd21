//! Runs each target on the inputs that are kept for it, and on seeded changes to them.
#![cfg(test)]

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use casemate_control::{Call, Update};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{RngSeed, TestRunner};
use serde_json::{Value, from_slice, from_value, json};

/// In the order of their names.
fn inputs(name: &str) -> Vec<(PathBuf, Vec<u8>)> {
    let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("inputs").join(name);
    let mut paths = Vec::from_iter(fs::read_dir(directory).unwrap().map(|own| own.unwrap().path()));
    paths.sort();
    paths.into_iter().map(|path| (path.clone(), fs::read(path).unwrap())).collect()
}

fn run(name: &str) {
    let target = casemate_fuzz::target(name).unwrap();
    let (paths, inputs): (Vec<_>, Vec<_>) = inputs(name).into_iter().unzip();
    for (path, input) in paths.iter().zip(&inputs) {
        println!("{}", path.display());
        target(input);
    }
    let rng_seed = RngSeed::Fixed(1);
    let failure_persistence = None;
    let config = ProptestConfig { cases: 100, rng_seed, failure_persistence, ..Default::default() };
    let changes = prop::collection::vec(any::<(Index, u8)>(), 1..4);
    let outcome =
        TestRunner::new(config).run(&(select(inputs), changes), |(mut input, changes)| {
            changes.into_iter().for_each(|(at, byte)| *at.get_mut(&mut input) = byte);
            target(&input);
            Ok(())
        });
    outcome.unwrap();
}

/// The parser names the methods and the updates that it knows when it meets one that it does not.
#[test]
fn each_message_of_the_control_api_has_a_seed_that_parses() {
    let mut seeded = BTreeSet::new();
    for (_, input) in inputs("control") {
        for (at, line) in input.split(|byte| *byte == b'\n').enumerate() {
            let is_valid = if at == 0 {
                from_slice::<Call>(line).is_ok()
            } else {
                from_slice::<Update>(line).is_ok()
            };
            if is_valid {
                let message: Value = from_slice(line).unwrap();
                seeded.insert(message[if at == 0 { "method" } else { "type" }].to_string());
            }
        }
    }
    let methods = from_value::<Call>(json!({ "version": 1, "method": "?" })).unwrap_err();
    let updates = from_value::<Update>(json!({ "type": "?" })).unwrap_err();
    let known = format!("{methods}{updates}");
    let known = known.split('`').skip(1).step_by(2).filter(|name| *name != "?");
    assert_eq!(seeded, known.map(|name| format!("{name:?}")).collect());
}

macro_rules! targets {
    ($($name:ident),*) => {$(
        #[test]
        fn $name() {
            run(stringify!($name));
        }
    )*};
}

targets!(
    bodies, control, files, hello, layers, paths, pci, protocol, record, requests, responses,
    virtqueues, vsock
);
