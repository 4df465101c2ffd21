//! Each limit, at its edge.

use super::*;

#[test]
fn bytes_written_or_reserved_stop_at_the_limit() {
    let mut host = Host::new("file");
    host.share.limits.bytes_written = 10;
    let guest = host.boot();
    let handle = guest.open("file", WRITE).unwrap();
    guest.allocate(handle, 4).unwrap();
    assert_eq!(guest.write(handle, "1234567").err(), Some(Errno::DQUOT));
    assert_eq!(guest.allocate(handle, u64::MAX).err(), Some(Errno::DQUOT));
    guest.write(handle, "123456").unwrap();
    assert_eq!(guest.write(handle, "1").err(), Some(Errno::DQUOT));
    assert_eq!(guest.events("kind rule"), ["file.open test", "file.write limit"]);
}

#[test]
fn files_stop_at_the_limit_until_one_is_removed() {
    let mut host = Host::new("");
    host.share.limits.files = 3;
    let guest = host.boot();
    guest.put("a", "").unwrap();
    guest.mkdir("b").unwrap();
    guest.link("a", "c").unwrap();
    assert_eq!(guest.symlink("d", "a").err(), Some(Errno::DQUOT));
    guest.rename("c", "e", 0).unwrap();
    guest.unlink("e").unwrap();
    guest.symlink("d", "a").unwrap();
    assert_eq!(guest.put("f", "").err(), Some(Errno::DQUOT));
}

#[test]
fn handles_stop_at_the_limit_until_one_is_released() {
    let mut host = Host::new("file");
    host.share.limits.open_handles = 2;
    let guest = host.boot();
    let (removed, handle) = guest.create("gone", 0o644).unwrap();
    guest.unlink("gone").unwrap();
    guest.open_directory(ROOT).unwrap();
    assert_eq!(guest.open("file", READ).err(), Some(Errno::MFILE));
    assert_eq!(guest.open(removed, READ).err(), Some(Errno::MFILE));
    assert_eq!(guest.open_directory(ROOT).err(), Some(Errno::MFILE));
    assert_eq!(guest.create("new", 0o644).err(), Some(Errno::MFILE));
    guest.release(handle);
    guest.open("file", READ).unwrap();
}

#[test]
fn no_path_grows_too_long_to_be_searched() {
    let (_host, guest) = Host::new("").start();
    let name = "x".repeat(255);
    let deepest = (0..15).fold(ROOT, |directory, _| guest.mkdir((directory, &name)).unwrap());
    assert_eq!(guest.mkdir((deepest, &name)).err(), Some(Errno::NAMETOOLONG));
    guest.mkdir("d").unwrap();
    guest.mkdir(("d".node(&guest).unwrap(), &name)).unwrap();
    assert_eq!(guest.rename("d", (deepest, "d"), 0).err(), Some(Errno::NAMETOOLONG));
}

#[test]
fn a_loop_that_the_host_leaves_among_the_nodes_ends() {
    let (host, guest) = Host::new("a/b/").start();
    let inner = guest.lookup("a/b").unwrap();
    host.rename("a", "old");
    host.add("a/");
    host.rename("old/b", "a/b");
    host.rename("old", "a/b/a");
    guest.lookup((inner, "a")).unwrap();
    assert_eq!(guest.lookup((inner, "a")).err(), Some(Errno::NAMETOOLONG));
}

#[test]
fn once_the_permit_is_revoked_nothing_changes_even_through_an_open_file() {
    let (mut host, guest) = Host::new("file directory/").start();
    let handle = guest.open("file", WRITE).unwrap();
    guest.write(handle, "FILE").unwrap();
    host.revoker.revoke().unwrap();
    let before = host.snapshot();
    assert_eq!(guest.write(handle, "late").err(), Some(Errno::ROFS));
    assert_eq!(guest.allocate(handle, 99).err(), Some(Errno::ROFS));
    assert_eq!(guest.mkdir("new").err(), Some(Errno::ROFS));
    assert_eq!(guest.rmdir("directory").err(), Some(Errno::ROFS));
    guest.cannot_change("file", Errno::ROFS);
    assert_eq!(guest.read(guest.open("file", READ).unwrap()).unwrap(), b"FILE");
    assert_eq!(host.snapshot(), before);
    assert_eq!(guest.events("kind rule")[1], "file.write contained");
}
