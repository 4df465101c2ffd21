//! The benchmark on this engine. No figure's size is asserted.

use std::fs;
use std::path::Path;

use casemate_tests::{Run, User, busybox, setting};
use serde_json::Value;

#[test]
fn a_benchmark_stores_its_samples_and_names_the_peer_that_does_not_start() {
    let user = User::new();
    let peer = format!("broken={}", user.file("broken", ""));
    let flags = "bench --measures start --runtimes native,broken,casemate --rounds 1 \
        --timeout 10m --output result.json --html result.html --peer";
    let table = user.casemate(&Vec::from_iter(flags.split(' ').chain([&*peer]))).text(0);
    assert!(table.contains("not measured: it does not start here"), "{table}");

    let result: Value = user.read("result.json").parse().unwrap();
    let samples = |figure: &Value| {
        let rows = figure["rows"].as_array().unwrap().iter();
        Vec::from_iter(rows.map(|row| row["samples"].as_array().unwrap().len()))
    };
    let (start, phases) = result["figures"].as_array().unwrap().split_first().unwrap();
    assert_eq!(samples(start), [1, 0, 1]);
    assert_eq!(Vec::from_iter(phases.iter().map(samples)), [[0, 0, 1]; 5]);
    assert!(user.read("result.html").contains("<svg"));

    let again = user.casemate(&["bench", "--show", "result.json", "--compare", "result.json"]);
    assert_eq!(again.text(0), table + "\nChanges: none\n");
    let counted = include_str!("../../tools/bench/fixtures/result-v1.json");
    let old = user.file("old.json", counted);
    user.casemate(&["bench", "--compare", &old, "--output", &old]).said("taken in another way");
    assert_eq!(fs::read_to_string(old).unwrap(), counted);
    assert_eq!(user.casemate(&["ps", "--all", "--json"]).text(0), "[]\n");
}

#[test]
fn the_benchmarks_program_is_taken_only_from_beside_casemate_and_never_from_a_share() {
    let user = User::new();
    let installed = Path::new(&setting("CASEMATE_TEST_PROGRAM")).with_file_name("");
    let bin = user.path("bin");
    fs::create_dir(&bin).unwrap();
    let install = |name: &str| {
        busybox(&["cp", installed.join(name).to_str().unwrap(), bin.to_str().unwrap()]);
    };
    let run =
        |args: &[&str]| user.command_of(&bin.join("casemate"), args).env("PATH", &installed).run();
    let result = user.file("old.json", include_str!("../../tools/bench/fixtures/result-v1.json"));
    let show = ["bench", "--show", &result];
    install("casemate");
    run(&show).said("bin/casemate-bench is missing").text(2);
    install("casemate-bench");
    run(&show).text(0);

    let script = "! rm /w/casemate-bench && ! touch /w/casemate-drill && touch /w/other";
    let args = ["run", "--share", "bin:/w", "sh", "-c", script];
    user.command_of(&bin.join("casemate"), &args).run().text(0);
    run(&show).said("a sandbox has been able to write there").text(2);
}
