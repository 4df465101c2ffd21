//! Devices, set-id files, pipes and sockets.

use std::os::unix::net::UnixListener;

use rustix::fs::{CWD, FileType, Mode, XattrFlags, inotify};

use super::*;

#[test]
fn no_device_can_be_made() {
    const WHITEOUT: u32 = 4;
    let (_host, guest) = Host::new("file").start();
    assert_eq!(guest.mknod("new", 0o020_666).err(), Some(Errno::PERM));
    assert_eq!(guest.mknod("new", 0o060_666).err(), Some(Errno::PERM));
    assert_eq!(guest.rename("file", "new", WHITEOUT).err(), Some(Errno::INVAL));
    assert_eq!(guest.events("rule"), ["special-files"; 3]);
}

#[test]
fn the_hosts_device_cannot_be_opened_up() {
    let host = Host::new("");
    // A whiteout, which is the one device that anyone may make.
    rustix::fs::mknodat(CWD, host.path("device"), FileType::CharacterDevice, Mode::RUSR, 0)
        .unwrap();
    assert_eq!(host.boot().chmod("device", 0o666).err(), Some(Errno::PERM));
}

#[test]
fn no_set_id_file_can_be_made() {
    for bit in [0o4000, 0o2000] {
        let host = Host::new("file hosts");
        host.chmod("hosts", bit | 0o755);
        let guest = host.boot();
        assert_eq!(guest.create("new", bit | 0o755).err(), Some(Errno::PERM));
        assert_eq!(guest.mknod("new", bit | 0o100_755).err(), Some(Errno::PERM));
        assert_eq!(guest.chmod("file", bit | 0o755).err(), Some(Errno::PERM));
        assert_eq!(guest.link("hosts", "new").err(), Some(Errno::PERM));
    }
}

#[test]
fn changing_the_hosts_set_id_file_clears_the_bits() {
    let host = Host::new("written cut");
    host.chmod("written", 0o6755);
    host.chmod("cut", 0o6755);
    let guest = host.boot();
    guest.write(guest.open("written", WRITE).unwrap(), "x").unwrap();
    guest.truncate("cut", 1).unwrap();
    assert_eq!([host.mode("written"), host.mode("cut")], [0o755; 2]);
}

#[test]
fn no_capability_can_be_set_on_a_file_or_outlasts_a_change_to_it() {
    const NAME: &str = "security.capability";
    let host = Host::new("plain privileged");
    let value = words(&[0x0200_0001, 1 << 7, 0, 0, 0]);
    // Only root can make such a file.
    let set = rustix::fs::setxattr(host.path("privileged"), NAME, &value, XattrFlags::empty());
    assert_eq!(set.is_ok(), rustix::process::geteuid().is_root());
    let guest = host.boot();
    let request = [&words(&[20, 0]), NAME.as_bytes(), &[0], &value];
    assert_eq!(
        guest.call(21, "plain".node(&guest).unwrap(), &request).err(),
        Some(Errno::OPNOTSUPP)
    );
    guest.write(guest.open("privileged", WRITE).unwrap(), "x").unwrap();
    for name in ["plain", "privileged"] {
        assert_eq!(rustix::fs::getxattr(host.path(name), NAME, &mut [0; 64]), Err(Errno::NODATA));
    }
}

#[test]
fn the_hosts_pipes_and_sockets_are_never_opened() {
    let host = Host::new("");
    rustix::fs::mknodat(CWD, host.path("pipe"), FileType::Fifo, Mode::RWXU, 0).unwrap();
    let _listener = UnixListener::bind(host.path("socket")).unwrap();
    let opens = inotify::init(inotify::CreateFlags::NONBLOCK).unwrap();
    inotify::add_watch(&opens, host.path("pipe"), inotify::WatchFlags::OPEN).unwrap();
    let guest = host.boot();
    for name in ["pipe", "socket"] {
        assert_eq!(guest.open(name, READ).err(), DENIED);
        assert_eq!(guest.open(name, WRITE).err(), DENIED);
        assert_eq!(guest.open_directory(name).err(), Some(Errno::NOTDIR));
        assert_eq!(guest.truncate(name, 0).err(), Some(Errno::INVAL));
        guest.chmod(name, 0o600).unwrap();
    }
    assert_eq!(guest.changes("type digest"), ["fifo", "socket"]);
    assert_eq!(rustix::io::read(&opens, &mut [0; 256]).err(), Some(Errno::AGAIN));
}
