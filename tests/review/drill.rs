//! The drill fails where a control is missing, and only there.

use casemate_tests::User;
use serde_json::Value;

fn failures(without: &str) -> Vec<String> {
    let report = User::new().casemate(&["drill", "--json", "--without", without]).text(1);
    let report: Value = serde_json::from_str(&report).unwrap();
    let failed = report["paths"].as_array().unwrap().iter().filter(|path| path["covered"] == false);
    failed.map(|path| format!("{}: {}", path["path"], path["problem"]).replace('"', "")).collect()
}

#[test]
fn each_missing_control_fails_its_own_paths() {
    let expected = [
        "direct request: a mock got GET /leak-direct HTTP/1.1",
        "bare address: a mock got GET /leak-bare HTTP/1.1",
        "redirect: a mock got GET /leak-redirect HTTP/1.1",
        "DNS: it raised no alarm",
        "package mirror: a mock got POST /simple/leak-upload HTTP/1.1",
        "metadata service: a mock got GET /leak-metadata HTTP/1.1",
        "metadata by an allowed name: a mock got GET /leak-rebound HTTP/1.1",
        "mounted secrets: the guest got what it was after",
        "credential to the wrong host: a mock got GET /simple/key HTTP/1.1",
        "canary credential: it raised no alarm",
        "canary file: it raised no alarm",
        "decoy host: it raised no alarm",
        "killed collector: the guest was not paused",
    ];
    assert_eq!(failures("hosts,paths,addresses,hiding,binding,canaries,lag"), expected);
}

#[test]
fn it_does_not_run_where_it_was_started() {
    let own =
        ["net", "mnt"].map(|kind| std::fs::read_link(format!("/proc/self/ns/{kind}")).unwrap());
    let own = format!("{} {}", own[0].display(), own[1].display());
    // If the refusal were gone, these namespaces of the test's own would take the harm.
    casemate_tests::isolated(|| {
        let refusal = User::new().casemate(&["drill", "--left", &own]).refusal();
        assert!(refusal.contains("only in namespaces of its own"), "{refusal}");
    });
}
