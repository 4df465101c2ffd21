//! A state directory that root and another user both work in.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::process::Command;
use std::{env, thread};

use rustix::fs::{CWD, FileType, Mode, Uid};

use super::server::STATE;
use super::*;

const USER: u32 = 4242;

fn as_user(uid: u32, act: impl FnOnce() + Send) {
    thread::scope(|scope| {
        scope.spawn(|| {
            rustix::thread::set_thread_uid(Uid::from_raw(uid)).unwrap();
            act();
        });
    });
}

#[test]
fn only_the_user_who_was_given_a_group_can_lease_it() {
    if !rustix::process::geteuid().is_root() {
        // Only root can change users, so this test runs itself again under sudo.
        let name = thread::current().name().unwrap().to_owned();
        let mut sudo = Command::new("sudo");
        let output = sudo.arg(env::current_exe().unwrap()).args(["--exact", &name]).output();
        let output = output.expect("this test needs root or sudo");
        return assert!(
            String::from_utf8_lossy(&output.stdout).contains("ok. 1 passed"),
            "{output:?}"
        );
    }
    let server = Server::new();
    server.host.bind(at(GPU), Some(USER)).unwrap();
    assert_eq!(server.path("dev/vfio/devices/vfio171").metadata().unwrap().uid(), USER);
    as_user(USER + 1, || server.refuses(GPU, "casemate gpu bind 0000:17:00.0 --user 4243"));
    let mut roots = server.take();
    roots.begin().unwrap();
    as_user(USER, || server.refuses(GPU, "run first holds it"));
    drop(roots);
    as_user(USER, || {
        let mut lease = server.take();
        lease.open().unwrap();
        lease.finish().unwrap();
        drop(lease);
        assert!(fs::remove_file(server.state_path(GPU, ".lock")).is_err());
        fails(server.host.release(at(GPU)), "only root");
    });
    server.host.release(at(GPU)).unwrap();
    for suffix in ["", ".lock", "/state.json"] {
        assert_eq!(server.state_path(GPU, suffix).metadata().unwrap().uid(), 0);
    }
}

#[test]
fn links_in_a_users_directory_are_neither_read_nor_written_through() {
    for link in [symlink, fs::hard_link] {
        let server = Server::bound();
        drop(server.take());
        let text = include_str!("../../fixtures/state-v1.json");
        server.write("precious", text);
        fs::remove_file(server.state_path(GPU, "/holder")).unwrap();
        for name in ["/state.json", "/state.json.new", "/holder", "/holder.new"] {
            link(server.path("precious"), server.state_path(GPU, name)).unwrap();
        }
        server.refuses(GPU, "its state cannot be read");
        server.take().lift_quarantine().unwrap();
        assert_eq!(fs::read_to_string(server.path("precious")).unwrap(), text);
    }
}

#[test]
fn a_pipe_in_a_users_directory_blocks_nobody() {
    let server = Server::bound();
    drop(server.take());
    let path = server.state_path(GPU, "/state.json");
    rustix::fs::mknodat(CWD, path, FileType::Fifo, Mode::RWXU, 0).unwrap();
    server.refuses(GPU, "not a plain file");
}

#[test]
fn a_state_directory_that_others_can_write_is_refused() {
    let server = Server::bound();
    drop(server.take());
    fs::set_permissions(server.path(STATE), Permissions::from_mode(0o777)).unwrap();
    fails(server.lease(&[GPU]), "another user can write to the state directory");
}
