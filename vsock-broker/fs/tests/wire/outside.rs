//! Nothing leads out of the share.

use super::*;

#[test]
fn dots_and_slashes_are_no_names() {
    let (host, guest) = Host::new("file d/file").start();
    let before = host.snapshot();
    for name in ["", ".", "..", "../outside", "../new", "d/file", "d/", "/"] {
        let name = (ROOT, name);
        assert_eq!(guest.lookup(name).err(), Some(Errno::INVAL));
        assert_eq!(guest.put(name, "").err(), Some(Errno::INVAL));
        assert_eq!(guest.mkdir(name).err(), Some(Errno::INVAL));
        assert_eq!(guest.symlink(name, "x").err(), Some(Errno::INVAL));
        assert_eq!(guest.link("file", name).err(), Some(Errno::INVAL));
        assert_eq!(guest.unlink(name).err(), Some(Errno::INVAL));
        assert_eq!(guest.rename("file", name, 0).err(), Some(Errno::INVAL));
        assert_eq!(guest.rename(name, "new", 0).err(), Some(Errno::INVAL));
    }
    assert_eq!(host.snapshot(), before);
}

#[test]
fn no_symlink_is_followed() {
    let (host, guest) =
        Host::new("hosts-file->../outside/secret hosts-directory->../outside").start();
    guest.symlink("own-file", "../outside/secret").unwrap();
    guest.symlink("own-directory", "../outside").unwrap();
    let before = host.snapshot();
    for (file, directory) in [("hosts-file", "hosts-directory"), ("own-file", "own-directory")] {
        let directory = guest.lookup(directory).unwrap();
        assert_eq!(guest.read_link(file).unwrap(), b"../outside/secret");
        assert_eq!(guest.open(file, READ).err(), DENIED);
        assert_eq!(guest.truncate(file, 0).err(), Some(Errno::INVAL));
        assert_eq!(guest.chmod(file, 0o600).err(), Some(Errno::OPNOTSUPP));
        assert_eq!(guest.put(file, "").err(), Some(Errno::STALE));
        assert_eq!(guest.lookup((directory, "secret")).err(), Some(Errno::NOTDIR));
        assert!(guest.open_directory(directory).is_err());
        guest.touch(file).unwrap();
    }
    let modified = host.path("../outside/secret").metadata().unwrap().modified().unwrap();
    assert_ne!(modified, std::time::UNIX_EPOCH + std::time::Duration::from_secs(1));
    assert_eq!(host.snapshot(), before);
    guest.link("own-file", "twin").unwrap();
    assert!(host.path("twin").is_symlink());
}

#[test]
fn a_hard_link_to_the_outside_can_only_be_read() {
    let (_host, guest) = Host::new("alias=../outside/secret").start();
    guest.cannot_change("alias", Errno::ACCESS);
    guest.open("alias", READ).unwrap();
}

#[test]
fn removing_a_hard_link_frees_neither_its_twin_nor_its_handle() {
    let (_host, guest) = Host::new("a=../outside/secret b=../outside/secret").start();
    let node = guest.lookup("a").unwrap();
    assert_eq!(guest.open(node, WRITE).err(), DENIED);
    guest.open(node, READ).unwrap();
    guest.unlink("a").unwrap();
    guest.cannot_change("b", Errno::ACCESS);
    guest.unlink("b").unwrap();
    assert_eq!(guest.chmod(node, 0o600).err(), Some(Errno::STALE));
    assert_eq!(guest.open(node, READ).err(), Some(Errno::STALE));
}

#[test]
fn a_link_that_the_host_adds_later_is_noticed() {
    let (host, guest) = Host::new("a b=a").start();
    guest.release(guest.open("a", WRITE).unwrap());
    host.add("../outside/c=a");
    guest.cannot_change("a", Errno::ACCESS);
}

