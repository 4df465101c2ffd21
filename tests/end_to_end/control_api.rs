//! The control API as docs/reference/control-api.md has it, in plain JSON.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;

use casemate_protocol::handoff;
use casemate_tests::{Run, User, words};
use serde_json::{Value, json};

struct Connection(UnixStream);

impl Connection {
    /// The call has version 1, unless it gives another.
    fn open(user: &User, mut call: Value) -> Self {
        call.as_object_mut().unwrap().entry("version").or_insert(1.into());
        let directory = std::fs::File::open(user.path("home/names/box")).unwrap();
        let this = Self(UnixStream::connect(casemate_state::socket_path(&directory)).unwrap());
        this.send(&call);
        this
    }

    fn send(&self, message: &Value) {
        let body = message.to_string();
        let length = u32::try_from(body.len()).unwrap().to_le_bytes();
        (&self.0).write_all(&[&length, body.as_bytes()].concat()).unwrap();
    }

    fn receive(&self) -> Value {
        let mut length = [0; 4];
        (&self.0).read_exact(&mut length).unwrap();
        serde_json::from_reader((&self.0).take(u32::from_le_bytes(length).into())).unwrap()
    }
}

#[test]
fn a_client_runs_a_command_is_refused_bad_calls_and_waits_for_the_end() {
    let user = User::with_sandbox(&["-w", "/tmp"]);
    let waiter = Connection::open(&user, json!({ "method": "wait" }));
    let process = json!({ "args": ["sh", "-c", "pwd; printf $A | od -An -tx1; exit 125"], "env": [["A", [255]]], "workdir": "sub" });
    let exec = Connection::open(&user, json!({ "method": "exec", "process": process }));
    assert_eq!(exec.receive(), json!({ "type": "streams", "count": 2 }));
    let streams = [(); 2].map(|()| handoff::accept(&exec.0).unwrap().unwrap().1);
    assert_eq!(streams.map(|own| io::read_to_string(own).unwrap()), ["/tmp/sub\n ff\n", ""]);
    exec.send(&json!({ "type": "drained" }));
    let status = json!({ "kind": "exited", "status": 125, "out_of_memory": false });
    assert_eq!(exec.receive(), json!({ "type": "exited", "status": status }));

    for (call, reason) in [
        (json!({ "version": 2, "method": "new" }), "speaks version 1 of the control API, not 2"),
        (json!({ "method": "new" }), "unknown variant `new`"),
        (json!({ "method": "exec", "process": { "usr": "x" } }), "unknown field `usr`"),
        (json!({ "method": "exec", "process": {} }), "needs a program"),
        (
            json!({ "method": "exec", "process": { "args": ["x".repeat(5 << 20)] } }),
            "at most 3 MiB",
        ),
        (json!({ "method": "stop", "grace": -1 }), "negative"),
        (json!({ "method": "start", "attach": true }), "not in the created state"),
        (json!({ "method": "create", "id": "more" }), "for one alone"),
        (
            json!({ "container": "other", "method": "kill", "signal": 9, "all": false }),
            "not running",
        ),
    ] {
        let response = Connection::open(&user, call).receive();
        assert!(response["message"].as_str().is_some_and(|own| own.contains(reason)), "{response}");
    }

    for (update, kind) in [
        (json!({ "type": "interrupted", "signal": 2 }), "exited"),
        (json!({ "type": "new" }), "error"),
    ] {
        let exec = Connection::open(
            &user,
            json!({ "method": "exec", "process": { "args": ["sleep", "99"] } }),
        );
        exec.receive();
        (0..2).for_each(|_| drop(handoff::accept(&exec.0)));
        exec.send(&update);
        assert_eq!(exec.receive()["type"], kind);
    }

    assert_eq!(user.exec(&[], "echo alive").text(0), "alive\n");
    let kill = Connection::open(&user, json!({ "method": "kill", "signal": 15, "all": false }));
    assert_eq!(kill.receive(), json!({ "type": "done" }));
    assert_eq!(waiter.receive()["status"]["status"], 143);
    user.assert_ended("finished");
}

#[test]
fn a_run_whose_output_cannot_be_written_fails_at_once() {
    let user = User::new();
    let mut run = user.command(&["run", "--", "sh", "-c", "echo lost; sleep 9999"]);
    run.stdout(std::fs::File::create("/dev/full").unwrap());
    run.run().said("output: No space left").text(125);
    user.assert_ended("failed");
}

#[test]
fn debug_shows_each_step_of_a_start_and_no_secret() {
    let user = User::new();
    let mut run =
        user.command(&words("--debug run --allow preset:openai --credential openai true"));
    let run = run.env("OPENAI_API_KEY", "sk-the-secret").env("CASEMATE_LOG", "trace").run();
    run.said("starting the record").said("casemate_jailer").said("Hello");
    run.never_said("sk-the-secret").text(0);
    assert_eq!(user.casemate(&["run", "true"]).stderr, "");
}
