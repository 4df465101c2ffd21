//! `hide` and `read_only` hold against every route.

use std::fs;
use std::path::PathBuf;

use casemate_policy::share::Access;

use super::*;

#[test]
fn a_hidden_name_is_neither_found_nor_listed() {
    let (_host, guest) = Host::new(".env .ENV keys/a seen").hide(".env /keys absent").start();
    for name in [".env", ".ENV", "keys", "absent"] {
        assert_eq!(guest.lookup(name).err(), Some(Errno::NOENT));
        assert_eq!(guest.unlink(name).err(), Some(Errno::NOENT));
        assert_eq!(guest.rename(name, "new", 0).err(), Some(Errno::NOENT));
    }
    assert_eq!(guest.events("decision"), ["deny"; 12]);
    let names = guest.list(guest.open_directory(ROOT).unwrap(), 0).unwrap();
    let mut names = Vec::from_iter(names.into_iter().map(|(name, _)| name));
    names.sort();
    assert_eq!(names, [".", "..", "seen"]);
}

#[test]
fn a_protected_name_cannot_be_made_whether_or_not_it_exists() {
    let (_host, guest) = Host::new(".env file").hide(".env absent").read_only("config").start();
    for name in [".env", "absent", "CONFIG", "con\u{fb01}g"] {
        assert_eq!(guest.put(name, "").err(), DENIED);
        assert_eq!(guest.mkdir(name).err(), DENIED);
        assert_eq!(guest.mknod(name, 0o010_644).err(), DENIED);
        assert_eq!(guest.symlink(name, "file").err(), DENIED);
        assert_eq!(guest.link("file", name).err(), DENIED);
        assert_eq!(guest.rename("file", name, 0).err(), DENIED);
        assert_eq!(guest.rename("file", name, EXCHANGE).err(), DENIED);
    }
}

#[test]
fn a_read_only_file_can_be_read_and_no_more() {
    let (host, guest) = Host::new("kept file").read_only("kept").start();
    let before = host.snapshot();
    let handle = guest.open("kept", READ).unwrap();
    assert_eq!(guest.read(handle).unwrap(), b"kept");
    assert_eq!(guest.write(handle, "x").err(), Some(Errno::BADF));
    assert_eq!(guest.allocate(handle, 99).err(), Some(Errno::BADF));
    guest.cannot_change("kept", Errno::ACCESS);
    assert_eq!(guest.chown("kept", 7).err(), DENIED);
    assert_eq!(guest.unlink("kept").err(), DENIED);
    assert_eq!(guest.rename("kept", "new", 0).err(), DENIED);
    assert_eq!(guest.rename("file", "kept", 0).err(), DENIED);
    assert_eq!(host.snapshot(), before);
    assert!(guest.changes("path").is_empty());
}

#[test]
fn a_read_only_share_refuses_as_a_read_only_disk_does() {
    let mut host = Host::new("file");
    host.share.access = Access::ReadOnly;
    let guest = host.boot();
    guest.cannot_change("file", Errno::ROFS);
    assert_eq!(guest.mkdir("new").err(), Some(Errno::ROFS));
}

#[test]
fn a_parent_cannot_carry_a_protected_file_away() {
    let (_host, guest) =
        Host::new("a/b/key c/d/kept free/").hide("/a/b/key").read_only("/c/d/kept").start();
    for parent in ["a", "a/b", "c", "c/d"] {
        assert_eq!(guest.rename(parent, "new", 0).err(), DENIED);
        assert_eq!(guest.rename(parent, "free", EXCHANGE).err(), DENIED);
        assert_eq!(guest.rename("free", parent, EXCHANGE).err(), DENIED);
    }
}

