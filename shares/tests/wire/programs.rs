//! What ordinary programs count on.

use std::fs::File;

use rustix::io::Errno;

use crate::guest::*;
use crate::host::Host;

/// Asks for an exclusive `flock`.
fn lock(guest: &Guest, handle: u64, wait: bool) -> u64 {
    guest.send(if wait { 33 } else { 32 }, 0, &[&longs(&[handle, 0, 0, 0, 1, 1])])
}

#[test]
fn a_lock_waits_for_the_hosts_while_other_requests_go_on() {
    let host = Host::new("file");
    let (guest, held) = (host.boot(), File::open(host.path("file")).unwrap());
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
    let host = Host::new("file");
    let guest = host.boot();
    let [first, second] = [READ; 2].map(|flags| guest.open("file", flags).unwrap());
    assert_eq!((lock(&guest, first, true), Ok(Vec::new())), guest.receive());
    let waiting = Vec::from_iter((0..1024).map(|_| lock(&guest, second, true)));
    assert_eq!((lock(&guest, second, true), Err(Errno::NOLCK)), guest.receive());
    guest.send(36, 0, &[&longs(&[waiting[5]])]);
    assert_eq!(guest.receive(), (waiting[5], Err(Errno::INTR)));
}

#[test]
fn a_big_folder_lists_each_entry_once_while_they_are_removed() {
    let mut names = Vec::from_iter((0..1000).map(|number| format!("{number:04}")));
    let host = Host::new(&names.join(" "));
    let guest = host.boot();
    let (handle, mut offset) = (guest.open_folder(ROOT).unwrap(), 0);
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
    let host = Host::new("");
    let guest = host.boot();
    let (node, handle) = guest.create("file", 0o644).unwrap();
    guest.unlink("file").unwrap();
    guest.write(handle, "abc").unwrap();
    guest.chmod(node, 0o600).unwrap();
    assert_eq!(guest.read(guest.open(node, READ).unwrap()).unwrap(), b"abc");
    assert!(guest.changes("path").is_empty());
}

#[test]
fn a_handle_for_writing_follows_a_file_that_the_host_moves() {
    let host = Host::new("file");
    let guest = host.boot();
    let handle = guest.open("file", WRITE).unwrap();
    host.rename("file", "moved");
    guest.write(handle, "text").unwrap();
    assert_eq!(host.snapshot()["share/moved"].1, b"text");
    assert_eq!(guest.changes("path change"), ["/w/moved modified"]);
}

#[test]
fn an_owner_holds_in_the_guest_alone() {
    use std::os::unix::fs::MetadataExt;
    let host = Host::new("file");
    let guest = host.boot();
    guest.chown("file", 4321).unwrap();
    assert_eq!(word(&guest.stat("file").unwrap(), 68), 4321);
    assert_ne!(host.path("file").metadata().unwrap().uid(), 4321);
}
