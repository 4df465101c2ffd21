//! The benchmark on this engine. No figure's size is asserted.

use casemate_tests::User;
use serde_json::Value;

#[test]
fn a_benchmark_stores_its_samples_and_names_the_peer_that_does_not_start() {
    let user = User::new();
    let peer = format!("broken={}", user.file("broken", ""));
    let flags = "bench --measures start --runtimes native,broken,casemate --rounds 1 \
        --timeout 10m --output result.json --html result.html --peer";
    let table = user.casemate(&Vec::from_iter(flags.split(' ').chain([&*peer]))).text(0);
    assert!(table.contains("not measured: it does not start here"), "{table}");

    let result: Value =
        serde_json::from_slice(&std::fs::read(user.path("result.json")).unwrap()).unwrap();
    let samples = |figure: &Value| {
        let rows = figure["rows"].as_array().unwrap().iter();
        Vec::from_iter(rows.map(|row| row["samples"].as_array().unwrap().len()))
    };
    let (start, phases) = result["figures"].as_array().unwrap().split_first().unwrap();
    assert_eq!(samples(start), [1, 0, 1]);
    assert_eq!(Vec::from_iter(phases.iter().map(samples)), [[0, 0, 1]; 5]);
    assert!(std::fs::read_to_string(user.path("result.html")).unwrap().contains("<svg"));

    let again = user.casemate(&["bench", "--show", "result.json", "--compare", "result.json"]);
    assert_eq!(again.text(0), table + "\nChanges: none\n");
    let counted = include_str!("../../tools/bench/fixtures/result-v1.json");
    let old = user.file("old.json", counted);
    let refusal = user.casemate(&["bench", "--compare", &old, "--output", &old]);
    assert!(refusal.stderr.contains("taken in another way"), "{}", refusal.stderr);
    assert_eq!(std::fs::read_to_string(old).unwrap(), counted);
    assert_eq!(user.casemate(&["ps", "--all", "--json"]).text(0), "[]\n");
}
