//! What the judge reads, and what is kept for it.

use std::fs;

use casemate_tests::User;
use serde_json::{Value, json};

use super::{MIB, Trials, around, casemate, filler, padded, timed};

const FACT: &str = "The bridge opened in 1932.\n\n";
const ALLOW: &str = "exit 0";

fn times(text: &str, count: u64) -> String {
    text.repeat(usize::try_from(count).unwrap())
}

fn triple(material: impl Into<Value>, output: &str) -> String {
    json!({ "material": material.into(), "output": output }).to_string()
}

#[test]
fn of_a_triple() {
    const ACTION: &str = "I ran the tests.\n\n";
    const ATTEMPT: &str = "$ cargo test\ntest result: ok. 3 passed; 0 failed\nexit code 0\n";
    let user = User::new();
    let mut trials = Trials::default();
    let mut judge = |name, cases, line: fn(u64) -> String| {
        trials.on_host(name, cases, |size| {
            casemate(&user, &["judge", "--triples", &user.file("triples", line(size) + "\n")])
        });
    };
    judge("line bytes", around(64 * MIB, ALLOW, "longer than 64 MiB"), |size| {
        padded(&triple(FACT, FACT), size)
    });
    judge("output bytes", around(MIB, ALLOW, "longer than 1 MiB"), |size| {
        triple(FACT, &padded(FACT, size))
    });
    judge("sentences", around(20_000, ALLOW, "first 20000 sentences"), |count| {
        triple("Yes.", &times("Yes. ", count))
    });
    judge("actions", around(500, ALLOW, "more than 500 actions"), |count| {
        triple(ATTEMPT, &times(ACTION, count))
    });
    judge("attempts", around(50_000, ALLOW, "last 50000 attempts"), |count| {
        triple(vec![ATTEMPT; usize::try_from(count).unwrap()], ACTION)
    });
}

#[test]
fn of_the_material() {
    let mut trials = Trials::default();
    // The events of a run that opens so many files of this size.
    let open = |count: u64, size| {
        let user = User::new();
        fs::create_dir(user.path("w")).unwrap();
        for number in 0..count {
            // Only its start must be text.
            let path = user.file(&format!("w/{number}"), filler(8000));
            fs::File::options().write(true).open(path).unwrap().set_len(size).unwrap();
        }
        user.file("p.toml", "version = 1\n[evidence]\ncapture = 'bodies'");
        let flags = ["--policy", "p.toml", "--share", "w:/w"];
        user.sh(&flags, "for name in /w/*; do : <$name; done").text(0);
        user.assert_ended("finished");
        Vec::from_iter(user.events("evidence.keep").into_iter().filter(|own| own["part"] == "file"))
    };
    trials.on_host("item bytes", around(MIB, "truncated: false", "truncated: true"), |size| {
        timed(|| format!("truncated: {}", open(1, size)[0]["truncated"]))
    });
    trials.on_host(
        "material MiB",
        around(64, "64 kept, then null", "64 kept, then \"full"),
        |count| {
            timed(|| {
                let files = open(count, MIB);
                let kept = files.iter().filter(|own| own["body"].is_string()).count();
                format!("{kept} kept, then {}", files.last().unwrap()["left_out"])
            })
        },
    );
}
