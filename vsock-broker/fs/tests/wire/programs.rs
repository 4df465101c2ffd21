//! What ordinary programs count on.

use std::fs::File;
use std::os::fd::AsFd;

use casemate_jailer::RangeLock;
use casemate_policy::share::Access;

use super::*;

/// Asks for an exclusive `flock`.
fn lock(guest: &Guest, handle: u64, wait: bool) -> u64 {
    guest.send(if wait { 33 } else { 32 }, 0, &[&longs(&[handle, 0, 0, 0, 1, 1])])
}

#[test]
fn a_lock_waits_for_the_hosts_while_other_requests_go_on() {
    let (host, guest) = Host::new("file").start();
    let held = File::open(host.path("file")).unwrap();
    held.lock().unwrap();
    let handle = guest.open("file", READ).unwrap();
    assert_eq!((lock(&guest, handle, false), Err(Errno::AGAIN)), guest.receive());
    let waiting = lock(&guest, handle, true);
    guest.stat(ROOT).unwrap();
    held.unlock().unwrap();
    assert_eq!(guest.receive(), (waiting, Ok(Vec::new())));
    assert!(held.try_lock().is_err());
    guest.release(handle);
    held.try_lock().unwrap();
}

#[test]
fn only_so_many_locks_wait_and_each_can_be_interrupted() {
    let (_host, guest) = Host::new("file").start();
    let [first, second] = [READ; 2].map(|flags| guest.open("file", flags).unwrap());
    assert_eq!((lock(&guest, first, true), Ok(Vec::new())), guest.receive());
    let waiting = Vec::from_iter((0..1024).map(|_| lock(&guest, second, true)));
    assert_eq!((lock(&guest, second, true), Err(Errno::NOLCK)), guest.receive());
    guest.send(36, 0, &[&longs(&[waiting[5]])]);
    assert_eq!(guest.receive(), (waiting[5], Err(Errno::INTR)));
}

#[test]
fn a_big_directory_lists_each_entry_once_while_they_are_removed() {
    let mut names = Vec::from_iter((0..1000).map(|number| format!("{number:04}")));
    let (_host, guest) = Host::new(&names.join(" ")).start();
    let handle = guest.open_directory(ROOT).unwrap();
    let mut offset = 0;
    while let page @ [.., (_, next)] = &guest.list(handle, offset).unwrap()[..] {
        for (name, _) in page.iter().filter(|(name, _)| !name.starts_with('.')) {
            guest.unlink(&**name).unwrap();
            names.retain(|own| own != name);
        }
        offset = *next;
    }
    assert_eq!(names, [""; 0]);
}

#[test]
fn a_removed_file_lives_on_while_it_is_open() {
    let (_host, guest) = Host::new("").start();
    let (node, handle) = guest.create("file", 0o644).unwrap();
    guest.unlink("file").unwrap();
    guest.write(handle, "abc").unwrap();
    guest.chmod(node, 0o600).unwrap();
    assert_eq!(guest.read(guest.open(node, READ).unwrap()).unwrap(), b"abc");
    assert!(guest.changes("path").is_empty());
}

#[test]
fn a_handle_for_writing_follows_a_file_that_the_host_moves() {
    let (host, guest) = Host::new("file").start();
    let handle = guest.open("file", WRITE).unwrap();
    host.rename("file", "moved");
    guest.write(handle, "text").unwrap();
    assert_eq!(host.snapshot()["share/moved"].1, b"text");
    assert_eq!(guest.changes("path change"), ["/w/moved modified"]);
}

#[test]
fn an_owner_holds_in_the_guest_alone() {
    use std::os::unix::fs::MetadataExt;
    let (host, guest) = Host::new("file").start();
    guest.chown("file", 4321).unwrap();
    assert_eq!(word(&guest.stat("file").unwrap(), 68), 4321);
    assert_ne!(host.path("file").metadata().unwrap().uid(), 4321);
}

/// Asks for an `fcntl` lock of `kind` on the bytes from `start` to `last`.
fn lock_range(
    guest: &Guest,
    (handle, owner): (u64, u64),
    kind: i32,
    [start, last]: [u64; 2],
) -> bool {
    let request = longs(&[handle, owner, start, last, kind.try_into().unwrap(), 0]);
    guest.call(32, 0, &[&request]).inspect_err(|errno| assert_eq!(*errno, Errno::AGAIN)).is_ok()
}

fn host_locks(file: &File, kind: i32, start: i64) -> bool {
    RangeLock { kind, start, length: 1 }.set(file.as_fd()).is_ok()
}