#[test]
fn a_directory_that_the_host_moves_out_is_out_of_reach() {
    let (host, guest) = Host::new("d/e/file").start();
    let directory = guest.lookup("d/e").unwrap();
    let file = guest.lookup("d/e/file").unwrap();
    let listing = guest.open_directory(directory).unwrap();
    host.rename("d", "../outside/d");
    for left_behind in ["", "d->../outside/d"] {
        host.add(left_behind);
        assert_eq!(guest.open(file, READ).err(), Some(Errno::STALE));
        assert_eq!(guest.chmod(directory, 0o700).err(), Some(Errno::STALE));
        assert_eq!(guest.put((directory, "new"), "").err(), Some(Errno::STALE));
        assert_eq!(guest.unlink((directory, "file")).err(), Some(Errno::STALE));
        assert_eq!(guest.list(listing, 0).err(), Some(Errno::STALE));
    }
}

#[test]
fn what_the_host_swaps_in_is_not_taken_for_the_old() {
    let (host, guest) = Host::new("d/file").start();
    let directory = guest.lookup("d").unwrap();
    let file = guest.lookup("d/file").unwrap();
    host.rename("d", "old");
    host.add("d/file");
    assert_eq!(guest.put((directory, "new"), "").err(), Some(Errno::STALE));
    assert_eq!(guest.open(file, READ).err(), Some(Errno::STALE));
}

#[test]
fn a_file_swapped_while_its_event_is_recorded_is_left_alone() {
    type Attempt = fn(&Guest) -> Option<Errno>;
    let attempts: [(&str, Attempt); 4] = [
        ("file", |guest| guest.open("file", READ).err()),
        ("file", |guest| guest.truncate("file", 0).err()),
        ("file", |guest| guest.chmod("file", 0o600).err()),
        ("pipe", |guest| guest.chmod("pipe", 0o600).err()),
    ];
    for (name, attempt) in attempts {
        for other in ["other->../outside/secret", "other=../outside/secret"] {
            let (host, guest) = Host::new(&format!("file {other}")).start();
            guest.mknod("pipe", 0o010_644).unwrap();
            let from = host.path("other");
            let to = host.path(name);
            let before = host.snapshot();
            guest.record.lock().unwrap().pause =
                Some(Box::new(|| std::fs::rename(from, to).is_ok()));
            assert!(attempt(&guest).is_some(), "{name} {other}");
            assert_eq!(host.snapshot()["outside/secret"], before["outside/secret"]);
        }
    }
}

#[test]
fn invented_and_released_numbers_name_nothing() {
    let (_host, guest) = Host::new("file").start();
    let (node, handle) = guest.create("new", 0o644).unwrap();
    guest.release(handle);
    guest.forget(node);
    guest.open("file", WRITE).unwrap();
    for (node, handle) in [(node, handle), (0, 0), (99, 99), (u64::MAX, u64::MAX)] {
        assert_eq!(guest.stat(node).err(), Some(Errno::STALE));
        assert_eq!(guest.mkdir((node, "x")).err(), Some(Errno::STALE));
        assert_eq!(guest.write(handle, "x").err(), Some(Errno::BADF));
        assert_eq!(guest.list(handle, 0).err(), Some(Errno::BADF));
    }
}

#[test]
fn the_root_and_open_files_outlast_being_forgotten() {
    let (_host, guest) = Host::new("").start();
    let (node, _) = guest.create("new", 0o644).unwrap();
    guest.forget(ROOT);
    guest.forget(node);
    assert!(guest.stat(ROOT).is_ok() && guest.stat(node).is_ok());
}

#[test]
fn a_single_file_gives_nothing_beside_it() {
    let mut host = Host::new("file other");
    host.share.host.push("file");
    let guest = host.boot();
    assert_eq!(guest.lookup("other").err(), Some(Errno::NOTDIR));
    guest.write(guest.open(ROOT, WRITE).unwrap(), "x").unwrap();
    assert_eq!(guest.changes("path change"), ["/w modified"]);
}
