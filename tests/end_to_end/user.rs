//! A user with a state folder of their own, who runs `casemate`.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{env, thread};

use casemate_images::{Cache, Flavor, Kernel, SmallKernel};
use rustix::process::{Pid, Signal};
use serde_json::Value;

/// How long anything may take before it counts as hung. The lab is slow.
pub const PATIENCE: Duration = Duration::from_secs(600);

pub fn setting(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| panic!("{name} is not set: run `cargo xtask test`"))
}

pub fn is_emulated() -> bool {
    setting("CASEMATE_ENGINE") == "emulated"
}

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

pub fn has_dedicated_users() -> bool {
    is_root() && fs::read_to_string("/proc/self/uid_map").unwrap().contains("4294967295")
}

pub fn cache() -> Cache {
    Cache::new(setting("CASEMATE_CACHE").as_ref(), |_| ())
}

pub fn distribution_kernel() -> Kernel {
    cache().distribution_kernel(Flavor::Cloud).unwrap()
}

/// The cache's entry for the kernel that guests boot.
pub fn kernel_entry() -> &'static str {
    match cache().small_kernel().unwrap() {
        SmallKernel::Ready(_) => "kernels/small",
        _ => "kernels/cloud",
    }
}

pub struct User(tempfile::TempDir);

pub struct Finished {
    pub code: Option<i32>,
    pub stdout: Vec<u8>,
    pub stderr: String,
}

impl User {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    /// With a sandbox named `box`, which sleeps.
    pub fn with_sandbox(flags: &[&str]) -> Self {
        let user = Self::new();
        user.start_sandbox(flags);
        user
    }

    pub fn start_sandbox(&self, flags: &[&str]) {
        self.casemate(&[&["run", "-d", "--name", "box"], flags, &["sleep", "9999"]].concat())
            .text(0);
    }

    /// Runs `casemate exec FLAGS box -- sh -c SCRIPT`.
    pub fn exec(&self, flags: &[&str], script: &str) -> Finished {
        self.casemate(&[&["exec"], flags, &["box", "--", "sh", "-c", script]].concat())
    }

    /// What `ps` says of the newest sandbox.
    pub fn summary(&self) -> Value {
        let all = self.casemate(&["ps", "--all", "--json"]).text(0);
        serde_json::from_str::<Value>(&all).unwrap()[0].take()
    }

