//! More commands in a running sandbox.

use std::io::Write;
use std::thread;

use casemate_tests::{User, eventually, noise};
use rustix::process::Signal;

#[test]
fn commands_run_side_by_side_each_with_its_own_streams_and_exit_code() {
    let user = User::with_sandbox(&[]);
    let script = "echo up; read go; echo $0; echo $0 >&2; exit $0";
    let start = |n: i32| user.begin(&["exec", "-i", "box", "sh", "-c", script, &n.to_string()]);
    let mut all: Vec<_> = (0..8).map(start).collect();
    all.iter_mut().for_each(|running| running.expect_line("up"));
    for (n, mut running) in (0..8).zip(all).rev() {
        running.send_line();
        let run = running.finish();
        assert_eq!([run.text(n), run.stderr], [format!("{n}\n"), format!("{n}\n")]);
    }
    assert_eq!((user.events("process.start").len(), user.events("process.exit").len()), (9, 8));

    let data = noise(4);
    let mut running = user.begin(&["exec", "-i", "box", "cat"]);
    let mut stdin = running.child.stdin.take().unwrap();
    let input = data.clone();
    thread::spawn(move || stdin.write_all(&input));
    assert!(running.finish().stdout == data);
    user.casemate(&["exec", "box", "no-such-command"]).text(127);

    // One that ends the sandbox still gives all of its output, and the others die with it.
    let mut other = user.begin(&["exec", "box", "sh", "-c", "echo up; sleep 9999"]);
    other.expect_line("up");
    let last = user.exec(&[], "seq 50000; kill 2; sleep 9999").text(137);
    assert!(last.ends_with("49999\n50000\n"));
    other.finish().text(137);
}

#[test]
fn user_directory_and_environment_are_the_sandboxs_unless_given() {
    let user = User::with_sandbox(&["-u", "nobody", "-w", "/tmp", "-e", "A=run", "-e", "B=run"]);
    let script = "echo $(id -u):$(id -G) $PWD $HOME $A $B >/dev/stdout";
    assert_eq!(user.exec(&[], script).text(0), "65534:65534 /tmp / run run\n");
    let flags = ["-u", "0:7", "-w", "/new", "-e", "B=exec"];
    assert_eq!(user.exec(&flags, script).text(0), "0:7 /new /root run exec\n");
    user.exec(&[], "touch /etc/file").text(1);
    user.exec(&["-u", "stranger"], "true").said("no user").text(126);
}

#[test]
fn a_timeout_or_a_lost_client_kills_the_whole_tree_and_nothing_else() {
    let user = User::with_sandbox(&[]);
    let sleepers = || user.exec(&[], "ps -o args | sed -n 's/^sleep //p' | sort | xargs").text(0);
    // What a command leaves behind on purpose lives on, though it holds the output open.
    user.exec(&[], "sleep 1111 &").text(0);
    user.exec(&["-d"], "exec sleep 2222").text(0);
    user.exec(&["-d", "--timeout", "3s"], "sleep 5555 &").text(0);

    let tree = "trap '' TERM HUP; (setsid sleep 3333 >/dev/null 2>&1 &); echo up; sleep 4444";
    let mut running = user.begin(&["exec", "box", "sh", "-c", tree]);
    running.expect_line("up");
    eventually(|| sleepers() == "1111 2222 3333 4444 9999\n");
    running.signal(Signal::KILL);
    eventually(|| sleepers() == "1111 2222 9999\n");

    assert_eq!(user.exec(&["--timeout", "8s"], tree).text(124), "up\n");
    eventually(|| sleepers() == "1111 2222 9999\n");
    assert_eq!(user.fields("process.kill", "reason"), ["timeout", "abandoned", "timeout"]);
}

#[test]
fn each_command_is_told_once_of_each_refusal_while_it_runs() {
    let user = User::new();
    user.mkdir("data");
    user.start_sandbox(&["--share", "data:/data:ro"]);
    let script = "for n in 1 2; do touch /data/new; wget http://other.test/; done 2>/dev/null";
    for _ in 0..2 {
        let told = user.exec(&[], script).stderr;
        let [file, network] = Vec::from_iter(told.lines())[..] else { panic!("{told}") };
        assert!(file.starts_with("casemate: refused: /data/new is in a read-only share"), "{file}");
        assert!(network.ends_with("To allow it, pass --allow other.test:80"), "{network}");
    }
    assert_eq!(user.exec(&[], "true").stderr, "");
}
