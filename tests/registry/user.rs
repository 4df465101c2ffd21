//! A user with a home, a cache and an environment of their own.

use std::env;
use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use casemate_tests::{eventually, setting};
use serde_json::Value;

use crate::layout::digest;

/// Not in /tmp, which may be in memory and lack extended attributes.
pub fn scratch() -> tempfile::TempDir {
    tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

/// Runs a program that must succeed, and gives its output.
#[track_caller]
pub fn must(command: &mut Command) -> Vec<u8> {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    output.stdout
}

pub struct User {
    home: tempfile::TempDir,
    pub env: Vec<(&'static str, String)>,
}

impl User {
    pub fn new() -> Self {
        Self { home: scratch(), env: Vec::new() }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.home.path().join(name)
    }

    /// Writes a file that can be run, and gives its path.
    pub fn file(&self, name: &str, contents: impl AsRef<[u8]>) -> String {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, contents).unwrap();
        fs::set_permissions(&path, fs::Permissions::from_mode(0o700)).unwrap();
        path.to_str().unwrap().into()
    }

    /// Starts a script, in which `casemate` is the program under test.
    pub fn start(&self, script: &str) -> Running {
        let program = PathBuf::from(setting("CASEMATE_TEST_PROGRAM"));
        let directories =
            [program.parent().unwrap(), &self.path("bin"), "/usr/bin".as_ref(), "/bin".as_ref()];
        let mut command = Command::new("/bin/sh");
        command.args(["-c", script]).current_dir(&self.home).env_clear().envs(self.env.clone());
        command.env("HOME", self.home.path()).env("PATH", env::join_paths(directories).unwrap());
        Running::start(&mut command)
    }

    pub fn start_pull(&self, name: &str) -> Running {
        self.start(&format!("exec casemate image pull --json {name}"))
    }

    /// Pulls, and gives the report.
    #[track_caller]
    pub fn pull(&self, name: &str) -> Value {
        self.start_pull(name).report()
    }

    #[track_caller]
    pub fn import(&self, path: &str) -> Value {
        self.start(&format!("exec casemate image import --json --tag imported {path}")).report()
    }

    /// A pull that must fail, say `text`, and leave the store as it was. Gives all that it said.
    #[track_caller]
    pub fn cannot_pull(&self, name: &str, text: &str) -> String {
        let contents = || ["tags", "disks", "work"].map(|directory| self.stored(directory));
        let before = contents();
        let mut pull = self.start_pull(name);
        let code = pull.wait();
        let said = pull.stderr();
        let last = said.lines().last().unwrap_or_default();
        assert!(code == Some(2) && last.contains(text), "{code:?}, and not {text:?}: {said}");
        assert_eq!((contents(), pull.stdout()), (before, String::new()));
        said
    }

    /// What is in one of the store's directories.
    pub fn stored(&self, directory: &str) -> Vec<PathBuf> {
        let entries = fs::read_dir(self.path(".cache/casemate/store").join(directory));
        entries.into_iter().flatten().map(|entry| entry.unwrap().path()).collect()
    }

    pub fn disk(&self, report: &Value) -> PathBuf {
        self.path(".cache/casemate/store/disks").join(&report["disk"].as_str().unwrap()[7..])
    }

    /// The store holds these images' disks, each with the bytes that its name says, and no more.
    #[track_caller]
    pub fn assert_store_holds(&self, reports: &[&Value]) {
        assert_eq!((self.stored("disks").len(), self.stored("work").len()), (reports.len(), 0));
        for report in reports {
            assert_eq!(report["disk"], digest(&fs::read(self.disk(report)).unwrap()));
        }
    }
}

/// A process, which is killed when this is dropped.
pub struct Running {
    child: Child,
    output: tempfile::TempDir,
}

impl Running {
    pub fn start(command: &mut Command) -> Self {
        let output = scratch();
        let file = |name| File::create(output.path().join(name)).unwrap();
        let child = command.stdin(Stdio::null()).stdout(file("out")).stderr(file("err")).spawn();
        Self { child: child.unwrap(), output }
    }

    pub fn stdout(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.output.path().join("out")).unwrap()).into()
    }

    pub fn stderr(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.output.path().join("err")).unwrap()).into()
    }

    pub fn is_over(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    pub fn wait(&mut self) -> Option<i32> {
        eventually(|| self.is_over());
        self.child.wait().unwrap().code()
    }

    /// The output of a process that must succeed.
    #[track_caller]
    pub fn text(&mut self) -> String {
        assert_eq!(self.wait(), Some(0), "{}{}", self.stdout(), self.stderr());
        self.stdout()
    }

    #[track_caller]
    pub fn report(&mut self) -> Value {
        serde_json::from_str(&self.text()).unwrap()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}
