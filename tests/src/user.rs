//! A user with a state directory of their own, who runs `casemate`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde_json::Value;

use crate::host::{busybox, is_emulated, setting};
use crate::process::{Finished, PATIENCE, Running, is_alive};

/// A temporary directory, which holds `CASEMATE_HOME` and is where commands run.
pub struct User {
    directory: tempfile::TempDir,
    /// In place of the cache that all tests share.
    cache: Option<PathBuf>,
}

impl User {
    /// With no sandbox and no record yet.
    #[expect(clippy::new_without_default, reason = "it makes a directory")]
    pub fn new() -> Self {
        Self { directory: tempfile::tempdir().unwrap(), cache: None }
    }

    /// Whose commands all use [`Self::own_cache`], with busybox and these entries.
    pub fn with_cache(entries: &[&str]) -> Self {
        let mut user = Self::new();
        user.cache = Some(user.own_cache(&[entries, &["programs/busybox"]].concat()));
        user
    }

    /// With a sandbox named `box`, which sleeps.
    pub fn with_sandbox(flags: &[&str]) -> Self {
        let user = Self::new();
        user.start_sandbox(flags);
        user
    }

    /// Starts a sandbox named `box`, which sleeps.
    pub fn start_sandbox(&self, flags: &[&str]) {
        self.casemate(&[&["run", "-d", "--name", "box"], flags, &["sleep", "9999"]].concat())
            .text(0);
    }

    /// Ends `box` at once.
    pub fn stop(&self) {
        self.casemate(&["stop", "--time", "0s", "box"]).text(0);
    }

    /// Runs `casemate exec FLAGS box -- sh -c SCRIPT`.
    pub fn exec(&self, flags: &[&str], script: &str) -> Finished {
        self.casemate(&[&["exec"], flags, &["box", "--", "sh", "-c", script]].concat())
    }

    /// What `ps` says of the newest sandbox.
    pub fn summary(&self) -> Value {
        self.casemate(&["ps", "--all", "--json"]).json()[0].take()
    }

    /// The process id of the newest sandbox's supervisor.
    pub fn supervisor(&self) -> i32 {
        self.summary()["pid"].to_string().parse().unwrap()
    }

    /// A path in the user's directory.
    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// Makes a directory, with those above it.
    pub fn mkdir(&self, name: &str) {
        fs::create_dir_all(self.path(name)).unwrap();
    }

    /// The text of a file.
    #[track_caller]
    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    /// Writes a file, with the directories above it, and returns its path.
    pub fn file(&self, name: &str, contents: impl AsRef<[u8]>) -> String {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), contents).unwrap();
        self.path(name).to_str().unwrap().into()
    }

    /// `casemate ARGS`, with a pipe for each stream.
    pub fn command(&self, args: &[&str]) -> Command {
        self.command_of(Path::new(&setting("CASEMATE_TEST_PROGRAM")), args)
    }

    /// Another program, with the same environment and pipes.
    pub fn command_of(&self, program: &Path, args: &[&str]) -> Command {
        let mut command = Command::new(program);
        command
            .args(args)
            .env("CASEMATE_HOME", self.path("home"))
            .current_dir(self.directory.path());
        command.env("CASEMATE_BOOT_TIMEOUT", PATIENCE.as_secs().to_string());
        command.envs(self.cache.iter().map(|cache| ("CASEMATE_CACHE", cache)));
        // Nothing may go to the host's own proxy.
        for name in ["HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"] {
            command.env_remove(name);
        }
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    /// Runs `casemate ARGS` to its end.
    pub fn casemate(&self, args: &[&str]) -> Finished {
        self.begin(args).finish()
    }

    /// Starts `casemate ARGS`.
    pub fn begin(&self, args: &[&str]) -> Running {
        Running::start(&mut self.command(args))
    }

    /// Starts `casemate run FLAGS -- sh -c SCRIPT`.
    pub fn start(&self, flags: &[&str], script: &str) -> Running {
        self.begin(&[&["run"], flags, &["--", "sh", "-c", script]].concat())
    }

    /// Runs `casemate run FLAGS -- sh -c SCRIPT` to its end.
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

    /// The newest run's events of one kind, or of all kinds that start so.
    pub fn events(&self, kind: &str) -> Vec<Value> {
        let lines = self.casemate(&["events", "--json"]).text(0);
        let events = lines.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        events.filter(|event| event["kind"].as_str().unwrap().starts_with(kind)).collect()
    }

    /// One field of each of those.
    pub fn fields(&self, kind: &str, field: &str) -> Vec<Value> {
        self.events(kind).iter().map(|event| event[field].clone()).collect()
    }

    /// The process id of the newest run's first jail with this role.
    pub fn pid(&self, role: &str) -> i32 {
        self.jails().iter().find(|jail| jail.0 == role).unwrap().1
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

    /// The report on the newest run.
    #[track_caller]
    pub fn report(&self) -> Value {
        self.answer(&["report"], "claim")
    }

    /// The newest run's claim has just these faults, each as `effect assumption`, the gravest first,
    /// besides those that this host always has.
    #[track_caller]
    pub fn assert_claim(&self, expected: &[&str]) {
        let report = self.report();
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
        assert_eq!(faults, expected, "{}", report["faults"]);
        assert_eq!(report["claim"], claim);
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
