//! Several containers and processes in one guest, driven through the supervisor.

use std::io::{self, BufRead, BufReader};
use std::os::unix::net::UnixStream;
use std::time::Instant;

use casemate_protocol::control::{
    Attach, Command, ContainerId, Exit, Notice, Output, ProcessId, Stream,
};
use casemate_state::Home;
use casemate_supervisor::{Engine, Happening, Sandbox, Spec};
use casemate_tests::{PATIENCE, User, is_emulated, setting};

fn hear(sandbox: &mut Sandbox) -> Notice {
    match sandbox.next(Some(Instant::now() + PATIENCE)).unwrap() {
        Some(Happening::Guest(notice)) => notice,
        other => panic!("{other:?}"),
    }
}

fn exit(status: u8) -> Exit {
    Exit { status, out_of_memory: false }
}

fn start(sandbox: &mut Sandbox, process: u32, container: u32, script: &str) -> UnixStream {
    let args = ["/bin/sh", "-c", script].map(Into::into).into();
    let command = Command {
        rights: None,
        args,
        env: Vec::new(),
        workdir: "/".into(),
        user: String::new(),
        stdin: false,
        output: Output::Pipes,
    };
    sandbox.spawn(ProcessId(process), ContainerId(container), command).unwrap();
    assert_eq!(hear(sandbox), Notice::Started(ProcessId(process)));
    sandbox.attach(&Attach::Stream(ProcessId(process), Stream::Stdout)).unwrap()
}

fn output(sandbox: &mut Sandbox, process: u32, container: u32, script: &str) -> String {
    let stdout = start(sandbox, process, container, script);
    assert_eq!(hear(sandbox), Notice::Exited(ProcessId(process), exit(0)));
    io::read_to_string(stdout).unwrap()
}

#[test]
fn containers_share_loopback_and_nothing_else_and_end_one_by_one() {
    let user = User::new();
    let home = Home::new(user.path("home"), setting("CASEMATE_CACHE").into(), |_| ());
    let engine = if is_emulated() { Engine::Emulated } else { Engine::Kvm };
    let spec = Spec::minimal(engine, home.cache().builtin().unwrap(), PATIENCE);
    let sandbox = &mut Sandbox::create(&home, spec).unwrap();
    sandbox.launch().unwrap();
    assert!(matches!(hear(sandbox), Notice::Hello { .. }));
    (0..2).for_each(|container| sandbox.create_container(ContainerId(container)).unwrap());

    let server =
        start(sandbox, 0, 0, "echo page >/tmp/index.html; httpd -h /tmp; echo up; sleep 9999");
    assert_eq!(BufReader::new(&server).lines().next().unwrap().unwrap(), "up");
    let look = "ls /tmp; pidof httpd | wc -w; wget -qO- http://localhost/";
    assert_eq!(output(sandbox, 1, 0, look), "index.html\n1\npage\n");
    assert_eq!(output(sandbox, 2, 1, look), "0\npage\n");

    sandbox.remove_container(ContainerId(0)).unwrap();
    assert_eq!(hear(sandbox), Notice::Exited(ProcessId(0), exit(137)));
    assert_eq!(output(sandbox, 3, 1, "echo alive"), "alive\n");
}
