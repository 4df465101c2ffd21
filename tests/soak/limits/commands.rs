//! `exec`, `cp`, and what is kept or shown of a sandbox's output.

use std::fs;

use casemate_tests::{Running, User};

use super::{GIB, KIB, MIB, Trials, WORKS, around, assert_unharmed, casemate, timed};

#[test]
fn of_commands_at_once() {
    const FULL: &str = "takes 256 commands and copies at once";
    let user = User::with_sandbox(&[]);
    let mut trials = Trials::default();
    let mut held = Vec::<Running>::new();
    let mut asked = 0;
    let cases = vec![(256, "256 run, 0 refused"), (257, "256 run, 1 r"), (2560, "256 run, 2304 r")];
    trials.on_host("commands at once", cases, |count| {
        timed(|| {
            for _ in asked..count {
                let mut cat = user.begin(&["exec", "-i", "box", "--", "cat"]);
                if held.len() < 256 {
                    cat.send_line();
                    cat.expect_line("");
                    held.push(cat);
                } else {
                    cat.finish().assert_failed(FULL);
                }
            }
            asked = count;
            format!("{} run, {} refused", held.len(), count - held.len() as u64)
        })
    });
    trials.on_host("commands at once, with a copy", vec![(257, FULL)], |_| {
        casemate(&user, &["cp", "box:/etc/passwd", "."])
    });
    held.into_iter().for_each(|cat| drop(cat.finish().text(0)));
    assert_unharmed(&user);
}

#[test]
fn of_a_copy() {
    let user = User::with_sandbox(&[]);
    let mut trials = Trials::default();
    let deep = |depth| format!("{depth}{}", "/a".repeat(usize::try_from(depth).unwrap() - 1));
    trials.on_host("directories deep, in", around(200, WORKS, "more than 200 deep"), |depth| {
        fs::create_dir_all(user.path(&deep(depth))).unwrap();
        casemate(&user, &["cp", &depth.to_string(), "box:/tmp"])
    });
    trials.on_host("directories deep, out", around(200, WORKS, "more than 200 deep"), |depth| {
        user.exec(&[], &format!("mkdir -p /{}", deep(depth))).text(0);
        casemate(&user, &["cp", &format!("box:/{depth}"), &format!("out{depth}")])
    });
    let mut copy_out = |name, flags: &[&str], cases| {
        trials.on_host(name, cases, |size| {
            user.exec(&[], &format!("truncate -s {size} /file")).text(0);
            casemate(&user, &[&["cp", "box:/file", "file"], flags].concat())
        });
    };
    let past = "past its limit";
    copy_out("bytes out, of 1 MiB", &["--max-size", "1M"], around(MIB, WORKS, past));
    copy_out("bytes out", &[], vec![(64 * GIB + 1, past), (640 * GIB, past)]);
    trials.on_host("entries", vec![(10_000, r#""entries":10000"#)], |count| {
        fs::create_dir(user.path("many")).unwrap();
        (1..count).for_each(|number| drop(user.file(&format!("many/{number}"), "a")));
        casemate(&user, &["cp", "--json", "many", "box:/"])
    });
    assert_unharmed(&user);
}

#[test]
fn of_what_is_kept_and_shown() {
    let user = User::new();
    let mut trials = Trials::default();
    let cases =
        vec![(15 * MIB, "all"), (16 * MIB, "all"), (17 * MIB, "8 to 16"), (160 * MIB, "8 to 16")];
    trials.on_host("output bytes", cases, |size| {
        timed(|| {
            let script = format!("dd if=/dev/zero bs=1M count={} 2>/dev/null", size / MIB);
            assert_eq!(user.sh(&[], &script).text(0).len() as u64, size);
            user.assert_ended("finished");
            match user.casemate(&["logs"]).text(0).len() as u64 {
                kept if kept == size => "all is kept".into(),
                kept if (8 * MIB..=16 * MIB).contains(&kept) => format!("8 to 16 MiB: {kept}"),
                kept => format!("{kept} bytes are kept"),
            }
        })
    });
    trials.on_host("console bytes", vec![(640 * KIB, "65536 bytes")], |size| {
        timed(|| {
            let flood = format!("yes 123456789 | head -c {size} >/dev/console");
            user.sh(&[], &format!("{flood}; stty -F /dev/console sane")).text(0);
            let log = fs::metadata(user.path("home/names/.latest/console.log")).unwrap();
            format!("{} bytes are kept", log.len())
        })
    });
    fs::create_dir(user.path("w")).unwrap();
    user.file("p.toml", "version = 1\n[[shares]]\nhost = 'w'\nguest = '/w'\naccess = 'read-write'\nread_only = ['f*']");
    let shown = "20 and 20 shown, all recorded";
    trials.on_host("refusals", around(20, shown, shown), |count| {
        timed(|| {
            let each = "wget -q h$n.test; mkdir /w/f$n";
            let script = format!("for n in $(seq {count}); do {each}; done 2>/dev/null");
            let said = user.sh(&["--policy", "p.toml"], &script).stderr;
            let lines = |word| said.lines().filter(|line| line.contains(word)).count();
            let is_whole = |kind| user.events(kind).len() as u64 == count;
            let recorded =
                if is_whole("net.connect") && is_whole("file.create") { "all" } else { "not all" };
            format!("{} and {} shown, {recorded} recorded", lines(".test"), lines("/w/f"))
        })
    });
}
