//! Finds, before a guest gets a share, what in it the host would run and what is secret.
//!
//! The file server knows the usual places by name. What a repository's settings point to, and what git
//! tracks, can be told only from outside its jail. Nothing here runs a program.
#![forbid(unsafe_code)]

mod git;
mod python;
mod scripts;
mod secrets;

use std::collections::{BTreeSet, VecDeque};
use std::fs::{self, DirEntry, File};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use casemate_images::resolution_steps;
use casemate_policy::share::{Access, Glob, Guard, PathRule, Share};
use casemate_shares::wellknown::{self, Listed};
use casemate_shares::{Program, ScanResult, folded, is_repository};

pub use git::repository_of_linked_tree;

/// How many entries are looked at one by one. Past that only repositories are sought, and only in a
/// writable share. The server still hides each secret file that it meets.
const ENTRY_LIMIT: usize = 200_000;

/// What a login or a desktop runs from the home directory.
#[rustfmt::skip]
const AT_HOME: [&str; 18] = [
    ".profile", ".bash_profile", ".bash_login", ".bash_logout", ".bashrc", ".bash_aliases", ".zshenv",
    ".zprofile", ".zshrc", ".config/fish", ".vimrc", ".config/nvim", ".ssh", ".config/autostart",
    ".config/systemd", ".config/environment.d", ".local/bin", ".claude.json",
];

/// What was found.
#[derive(Default)]
pub struct Findings {
    /// For the server.
    pub scan: ScanResult,
    /// What else its guard is to hide.
    pub rules: Vec<PathRule>,
    /// The secret files that it hides, by their paths in the share.
    pub hidden: Vec<PathBuf>,
}

/// Where the user's own files are.
pub struct User {
    /// The home directory.
    pub home: Option<PathBuf>,
    /// Git's system and global configuration.
    pub git_configuration: Vec<PathBuf>,
    /// A directory in which to remember which secret files git tracked before a guest could say so.
    pub marks: PathBuf,
}

impl User {
    /// By this process's environment, as git-config(1) has it.
    pub fn from_env(marks: PathBuf) -> Self {
        let set = |name| std::env::var_os(name).filter(|own| !own.is_empty()).map(PathBuf::from);
        let home = std::env::home_dir();
        let at_home = |path| home.as_ref().map(|home| home.join(path));
        let files = [
            Some("/etc/gitconfig".into()),
            set("GIT_CONFIG_SYSTEM"),
            set("XDG_CONFIG_HOME").or(at_home(".config")).map(|own| own.join("git/config")),
            at_home(".gitconfig"),
            set("GIT_CONFIG_GLOBAL"),
        ];
        Self { git_configuration: files.into_iter().flatten().collect(), home, marks }
    }
}

struct Scanner<'a> {
    share: &'a Share,
    user: &'a User,
    findings: Findings,
    programs: BTreeSet<Program>,
    /// Each repository's own directory that has been read, with its work tree.
    repositories: BTreeSet<(PathBuf, Option<PathBuf>)>,
    /// The scripts that have been read, each with the directory in which it runs.
    scripts: BTreeSet<(PathBuf, PathBuf)>,
}

/// The share's host path is absolute, and free of links. It need not exist. What `guard` hides is left out.
pub fn scan(share: &Share, guard: &Guard, user: &User) -> Findings {
    let is_open =
        share.writable.iter().any(Glob::is_everything) || share.access == Access::ReadOnly;
    if is_open && share.reveal.iter().any(Glob::is_everything) {
        return Findings::default();
    }
    let mut scanner = Scanner {
        share,
        user,
        findings: Findings::default(),
        programs: BTreeSet::new(),
        repositories: BTreeSet::new(),
        scripts: BTreeSet::new(),
    };
    for path in user.home.iter().flat_map(|home| AT_HOME.map(|own| home.join(own))) {
        scanner.protect(&path, "your shell or desktop");
    }
    scanner.global_configuration();
    share.host.ancestors().skip(1).for_each(|directory| scanner.find_repository(directory));
    let secrets = scanner.walk(guard);
    scanner.hide(secrets);
    scanner.findings.scan.programs = scanner.programs.into_iter().collect();
    scanner.findings
}

