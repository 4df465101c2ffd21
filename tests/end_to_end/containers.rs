//! Several containers and processes in one guest, driven through the control API.

use std::io::{self, BufRead, BufReader};
use std::os::unix::net::UnixStream;
use std::path::Path;

use casemate_control::{Client, ExitStatus, ProcessSpec, Request, Response, Text, Update};
use casemate_protocol::frame;
use casemate_supervisor::{Engine, Root, Spec};
use casemate_tests::{PATIENCE, Running, User, eventually, is_emulated, setting};

fn connect(run: &Path, container: &str) -> Client {
    let mut client = Client::connect(run).unwrap().unwrap();
    client.container = Some(container.into());
    client
}

fn start(run: &Path, container: &str, script: &str) -> (Client, UnixStream) {
    let client = connect(run, container);
    let args = ["/bin/sh", "-c", script].map(|word| Text(word.into())).into();
    let process = ProcessSpec { args, ..ProcessSpec::default() }.into();
    assert!(matches!(client.call(Request::Exec { process }), Ok(Response::Streams { count: 2 })));
    let stdout = client.streams(2).unwrap().remove(0);
    (client, stdout)
}

fn finish((client, stdout): (Client, UnixStream), code: u8) -> String {
    let output = io::read_to_string(stdout).unwrap();
    frame::write(&client.socket, &Update::Drained).unwrap();
    assert!(
        matches!(client.response(), Ok(Response::Exited { status }) if status == ExitStatus::exited(code))
    );
    output
}

#[test]
fn containers_share_loopback_and_nothing_else_and_end_one_by_one() {
    let user = User::new();
    let engine = if is_emulated() { Engine::Emulated } else { Engine::Kvm };
    let spec = Spec {
        is_single: false,
        name: Some("box".into()),
        ..Spec::minimal(engine, Root::Builtin, PATIENCE)
    };
    let spec = user.file("spec.json", serde_json::to_vec(&spec).unwrap());
    let mut supervisor = user.command_of("sh".as_ref(), &["-c", r#"exec "$0" supervise 3 3<"$1""#]);
    let supervisor = Running::start(supervisor.arg(setting("CASEMATE_TEST_PROGRAM")).arg(spec));
    let run = &user.path("home/names/box");
    eventually(|| run.exists());
    let [first, _second] = ["first", "second"].map(|id| {
        let attached = connect(run, id);
        attached.perform(Request::Create { id: id.into(), bundle: None }).unwrap();
        attached
    });

    let server =
        start(run, "first", "echo page >/tmp/index.html; httpd -h /tmp; echo up; sleep 9999");
    assert_eq!(BufReader::new(&server.1).lines().next().unwrap().unwrap(), "up");
    let look = "ls /tmp; pidof httpd | wc -w; wget -qO- http://localhost/";
    assert_eq!(finish(start(run, "first", look), 0), "index.html\n1\npage\n");
    assert_eq!(finish(start(run, "second", look), 0), "0\npage\n");
    user.exec(&[], "true").assert_failed("several containers, so name one: first, second");

    drop(first);
    finish(server, 137);
    assert_eq!(finish(start(run, "second", "echo alive"), 0), "alive\n");
    user.stop();
    supervisor.finish().text(137);
}
