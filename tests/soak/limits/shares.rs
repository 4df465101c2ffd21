//! How many shares a sandbox has, and what a guest may do in one.

use std::fs;

use casemate_tests::{User, busybox, isolated};

use super::{Case, GIB, MIB, Trials, around, assert_unharmed, casemate, filler, start_python};

const SCRIPT: &str = include_str!("guest/shares.py");

/// Makes the directory `w/PATH`, and gives a table that shares it as `/PATH`.
fn share(user: &User, path: &str, limits: &str) -> String {
    fs::create_dir_all(user.path("w").join(path)).unwrap();
    let place = format!("host = 'w/{path}'\nguest = '/{path}'");
    format!("[[shares]]\n{place}\naccess = 'read-write'\nlimits = {{ {limits} }}\n")
}

/// A share for each case.
fn shares(user: &User, name: &str, cases: &[Case], limits: &str) -> String {
    cases.iter().map(|(size, _)| share(user, &format!("{name}/{size}"), limits)).collect()
}

/// Runs a test with `w` on a small disk of its own, which is all that a failed limit can fill.
fn on_a_small_disk(test: impl FnOnce(&User, &mut Trials)) {
    isolated(|| {
        let user = User::new();
        let mut trials = Trials::default();
        let disk = user.path("w").to_str().unwrap().to_owned();
        fs::create_dir(&disk).unwrap();
        busybox(&["mount", "-t", "tmpfs", "-o", "size=64m,nr_inodes=1m", "tmpfs", &disk]);
        test(&user, &mut trials);
        busybox(&["umount", &disk]);
    });
}

#[test]
fn of_their_number() {
    let user = User::new();
    let mut trials = Trials::default();
    let cases = vec![(640, "64 shares"), (65, "64 shares"), (64, "exit 0")];
    trials.on_host("shares", cases, |count| {
        let tables = String::from_iter((0..count).map(|own| share(&user, &format!("s/{own}"), "")));
        user.file("p.toml", format!("version = 1\n{tables}"));
        casemate(&user, &["run", "-d", "--name", "box", "--policy", "p.toml", "sleep", "9999"])
    });
    trials.on_host("shares, with one added", vec![(65, "64 shares")], |_| {
        casemate(&user, &["share", "box", "w/s/64:/s/64"])
    });
    user.exec(&[], "for share in /s/*; do echo $share >$share/file; done").text(0);
    for own in 0..64 {
        let text = fs::read_to_string(user.path(&format!("w/s/{own}/file"))).unwrap();
        assert_eq!(text, format!("/s/{own}\n"));
    }
    assert_unharmed(&user);
}

#[test]
fn of_bytes_files_handles_and_paths() {
    on_a_small_disk(|user, trials| {
        let written = around(MIB, "written", "EDQUOT");
        // The share allows the first, and the disk has no room for it.
        let reserved = around(1024 * GIB, "ENOSPC", "EDQUOT");
        let files = around(100, "100 done, errors: none", "100 done, errors: Disk quota exceeded");
        let policy = [
            shares(user, "written", &written, "bytes_written = '1M'"),
            shares(user, "reserved", &reserved, ""),
            shares(user, "files", &files, "files = 100"),
            share(user, "handles", "open_handles = 100"),
            share(user, "plain", ""),
        ];
        user.file("w/handles/file", "");
        user.file("w/plain/file", "");
        start_python(user, &policy.concat());
        let full = "; 0 done, errors: Too many open files";
        let table = [
            ("written_bytes", written),
            ("reserved_bytes", reserved),
            ("files", files),
            ("path_bytes", around(4089, "made", "ENAMETOOLONG")),
            ("lowered_open_handles", around(100, "100 done, errors: none", full)),
            // Threads that look names up together have init open up to 21 directories of its own.
            ("open_handles", vec![(15_979, "15979 done, errors: none")]),
            ("open_handles", vec![(16_001, "Too many open files")]),
        ];
        trials.in_guest(user, SCRIPT, &table);
        assert_unharmed(user);
    });
}

/// Moving a directory puts both paths of each of its files on the list. These count as 4 KiB each, so
/// 16,384 files would fill it if the directories above them took no room.
#[test]
fn of_the_list_of_changes() {
    on_a_small_disk(|user, trials| {
        let cases = vec![(163_840, "EDQUOT"), (16_384, "EDQUOT"), (16_370, "moved")];
        let policy = shares(user, "moved", &cases, "");
        for (count, _) in &cases {
            let directory = format!("w/moved/{count}/a{}", format!("/{}", filler(250)).repeat(16));
            fs::create_dir_all(user.path(&directory)).unwrap();
            for number in 0..*count {
                user.file(&format!("{directory}/{number:08}"), "");
            }
        }
        start_python(user, &policy);
        trials.in_guest(user, SCRIPT, &[("moved_files", cases)]);
        assert_unharmed(user);
    });
}