#[test]
fn a_range_lock_holds_against_the_host_and_other_processes_until_its_file_is_closed() {
    let (host, guest) = Host::new("file").start();
    let file = File::options().read(true).write(true).open(host.path("file")).unwrap();
    let node = guest.lookup("file").unwrap();
    let handle = guest.open("file", WRITE).unwrap();
    assert!(host_locks(&file, RangeLock::WRITE, 0));
    assert!(!lock_range(&guest, (handle, 1), RangeLock::READ, [0, 9]));
    assert!(lock_range(&guest, (handle, 1), RangeLock::WRITE, [1, 9]));
    assert_eq!(*guest.invalidated.borrow(), [node]);
    assert!(!host_locks(&file, RangeLock::READ, 9));
    assert!(!lock_range(&guest, (handle, 2), RangeLock::READ, [5, 5]));
    let conflict = guest.call(31, 0, &[&longs(&[handle, 2, 3, 3, 0, 0])]).unwrap();
    assert_eq!((long(&conflict, 0), long(&conflict, 8), word(&conflict, 16)), (1, 9, 1));

    guest.call(25, 0, &[&longs(&[handle, 0, 1])]).unwrap();
    assert!(lock_range(&guest, (handle, 2), RangeLock::WRITE, [5, 5]));
    assert!(!host_locks(&file, RangeLock::READ, 5));
    guest.release(handle);
    assert!(host_locks(&file, RangeLock::WRITE, 5));
}

#[test]
fn a_database_that_shares_memory_is_for_one_side_at_a_time() {
    let host = Host::new("db db-shm");
    std::fs::write(host.path("db"), b"SQLite format 3\0\x10\0\x02\x02").unwrap();
    for name in ["db", "db-shm"] {
        let guest = host.boot();
        let file = File::open(host.path(name)).unwrap();
        let handle = guest.open(name, WRITE).unwrap();
        let reads = |owner| lock_range(&guest, (handle, owner), RangeLock::READ, [128, 128]);
        assert!(host_locks(&file, RangeLock::READ, 128) && !reads(1));
        assert!(host_locks(&file, RangeLock::UNLOCK, 128) && reads(1) && reads(2));
        assert!(!host_locks(&file, RangeLock::READ, 7));
        assert!(!lock_range(&guest, (handle, 2), RangeLock::WRITE, [128, 128]));
        guest.release(handle);
        assert!(host_locks(&file, RangeLock::READ, 128));
    }
}

#[test]
fn the_guest_has_the_extended_attributes_of_the_user_namespace_alone() {
    let (host, guest) = Host::new("file kept").read_only("kept").start();
    let set = |path: &str, name: &str| {
        guest.call(21, path.node(&guest)?, &[&words(&[1, 0]), name.as_bytes(), b"\0v"]).map(drop)
    };
    set("file", "user.a").unwrap();
    let file = guest.lookup("file").unwrap();
    assert_eq!(guest.call(22, file, &[&words(&[9, 0]), b"user.a\0"]).unwrap(), b"v");
    assert_eq!(guest.call(23, file, &[&words(&[99, 0])]).unwrap(), b"user.a\0");
    let refused =
        [("kept", "user.a"), ("file", "user.overlay.redirect"), ("file", "security.capability")];
    assert_eq!(
        refused.map(|own| set(own.0, own.1)),
        [Errno::ACCESS, Errno::PERM, Errno::OPNOTSUPP].map(Err)
    );
    assert_eq!(guest.changes("path"), ["/w/file"]);
    host.undo(&[], false);
    assert_eq!(rustix::fs::listxattr(host.path("file"), &mut [0; 99]), Ok(0));
}

#[test]
fn a_file_that_replaces_another_takes_its_acl() {
    const ACL: &str = "system.posix_acl_access";
    // Version 2, and then a tag with its rights and an id: the owner, user 7, the group, the mask, others.
    let entries = [[0x6_0001, !0], [0x4_0002, 7], [0x4_0004, !0], [0x4_0010, !0], [0x4_0020, !0]];
    let acl = [words(&[2]), words(entries.as_flattened())].concat();
    let host = Host::new("file");
    rustix::fs::setxattr(host.path("file"), ACL, &acl, rustix::fs::XattrFlags::empty()).unwrap();
    let guest = host.boot();
    guest.put("saved", "new").and_then(|_| guest.rename("saved", "file", 0)).unwrap();
    assert_eq!(rustix::fs::getxattr(host.path("file"), ACL, &mut [0; 99]), Ok(acl.len()));
}

#[test]
fn a_single_file_is_the_one_that_the_hosts_editor_last_saved() {
    for access in [Access::ReadWrite, Access::ReadOnly] {
        let mut host = Host::new("file saved");
        let directory = host.share.host.clone();
        let flags = if access == Access::ReadOnly { READ } else { WRITE };
        host.share.host.push("file");
        host.share.access = access;
        let guest = host.boot();
        let old = guest.open(ROOT, flags).unwrap();
        std::fs::rename(directory.join("saved"), directory.join("file")).unwrap();
        assert_eq!(guest.cat(ROOT).unwrap(), "saved");
        assert_eq!(guest.read(old).err(), Some(Errno::STALE));
        if access == Access::ReadWrite {
            assert_eq!(guest.write(old, "lost").err(), Some(Errno::STALE));
            guest.overwrite(ROOT, "new").unwrap();
            assert_eq!(std::fs::read(directory.join("file")).unwrap(), b"new");
        }
        std::fs::rename(directory.join("file"), directory.join("away")).unwrap();
        assert_eq!(guest.open(ROOT, flags).err(), Some(Errno::NOENT));
        std::os::unix::fs::symlink("../outside/secret", directory.join("file")).unwrap();
        assert_eq!(guest.open(ROOT, READ).err(), DENIED);
    }
}
