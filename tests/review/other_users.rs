//! What another user of the host, or another sandbox, can reach of a sandbox.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use casemate_tests::{Running, Server, User, busybox, has_dedicated_users, setting};

const NOBODY: u32 = 65534;
const SECRET: &str = "marker-of-the-secret";

#[test]
fn another_user_reaches_no_socket_record_disk_or_secret() {
    let user = User::new();
    let server = Server::http("");
    let credential = "credential = 'k'\n[credentials.k]\nfrom.env = 'KEY'\nguest_env = 'K'";
    user.file("p.toml", server.policy() + credential);
    // As careless as a user can be with the directory, and with the mask.
    fs::create_dir(user.path("home")).unwrap();
    for directory in ["", "home"] {
        fs::set_permissions(user.path(directory), Permissions::from_mode(0o755)).unwrap();
    }
    let program = user.path("casemate");
    busybox(&["cp", &setting("CASEMATE_TEST_PROGRAM"), program.to_str().unwrap()]);
    let script = "umask 0; exec ./casemate run -d --name box --policy p.toml sleep 9999";
    Running::start(user.command_of("sh".as_ref(), &["-c", script]).env("KEY", SECRET))
        .finish()
        .text(0);
    for entry in fs::read_dir(user.path("home")).unwrap().flatten() {
        assert_eq!(entry.metadata().unwrap().permissions().mode() & 0o077, 0, "{entry:?}");
    }
    let pids = Vec::from_iter(user.jails().into_iter().map(|own| own.1).chain([user.supervisor()]));
    for pid in &pids {
        let public = fs::read(format!("/proc/{pid}/cmdline")).unwrap();
        assert!(!String::from_utf8_lossy(&public).contains(SECRET));
    }
    // Only root can be somebody else.
    if has_dedicated_users() {
        let succeeds = |command: &mut Command| {
            command.uid(NOBODY).gid(NOBODY).output().unwrap().status.success()
        };
        let stranger =
            |script: &str| succeeds(&mut user.command_of("sh".as_ref(), &["-c", script]));
        assert!(stranger("cat p.toml"));
        for script in
            ["cat home/names/box/events.jsonl", "cat home/signing.key", "./casemate exec box true"]
        {
            assert!(!stranger(script), "{script}");
        }
        // The disks have no names, so these are the only ways to them.
        for pid in pids {
            for way in ["ls -L fd/", "ls root/", "ls cwd/", "cat environ", "kill -0 ${PWD##*/}"] {
                assert!(!stranger(&format!("cd /proc/{pid} && {way}")), "{pid}: {way}");
            }
        }
        // The socket itself asks who is calling.
        busybox(&["chmod", "-R", "a+rwX", user.path("home").to_str().unwrap()]);
        assert!(!stranger("./casemate exec box true") && user.events("process.start").len() == 1);
    }
    user.exec(&[], "true").text(0);
}

#[test]
fn one_sandbox_reaches_neither_the_port_nor_the_files_of_another() {
    let user = User::with_sandbox(&["--publish", "0:8000"]);
    user.exec(&[], "echo marker >/tmp/index.html; httpd -p 8000 -h /tmp").text(0);
    let address =
        user.events("run.start")[0]["published"][0]["address"].as_str().unwrap().to_owned();
    let mut client = std::net::TcpStream::connect(&address).unwrap();
    std::io::Write::write_all(&mut client, b"GET / HTTP/1.0\r\n\r\n").unwrap();
    assert!(std::io::read_to_string(client).unwrap().contains("marker"));

    let named = format!("localhost:{}", address.rsplit(':').next().unwrap());
    let script = format!(
        "wget -qO- {address} || wget -qO- {named} || cat /tmp/index.html || ls /host/home || echo none"
    );
    assert_eq!(user.sh(&["--share", ".:/host", "--allow", &named], &script).text(0), "none\n");
}
