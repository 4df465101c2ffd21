//! Processes of the host, and waiting for them.

use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, ChildStdout, Command};
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{fs, thread};

use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open};

/// How long anything may take before it counts as hung. The lab is slow.
pub const PATIENCE: Duration = Duration::from_secs(600);

/// Running a command under a watchdog.
pub trait Run {
    /// Runs it to its end.
    fn run(&mut self) -> Finished;
}

impl Run for Command {
    fn run(&mut self) -> Finished {
        Running::start(self).finish()
    }
}

/// A process that is killed if it outlives its test or our patience.
pub struct Running {
    /// The process, with the pipes that have not been taken from it.
    pub child: Child,
    /// Its stdout, if that is a pipe.
    pub stdout: Option<BufReader<ChildStdout>>,
    _watchdog: mpsc::Sender<()>,
}

impl Running {
    /// Starts the command, and its watchdog.
    pub fn start(command: &mut Command) -> Self {
        Self::start_for(PATIENCE, command)
    }

    /// The same, for one that may take longer than most.
    pub fn start_for(patience: Duration, command: &mut Command) -> Self {
        let mut child = command.spawn().unwrap();
        let pidfd = pidfd_open(Pid::from_child(&child), PidfdFlags::empty());
        let (_watchdog, dropped) = mpsc::channel();
        thread::spawn(move || {
            let _ = dropped.recv_timeout(patience);
            rustix::process::pidfd_send_signal(pidfd.unwrap(), Signal::KILL)
        });
        Self { stdout: child.stdout.take().map(BufReader::new), child, _watchdog }
    }

    /// Its next line of output is `expected`.
    #[track_caller]
    pub fn expect_line(&mut self, expected: &str) {
        let mut line = String::new();
        if self.stdout.as_mut().unwrap().read_line(&mut line).unwrap() == 0 {
            let stderr = self.child.stderr.take().unwrap();
            panic!("it ended: {}", std::io::read_to_string(stderr).unwrap());
        }
        assert_eq!(line.trim_end(), expected);
    }

    /// Sends it an empty line.
    pub fn send_line(&mut self) {
        self.child.stdin.as_ref().unwrap().write_all(b"\n").unwrap();
    }

    /// Sends it a signal.
    pub fn signal(&self, signal: Signal) {
        rustix::process::kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Closes its input, and reads its output until it ends.
    pub fn finish(mut self) -> Finished {
        drop(self.child.stdin.take());
        let stderr = self.child.stderr.take().unwrap();
        let stderr = thread::spawn(|| std::io::read_to_string(stderr).unwrap());
        let mut stdout = Vec::new();
        self.stdout.take().map(|mut pipe| pipe.read_to_end(&mut stdout).unwrap());
        Finished { code: self.child.wait().unwrap().code(), stdout, stderr: stderr.join().unwrap() }
    }
}

/// What a process left.
pub struct Finished {
    /// Its exit code, unless a signal ended it.
    pub code: Option<i32>,
    /// What had not yet been read of its stdout.
    pub stdout: Vec<u8>,
    /// Its stderr.
    pub stderr: String,
}

impl Finished {
    /// The message of a command that runs none in the guest, and failed.
    #[track_caller]
    pub fn refusal(self) -> String {
        self.text(2);
        self.stderr
    }

    /// Stdout, given that the exit code was `code`.
    #[track_caller]
    pub fn text(&self, code: i32) -> String {
        let text = String::from_utf8_lossy(&self.stdout);
        assert_eq!(self.code, Some(code), "stdout: {text:.2000}\nstderr: {}", self.stderr);
        text.into()
    }

    /// Stdout as JSON, given that the exit code was 0.
    #[track_caller]
    pub fn json(&self) -> serde_json::Value {
        self.text(0).parse().unwrap()
    }

    /// Its stderr holds `expected`.
    #[track_caller]
    pub fn said(&self, expected: &str) -> &Self {
        assert!(self.stderr.contains(expected), "no {expected:?} in stderr: {}", self.stderr);
        self
    }

    /// Its stderr does not hold `text`.
    #[track_caller]
    pub fn never_said(&self, text: &str) -> &Self {
        assert!(!self.stderr.contains(text), "{text:?} is in stderr: {}", self.stderr);
        self
    }

    /// Casemate failed with one message, which holds `expected`.
    #[track_caller]
    pub fn assert_failed(&self, expected: &str) {
        self.said(expected).text(125);
        assert_eq!(self.stderr.matches("casemate: ").count(), 1, "stderr: {}", self.stderr);
    }
}

/// Sends a signal to a process, which must be there.
pub fn send(pid: i32, signal: Signal) {
    rustix::process::kill_process(Pid::from_raw(pid).unwrap(), signal).unwrap();
}

/// Whether the process is there, and no zombie.
pub fn is_alive(pid: i32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/status"))
        .is_ok_and(|status| !status.contains("(zombie)"))
}

/// Waits for `condition`, for as long as our patience lasts.
#[track_caller]
pub fn eventually(mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !condition() {
        assert!(Instant::now() < deadline, "it never happened");
        thread::sleep(Duration::from_millis(20));
    }
}