    pub fn supervisor(&self) -> i32 {
        self.summary()["pid"].to_string().parse().unwrap()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Writes a file, and returns its path.
    pub fn file(&self, name: &str, contents: impl AsRef<[u8]>) -> String {
        fs::write(self.path(name), contents).unwrap();
        self.path(name).to_str().unwrap().into()
    }

    pub fn command(&self, args: &[&str]) -> Command {
        self.command_of(Path::new(&setting("CASEMATE_TEST_PROGRAM")), args)
    }

    pub fn command_of(&self, program: &Path, args: &[&str]) -> Command {
        let mut command = Command::new(program);
        command.args(args).env("CASEMATE_HOME", self.path("home")).current_dir(self.0.path());
        command.env("CASEMATE_BOOT_TIMEOUT", PATIENCE.as_secs().to_string());
        // Nothing may go to the host's own proxy.
        for name in ["HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"] {
            command.env_remove(name);
        }
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    pub fn casemate(&self, args: &[&str]) -> Finished {
        self.begin(args).finish()
    }

    pub fn begin(&self, args: &[&str]) -> Running {
        Running::start(&mut self.command(args))
    }

    /// Starts `casemate run FLAGS -- sh -c SCRIPT`.
    pub fn start(&self, flags: &[&str], script: &str) -> Running {
        self.begin(&[&["run"], flags, &["--", "sh", "-c", script]].concat())
    }

    pub fn sh(&self, flags: &[&str], script: &str) -> Finished {
        self.start(flags, script).finish()
    }

    /// A new cache, with copies of the entries that it would otherwise have to download.
    pub fn own_cache(&self, entries: &[&str]) -> PathBuf {
        let shared = Path::new(&setting("CASEMATE_CACHE")).join("v1");
        for entry in entries {
            let copy = self.path("cache/v1").join(entry);
            fs::create_dir_all(copy.parent().unwrap()).unwrap();
            busybox(&["cp", "-r", shared.join(entry).to_str().unwrap(), copy.to_str().unwrap()]);
        }
        self.path("cache")
    }

    /// Runs a script on a kernel made for one test, which is kept out of the shared cache.
    pub fn sh_on_kernel(&self, kernel: &str, flags: &[&str], script: &str) -> Finished {
        let mut command =
            self.command(&[&["run", "--kernel", kernel], flags, &["sh", "-c", script]].concat());
        Running::start(command.env("CASEMATE_CACHE", self.own_cache(&["programs/busybox"])))
            .finish()
    }

    /// The newest run's events of one kind, or of all kinds that start so.
    pub fn events(&self, kind: &str) -> Vec<Value> {
        let lines = self.casemate(&["events", "--json"]).text(0);
        let events = lines.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        events.filter(|event| event["kind"].as_str().unwrap().starts_with(kind)).collect()
    }

    /// The role and process id of each of the newest run's jails.
    pub fn jails(&self) -> Vec<(String, i32)> {
        let jail = |event: &Value| {
            (event["role"].as_str().unwrap().into(), event["pid"].to_string().parse().unwrap())
        };
        self.events("jail.start").iter().map(jail).collect()
    }

    /// A command's `--json`, given that its exit code is the one for the answer in `field`.
    #[track_caller]
    pub fn answer(&self, args: &[&str], field: &str) -> Value {
        let finished = self.casemate(&[args, &["--json"]].concat());
        let answer: Value = serde_json::from_slice(&finished.stdout).expect(&finished.stderr);
        finished.text(match answer[field].as_str().unwrap() {
            "held" | "narrowed" | "confirmed" => 0,
            "breached" | "failed" | "partial" => 1,
            _ => 2,
        });
        answer
    }

    /// The newest run's claim has just these faults, each as `effect assumption`, the gravest first,
    /// besides those that this host always has.
    #[track_caller]
    pub fn assert_claim(&self, expected: &[&str]) {
        let report = self.answer(&["report"], "claim");
        let line =
            |fault: &Value| format!("{} {}", fault["effect"], fault["assumption"]).replace('"', "");
        let mut faults: Vec<_> = report["faults"].as_array().unwrap().iter().map(line).collect();
        let mut expected = expected.to_vec();
        expected.extend(is_emulated().then_some("narrowed isolation"));
        expected.extend(self.events("limits.missing").iter().map(|_| "narrowed limits"));
        let claim = expected.first().map_or("held", |fault| fault.split(' ').next().unwrap());
        faults.sort();
        faults.dedup();
        expected.sort();
        expected.dedup();
        assert!(
            faults == expected && report["claim"] == claim,
            "{} {}",
            report["claim"],
            report["faults"]
        );
    }

    /// The newest run ended so, sealed its record, and left nothing else behind.
    #[track_caller]
    pub fn assert_ended(&self, outcome: &str) {
        assert_eq!(self.events("run.end")[0]["outcome"], outcome);
        self.casemate(&["verify"]).text(0);
        for (role, pid) in self.jails() {
            assert!(!is_alive(pid), "the {role} is still there");
        }
        for entry in fs::read_dir(self.path("home/names/.latest")).unwrap() {
            let kind = entry.as_ref().unwrap().file_type().unwrap();
            assert!(kind.is_file() || kind.is_dir(), "{entry:?} was left");
        }
        let mounts = fs::read_to_string("/proc/self/mountinfo").unwrap();
        assert!(!mounts.contains(self.path("home").to_str().unwrap()));
    }
}

impl Drop for User {
    /// Ends what a test has left running.
    fn drop(&mut self) {
        for live in fs::read_dir(self.path("home/live")).into_iter().flatten().flatten() {
            let _ = self.command(&["rm", "--force"]).arg(live.file_name()).output();
        }
    }
}

impl Finished {
    /// The message of a command that runs none in the guest, and failed.
    #[track_caller]
    pub fn refusal(self) -> String {
        self.text(2);
        self.stderr
    }

    /// Standard output, given that the exit code was `code`.
    #[track_caller]
    pub fn text(&self, code: i32) -> String {
        let text = String::from_utf8_lossy(&self.stdout);
        assert_eq!(self.code, Some(code), "stdout: {text:.2000}\nstderr: {}", self.stderr);
        text.into()
    }

    /// Casemate failed with one message, which holds `expected`.
    #[track_caller]
    pub fn assert_failed(&self, expected: &str) {
        self.text(125);
        assert!(self.stderr.contains(expected), "stderr: {}", self.stderr);
        assert_eq!(self.stderr.matches("casemate: ").count(), 1, "stderr: {}", self.stderr);
    }
}

/// A process that is killed if it outlives its test or our patience.
pub struct Running {
    pub child: Child,
    pub stdout: Option<BufReader<ChildStdout>>,
    _watchdog: mpsc::Sender<()>,
}

impl Running {
    pub fn start(command: &mut Command) -> Self {
        let mut child = command.spawn().unwrap();
        let pidfd = rustix::process::pidfd_open(
            Pid::from_child(&child),
            rustix::process::PidfdFlags::empty(),
        );
        let (_watchdog, dropped) = mpsc::channel();
        thread::spawn(move || {
            let _ = dropped.recv_timeout(PATIENCE);
            rustix::process::pidfd_send_signal(pidfd.unwrap(), Signal::KILL)
        });
        Self { stdout: child.stdout.take().map(BufReader::new), child, _watchdog }
    }

    #[track_caller]
    pub fn expect_line(&mut self, expected: &str) {
        let mut line = String::new();
        if self.stdout.as_mut().unwrap().read_line(&mut line).unwrap() == 0 {
            panic!(
                "it ended: {}",
                std::io::read_to_string(self.child.stderr.take().unwrap()).unwrap()
            );
        }
        assert_eq!(line.trim_end(), expected);
    }

    pub fn send_line(&mut self) {
        self.child.stdin.as_ref().unwrap().write_all(b"\n").unwrap();
    }

    pub fn signal(&self, signal: Signal) {
        rustix::process::kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn finish(mut self) -> Finished {
        drop(self.child.stdin.take());
        let stderr = self.child.stderr.take().unwrap();
        let stderr = thread::spawn(|| std::io::read_to_string(stderr).unwrap());
        let mut stdout = Vec::new();
        self.stdout.take().map(|mut pipe| pipe.read_to_end(&mut stdout).unwrap());
        Finished { code: self.child.wait().unwrap().code(), stdout, stderr: stderr.join().unwrap() }
    }
}

pub fn send(pid: i32, signal: Signal) {
    rustix::process::kill_process(Pid::from_raw(pid).unwrap(), signal).unwrap();
}

pub fn is_alive(pid: i32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/status"))
        .is_ok_and(|status| !status.contains("(zombie)"))
}

/// The folders of a run's cgroups.
pub fn cgroups(id: &str) -> Vec<PathBuf> {
    let mut find = Command::new("find");
    let found = find.args(["/sys/fs/cgroup", "-name", &format!("casemate-{id}")]).output().unwrap();
    String::from_utf8(found.stdout).unwrap().lines().map(PathBuf::from).collect()
}

#[track_caller]
pub fn eventually(mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !condition() {
        assert!(Instant::now() < deadline, "it never happened");
        thread::sleep(Duration::from_millis(20));
    }
}

/// Bytes in which any loss, repeat or reordering shows.
pub fn noise(mib: usize) -> Vec<u8> {
    let words =
        (0..(mib as u64) << 17).map(|n| n.wrapping_mul(0x9e37_79b9_7f4a_7c15).to_le_bytes());
    words.collect::<Vec<_>>().into_flattened()
}

/// Runs the calling test again, in new mount and network namespaces with only loopback: there
/// is no route out, whatever goes wrong.
pub fn isolated(test: impl FnOnce()) {
    const INSIDE: &str = "CASEMATE_TEST_ISOLATED";
    if env::var_os(INSIDE).is_some() {
        busybox(&["ip", "link", "set", "lo", "up"]);
        return test();
    }
    let mut unshare = Command::new("unshare");
    unshare.args((!is_root()).then_some("--map-root-user")).args(["--mount", "--net"]);
    unshare.arg(env::current_exe().unwrap()).args(["--exact", thread::current().name().unwrap()]);
    let output = unshare.env(INSIDE, "1").output().unwrap();
    let report = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(
        output.status.success() && report.contains("1 passed"),
        "{}",
        report.replace("test result", "result")
    );
}

pub fn busybox(args: &[&str]) {
    assert!(Command::new(cache().busybox().unwrap()).args(args).status().unwrap().success());
}
