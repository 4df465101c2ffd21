//! What is no proper request never causes a panic.

use std::io::Write;

use rustix::io::Errno;

use crate::guest::*;
use crate::host::Host;

#[test]
fn every_request_survives_any_cut_and_any_filling() {
    let host = Host::new("file");
    let guest = host.boot();
    let file = guest.lookup("file").unwrap();
    guest.open(file, WRITE).unwrap();
    let small = longs(&[1; 12]);
    let after_handle = |byte| [&small[..8], &[byte; 88]].concat();
    for body in [
        vec![0; 96],
        vec![0xff; 96],
        after_handle(0xff),
        after_handle(0x7f),
        after_handle(0),
        small.clone(),
    ] {
        for opcode in 0..54 {
            for (node, length) in
                (0..=96).step_by(4).flat_map(|length| [(ROOT, length), (file, length)])
            {
                guest.send(opcode, node, &[&body[..length]]);
            }
            // Some have no answer.
            let last = guest.send(17, ROOT, &[]);
            while guest.receive().0 != last {}
        }
    }
    guest.stat(ROOT).unwrap();
}

#[test]
fn sizes_past_the_limits_are_refused() {
    let host = Host::new("file");
    let guest = host.boot();
    let handle = guest.open("file", WRITE).unwrap();
    assert_eq!(guest.call(15, 0, &[&longs(&[handle, 0, 1 << 21, 0, 0])]).err(), Some(Errno::INVAL));
    assert_eq!(
        guest.call(16, 0, &[&longs(&[handle, u64::MAX, 1, 0, 0]), b"x"]).err(),
        Some(Errno::INVAL)
    );
    assert_eq!(guest.lookup(&*"x".repeat(256)).err(), Some(Errno::NAMETOOLONG));
    assert_eq!(guest.symlink("new", &"\u{1}".repeat(100_000)).err(), Some(Errno::NAMETOOLONG));
}

#[test]
fn what_is_no_message_ends_the_share_on_the_record() {
    for length in [0, 16, 39, u32::MAX] {
        let host = Host::new("");
        let guest = host.boot();
        guest.mkdir("new").unwrap();
        (&guest.stream).write_all(&words(&[length; 10])).unwrap();
        assert_eq!(guest.receive().1.err(), Some(Errno::NOTCONN));
        guest.end().unwrap();
        assert_eq!(
            guest.events("kind rule"),
            ["file.create test", "file.lookup protocol", "file.changed", "share.end"]
        );
    }
}

#[test]
fn hanging_up_within_a_message_still_lists_the_changes() {
    let host = Host::new("");
    let guest = host.boot();
    guest.mkdir("new").unwrap();
    (&guest.stream).write_all(&words(&[100, 9])).unwrap();
    assert_eq!(guest.changes("path"), ["/w/new"]);
}
