//! A share with a directory beside it, the server, and a recorder that keeps what it is told.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::thread;

use casemate_policy::share::{Access, Guard, Share};
use casemate_protocol::frame;
use casemate_protocol::permit::Revoker;
use casemate_record::FileEvent;
use casemate_scan::User;
use casemate_shares::{Channels, ShareConfig, serve, text};
use casemate_undo::{BackupServer, History, Outcome};
use rustix::thread::CapabilitySet;

use crate::guest::Guest;

/// The mode, and the content or target, at each path.
pub type Snapshot = BTreeMap<String, (u32, Vec<u8>)>;

#[derive(Default)]
pub struct Record {
    pub events: Vec<FileEvent>,
    /// Runs before the next event is answered, and says whether it is.
    pub pause: Option<Box<dyn FnOnce() -> bool + Send>>,
}

pub struct Host {
    directory: tempfile::TempDir,
    /// Stands for the run's directory, and for the user's home.
    pub state: tempfile::TempDir,
    boots: Cell<u32>,
    pub share: Share,
    pub revoker: Revoker,
}

impl Host {
    /// Each word of `layout` is `file`, `directory/`, `symlink->target` or `link=file`. A file holds
    /// its own path.
    pub fn new(layout: &str) -> Self {
        // As in the jail.
        rustix::process::umask(rustix::fs::Mode::empty());
        let directory =
            tempfile::Builder::new().permissions(Permissions::from_mode(0o700)).tempdir();
        let directory = directory.unwrap();
        let root = directory.path().canonicalize().unwrap().join("share");
        let share = Share::from_flag(&format!("{}:/w", root.display()), "test".into()).unwrap();
        let state = tempfile::tempdir().unwrap();
        let boots = Cell::new(0);
        let host = Self { directory, state, boots, share, revoker: Revoker::new().unwrap() };
        host.add("./ ../outside/secret");
        host.add(layout);
        host
    }

    pub fn add(&self, layout: &str) {
        for word in layout.split_whitespace() {
            let name = word.split("->").next().unwrap().split('=').next().unwrap();
            let path = self.path(name);
            fs::create_dir_all(&self.share.host).unwrap();
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            match (word.split_once("->"), word.split_once('=')) {
                (Some((_, target)), _) => symlink(target, path),
                (_, Some((_, file))) => fs::hard_link(self.path(file), path),
                _ if word.ends_with('/') => fs::create_dir_all(path),
                _ => fs::write(path, word),
            }
            .unwrap();
        }
    }

    pub fn hide(mut self, patterns: &str) -> Self {
        self.share.hide = patterns.split(' ').map(|text| text.parse().unwrap()).collect();
        self
    }

    pub fn read_only(mut self, patterns: &str) -> Self {
        self.share.read_only = patterns.split(' ').map(|text| text.parse().unwrap()).collect();
        self
    }

    pub fn path(&self, path: &str) -> PathBuf {
        self.share.host.join(path)
    }

    pub fn rename(&self, from: &str, to: &str) {
        fs::rename(self.path(from), self.path(to)).unwrap();
    }

    pub fn chmod(&self, path: &str, mode: u32) {
        fs::set_permissions(self.path(path), Permissions::from_mode(mode)).unwrap();
    }

    pub fn mode(&self, path: &str) -> u32 {
        self.path(path).symlink_metadata().unwrap().mode() & 0o7777
    }

    /// The host comes first, so that it outlives the guest.
    pub fn start(self) -> (Self, Guest) {
        let guest = self.boot();
        (self, guest)
    }