impl Scanner<'_> {
    /// Gives the files that look like secrets.
    fn walk(&mut self, guard: &Guard) -> Vec<PathBuf> {
        let top = &self.share.host;
        let mut pending = VecDeque::from([(top.clone(), guard.root().clone())]);
        let mut secrets = Vec::new();
        let mut count = 0;
        while let Some((directory, path_state)) = pending.pop_front() {
            let is_thorough = count < ENTRY_LIMIT;
            if !is_thorough && self.share.access == Access::ReadOnly {
                break;
            }
            // On most file systems, one with two links has no directory in it.
            if !is_thorough && directory.metadata().is_ok_and(|own| own.nlink() == 2) {
                continue;
            }
            let entries = Vec::from_iter(entries(&directory));
            let has = |name| entries.iter().any(|own| own.file_name().eq_ignore_ascii_case(name));
            if has(".git") || has("HEAD") {
                self.find_repository(&directory);
                if is_repository(&directory) {
                    continue;
                }
            }
            count += entries.len();
            let whole = folded(directory.as_os_str().as_bytes());
            let above = Vec::from_iter(whole.split('/').skip(1));
            for entry in entries {
                let (Ok(kind), name) = (entry.file_type(), entry.file_name()) else { continue };
                let own = folded(name.as_bytes());
                if kind.is_dir() {
                    let path_state = guard.enter(&path_state, name.as_bytes());
                    if own != ".git"
                        && !wellknown::is_dependency_directory(&own)
                        && guard.hidden(&path_state).is_none()
                    {
                        pending.push_back((entry.path(), path_state));
                    }
                } else if is_thorough {
                    let names = [&above[..], &[&own]].concat();
                    self.follow_listed(&entry.path(), &names, kind.is_symlink());
                    let within = &names[top.iter().count() - 1..];
                    let is_secret = wellknown::is_secret(within, || {
                        read(&entry.path(), casemate_shares::SECRET_SNIFF_LENGTH)
                    });
                    let is_shown =
                        || guard.hidden(&guard.enter(&path_state, name.as_bytes())).is_none();
                    secrets.extend((is_secret && is_shown()).then(|| entry.path()));
                }
            }
        }
        secrets
    }

    /// Protects what one of the well-known files that run unasked links to, or runs.
    fn follow_listed(&mut self, path: &Path, names: &[&str], is_link: bool) {
        let runner = match wellknown::autorun(names) {
            Some(Listed::RunBy(runner) | Listed::Above(runner)) => runner,
            Some(Listed::Local) if names.contains(&".claude") => "Claude Code",
            Some(Listed::Local) | None => return,
        };
        if is_link {
            self.protect(path, runner);
        }
        // The project is the nearest directory above that is no tool's own.
        let is_tools = |own: &&Path| {
            own.file_name().is_some_and(|name| name.as_bytes().starts_with(b".") || name == "hooks")
        };
        if let Some(project) = path.ancestors().skip(1).find(|own| !is_tools(own)) {
            self.follow_script(path, project, runner);
        }
    }

    /// Keeps a path from change, and each link on the way to it.
    fn protect(&mut self, path: &Path, runner: &str) {
        let is_git = runner == "git";
        let top = &self.share.host;
        for path in
            resolution_steps(path).iter().filter(|own| own.starts_with(top) || top.starts_with(own))
        {
            if !is_git || self.share.protect_git {
                self.programs.insert(Program { path: key(path), runner: runner.into(), is_git });
            }
        }
    }
}

/// A path as the server compares it.
fn key(path: &Path) -> String {
    folded(path.components().collect::<PathBuf>().as_os_str().as_bytes())
}

/// The entries of a directory that can be read.
fn entries(directory: &Path) -> impl Iterator<Item = DirEntry> + use<> {
    fs::read_dir(directory).into_iter().flatten().flatten()
}

/// Up to `length` bytes of a regular file. An earlier guest may have left a FIFO there.
fn read(path: &Path, length: usize) -> Option<Vec<u8>> {
    const O_NONBLOCK: i32 = 0o4000;
    path.metadata().ok().filter(fs::Metadata::is_file)?;
    let file = File::options().read(true).custom_flags(O_NONBLOCK).open(path).ok()?;
    let mut bytes = Vec::new();
    file.take(length as u64).read_to_end(&mut bytes).ok().map(|_| bytes)
}
