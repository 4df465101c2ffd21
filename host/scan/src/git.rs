//! Reads each repository's effective configuration, for the files that it would run or include.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use casemate_images::resolution_steps;
use casemate_policy::share::{Share, any_covers};
use casemate_shares::config::{self, Name, Settings};
use casemate_shares::{COPY_LIMIT, Program, is_repository};

use crate::{Scanner, entries, key, read};

/// Git's own limit on includes within each other.
const INCLUDE_DEPTH: usize = 10;
/// The keys of git-config(1), and of Git LFS, whose values are commands, in whatever section.
#[rustfmt::skip]
const COMMANDS: [&str; 33] = [
    "fsmonitor", "editor", "pager", "sshcommand", "askpass", "gitproxy", "alternaterefscommand",
    "clean", "smudge", "process", "external", "command", "textconv", "driver", "cmd", "path", "helper",
    "program", "defaultkeycommand", "difffilter", "uploadpack", "receivepack", "packobjectshook",
    "update", "tocmd", "cccmd", "headercmd", "sendmailcmd", "smtpserver", "recentobjectshook", "tunnel",
    "browser", "httpd",
];

/// The directory with the `config` of the repository whose own directory this is.
fn common_directory(own: &Path) -> PathBuf {
    pointer(&own.join("commondir"), "").unwrap_or(own.into())
}

/// Where a file of one line points, which is relative to the directory that holds it.
fn pointer(file: &Path, prefix: &str) -> Option<PathBuf> {
    file.parent()?.join(pointer_text(file, prefix)?).canonicalize().ok()
}

fn pointer_text(file: &Path, prefix: &str) -> Option<PathBuf> {
    let text = read(file, 8192)?;
    Some(OsStr::from_bytes(text.strip_prefix(prefix.as_bytes())?.trim_ascii_end()).into())
}

/// The repository's own directory for the top of a work tree.
pub(crate) fn own_directory(top: &Path) -> Option<PathBuf> {
    let dot_git = top.join(".git");
    pointer(&dot_git, "gitdir: ").or_else(|| dot_git.canonicalize().ok().filter(|own| own.is_dir()))
}

/// For a share that is a linked work tree, a share of its repository, where the guest's git looks for it.
///
/// The repository must name the work tree in turn, so a `.git` file cannot ask for another one.
pub fn repository_of_linked_tree(tree: &Share) -> Option<Share> {
    let dot_git = tree.host.join(".git");
    let own = pointer(&dot_git, "gitdir: ")?;
    let common = common_directory(&own);
    let is_linked = own.parent()? == common.join("worktrees")
        && pointer(&own.join("gitdir"), "")? == dot_git
        && is_repository(&common)
        && !common.starts_with(&tree.host);
    let mut guest = PathBuf::new();
    let named = Path::new(&tree.guest).join(pointer_text(&dot_git, "gitdir: ")?).join("../..");
    for part in named.components() {
        guest.push(part);
        if part == Component::ParentDir {
            guest = guest.ancestors().nth(2).unwrap_or("/".as_ref()).into();
        }
    }
    let source = format!("{}, for its repository", tree.source);
    let guest = guest.to_str()?.into();
    let Share { protect_git, undo, limits, .. } = *tree;
    let reveal = tree.reveal.iter().filter(|own| own.is_everything()).cloned().collect();
    let plain = Share::new(source, common, guest, tree.access);
    is_linked.then_some(Share { protect_git, undo, limits, reveal, ..plain })
}

