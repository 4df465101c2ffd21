//! What is no proper request never causes a panic.

use std::io::Write;

use super::*;

#[test]
fn every_request_survives_any_cut_and_any_filling() {
    let (_host, guest) = Host::new("file").start();
    let file = guest.lookup("file").unwrap();
    guest.open(file, WRITE).unwrap();
    let small = longs(&[1; 12]);
    let after_handle = |byte| [&small[..8], &[byte; 88]].concat();
    let bodies = [vec![0; 96], vec![0xff; 96], small.clone()];
    for body in bodies.into_iter().chain([0xff, 0x7f, 0].map(after_handle)) {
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
    let (_host, guest) = Host::new("file").start();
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
        let (_host, guest) = Host::new("").start();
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
    let (_host, guest) = Host::new("").start();
    guest.mkdir("new").unwrap();
    (&guest.stream).write_all(&words(&[100, 9])).unwrap();
    assert_eq!(guest.changes("path"), ["/w/new"]);
}