#[test]
fn a_directory_cannot_bring_a_protected_name_with_it() {
    let (_host, guest) = Host::new("x/b/kept y/b->../x/b z/b/other").read_only("/a/b/kept").start();
    assert_eq!(guest.rename("x", "a", 0).err(), DENIED);
    assert_eq!(guest.rename("y", "a", 0).err(), DENIED);
    assert_eq!(guest.symlink("a", "x").err(), DENIED);
    guest.rename("z", "a", 0).unwrap();
    assert_eq!(guest.put("a/b/kept", "").err(), DENIED);
}

#[test]
fn an_old_node_is_judged_by_where_it_is_now() {
    let (_host, guest) = Host::new("x/b/").read_only("/a/b/kept").start();
    let outer = guest.lookup("x").unwrap();
    let inner = guest.lookup("x/b").unwrap();
    guest.rename("x", "a", 0).unwrap();
    assert_eq!(guest.put((inner, "kept"), "").err(), DENIED);
    guest.forget(outer);
    assert_eq!(guest.put((inner, "kept"), "").err(), Some(Errno::STALE));
}

#[test]
fn a_file_that_the_host_hides_is_gone() {
    let (host, guest) = Host::new("file").hide(".env").start();
    let node = guest.lookup("file").unwrap();
    host.rename("file", ".env");
    assert_eq!(guest.open(node, READ).err(), Some(Errno::STALE));
}

#[test]
fn a_hard_link_shares_the_protection_of_its_file() {
    let (_host, guest) =
        Host::new(".env kept a=.env b=kept").hide(".env").read_only("kept").start();
    assert_eq!(guest.open("a", READ).err(), DENIED);
    guest.cannot_change("a", Errno::ACCESS);
    guest.open("b", READ).unwrap();
    guest.cannot_change("b", Errno::ACCESS);
}

#[test]
fn a_hard_link_to_a_hidden_symlink_does_not_give_its_text() {
    let host = Host::new(".env->token alias=.env").hide(".env");
    assert_eq!(host.boot().read_link("alias").err(), DENIED);
}

#[test]
fn closing_a_directory_blinds_no_search() {
    for mode in [0, 0o100, 0o400] {
        let (_host, guest) = Host::new("a/b/key alias=a/b/key").hide("/a/b/key").start();
        guest.chmod("a/b", mode).unwrap();
        assert_eq!(guest.open("alias", READ).err(), DENIED);
        assert_eq!(guest.rename("a", "new", 0).err(), DENIED);
    }
}

#[test]
fn a_wildcard_takes_a_letter_that_folds_to_two() {
    assert_eq!(Host::new("a\u{df}").hide("a?").boot().lookup("a\u{df}").err(), Some(Errno::NOENT));
}

#[test]
fn a_hard_link_that_no_search_can_find_counts_as_hidden() {
    let (_host, guest) = Host::new("d/key d/alias=d/key").hide("key").start();
    guest.chmod("d", 0o100).unwrap();
    assert_eq!(guest.open("d/alias", READ).err(), DENIED);
}

#[test]
fn a_file_that_changes_while_its_opening_is_recorded_is_not_opened() {
    let changes: [fn(PathBuf, PathBuf) -> _; 2] =
        [fs::rename, |key, file| fs::hard_link(file, key.with_file_name(".env"))];
    for change in changes {
        let (host, guest) = Host::new("file keys/key").hide("key .env").start();
        let key = host.path("keys/key");
        let file = host.path("file");
        guest.record.lock().unwrap().pause = Some(Box::new(move || change(key, file).is_ok()));
        assert_eq!(guest.open("file", READ).err(), Some(Errno::STALE));
    }
}

#[test]
fn a_file_that_the_host_removes_gains_no_rights() {
    let mut host = Host::new("file");
    host.share.access = Access::ReadOnly;
    let guest = host.boot();
    let node = guest.lookup("file").unwrap();
    guest.open(node, READ).unwrap();
    fs::remove_file(host.path("file")).unwrap();
    assert_eq!(guest.open(node, WRITE).err(), Some(Errno::STALE));
    assert_eq!(guest.chmod(node, 0o600).err(), Some(Errno::ROFS));
}
