//! Runs each target on the inputs that are kept for it, and on seeded changes to them.
#![cfg(test)]

use std::fs;
use std::path::Path;

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{RngSeed, TestRunner};

fn run(name: &str, target: fn(&[u8])) {
    let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("inputs").join(name);
    let mut paths = Vec::from_iter(fs::read_dir(directory).unwrap().map(|own| own.unwrap().path()));
    paths.sort();
    let inputs = Vec::from_iter(paths.iter().map(|path| fs::read(path).unwrap()));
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

macro_rules! targets {
    ($($name:ident),*) => {$(
        #[test]
        fn $name() {
            run(stringify!($name), casemate_fuzz::$name);
        }
    )*};
}

targets!(
    answers, bodies, files, hello, layers, paths, pci, protocol, record, requests, virtqueues,
    vsock
);
