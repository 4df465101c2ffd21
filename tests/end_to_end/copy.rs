//! `casemate cp`. lib/protocol/src/tree has the tests with a sender that breaks the rules.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};

use casemate_tests::{User, noise};

#[test]
fn a_tree_goes_in_and_comes_out_unchanged_and_both_copies_are_recorded() {
    let user = User::with_sandbox(&["-u", "1000:1000", "-w", "/tmp"]);
    let data = noise(4);
    user.mkdir("tree/empty");
    user.file("tree/data", &data);
    let script = user.file("tree/run", "#!/bin/sh\nstat -c %u:%g tree tree/link tree/data");
    fs::set_permissions(&script, PermissionsExt::from_mode(0o700)).unwrap();
    symlink("data", user.path("tree/link")).unwrap();

    user.casemate(&["cp", "tree", "box:"]).text(0);
    assert_eq!(user.exec(&[], "mkfifo tree/fifo; tree/run").text(0), "1000:1000\n".repeat(3));
    let out = user.casemate(&["cp", "box:/tmp/tree", "back"]);
    assert_eq!(out.said("left out 1").text(0), "");
    assert!(fs::read(user.path("back/link")).unwrap() == data);
    assert!(user.path("back/link").is_symlink() && user.path("back/empty").is_dir());
    let facts = |path| user.path(path).metadata().map(|file| (file.mode(), file.mtime())).unwrap();
    assert_eq!(facts("back/run"), facts("tree/run"));

    let events = user.events("copy");
    assert_eq!((&events[0]["direction"], &events[2]["direction"]), (&"in".into(), &"out".into()));
    assert_eq!(events[2]["host_path"], user.path("back").to_str().unwrap());
    for end in [&events[1], &events[3]] {
        assert!(end["complete"] == true && end["entries"] == 5);
        assert!(end["bytes"].as_u64() > Some(4 << 20));
    }
    user.casemate(&["cp", "tree", "box:/no/such"]).said("No such file").text(2);
    assert_eq!(user.events("copy.end")[2]["complete"], false);
}

#[test]
fn a_copy_out_stays_in_its_destination_and_within_its_size() {
    let user = User::with_sandbox(&[]);
    user.mkdir("private");
    let private = user.path("private").display().to_string();
    let name = r"$(printf 'x\033[2J')";
    let script = format!(
        "mkdir -p /a /b/{name}; ln -s {private} /a/{name}; touch /b/{name}/planted
        truncate -s 70000M /huge"
    );
    user.exec(&[], &script).text(0);

    user.casemate(&["cp", "box:/a", "out"]).text(0);
    user.casemate(&["cp", "box:/b/.", "out"]).said("cannot replace").never_said("\x1b").text(2);
    assert_eq!(fs::read_dir(private).unwrap().count(), 0);
    user.casemate(&["cp", "box:/huge", "."]).said("--max-size").text(2);
    user.casemate(&["cp", "box:/missing", "."]).said("No such file").text(2);
}
