//! Finds the host's own programs, and passes over the directories where a guest could have left others.

use std::env;
use std::ffi::{OsStr, OsString};
use std::fs;
use std::path::{self, Component, Path, PathBuf};
use std::process::Command;
use std::sync::{PoisonError, RwLock};

/// The environment variables that list where a program finds other programs, libraries or modules.
pub const SEARCH_PATHS: [&str; 9] = [
    "PATH",
    "LD_LIBRARY_PATH",
    "LD_PRELOAD",
    "NODE_PATH",
    "PERL5LIB",
    "PYTHONHOME",
    "PYTHONPATH",
    "QEMU_MODULE_DIR",
    "RUBYLIB",
];
/// Linux's `MAXSYMLINKS`.
const LINK_LIMIT: usize = 40;

/// Like the environment that it filters, it is the whole process's.
static UNTRUSTED: RwLock<Vec<PathBuf>> = RwLock::new(Vec::new());

/// From now on no program comes from beneath `roots`, which are absolute and free of links.
pub fn set_untrusted_roots(roots: Vec<PathBuf>) {
    *UNTRUSTED.write().unwrap_or_else(PoisonError::into_inner) = roots;
}

/// Where `PATH` has this program, leaving out what [`set_untrusted_roots`] covers.
pub fn find_program(name: &str) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let mut files = env::split_paths(&path).map(|directory| directory.join(name));
    files.find(|file| file.is_file() && is_trusted(file))
}

/// A command for one of the host's programs, whose search paths lack what [`set_untrusted_roots`] covers.
pub fn host_command(program: impl AsRef<Path>) -> Command {
    let program = program.as_ref();
    let name = program.to_str().filter(|name| !name.contains('/'));
    // A path that no guest can fill, so that a missing program fails as any other does.
    let found = name.map(|name| find_program(name).unwrap_or(Path::new("/proc").join(name)));
    let mut command = Command::new(found.as_deref().unwrap_or(program));
    for name in SEARCH_PATHS {
        match search_path(name) {
            Some(value) => command.env(name, value),
            None => command.env_remove(name),
        };
    }
    command
}

/// What is left of a search path, if anything. An empty one would mean the working directory.
pub(crate) fn search_path(name: &str) -> Option<OsString> {
    let value = env::var_os(name)?;
    let entries = env::split_paths(&value).filter(|entry| is_trusted(entry));
    env::join_paths(entries).ok().filter(|value| !value.is_empty())
}

/// Whether a path stays clear of what [`set_untrusted_roots`] covers.
pub fn is_trusted(path: &Path) -> bool {
    let roots = UNTRUSTED.read().unwrap_or_else(PoisonError::into_inner);
    roots.is_empty() || !passes_through(path, &roots)
}

/// Whether what is beneath one of `roots` has a say in where a path leads.
pub fn passes_through(path: &Path, roots: &[PathBuf]) -> bool {
    let is_beneath = |step: &PathBuf| {
        // What `ROOT/..` leads to is no more the guest's to change than the root's own name is.
        let mut rests = roots.iter().filter_map(|root| step.strip_prefix(root).ok());
        rests.any(|rest| !rest.starts_with(".."))
    };
    resolution_steps(path).iter().any(is_beneath)
}

/// An absolute path as it stands before each link or `..` on its way is followed, and last where it
/// leads. Whoever can change any of them decides what the path names.
pub fn resolution_steps(path: &Path) -> Vec<PathBuf> {
    let mut rest = path::absolute(Path::new(".").join(path)).unwrap_or_else(|_| path.into());
    let mut all = Vec::new();
    let mut resolved = PathBuf::new();
    let mut links = 0;
    loop {
        let mut names = rest.components();
        let Some(name) = names.next() else { break };
        let next = resolved.join(name);
        let mut after = names.as_path().to_owned();
        if name == Component::ParentDir {
            all.push(resolved.join(&rest));
            resolved.pop();
        } else if let Some(target) = fs::read_link(&next).ok().filter(|_| links < LINK_LIMIT) {
            all.push(resolved.join(&rest));
            after = target.iter().chain(&after).filter(|name| *name != OsStr::new(".")).collect();
            links += 1;
        } else {
            resolved = next;
        }
        rest = after;
    }
    all.push(resolved);
    all
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn a_link_in_the_middle_of_a_chain_counts_though_neither_end_does() {
        let scratch = tempfile::tempdir().unwrap();
        let at = |name: &str| scratch.path().canonicalize().unwrap().join(name);
        fs::create_dir_all(at("share/sub")).unwrap();
        symlink("./share/middle", at("first")).unwrap();
        symlink(at("last"), at("share/middle")).unwrap();
        symlink("loop", at("loop")).unwrap();
        assert_eq!(
            resolution_steps(&at("first/x")),
            ["first/x", "share/middle/x", "last/x"].map(at)
        );
        let through = ["first", "share", "share/sub/../../x", "share/../x", "last", "loop"]
            .map(|name| passes_through(&at(name), &[at("share")]));
        assert_eq!(through, [true, true, true, false, false, false]);
    }
}
