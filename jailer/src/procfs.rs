//! What `/proc` says of any process.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::PathBuf;

use crate::error::{IoContext, Result};

/// A process or thread, by its `stat` file (proc_pid_stat(5)).
#[derive(Clone, Copy)]
pub struct Stat {
    state: char,
    flags: u64,
    /// When it started, in clock ticks since boot.
    pub started: u64,
}

/// One open descriptor of a process.
pub struct Descriptor {
    /// Its entry in `/proc`.
    pub path: PathBuf,
    /// What that links to.
    pub target: String,
}

impl Stat {
    /// `None` if there is no such process.
    pub fn of(pid: u32) -> io::Result<Option<Self>> {
        Self::read(&format!("/proc/{pid}/stat"))
    }

    /// Those of its threads that have not ended.
    pub fn of_threads(pid: u32) -> io::Result<Vec<Self>> {
        let read = |task: io::Result<fs::DirEntry>| {
            Self::read(&format!("{}/stat", task?.path().display()))
        };
        let tasks = unless_gone(fs::read_dir(format!("/proc/{pid}/task")))?.into_iter().flatten();
        let all: Vec<_> = tasks.map(read).collect::<io::Result<_>>()?;
        Ok(all.into_iter().flatten().filter(|thread| !matches!(thread.state, 'Z' | 'X')).collect())
    }

    /// Whether it has ended, or is exiting.
    pub fn is_ending(self) -> bool {
        self.flags & libc::PF_EXITING as u64 != 0
    }

    /// Whether a signal has stopped it.
    pub fn is_stopped(self) -> bool {
        self.state == 'T'
    }

    fn read(path: &str) -> io::Result<Option<Self>> {
        let Some(bytes) = unless_gone(fs::read(path))? else { return Ok(None) };
        let parse = || {
            // The name before it is the process's own choice.
            let text = String::from_utf8_lossy(&bytes);
            let fields: Vec<_> = text.rsplit_once(") ")?.1.split(' ').collect();
            let number = |field: usize| fields.get(field - 3)?.parse().ok();
            Some(Self { state: fields[0].chars().next()?, flags: number(9)?, started: number(22)? })
        };
        parse().map(Some).ok_or_else(|| io::Error::other(format!("cannot read {path}")))
    }
}

impl Descriptor {
    /// All of a process's, but for those that it closes meanwhile.
    pub fn all(pid: u32) -> io::Result<Vec<Self>> {
        let mut all = Vec::new();
        for entry in unless_gone(fs::read_dir(format!("/proc/{pid}/fd")))?.into_iter().flatten() {
            let Some(path) = unless_gone(entry)?.map(|entry| entry.path()) else { break };
            let target = unless_gone(fs::read_link(&path))?;
            all.extend(target.map(|target| Self { path, target: target.to_string_lossy().into() }));
        }
        Ok(all)
    }

    /// Whether its number still stands for the same thing.
    pub fn is_current(&self) -> bool {
        fs::read_link(&self.path).is_ok_and(|target| target.to_string_lossy() == self.target)
    }

    /// The kernel's name for a socket's protocol, such as `TCP` or `UNIX-STREAM`.
    pub fn protocol(&self) -> io::Result<String> {
        let mut name = [0; 32];
        let length = rustix::fs::getxattr(&self.path, "system.sockprotoname", &mut name)?;
        Ok(String::from_utf8_lossy(&name[..length]).trim_end_matches('\0').into())
    }
}

/// A file beneath `/proc`.
pub(crate) fn read_proc(path: &str) -> Result<String> {
    fs::read_to_string(format!("/proc/{path}")).action(format!("read /proc/{path}"))
}

fn unless_gone<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) if error.raw_os_error() == Some(libc::ESRCH) => Ok(None),
        result => result.map(Some),
    }
}