impl Scanner<'_> {
    /// These hold for a repository that the guest makes, too.
    pub(crate) fn global_configuration(&mut self) {
        let settings = self.global_settings();
        for (_, value) in settings.iter().filter(|(name, _)| is_hooks_path(name)) {
            let path = self.expand(value);
            let path = key(path.strip_prefix(".").unwrap_or(&path));
            if !path.is_empty() && !path.starts_with('/') && self.share.protect_git {
                self.programs.insert(Program { path, runner: "git".into(), is_git: true });
            }
        }
        self.follow_settings(&settings, &self.share.host.clone());
    }

    /// Reads the repository that is in a directory, or whose work tree starts there.
    pub(crate) fn find_repository(&mut self, directory: &Path) {
        if let Some(own) = own_directory(directory) {
            if directory.join(".git").is_symlink() {
                self.protect_link(&directory.join(".git"));
            }
            self.read_repository(own, Some(directory.into()));
        }
        if is_repository(directory) {
            self.read_repository(directory.into(), None);
        }
    }

    fn read_repository(&mut self, own: PathBuf, tree: Option<PathBuf>) {
        if !self.repositories.insert((own.clone(), tree.clone())) {
            return;
        }
        let common = common_directory(&own);
        self.findings.scan.repositories.extend([key(&own), key(&common)]);
        let mut settings = self.global_settings();
        for file in [common.join("config"), own.join("config.worktree")] {
            if file.is_symlink() {
                self.include(&file);
            }
            self.read_settings(&file, 0, &mut settings);
        }
        let named =
            settings.iter().rfind(|(name, _)| name.section == "core" && name.key == "worktree");
        let named =
            named.and_then(|(_, value)| own.join(OsStr::from_bytes(value)).canonicalize().ok());
        // Hooks run at the top of the work tree, or with none, in the repository.
        let bare = self.is_bare(&own).then(|| own.clone());
        for base in [tree, named, bare].into_iter().flatten() {
            self.follow_settings(&settings, &base);
            self.follow_hooks(&common.join("hooks"), &base);
        }
        self.find_reflogs(&own.join("logs"));
        for linked in directories(&common.join("worktrees")) {
            let tree =
                pointer(&linked.join("gitdir"), "").and_then(|own| Some(own.parent()?.into()));
            self.read_repository(linked, tree);
        }
        let mut pending = directories(&own.join("modules"));
        while let Some(directory) = pending.pop() {
            match is_repository(&directory) {
                true => self.read_repository(directory, None),
                false => pending.extend(directories(&directory)),
            }
        }
    }

    /// `git pull URL` writes the URL there, with its password.
    fn find_reflogs(&mut self, logs: &Path) {
        let mut pending =
            Vec::from_iter(logs.starts_with(&self.share.host).then(|| logs.to_owned()));
        while let Some(path) = pending.pop() {
            let entries =
                entries(&path).filter(|own| own.file_type().is_ok_and(|own| !own.is_symlink()));
            pending.extend(entries.map(|own| own.path()));
            let rest = path.strip_prefix(&self.share.host).unwrap_or(&path).as_os_str().as_bytes();
            if read(&path, COPY_LIMIT).is_some_and(|text| config::strip_userinfo(&text) != text)
                && !any_covers(&self.share.reveal, rest)
            {
                self.findings.scan.reflogs.insert(key(&path));
            }
        }
    }

    fn is_bare(&self, own: &Path) -> bool {
        !self.repositories.iter().any(|(other, tree)| other == own && tree.is_some())
    }

    fn global_settings(&mut self) -> Settings {
        let mut settings = Settings::new();
        for file in &self.user.git_configuration {
            self.include(file);
            self.read_settings(file, 0, &mut settings);
        }
        settings
    }

    /// Follows every include, whatever its condition: the guest can change the branch.
    fn read_settings(&mut self, file: &Path, depth: usize, all: &mut Settings) {
        let settings = read(file, config::SIZE_LIMIT + 1).and_then(|text| config::parse(&text));
        for (name, value) in settings.unwrap_or_default() {
            if !(matches!(&*name.section, "include" | "includeif") && name.key == "path") {
                all.push((name, value));
            } else if depth < INCLUDE_DEPTH {
                let included = file.with_file_name("").join(self.expand(&value));
                self.include(&included);
                self.read_settings(&included, depth + 1, all);
            }
        }
    }

    fn include(&mut self, file: &Path) {
        self.protect(file, "git");
        let within =
            resolution_steps(file).into_iter().filter(|own| own.starts_with(&self.share.host));
        let within = within.filter(|_| self.share.protect_git);
        self.findings.scan.includes.extend(within.map(|path| key(&path)));
    }

    /// Every value counts, and not only the last: which one wins can depend on the branch.
    fn follow_settings(&mut self, settings: &Settings, base: &Path) {
        for (name, value) in settings {
            if is_hooks_path(name) {
                self.follow_hooks_path(&base.join(self.expand(value)), base);
            } else if name.section == "init" && name.key == "templatedir" {
                self.protect(&base.join(self.expand(value)), "git");
            } else if matches!(&*name.section, "alias" | "pager") || COMMANDS.contains(&&*name.key)
            {
                let command = String::from_utf8_lossy(value);
                self.follow_commands(command.trim_start_matches('!'), &[base], "git");
            }
        }
    }

    fn follow_hooks_path(&mut self, hooks: &Path, base: &Path) {
        let holds_share = hooks.canonicalize().is_ok_and(|own| base.starts_with(own));
        if !holds_share {
            self.protect(hooks, "git");
            return self.follow_hooks(hooks, base);
        }
        // The hooks lie among the project's other files.
        for name in HOOKS {
            self.protect(&hooks.join(name), "git");
            self.follow_script(&hooks.join(name), base, "git");
        }
    }

    fn follow_hooks(&mut self, hooks: &Path, base: &Path) {
        if hooks.is_symlink() {
            self.protect(hooks, "git");
        }
        // Husky's hooks each run the script of the same name in the directory above.
        let is_husky = hooks.ends_with("_");
        for directory in [hooks].into_iter().chain(hooks.parent().filter(|_| is_husky)) {
            for hook in HOOKS.map(|name| directory.join(name)) {
                if hook.is_symlink() || directory != hooks {
                    self.protect(&hook, "git");
                }
                self.follow_script(&hook, base, "git");
                if directory != hooks {
                    self.keep_unshadowed(&hook, &base.join("node_modules/.bin"));
                }
            }
        }
    }

    /// The repository that a `.git` link leads to is protected as one. This keeps the way there.
    fn protect_link(&mut self, link: &Path) {
        let names = resolution_steps(link);
        self.findings.scan.repositories.extend(names.iter().map(|own| key(own)));
    }

    /// A value that is a path, where `~/` is the home directory.
    pub(crate) fn expand(&self, value: &[u8]) -> PathBuf {
        let value = value.strip_prefix(b":(optional)").unwrap_or(value);
        let at_home = value.strip_prefix(b"~/").zip(self.user.home.as_ref());
        at_home.map_or(OsStr::from_bytes(value).into(), |(rest, home)| {
            home.join(OsStr::from_bytes(rest))
        })
    }
}

/// githooks(5).
#[rustfmt::skip]
const HOOKS: [&str; 24] = [
    "applypatch-msg", "pre-applypatch", "post-applypatch", "pre-commit", "pre-merge-commit",
    "prepare-commit-msg", "commit-msg", "post-commit", "pre-rebase", "post-checkout", "post-merge",
    "pre-push", "pre-receive", "update", "proc-receive", "post-receive", "post-update",
    "reference-transaction", "push-to-checkout", "pre-auto-gc", "post-rewrite", "sendemail-validate",
    "fsmonitor-watchman", "post-index-change",
];

fn is_hooks_path(name: &Name) -> bool {
    name.section == "core" && name.key == "hookspath"
}

fn directories(parent: &Path) -> Vec<PathBuf> {
    let found = entries(parent).filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    found.map(|entry| entry.path()).collect()
}