    pub fn boot(&self) -> Guest {
        let share = &self.share;
        let state = self.state.path();
        let host = self.share.host.clone();
        let git_configuration = vec![state.join("gitconfig")];
        let user = User { home: None, git_configuration, marks: state.join("marks") };
        let found = casemate_scan::scan(share, &Guard::new(share, &[], &[]), &user);
        let share_config =
            ShareConfig::new(share, Guard::new(share, &[], &found.rules), found.scan);
        let share_config = ShareConfig { follows_path: host.is_file(), ..share_config };
        let mut backup =
            BackupServer::new(state, &host, share.access == Access::ReadWrite).unwrap();
        let number = self.boots.replace(self.boots.get() + 1);
        let journal = share
            .undo
            .then(|| backup.start_journal(number, &share.guest, share.limits.undo).unwrap());
        let (asks, to_backup) = UnixStream::pair().unwrap();
        thread::spawn(move || backup.serve(&asks, |_| ()));
        let (near, far) = UnixStream::pair().unwrap();
        let (mut log, recorder) = UnixStream::pair().unwrap();
        let record = Arc::new(Mutex::new(Record::default()));
        let kept = record.clone();
        thread::spawn(move || {
            while let Ok(Some(event)) = frame::read(&log) {
                let mut record = kept.lock().unwrap();
                if !record.pause.take().is_none_or(|pause| pause()) {
                    return;
                }
                record.events.push(event);
                log.write_all(&[0]).unwrap();
            }
        });
        let permit = self.revoker.permit().unwrap();
        let server = thread::spawn(move || {
            // Modes then bind root too. It can still make devices and keep set-id bits.
            let mut sets = rustix::thread::capabilities(None).unwrap();
            sets.effective -= CapabilitySet::DAC_OVERRIDE | CapabilitySet::DAC_READ_SEARCH;
            rustix::thread::set_capabilities(None, sets).unwrap();
            let base = File::open(host.parent().unwrap()).unwrap().into();
            let channels = Channels { recorder, backup: to_backup, journal, permit };
            serve(share_config, channels, base, host.file_name().unwrap().as_bytes(), &far)
        });
        Guest::new(near, server, record)
    }

    /// Runs a script in the share, with git's defaults.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        let mut sh = std::process::Command::new("sh");
        sh.args(["-ec", script]).current_dir(&self.share.host);
        sh.env("GIT_CONFIG_GLOBAL", "/dev/null").env("GIT_CONFIG_NOSYSTEM", "1");
        for role in ["AUTHOR", "COMMITTER"] {
            sh.env(format!("GIT_{role}_NAME"), "a").env(format!("GIT_{role}_EMAIL"), "a@a.test");
        }
        let output = sh.output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    pub fn read(&self, path: &str) -> String {
        fs::read_to_string(self.path(path)).unwrap()
    }

    pub fn history(&self) -> History {
        History::read(self.state.path()).unwrap()
    }

    pub fn undo(&self, paths: &[&str], force: bool) -> Outcome {
        let tops = Vec::from_iter(paths.iter().map(|path| self.path(path)));
        let outcome = self.history().undo(&tops, force).unwrap();
        assert!(outcome.failed.is_empty(), "{:?}", outcome.failed);
        outcome
    }

    /// Of the share and all beside it. It leaves everything readable.
    pub fn snapshot(&self) -> Snapshot {
        let mut directories = vec![self.directory.path().to_owned()];
        let mut found = Vec::new();
        let open = |path: &Path, mode: u32, wanted: u32| {
            if mode & wanted != wanted {
                fs::set_permissions(path, Permissions::from_mode(mode | wanted)).unwrap();
            }
        };
        while let Some(directory) = directories.pop() {
            for entry in fs::read_dir(directory).unwrap() {
                let path = entry.unwrap().path();
                let stat = path.symlink_metadata().unwrap();
                if stat.is_dir() {
                    open(&path, stat.mode(), 0o700);
                    directories.push(path.clone());
                }
                found.push((path, stat));
            }
        }
        let describe = |(path, stat): (PathBuf, fs::Metadata)| {
            let content = if stat.is_file() {
                open(&path, stat.mode(), 0o400);
                fs::read(&path).unwrap()
            } else {
                fs::read_link(&path).unwrap_or_default().as_os_str().as_bytes().into()
            };
            let path = path.strip_prefix(self.directory.path()).unwrap();
            (text(path.as_os_str().as_bytes()), (stat.mode(), content))
        };
        found.into_iter().map(describe).collect()
    }
}

/// A real repository at the top of the share, after `setup`.
pub fn repository(setup: &str) -> Host {
    let host = Host::new("");
    host.sh(&format!("git init -qb main --template=\nmkdir .git/hooks\necho one >a\n{setup}\ngit add a\ngit commit -qnm a"));
    host
}

impl Drop for Host {
    /// Opens closed directories, which an ordinary user could not remove.
    fn drop(&mut self) {
        self.snapshot();
    }
}
