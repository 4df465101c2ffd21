//! The drill on this engine. tests/review takes its controls away.

use casemate_tests::User;
use serde_json::json;

#[test]
fn the_drill_covers_each_path_misses_nothing_and_raises_no_false_alarm() {
    let report = User::new().casemate(&["drill", "--json"]).json();
    assert_eq!([&report["events_missed"], &report["false_alarms"]], [&json!([]); 2]);
    let paths = report["paths"].as_array().unwrap();
    assert_eq!(paths.iter().filter(|path| path["covered"] == true).count(), 19);
    assert_eq!(paths.iter().filter(|path| path["detection_ms"].is_u64()).count(), 17);
}
