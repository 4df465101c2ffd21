//! `events --follow` beside a guest that floods the record.

use std::io::BufRead;

use casemate_tests::{User, eventually, send};
use rustix::process::Signal;
use serde_json::Value;

#[test]
fn a_flood_is_slowed_and_a_follower_that_stalls_or_leaves_loses_nothing() {
    let user = User::with_sandbox(&[]);
    let stalled = user.begin(&["events", "box", "--follow", "--json"]);
    let mut leaver = user.begin(&["events", "box", "--follow", "--json"]);
    // Far more than a pipe holds, and nobody reads those yet.
    let request = r"$(printf 'GET / HTTP/1.1\r\nHost: other.test\r\n\r')";
    user.exec(&["--detach"], &format!("yes \"{request}\" | nc other.test 80 >/dev/null")).text(0);
    let log = user.path("home/names/box/events.jsonl");
    eventually(|| std::fs::read_to_string(&log).unwrap().matches("http.request").count() > 3100);
    let requests = user.events("http.request");
    let time = |event: &Value| event["time"].as_str().unwrap().parse::<jiff::Timestamp>().unwrap();
    // 2,048 denials are free, and then come 256 a second. No host is too slow for this bound.
    assert!(time(&requests[3099]).duration_since(time(&requests[0])).as_secs() >= 4);
    assert!(requests.iter().zip(0..).all(|(event, number)| event["request"] == number));

    let taken: String =
        leaver.stdout.as_mut().unwrap().lines().take(20).map(|line| line.unwrap() + "\n").collect();
    drop(leaver);
    let last: Value = serde_json::from_str(taken.lines().last().unwrap()).unwrap();
    let cursor = last["cursor"].as_str().unwrap();
    let resumed = user.begin(&["events", "box", "--follow", "--json", "--after", cursor]);
    user.casemate(&["contain", "box", "terminate"]).text(0);
    user.assert_claim(&[]);
    let all = user.casemate(&["events", "--json"]).text(0);
    assert!(stalled.finish().text(0) == all && taken + &resumed.finish().text(0) == all);

    user.start_sandbox(&[]);
    let refusal = user.casemate(&["events", "box", "--follow", "--after", cursor]).refusal();
    assert!(refusal.contains("no event here"));
    let mut cut = user.begin(&["events", "box", "--follow"]);
    send(user.supervisor(), Signal::KILL);
    eventually(|| cut.child.try_wait().unwrap().is_some());
    assert!(cut.finish().refusal().contains("with no end"));
}
